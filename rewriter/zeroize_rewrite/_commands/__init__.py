"""The commands, side by side. None imports another."""
