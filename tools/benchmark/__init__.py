"""What hardening costs: in each call, and in the rewrite itself."""
