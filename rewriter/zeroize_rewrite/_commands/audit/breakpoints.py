"""In a process with threads, one's open call takes the guard down for all. So each function also gets a breakpoint.

The places come from the unwind table and the symbol tables. Each breakpoint goes when it is first hit.
"""

from zeroize_patches.x86_64.audit.layout import Thread

from zeroize_rewrite._system.process import AddressSpace

from .entrances import GuardedCopy

INT3 = b"\xcc"


def plant(copy: GuardedCopy, space: AddressSpace, base: int) -> None:
    for address in copy.first_bytes:
        space.write(base + address, INT3)


def remove(copy: GuardedCopy, space: AddressSpace, base: int, address: int) -> None:
    space.write(base + address, copy.first_bytes[address])


def open_call_mask(copy: GuardedCopy, space: AddressSpace, base: int, thread_pointer: int) -> int | None:
    """The signals that a thread had blocked as its open call began; None if it has no call open."""
    thread = space.word(base + copy.threads)
    while thread and space.word(thread + Thread.POINTER) != thread_pointer:
        thread = space.word(thread + Thread.NEXT)
    return space.word(thread + Thread.SIGNAL_MASK) if thread and space.word(thread + Thread.BUSY) else None


def may_be_inside(copy: GuardedCopy, space: AddressSpace, base: int) -> bool:
    """Whether some thread runs the code by right though no probe waits for it, as a constructor does."""
    return bool(space.word(base + copy.unwatched_calls))
