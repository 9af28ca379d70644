"""Checks a file that was hardened earlier."""
