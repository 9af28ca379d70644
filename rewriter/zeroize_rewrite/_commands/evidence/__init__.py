"""Joins reports into one evidence pack."""
