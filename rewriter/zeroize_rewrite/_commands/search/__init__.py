"""Looks for given secrets in the memory and registers of a process, a core file or a command."""
