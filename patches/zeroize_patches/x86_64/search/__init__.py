"""The code that notes, inside a searched command, who allocates and who frees each heap block."""
