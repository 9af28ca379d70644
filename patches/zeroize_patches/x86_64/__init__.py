"""The added code for x86-64."""
