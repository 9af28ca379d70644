"""Runs a call on a private stack."""
