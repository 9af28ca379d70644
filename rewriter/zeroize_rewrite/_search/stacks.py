"""Whose stack an address is on, and whether a frame still covers it."""

from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from zeroize_patches.x86_64.abi import PAGE

from zeroize_rewrite._reports.search import PlaceKind
from zeroize_rewrite._system.process import AT_EXECFN, AT_RANDOM, MappedRange

from .snapshot import Snapshot

_CONTROL_BLOCK_REACH = 2 * PAGE  # glibc's and musl's thread descriptors are smaller than this
_WINDOW, _DEEPEST_STACK = 1 << 20, 8 << 20  # how far above an address its thread's descriptor is looked for


class StackPlace(NamedTuple):
    kind: PlaceKind
    thread: int | None


def control_block(snapshot: Snapshot, mapping: MappedRange) -> int | None:
    """The C library keeps a thread's descriptor at the top of its stack. Its first word points to itself (psABI)."""
    if not mapping.is_anonymous or "w" not in mapping.access:
        return None
    own = _self_pointers(snapshot, max(mapping.start, mapping.end - _CONTROL_BLOCK_REACH), mapping.end)
    return own[0] if own else None


class RecordedStacks:
    """Since glibc 2.42 a guard is no mapping of its own, so only a thread's descriptor tells where its stack starts."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._in_window = cache(self._read_window)

    def around(self, address: int, within: range) -> range | None:
        windows = range(address // _WINDOW, (min(within.stop, address + _DEEPEST_STACK) - 1) // _WINDOW + 1)
        return next((stack for window in windows for stack in self._in_window(window) if address in stack), None)

    def _read_window(self, window: int) -> list[range]:
        stacks = []
        for start in filter(self._snapshot.is_in_use, range(window * _WINDOW, (window + 1) * _WINDOW, PAGE)):
            for descriptor in _self_pointers(self._snapshot, start, start + PAGE):
                fields = np.frombuffer(self._snapshot.read(descriptor, PAGE), "<u8").tolist()
                # Its first and third words point to itself, and two later ones are the stack's start and size.
                for low, size in pairwise(fields if fields[2] == descriptor else ()):
                    if 0 < low < descriptor < low + size <= descriptor + _CONTROL_BLOCK_REACH and not low % PAGE:
                        stacks.append(range(low, low + size))
        return stacks


def _self_pointers(snapshot: Snapshot, start: int, end: int) -> list[int]:
    words = np.frombuffer(snapshot.read(start, end - start), "<u8", (end - start) // 8)
    own = np.flatnonzero(words - np.uint64(start) == 8 * np.arange(len(words), dtype=np.uint64))
    return [start + 8 * index for index in own.tolist()]


def stack_place(snapshot: Snapshot, stack: range, address: int, is_recorded: bool) -> StackPlace | None:
    """`stack` is from `RecordedStacks` or from `whole_stack`. None if it is no stack after all."""
    is_first_stack = snapshot.auxiliary.get(AT_EXECFN, 0) in stack
    if is_first_stack and address >= snapshot.auxiliary.get(AT_RANDOM, stack.stop):  # the strings lie above that
        return StackPlace("arguments", None)
    # Without guard pages several stacks share a mapping; each then ends at its thread's descriptor.
    tops = {}
    for thread in snapshot.threads:
        pointer, descriptor = thread.value("rsp"), thread.value("fs_base")
        if is_first_stack and pointer in stack:
            tops[stack.stop] = thread
        elif pointer in stack and descriptor in stack and descriptor > pointer:
            tops[descriptor + _CONTROL_BLOCK_REACH] = thread
    if top := min((top for top in tops if address < top), default=None):
        return StackPlace("live stack" if address >= tops[top].value("rsp") else "dead stack", tops[top].tid)
    if is_first_stack:
        return StackPlace("stack", snapshot.pid)
    guard = snapshot.mapping_at(stack.start - 1)
    last = snapshot.mapping_at(stack.stop - 1)
    if is_recorded or (guard and guard.may_be_guard and last and control_block(snapshot, last)):
        owner = next((thread.tid for thread in snapshot.threads if thread.value("fs_base") in stack), None)
        return StackPlace("dead stack" if owner is None else "stack", owner)
    return None


def whole_stack(snapshot: Snapshot, mapping: MappedRange) -> range:
    """mlock or madvise on a local variable splits a stack into several mappings."""

    def continues(other: MappedRange | None) -> bool:
        return other is not None and other.is_anonymous and other.access == mapping.access

    lowest = highest = mapping
    while (below := snapshot.mapping_at(lowest.start - 1)) and continues(below) and not control_block(snapshot, below):
        lowest = below
    while (above := snapshot.mapping_at(highest.end)) and continues(above) and not control_block(snapshot, highest):
        highest = above
    return range(lowest.start, highest.end)
