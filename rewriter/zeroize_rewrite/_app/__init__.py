"""Hardens a program with all its crypto, into a folder that runs it. Start at build.py."""
