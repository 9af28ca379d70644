"""The kernel and the heap of an emulated process. Every answer is made up here; nothing reaches the host."""

import errno
import hashlib
from dataclasses import dataclass, field, replace

from zeroize_analysis.elf.structures import align_up
from zeroize_patches.x86_64 import system as calls
from zeroize_patches.x86_64.abi import PAGE

from .endings import AbortedError, FaultError, UnmodelledError
from .memory import WRITE, Memory, Region

# Far enough apart that an overrun of one area does not land in the next.
HEAP, ADDED_HEAP, THREAD, C_LIBRARY = 0x1000_0000_0000, 0x2000_0000_0000, 0x3000_0000_0000, 0x4000_0000_0000
HEAP_SIZE, ADDED_HEAP_SIZE = 64 << 20, 256 << 20
CANARY, ERRNO, TLS_ADDRESS = THREAD + 0x28, THREAD + 0x100, THREAD + 0x108
PROCESS_ID, NOW = 4242, 1_700_000_000
OPEN, CLOSE, MLOCK, MUNLOCK, GETRANDOM = 2, 3, 149, 150, 318
_PRCTL, _GETTID, _OPENAT = 157, 186, 257
_PR_GET_SECCOMP = 21
_MAP_FIXED, _MAP_ANONYMOUS, _MADV_DONTNEED = 0x10, 0x20, 4
_SUCCEED = {calls.MPROTECT, calls.MUNMAP, calls.MLOCK2, calls.PKEY_MPROTECT, calls.PKEY_FREE, MLOCK, MUNLOCK, CLOSE}
_STANDARD_ERROR = 2
_SIG_BLOCK, _SIG_UNBLOCK, _SIG_SETMASK = 0, 1, 2


@dataclass
class SystemState:
    ends: dict[int, int] = field(default_factory=lambda: {HEAP: HEAP, ADDED_HEAP: ADDED_HEAP})
    blocks: dict[int, int] = field(default_factory=dict)  # address -> usable size
    thread_keys: dict[int, int] = field(default_factory=dict)
    draws: int = 0
    ticks: int = 0
    blocked_signals: int = 0
    last_mapping: range = range(0)
    system_calls: int = 0
    pkru: int = 0x5555_5554  # as Linux starts a thread

    def copy(self) -> "SystemState":
        return replace(self, ends={**self.ends}, blocks={**self.blocks}, thread_keys={**self.thread_keys})


class System:
    def __init__(self, memory: Memory) -> None:
        self.memory, self.state = memory, SystemState()
        self.heaps = {HEAP: memory.map(HEAP, HEAP_SIZE), ADDED_HEAP: memory.map(ADDED_HEAP, ADDED_HEAP_SIZE)}
        # The added code maps from a heap of its own, so that the library gets the addresses that the stock one does.
        self.for_added_code = False
        self.log: list[tuple[int, ...]] | None = None  # of the system calls, if one is wanted
        self._placed: dict[tuple[int, int], Region] = {}

    def used(self, heap: int) -> bytes:
        return self.heaps[heap].pages[: self.state.ends[heap] - heap]

    def allocate(self, size: int, alignment: int = 16, heap: int = HEAP) -> int:
        """Zero if there is no room. No address is given out twice."""
        start, size = align_up(self.state.ends[heap], max(alignment, 16)), align_up(max(size, 1), 16)
        if start + size > self.heaps[heap].end:
            return 0
        self.state.ends[heap], self.state.blocks[start] = start + size, size
        return start

    def usable(self, block: int) -> int:
        if block and block not in self.state.blocks:
            raise FaultError(block)
        return self.state.blocks.get(block, 0)

    def free(self, block: int) -> None:
        self.memory.fill(block, 0, self.usable(block))  # what a freed block holds is no part of a call's result
        self.state.blocks.pop(block, None)

    def random(self, address: int, size: int) -> None:
        if size:
            self.memory.find(address, size, WRITE)
        self.state.draws += 1
        self.memory.write(address, hashlib.shake_128(b"draw %d" % self.state.draws).digest(size))

    def call(self, number: int, *arguments: int) -> int:
        """A system call. An error is negative."""
        first, second, third, fourth = arguments[:4]
        self.state.system_calls += 1
        if self.log is not None:
            self.log.append((number, *arguments))
        if number == calls.MPROTECT:
            self.memory.protect(first, second, third)
        if number in _SUCCEED:
            return 0
        if number == calls.MMAP and fourth & (_MAP_ANONYMOUS | _MAP_FIXED) == _MAP_ANONYMOUS:
            if self.for_added_code and first:
                return self._map_at(first, second)
            heap = ADDED_HEAP if self.for_added_code else HEAP
            start = self.allocate(align_up(second, PAGE), PAGE, heap)
            return start or -errno.ENOMEM
        if number == calls.MADVISE:
            if third & 0xFFFF_FFFF == _MADV_DONTNEED:
                self.memory.fill(first, 0, align_up(second, PAGE))
            return 0
        if number == calls.SIGPROCMASK:
            return self._mask_signals(first & 0xFFFF_FFFF, second, third)
        if number == GETRANDOM:
            self.random(first, second)
            return second
        if number in (calls.GETPID, _GETTID):
            return PROCESS_ID
        if number in (OPEN, _OPENAT):
            return -errno.ENOENT
        if (number, first) == (_PRCTL, _PR_GET_SECCOMP):
            return 0
        if number == calls.PKEY_ALLOC:
            return 1
        if number == calls.WRITE and first & 0xFFFF_FFFF == _STANDARD_ERROR:
            return third
        if number == calls.KILL:
            raise AbortedError
        raise UnmodelledError(f"makes system call {number}, which is not modelled")

    def _map_at(self, start: int, size: int) -> int:
        """A private stack. It may be there from an earlier run."""
        if (start, size) not in self._placed:
            self._placed[start, size] = self.memory.map(start, size)
        self._placed[start, size].reset(b"")
        self.state.last_mapping = range(start, start + size)
        return start

    def _mask_signals(self, how: int, new: int, old: int) -> int:
        before = self.state.blocked_signals
        if new:
            mask = self.memory.word(new)
            changed = {_SIG_BLOCK: before | mask, _SIG_UNBLOCK: before & ~mask, _SIG_SETMASK: mask}
            if how not in changed:
                return -errno.EINVAL
            self.state.blocked_signals = changed[how]
        if old:
            self.memory.set_word(old, before)
        return 0
