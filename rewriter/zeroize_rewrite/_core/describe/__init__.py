"""Builds the report of a rewrite."""
