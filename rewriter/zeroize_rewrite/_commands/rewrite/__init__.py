"""Hardens the libraries and programs that the user names."""
