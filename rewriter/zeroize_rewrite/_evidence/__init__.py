"""Joins reports into a pack for an evaluator. Start at pack.py."""
