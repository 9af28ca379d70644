"""Puts a breakpoint on each function of a library, in a process that has threads.

The guard keeps the library's code non-executable between calls, but one thread's open call lifts it for all threads.
The addresses come from the unwind table and the symbol tables. A breakpoint is removed when it is first hit.
"""

from zeroize_patches.x86_64.audit.layout import Thread

from zeroize_rewrite._system.process import AddressSpace

from .interception import GuardedCopy

INT3 = b"\xcc"


def insert_all(copy: GuardedCopy, space: AddressSpace, base: int) -> None:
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
    """Whether some thread legitimately runs the code outside any watched call, as a constructor does."""
    return bool(space.word(base + copy.unwatched_calls))
