"""Runs a program on an instrumented copy of a library, and looks at what each call leaves behind."""
