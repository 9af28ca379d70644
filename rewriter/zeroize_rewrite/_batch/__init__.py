"""Finds the files that hold crypto, and hardens many at once."""
