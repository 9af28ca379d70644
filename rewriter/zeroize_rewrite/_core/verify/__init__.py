"""Checks a hardened library in Unicorn."""
