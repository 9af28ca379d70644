"""Finds pieces of many patterns in one pass.

Any 15 bytes of memory include an aligned 8-byte word. So only aligned words are looked up, in a table of every 8-byte
window of every pattern; such a word is an anchor. A match is then grown from its anchor in both directions.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .forms import ANCHOR_VARIETY, Pattern

MOST_COPIES = 1000  # of one pattern in one process; more would add time and tell nothing new
_BLOCK = 1 << 20  # enough to make up for the cost of each numpy call, and still within the cache
_WIDE, _NARROW = 8, 4
_REPEATS = 4  # of one window that a pattern keeps; a word spread across a vector has three
_MULTIPLIERS = (np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93))  # odd, with well-mixed bits
_SPARE_BITS, _MOST_BITS = 4, 26  # a filter passes at most one word in 16, until it has grown to 64 MiB

ReadBytes = Callable[[int, int], bytes]


class Hit(NamedTuple):
    pattern: Pattern
    start: int
    end: int
    offset: int  # of `start` in the pattern
    size: int  # bytes given away


class _Sieve:
    """Tells which aligned words of a block are windows of the patterns."""

    def __init__(self, patterns: Sequence[Pattern], width: int) -> None:
        self.patterns, self.width = patterns, width
        lengths = np.array([len(pattern.data) for pattern in patterns])
        self._starts = np.cumsum(lengths) - lengths
        joined = np.frombuffer(b"".join(pattern.data for pattern in patterns) + bytes(width - 1), np.uint8)
        is_anchor = _variety(joined, width) >= ANCHOR_VARIETY
        for overhang in range(1, width):
            is_anchor[self._starts + lengths - overhang] = False
        windows: NDArray[Any] = np.ndarray(len(is_anchor), f"<u{width}", joined, strides=(1,))
        positions = np.flatnonzero(is_anchor).astype(np.int32)
        positions = positions[np.argsort(windows[positions], kind="stable")]
        words, owners = windows[positions], np.repeat(np.arange(len(patterns), dtype=np.int32), lengths)[positions]
        # Each repeat of a window within a pattern would be tried for each repeat in memory.
        is_kept = np.ones(len(words), bool)
        is_kept[_REPEATS:] = (words[_REPEATS:] != words[:-_REPEATS]) | (owners[_REPEATS:] != owners[:-_REPEATS])
        self._positions, self._words = positions[is_kept], words[is_kept]

        covered = np.zeros((len(patterns), width), bool)
        covered[owners[is_kept], self._positions % width] = True
        covered[owners[~is_kept]] = False
        # Even a whole copy of one of these might show no anchor, or be grown from the wrong one.
        self.too_plain = [patterns[index] for index in np.flatnonzero(~covered.all(axis=1)).tolist()]

        bits = min(len(positions).bit_length() + _SPARE_BITS, _MOST_BITS)
        self._shift = np.uint64(64 - bits)
        self._filters = [np.zeros(1 << bits, bool) for _ in _MULTIPLIERS]
        for passes, multiplier in zip(self._filters, _MULTIPLIERS, strict=True):
            passes[self._slots(self._words, multiplier)] = True

    def anchors(self, block: bytes, closed: NDArray[np.bool_]) -> Iterator[tuple[int, int, int]]:
        """In order: the offset in the block, the index of a pattern that is not `closed`, and the offset in that."""
        words = np.frombuffer(block, self._words.dtype, len(block) // self.width)
        places = np.flatnonzero(self._filters[0].take(self._slots(words, _MULTIPLIERS[0])))
        places = places[self._filters[1].take(self._slots(words[places], _MULTIPLIERS[1]))]
        if not len(places):
            return
        first, rows = np.searchsorted(self._words, words[places]), []
        # Several patterns may share a window: step through the equal ones together.
        while len(places):
            equal = (first < len(self._words)) & (self._words.take(first, mode="clip") == words[places])
            places, first = places[equal], first[equal]
            positions = self._positions[first]
            owners = np.searchsorted(self._starts, positions, "right") - 1
            rows.append(
                np.column_stack((places * self.width, owners, positions - self._starts[owners]))[~closed[owners]]
            )
            first += 1
        anchors = np.concatenate(rows)
        yield from anchors[anchors[:, 0].argsort(kind="stable")].tolist()

    def _slots(self, words: NDArray[Any], multiplier: np.uint64) -> NDArray[np.int64]:
        hashes: NDArray[np.uint64] = np.multiply(words, multiplier, dtype=np.uint64)
        hashes >>= self._shift
        return hashes.view(np.int64)


def _variety(joined: NDArray[np.uint8], width: int) -> NDArray[np.uint8]:
    """For each window, how many different bytes other than zero it has."""
    columns = [joined[column : len(joined) - width + 1 + column] for column in range(width)]
    variety = np.zeros(len(columns[0]), np.uint8)
    for index, column in enumerate(columns):
        is_new = column != 0
        for earlier in columns[:index]:
            is_new &= column != earlier
        variety += is_new
    return variety


class Matcher:
    def __init__(self, patterns: Sequence[Pattern]) -> None:
        by_width: dict[int, list[Pattern]] = {}
        self.unanchored: list[Pattern] = []  # looked for whole, one at a time
        for pattern in patterns:
            if width := next((width for width in (_WIDE, _NARROW) if len(pattern.data) >= 2 * width - 1), None):
                by_width.setdefault(width, []).append(pattern)
            else:
                self.unanchored.append(pattern)
        self.sieves = [_Sieve(group, width) for width, group in by_width.items()]
        self.unanchored += [pattern for sieve in self.sieves for pattern in sieve.too_plain]

    def hits_in(self, data: bytes) -> list[Hit]:
        scan = Scan(self)
        data += bytes(-len(data) % _WIDE)
        scan.cover(lambda address, size: data[address : address + size], 0, len(data))
        return scan.hits()


class Scan:
    """The hits in one address space."""

    def __init__(self, matcher: Matcher) -> None:
        self._matcher = matcher
        self._closed = [np.zeros(len(sieve.patterns), bool) for sieve in matcher.sieves]
        self._hits: dict[Pattern, list[Hit]] = {}
        self._passed: dict[Pattern, range] = {}  # the later anchors of the last match

    def cover(self, read: ReadBytes, start: int, end: int, advance: Callable[[int], None] = lambda size: None) -> None:
        """Searches a range that starts on a word. A match does not grow past its ends."""
        for at in range(start, end, _BLOCK):
            block = read(at, min(_BLOCK, end - at))
            for sieve, closed in zip(self._matcher.sieves, self._closed, strict=True):
                for place, index, offset in sieve.anchors(block, closed):
                    pattern = sieve.patterns[index]
                    if not closed[index] and at + place not in self._passed.get(pattern, ()):
                        self._grow(pattern, at + place, offset, read, range(start, end))
                        closed[index] = self._is_full(pattern)
            for pattern in self._matcher.unanchored:
                beyond = min(len(pattern.data) - 1, end - at - len(block))
                self._find_whole(pattern, block + read(at + len(block), beyond), at)
            advance(len(block))

    def capped(self) -> list[Pattern]:
        return [pattern for pattern in self._hits if self._is_full(pattern)]

    def hits(self) -> list[Hit]:
        """By secret and address. A copy that matches several forms counts once, as the longest."""
        everything = [hit for hits in self._hits.values() for hit in hits]
        kept: list[Hit] = []
        for hit in sorted(everything, key=lambda hit: (hit.pattern.secret, hit.start, -hit.end)):
            if not kept or kept[-1].pattern.secret != hit.pattern.secret or hit.end > kept[-1].end:
                kept.append(hit)
        return kept

    def _is_full(self, pattern: Pattern) -> bool:
        return len(self._hits.get(pattern, ())) >= MOST_COPIES

    def _grow(self, pattern: Pattern, address: int, offset: int, read: ReadBytes, bounds: range) -> None:
        before = min(offset, address - bounds.start)
        after = min(len(pattern.data) - offset, bounds.stop - address)
        there = read(address - before, before + after)
        before = _common_prefix(there[:before][::-1], pattern.data[offset - before : offset][::-1])
        after = _common_prefix(there[-after:], pattern.data[offset : offset + after])
        # The same word may be at other offsets of the pattern too, and those are still tried.
        self._passed[pattern] = range(address + 1, address + after - _WIDE + 1)
        if size := pattern.bytes_revealed(offset - before, offset + after):
            hit = Hit(pattern, address - before, address + after, offset - before, size)
            self._hits.setdefault(pattern, []).append(hit)

    def _find_whole(self, pattern: Pattern, block: bytes, address: int) -> None:
        place = 0
        while not self._is_full(pattern) and (place := block.find(pattern.data, place)) >= 0:
            hit = Hit(pattern, address + place, address + place + len(pattern.data), 0, len(pattern.source))
            self._hits.setdefault(pattern, []).append(hit)
            place += len(pattern.data)


def _common_prefix(one: bytes, other: bytes) -> int:
    difference = int.from_bytes(one) ^ int.from_bytes(other)
    return len(one) - (difference.bit_length() + 7) // 8
