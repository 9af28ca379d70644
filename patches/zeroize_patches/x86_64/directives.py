"""Helpers that write the assembler's directives. They are apart from it, since it loads Keystone and Capstone."""

_SHORT = {"jb": "72", "jae": "73", "jne": "75"}  # the opcode of each with a displacement of one byte
_OPPOSITE = {"jb": "jae", "jae": "jb", "je": "jne"}


def scratch(registers: str, source: str) -> str:
    """Declares the registers that a piece of assembly writes, for a piece that is pasted into other routines."""
    return f".scratch {registers}\n{source}\n.end_scratch"


def skip_next(jump: str) -> str:
    """A conditional jump over a direct call or jump."""
    return f".bytes {_SHORT[jump]}05"


def usually(jump: str, label: str) -> str:
    """A conditional jump that is nearly always taken. A processor that has not met a branch guesses that it is not."""
    return f"{skip_next(_OPPOSITE[jump])}\njmp @{label}"
