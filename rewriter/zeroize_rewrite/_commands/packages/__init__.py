"""Hardening what a package holds, and writing a package of the same kind."""
