"""Helpers that write the assembler's directives. They are apart from it, since it loads Keystone and Capstone."""


def scratch(registers: str, source: str) -> str:
    """Declares the registers that a piece of assembly writes, for a piece that is pasted into other routines."""
    return f".scratch {registers}\n{source}\n.end_scratch"


_SHORT_OPPOSITE = {"jb": "73", "jae": "72", "je": "75"}


def usually(jump: str, label: str) -> str:
    """A conditional jump that is nearly always taken. A processor that has not met a branch guesses that it is not."""
    return f".bytes {_SHORT_OPPOSITE[jump]}05 ; over the next\njmp @{label}"
