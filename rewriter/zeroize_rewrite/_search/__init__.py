"""Searches processes and dumps for secrets. Start at run.py."""
