"""Zeroes heap blocks as they are freed."""
