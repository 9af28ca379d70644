"""Runs a call on a private stack, under a protection key."""
