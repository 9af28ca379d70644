"""Clears the registers and the stack as a call returns."""
