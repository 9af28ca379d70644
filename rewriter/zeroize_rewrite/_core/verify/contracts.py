"""What each routine may do that keeps the hints and the trail.

`bookkeeping` checks the routines in a file against this, and the proof takes it in their place.
"""

from typing import NamedTuple

from zeroize_analysis.elf.image import Image
from zeroize_analysis.x86_64.decode import R8, R9, R10, R11, RAX, RCX, RDX, RSI

GRANULES = 1 << 16
FLOOR, STAMP = 8, 16  # below a tracked frame's address


class Contract(NamedTuple):
    """The routine also ends, and writes nothing else but the tables. All that it looks at or changes is public."""

    reads: tuple[int, ...]
    clobbers: tuple[int, ...]
    stack: int  # the bytes below its return address, in which it may leave any register
    pushed: int = 0  # by its caller, which it reads and pops
    frame_reads: tuple[int, ...] = ()  # words below rbp
    frame_writes: tuple[int, ...] = ()
    takes_hint: bool = False  # with the table in rdx, and a granule in rsi
    gives_hint: bool = False  # unless it sets the carry flag
    gives_carry: bool = False


CONTRACTS = {
    "count_call": Contract((R11,), (RAX, RSI), 88, frame_writes=(STAMP,), takes_hint=True),
    "release": Contract((), (RCX, R8, R9, R10, R11), 40, frame_reads=(FLOOR, STAMP)),
    "count_in": Contract((), (), 136, pushed=8),
    "release_frameless": Contract((RAX, R11), (RCX, R8, R9, R10, R11), 32),
    "find_floor": Contract((R11,), (RAX, RCX, RDX, RSI), 16, gives_hint=True, gives_carry=True),
    "extend": Contract((RAX, RCX, R11), (RAX, RCX, RSI), 16, takes_hint=True, gives_carry=True),
    "lay_trail": Contract((), (), 64, pushed=8, gives_carry=True),
    "is_in_frameless": Contract((RCX,), (RAX,), 0, gives_carry=True),
}


def import_slots(image: Image, *names: str) -> set[int]:
    symbols = {number for number, symbol in enumerate(image.symbols) if symbol.name in names}
    return {at for at, each in image.relocations.items() if each.symbol in symbols} if symbols else set()
