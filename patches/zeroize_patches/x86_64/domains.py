"""The data of a domain: one protection key, and the regions of memory under it. Several files may share one.

A region is a private stack or a part of the protected heap. Each starts in a granule of address space that is its
alone, and the domain has a cell for each granule, so that an address leads to its region in one step. A domain starts
as zeros, and serves calls before any constructor has run.
"""

from .abi import PAGE
from .directives import scratch

GRANULE_BITS, CELL_BITS, CELL_COUNT = 24, 6, 16384
GRANULE, CELL_BYTES = 1 << GRANULE_BITS, 1 << CELL_BITS
THREAD_BITS = 10

# A domain. `fork` gives a child zeros in the first part.
LAST_USED = 0  # by a hash of the thread: the cell of the stack that it took last
IS_LOCKED = LAST_USED + (8 << THREAD_BITS)  # the regions are locked in this process
RESET_BY_FORK = 3 * PAGE
KEY, KEY_BITS, IS_WATCHED, HAS_HEAP, COPIES_STACKS = (RESET_BY_FORK + 4 * n for n in range(5))
AGE = COPIES_STACKS + 4  # how often no stack was idle
FIRST_STACK = RESET_BY_FORK + 64  # runtime/isolation/domain.h has the fields that only the C uses
AWAY = RESET_BY_FORK + PAGE  # by a hash of the thread: how many of its calls are suspended
CELLS = AWAY + (4 << THREAD_BITS)
DOMAIN_BYTES = CELLS + CELL_COUNT * CELL_BYTES

# A cell. Those of one region all hold LOW, SIZE, KIND and FIRST_CELL, which is the first of them and holds the rest.
LOW, SIZE, FIRST_CELL, NEXT = 0, 8, 16, 24
CALLER = 32  # the outer frame of the call that has this stack, or 0
SUSPENDED = 40  # that call's rsp on this stack while it runs a callback, or 0, or BEING_CHANGED
THREAD = 48
TICKET, KIND = 56, 58  # the ticket is the domain's age when the call was suspended, or the stack taken away
KEEPS_KEY, PROTECTS_HEAP, KEEPS_CALLBACKS, BLOCKS_SIGNALS, IS_SHRUNK = range(59, 64)
STACK, HEAP = 1, 2
BEING_CHANGED = 1

# The outer frame, on the caller's stack, below the saved rbp. A collector finds the caller's registers there.
CELL_AT, MASK_AT, OUTER_FRAME = 8, 56, 64
SAVED_AT = {register: 16 + 8 * n for n, register in enumerate(("rbx", "r12", "r13", "r14", "r15"))}

# The end of a file's added data, where others look for it: a magic number, then the domain that it shares.
BADGE_BYTES = 16
VARIABLES = {"domain_offset": 8}
# Exported by the library that `run` preloads, which sets IS_WATCHED once it has wrapped every signal handler.
WATCH = "zeroize_rewrite_watch_domain_1"

_GOLDEN_RATIO = -0x61C88647
OWN_THREAD = "mov rax, qword ptr fs:[0]"
HASH = f"imul eax, eax, {_GOLDEN_RATIO}\nshr eax, {32 - THREAD_BITS}"


def domain(register: str) -> str:
    """This file's own, or the one that it has joined."""
    return f"lea {register}, [rip + @domain]\nadd {register}, qword ptr [rip + @domain_offset]"


def cell_of(cell: str, address: str, base: str) -> str:
    """For the domain in `base`."""
    return f"""
        mov {cell}, {address}
        shr {cell}, {GRANULE_BITS - CELL_BITS}
        and {cell}, {(CELL_COUNT - 1) * CELL_BYTES}
        lea {cell}, [{base} + {cell} + {CELLS}]
    """


def unless_within(address: str, cell: str, kind: int, otherwise: str) -> str:
    """Jumps unless the address lies in the cell's region and that is of this kind."""
    return f"""
        .scratch {address}
        sub {address}, qword ptr [{cell} + {LOW}]
        cmp {address}, qword ptr [{cell} + {SIZE}]
        jae @{otherwise}
        cmp byte ptr [{cell} + {KIND}], {kind}
        jne @{otherwise}
        .end_scratch
    """


def open_key(bits: str) -> str:
    return scratch("rax, rcx, rdx", f"xor ecx, ecx\nrdpkru\nor eax, {bits}\nxor eax, {bits}\nwrpkru")


def shut_key(bits: str) -> str:
    return scratch("rax, rcx, rdx", f"xor ecx, ecx\nrdpkru\nor eax, {bits}\nwrpkru")
