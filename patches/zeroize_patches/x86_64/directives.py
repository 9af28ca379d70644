"""Helpers that write the assembler's directives. They are apart from it, since it loads Keystone and Capstone."""


def scratch(registers: str, source: str) -> str:
    """Declares the registers that a piece of assembly writes, for a piece that is pasted into other routines."""
    return f".scratch {registers}\n{source}\n.end_scratch"
