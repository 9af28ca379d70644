"""Edits a shared library without moving its code or data."""
