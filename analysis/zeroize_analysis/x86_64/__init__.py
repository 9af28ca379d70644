"""Decodes and walks one function, and gives a frozen summary of it."""
