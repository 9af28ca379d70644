"""C that is linked into the code that a file gains.

Put it in a folder of zeroize_patches/runtime whose target.toml says `kind = "embedded"`. Then, in the assembly:

    call @find_block               a function of the C, by the psABI; or one of its variables
    .embed TARGET[, NAME, ...]     links here what is undefined so far, each NAME, and all that those reach

So name in `.embed` whatever only later lines use. A piece that an earlier `.embed` has linked is not linked again. The
place matters as it does for any routine (see runtime._in_order): a target belongs with the options' routines.

From the C:

    void erase(void *, size_t);    any other name is a label of the assembly: a routine that keeps to the psABI, data
    extern char domain[];          such as a file's settings, or a variable of memory.py
    #pragma weak dlopen            a weak name is imported through `slot.dlopen`, and is null if nothing defines it
    static int count;              variables start as zero, and take room in the file, so keep large ones in memory.py

Constants may hold no pointer, since nothing relocates them. Each function keeps its unwind rules, and gets the symbol
`zeroize.NAME`, or `zeroize.FOLDER.FILE.NAME` if it is static. The build refuses recursion, a frame of no fixed size,
and a chain of calls that takes more stack than `stack` in target.toml allows. `stack_taken` gives the figure for a
caller that must wipe those frames, in which a prologue may have spilled a secret.
"""

from collections.abc import Iterable, Mapping
from functools import cache

import msgspec

from zeroize_patches import runtime


class Piece(msgspec.Struct, frozen=True):
    """A function, a constant or a variable, as runtime/pieces.py stored it."""

    source: str
    align: int
    size: int
    content: str | None  # in hex; None for a variable
    labels: dict[str, int]
    functions: list[tuple[str, int, str]]  # label, size, unwind rules in hex
    references: list[tuple[int, str, int]]  # a 32-bit field, which gets label + addend - its own address
    stack: int


@cache
def pieces(target: str) -> Mapping[str, Piece]:
    """By each of their labels."""
    stored = msgspec.json.decode(runtime.binary(target), type=list[Piece])
    return {label: piece for piece in stored for label in piece.labels}


def reached(target: str, roots: Iterable[str]) -> list[Piece]:
    """In the order of the sources. A name that the target does not define is passed over."""
    known, seen, pending = pieces(target), set[str](), list(roots)
    while pending:
        label = pending.pop()
        if label in known and label not in seen:
            seen.add(label)
            pending += [name for _, name, _ in known[label].references]
    return list({id(piece): piece for label, piece in known.items() if label in seen}.values())


def stack_taken(target: str, function: str) -> int:
    """With its return address and the C that it calls, but without imports, assembly and calls through pointers."""
    return pieces(target)[function].stack
