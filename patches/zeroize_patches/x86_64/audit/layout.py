"""What the probes keep: a tally that all processes share, and private state for each thread.

runtime/audit/layout.h describes the same for the C.
"""

from enum import IntEnum

from zeroize_patches.x86_64.abi import SCRATCH

PAINT = 0xA5
BLOCK = 64  # the stack is compared, and its residue mapped, in blocks of this size
MAP_BLOCKS = 4096  # the last one stands for all that lie deeper
# A change this near the end of the watched stack suggests that the call went past it.
EDGE = 1024
WORD = 4
MOST_SECRETS, MOST_WORDS = 8, 64
# For functions that nobody listed. Their rows follow the others.
SPARE_PROBES = 256
_POOL_BYTES = 1 << 20  # for the slots of watched calls


class Tally(IntEnum):
    """The head of the shared file. A row for each entry point follows."""

    LOADS, ENABLED_STATE, SECRET_COUNT, SECRETS, ROWS = 0, 8, 16, 64, 8192


class Secret(IntEnum):
    LENGTH, WORD_COUNT, WORDS, BYTES, SIZE = 0, 8, 16, 272, 528


class Row(IntEnum):
    CALLS, RETURNED, DIRTY_CALLS, NESTED, FOREIGN, TOO_DEEP, DEPTH, STACK_BYTES, WINDOW = range(0, 72, 8)
    MAP = 128  # a bit for each block
    LEFT, JUDGED = 640, 936  # a bit for each byte of a snapshot
    FINDS, SIZE = 1280, 2048


class Find(IntEnum):
    """What one entry point left of one secret."""

    WORDS, DEPTH, WHOLE = 0, 8, 16
    REGISTERS, SIZE = 20, 96  # a bit for each word of a snapshot


class Thread(IntEnum):
    """The probes' own stack lies below this."""

    NEXT, POINTER, ID, LOW, HIGH, SLOT, BUSY, ROW, LENGTH, SIGNAL_MASK = range(0, 80, 8)
    BEFORE, AFTER, XSAVE, SIZE = 128, 2560, 5120, 12288


# A snapshot: the general registers, then the parts of an XSAVE area, whose own offsets differ between vendors.
GENERAL_BYTES = 80
LEGACY_START, LEGACY_BYTES = 32, 384  # x87 and SSE
COMPONENTS = {2: 256, 5: 64, 6: 512, 7: 1024}  # by bit of XCR0: ymm's upper halves, k, zmm's upper halves, zmm16-31
SNAPSHOT_BYTES = GENERAL_BYTES + LEGACY_BYTES + sum(COMPONENTS.values())


def _register_bytes() -> dict[str, list[int]]:
    vectors = [f"xmm{n}" for n in range(16)]
    parts = [
        *((name, 8) for name in (*SCRATCH, "")),
        *((f"st{n}", 16) for n in range(8)),
        *((name, 16) for name in vectors * 2),
        *((f"k{n}", 8) for n in range(8)),
        *((name, 32) for name in vectors),
        *((f"zmm{n}", 64) for n in range(16, 32)),
    ]
    found: dict[str, list[int]] = {}
    for at, name in enumerate(name for name, size in parts for _ in range(size)):
        if name:
            found.setdefault(name, []).append(at)
    return found


# Where each register's bytes are in a snapshot, from low to high. xmmN stands for the register at its full width.
REGISTERS = _register_bytes()

_VARIABLES = {
    "pool": _POOL_BYTES,
    "threads": 8,
    "unwatched_calls": 8,
    **{f"spare_target{number}": 8 for number in range(SPARE_PROBES)},
}
DATA_SIZE = sum(_VARIABLES.values())


def addresses(base: int) -> dict[str, int]:
    found = {}
    for name, size in _VARIABLES.items():
        found[name], base = base, base + size
    return found
