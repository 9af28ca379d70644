"""Runs a library's real code in Unicorn, in a process that exists only in memory."""
