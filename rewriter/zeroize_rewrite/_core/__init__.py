"""Hardens one file."""
