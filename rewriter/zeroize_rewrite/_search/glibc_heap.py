"""Reads glibc's malloc records, without symbols, to tell a block in use from a freed one.

A heap is a chain of chunks. A chunk starts with two words, of which the second is its size and flags, and the block
that the program sees follows. A freed chunk is flagged so by the next one, unless it waits in a thread's cache or in
a fast bin: those are on linked lists, and otherwise look as if in use.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from zeroize_analysis.elf.structures import align_up
from zeroize_patches.x86_64.abi import PAGE

from zeroize_rewrite._system.process import MappedRange

from .snapshot import Snapshot

ARENA_HEAP = 64 << 20  # the size and alignment of each heap of a thread's arena
_HEADER, _SMALLEST_CHUNK = 16, 32
_PREVIOUS_IN_USE, _IS_MAPPED, _FLAGS = 1, 2, 7
_HEAP_INFO_SIZES = (32, 48)  # it grew in glibc 2.35
_FAST_BINS, _FAST_BIN_COUNT = 16, 10  # in struct malloc_state
# By the chunk size of a thread's cache, which changed in glibc 2.30, 2.42 and 2.43: the offset of its lists.
_CACHE_LISTS, _CACHE_BIN_COUNT = {0x250: 64, 0x290: 128, 0x300: 152, 0x310: 152}, 64
_LARGE_CACHE_BINS = {152: 12}  # by that offset: the lists that follow, each for a range of sizes
_CHUNKS_BEFORE_CACHE = 256  # since glibc 2.43 the first thread's cache is made when it is first needed
_THREAD_LOCALS = 64 << 10  # how far below a thread's descriptor libc's variables are looked for
_MAPPED_CHUNK_REACH = 64 << 20  # how far below an address the start of its own mapping is looked for
_WINDOW = 1 << 20


class _ArenaLayout(NamedTuple):
    """Offsets in struct malloc_state, and its size."""

    top: int
    following: int
    size: int


_WITH_FAST_BINS, _WITHOUT_FAST_BINS = _ArenaLayout(96, 2160, 2200), _ArenaLayout(8, 2072, 2112)  # from glibc 2.43


class HeapChunk(NamedTuple):
    start: int
    size: int
    is_free: bool


class GlibcHeaps:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._mapped_chunks: dict[int, list[HeapChunk]] = {}

    def chunks_at(self, addresses: Iterable[int]) -> dict[int, HeapChunk]:
        """The chunk of each address that is in a heap whose chain is whole. Each heap is walked once."""
        wanted = sorted(set(addresses))
        chunks: dict[int, HeapChunk] = {}
        for run in self._anonymous_runs():
            for mapping in run:
                for first, end, arena in self._possible_heaps(mapping, run[-1].end):
                    inside = wanted[bisect_left(wanted, first) : bisect_left(wanted, end)]
                    if inside and inside[0] not in chunks:
                        chunks |= self._walk(first, end, arena, inside)
        return chunks

    def end_of_cut_heap(self) -> int | None:
        """Where the main heap breaks off, if its last chunk is missing."""
        for run in self._anonymous_runs():
            start, end = run[0].start, run[-1].end
            if self._starts_main_heap(start):
                for stop in range(end, start, -_WINDOW):
                    sizes = self._words(max(start, stop - _WINDOW), stop)[:0:-2] - np.uint64(_PREVIOUS_IN_USE)
                    if np.any(sizes == end - stop + _HEADER * np.arange(1, len(sizes) + 1, dtype=np.uint64)):
                        return None
                return end
        return None

    def _starts_main_heap(self, chunk: int) -> bool:
        """The first thread's cache is among its first chunks."""
        for _ in range(_CHUNKS_BEFORE_CACHE):
            if (size := self._chunk_size(chunk)) in _CACHE_LISTS or size < _SMALLEST_CHUNK:
                return size in _CACHE_LISTS
            chunk += size
        return False

    def mapped_chunk(self, mapping: MappedRange, address: int) -> HeapChunk | None:
        """A large block has pages of its own, which the kernel may have merged with their neighbours."""
        lowest = max(mapping.start, address - _MAPPED_CHUNK_REACH)
        for window in range(address // _WINDOW, lowest // _WINDOW - 1, -1):
            for chunk in self._mapped_chunks_in(window):
                if mapping.start <= chunk.start <= address < chunk.start + chunk.size <= mapping.end:
                    return chunk
        return None

    def _mapped_chunks_in(self, window: int) -> list[HeapChunk]:
        if window not in self._mapped_chunks:
            pages = filter(self._snapshot.is_in_use, range(window * _WINDOW, (window + 1) * _WINDOW, PAGE))
            headers = {page: self._words(page, page + _HEADER).tolist() for page in pages}
            self._mapped_chunks[window] = [
                HeapChunk(page, size - _IS_MAPPED, is_free=False)
                for page, (before, size) in headers.items()
                if before == 0
                and size % PAGE in (_IS_MAPPED, PAGE - _HEADER + _IS_MAPPED)  # the latter from glibc 2.43
            ]
        return self._mapped_chunks[window]

    def _anonymous_runs(self) -> list[list[MappedRange]]:
        """mlock and madvise split a heap into several mappings."""
        runs: list[list[MappedRange]] = []
        for mapping in self._snapshot.mappings:
            if mapping.is_anonymous and "w" in mapping.access:
                if not runs or runs[-1][-1].end != mapping.start:
                    runs.append([])
                runs[-1].append(mapping)
        return runs

    def _possible_heaps(self, mapping: MappedRange, end: int) -> Iterator[tuple[int, int, int | None]]:
        """The first chunk, the end, and the arena unless it is the main one."""
        yield mapping.start, end, None
        for start in range(align_up(mapping.start, ARENA_HEAP), mapping.end, ARENA_HEAP):
            if self._snapshot.is_in_use(start):
                arena, size = self._snapshot.word(start), self._snapshot.word(start + 16)
                if arena % ARENA_HEAP in _HEAP_INFO_SIZES and 0 < size <= min(ARENA_HEAP, end - start):
                    first = start + arena % ARENA_HEAP
                    if arena == first:
                        first = align_up(first + self._layout(arena).size, _HEADER)
                    yield first, start + size, arena

    def _layout(self, arena: int) -> _ArenaLayout:
        """Where one has the address of the last chunk, the other has a flag."""
        return _WITHOUT_FAST_BINS if self._snapshot.word(arena + _WITHOUT_FAST_BINS.top) > PAGE else _WITH_FAST_BINS

    def _walk(self, at: int, end: int, arena: int | None, addresses: list[int]) -> dict[int, HeapChunk]:
        if not self._snapshot.is_in_use(at) or not self._snapshot.word(at + 8) & _PREVIOUS_IN_USE:
            return {}
        owners, last = {}, at
        for address in addresses:
            # A block in use also has the first word of the next chunk.
            last, at = self._follow(last, at, max(address - 7, last + 1), end)
            owners[address] = last, at - last
        last, at = self._follow(last, at, end, end)
        is_fenced = arena is not None and 0 < end - at <= 2 * _HEADER  # a full heap of an arena ends so
        if at != end and not is_fenced:
            return {}
        listed = self._cached | self._in_fast_bins(arena or self._main_arena(last))
        return {
            address: HeapChunk(
                start,
                size,
                start + size == end or start in listed or not self._snapshot.word(start + size + 8) & _PREVIOUS_IN_USE,
            )
            for address, (start, size) in owners.items()
        }

    def _follow(self, last: int, at: int, goal: int, end: int) -> tuple[int, int]:
        """Steps from the chunk `at` to the first at or past `goal`, or to a broken one. Also gives the one before."""
        while at < min(goal, end):
            # Among large chunks, reading ahead would only touch pages that hold no header.
            ahead = _HEADER if at - last > PAGE else min(_WINDOW, align_up(min(goal, end) - at, _HEADER))
            steps = (self._words(at, at + ahead)[1::2] // np.uint64(_HEADER)).data
            index, count, step = 0, len(steps), 0
            while index < count and (step := steps[index]) >= _SMALLEST_CHUNK // _HEADER:
                index += step
            if index < count:
                return last, at + _HEADER * index
            last, at = at + _HEADER * (index - step), at + _HEADER * index
        return last, at

    def _main_arena(self, top: int) -> int | None:
        """It is among libc's variables, points to the last chunk, and is on a ring of arenas.

        Only its fast bins are wanted, so an arena without any is not looked for.
        """
        for mapping in self._snapshot.mappings:
            if mapping.is_file and "w" in mapping.access and mapping.end - mapping.start <= _WINDOW:
                for index in np.flatnonzero(self._words(mapping.start, mapping.end) == top).tolist():
                    arena: int = mapping.start + 8 * index - _WITH_FAST_BINS.top
                    following = self._snapshot.word(arena + _WITH_FAST_BINS.following)
                    if following == arena or following % ARENA_HEAP in _HEAP_INFO_SIZES:
                        return arena
        return None

    def _in_fast_bins(self, arena: int | None) -> set[int]:
        if arena is None or self._layout(arena) is _WITHOUT_FAST_BINS:
            return set()
        return self._listed(arena + _FAST_BINS, _FAST_BIN_COUNT, link_offset=0)

    @cached_property
    def _cached(self) -> set[int]:
        """The chunks in every thread's cache. A thread-local variable points to the cache, which is a chunk too."""
        chunks: set[int] = set()
        for thread in self._snapshot.threads:
            descriptor = thread.value("fs_base")
            if mapping := self._snapshot.mapping_at(descriptor):
                variables = self._words(max(mapping.start, descriptor - _THREAD_LOCALS), descriptor)
                for cache in set(variables[(variables % _HEADER == 0) & (variables > PAGE)].tolist()):
                    if lists := _CACHE_LISTS.get(self._chunk_size(cache - _HEADER)):
                        chunks |= self._listed(
                            cache + lists, _CACHE_BIN_COUNT + _LARGE_CACHE_BINS.get(lists, 0), _HEADER
                        )
        return chunks

    def _listed(self, heads: int, count: int, link_offset: int) -> set[int]:
        """The chunks on an array of lists, one for each size. Links point `link_offset` bytes into a chunk."""
        chunks = set()
        for index, head in enumerate(self._words(heads, heads + 8 * count).tolist()):
            size, choices = _SMALLEST_CHUNK + _HEADER * index, [head - link_offset]
            sizes = range(size, size + 1) if index < _CACHE_BIN_COUNT else range(size, ARENA_HEAP)
            while chunk := next((c for c in choices if c not in chunks and self._chunk_size(c) in sizes), None):
                chunks.add(chunk)
                link = self._snapshot.word(chunk + _HEADER)
                # Since glibc 2.32 a link is masked with its own address.
                choices = [(link ^ (chunk + _HEADER) >> 12) - link_offset, link - link_offset]
        return chunks

    def _chunk_size(self, chunk: int) -> int:
        if chunk % _HEADER or not self._snapshot.is_in_use(chunk):
            return 0
        return self._snapshot.word(chunk + 8) & ~_FLAGS

    def _words(self, start: int, end: int) -> NDArray[np.uint64]:
        return np.frombuffer(self._snapshot.read(start, (end - start) // 8 * 8), "<u8")
