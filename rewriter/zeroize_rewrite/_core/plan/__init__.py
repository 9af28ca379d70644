"""From facts and policy to what must be added and changed."""
