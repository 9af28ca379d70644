"""Finds pieces of many patterns in one pass.

Any 15 bytes of memory include an aligned 8-byte word. So only aligned words are looked up, in a table of every 8-byte
window of every pattern; such a word is an anchor. A match is then grown from its anchor in both directions. The
third of a key is shorter than that, and has a table of its own, with anchors of two or three bytes.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .forms import ANCHOR_VARIETY, CHARACTER_SIZES, UTF_32, Pattern

MOST_COPIES = 1000  # of one pattern in one process; more would add time and tell nothing new
_BLOCK = 1 << 20  # enough to make up for the cost of each numpy call, and still within the cache
_WIDE, _NARROW = 8, 4
_DOUBLE = 16  # for UTF-32, of which one word has only two characters
_ALWAYS_ANCHORED = 2 * _WIDE - 1
_THIRD_ANCHOR = 3  # bytes at most
_GROWTH = 4  # each table of a growing set is at least this many times the size of the next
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

    @property
    def is_part(self) -> bool:
        return self.end - self.start < len(self.pattern.data)


class _Sieve:
    """Tells which aligned words of a block are windows of the patterns."""

    def __init__(self, patterns: Sequence[Pattern], width: int) -> None:
        self.patterns, self._width, self._step = patterns, width, min(width, _WIDE)
        lengths = np.array([len(pattern.data) for pattern in patterns])
        self._starts = np.cumsum(lengths) - lengths
        joined = np.frombuffer(b"".join(pattern.data for pattern in patterns) + bytes(width - 1), np.uint8)
        is_anchor = variety([joined[at : len(joined) - width + 1 + at] for at in range(width)]) >= ANCHOR_VARIETY
        for overhang in range(1, width):
            is_anchor[self._starts + lengths - overhang] = False
        windows = self._windows(joined.data, 1)
        positions = np.flatnonzero(is_anchor).astype(np.int32)
        positions = positions[np.argsort(windows[positions], kind="stable")]
        words, owners = windows[positions], np.repeat(np.arange(len(patterns), dtype=np.int32), lengths)[positions]
        # Each repeat of a window within a pattern would be tried for each repeat in memory.
        is_kept = np.ones(len(words), bool)
        is_kept[_REPEATS:] = (words[_REPEATS:] != words[:-_REPEATS]) | (owners[_REPEATS:] != owners[:-_REPEATS])
        self._positions, self._words = positions[is_kept], words[is_kept]

        covered = np.zeros((len(patterns), self._step), bool)
        covered[owners[is_kept], self._positions % self._step] = True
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
        words = self._windows(block, self._step)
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
                np.column_stack((places * self._step, owners, positions - self._starts[owners]))[~closed[owners]]
            )
            first += 1
        anchors = np.concatenate(rows)
        yield from anchors[anchors[:, 0].argsort(kind="stable")].tolist()

    def _windows(self, data: bytes | memoryview, step: int) -> NDArray[Any]:
        """Each window as one number. Of a double word that is a hash, and growing the match sorts out the rest."""
        count = max(0, (len(data) - self._width) // step + 1)
        words: NDArray[Any] = np.ndarray(count, f"<u{self._step}", data, strides=(step,))
        if self._width == _DOUBLE and count:
            words = words + np.ndarray(count, "<u8", data, _WIDE, (step,)) * _MULTIPLIERS[1]
        return words

    def _slots(self, words: NDArray[Any], multiplier: np.uint64) -> NDArray[np.int64]:
        hashes: NDArray[np.uint64] = np.multiply(words, multiplier, dtype=np.uint64)
        hashes >>= self._shift
        return hashes.view(np.int64)


def variety(columns: Sequence[NDArray[np.uint8]]) -> NDArray[np.uint8]:
    """For each row, how many different bytes other than zero it has."""
    count = np.zeros(len(columns[0]), np.uint8)
    for index, column in enumerate(columns):
        is_new = column != 0
        for earlier in columns[:index]:
            is_new &= column != earlier
        count += is_new
    return count


class _ThirdsSieve:
    """Finds the thirds of patterns at any address. It looks at a few bytes in every `step`, which no third can miss."""

    def __init__(self, thirds: Sequence[tuple[Pattern, range]], step: int) -> None:
        self.patterns, self._step = [pattern for pattern, _ in thirds], step
        self._offsets = np.array([third.start for _, third in thirds])
        pieces = [pattern.data[third.start : third.stop] for pattern, third in thirds]
        self._heads = np.array([int.from_bytes(piece[:_WIDE], "little") for piece in pieces], np.uint64)
        self._head_masks = np.array([(1 << 8 * len(piece[:_WIDE])) - 1 for piece in pieces], np.uint64)
        width = min(_THIRD_ANCHOR, min(map(len, pieces)) - step + 1)
        # A row is a third, and how far into it the anchor lies.
        anchors = np.array([int.from_bytes(p[at : at + width], "little") for p in pieces for at in range(step)])
        self._mask = (1 << min(8 * width, len(anchors).bit_length() + 2 * _SPARE_BITS)) - 1
        self._rows = np.argsort(anchors & self._mask)
        self._slots, self._firsts, self._counts = np.unique(
            anchors[self._rows] & self._mask, return_index=True, return_counts=True
        )
        self._filter = np.zeros(self._mask + 1, bool)
        self._filter[self._slots] = True
        self._ranks = np.zeros(self._mask + 1, np.min_scalar_type(len(self._slots)))
        self._ranks[self._slots] = np.arange(len(self._slots))

    def anchors(self, block: bytes, closed: NDArray[np.bool_]) -> Iterator[tuple[int, int, int]]:
        """As for `_Sieve`. The block must go on for two words past the last third that it is to find."""
        if len(block) < _WIDE:
            return
        words = np.frombuffer(block, f"<i{self._step}", len(block) // self._step)
        slots = np.bitwise_and(words, self._mask, dtype=np.intp)
        places = np.flatnonzero(self._filter.take(slots))
        ranks = self._ranks[slots[places]]
        at_any_address: NDArray[np.uint64] = np.ndarray(len(block) - _WIDE + 1, "<u8", block, strides=(1,))
        rows, counts = self._firsts[ranks], self._counts[ranks]
        found: list[tuple[int, int, int]] = []
        while len(places):
            thirds, depths = np.divmod(self._rows[rows], self._step)
            starts = (places * self._step - depths).clip(0, len(at_any_address) - 1)
            is_there = (at_any_address[starts] & self._head_masks[thirds] == self._heads[thirds]) & ~closed[thirds]
            thirds = thirds[is_there]
            found += zip(starts[is_there].tolist(), thirds.tolist(), self._offsets[thirds].tolist(), strict=True)
            more = counts > 1
            places, rows, counts = places[more], rows[more] + 1, counts[more] - 1
        yield from sorted(found)


class _Tables:
    """The sieves for some patterns."""

    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self.patterns = patterns
        self.third_sizes = Counter(len(third) for pattern in patterns for third in pattern.thirds)
        self.unanchored: list[Pattern] = []  # looked for whole, one at a time
        by_width, by_step = defaultdict(list), defaultdict(list)
        for pattern in patterns:
            widths = (_DOUBLE,) if pattern.form == UTF_32 else (_WIDE, _NARROW)
            if width := next((width for width in widths if len(pattern.data) >= width + min(width, _WIDE) - 1), None):
                by_width[width].append(pattern)
            else:
                self.unanchored.append(pattern)
            for third in pattern.thirds:
                if len(third) < _ALWAYS_ANCHORED:
                    by_step[_WIDE if len(third) >= _WIDE + _THIRD_ANCHOR - 1 else _NARROW].append((pattern, third))
        sieves = [_Sieve(group, width) for width, group in by_width.items()]
        self.unanchored += [pattern for sieve in sieves for pattern in sieve.too_plain]
        self.sieves: list[_Sieve | _ThirdsSieve] = [*sieves, *(_ThirdsSieve(g, step) for step, g in by_step.items())]


class Matcher:
    def __init__(self) -> None:
        self.tables: list[_Tables] = []

    def add(self, patterns: Sequence[Pattern]) -> None:
        """Small tables are merged into larger ones, so that a set that keeps growing is not rebuilt each time."""
        if patterns:
            while self.tables and len(self.tables[-1].patterns) < _GROWTH * len(patterns):
                patterns = [*self.tables.pop().patterns, *patterns]
            self.tables.append(_Tables(patterns))

    def thirds_up_to(self, size: int) -> int:
        return sum(count for each in self.tables for length, count in each.third_sizes.items() if length <= size)

    def hits_in(self, data: bytes) -> list[Hit]:
        scan = Scan(self)
        data += bytes(-len(data) % _WIDE)
        scan.cover(lambda address, size: data[address : address + size], 0, len(data))
        return scan.hits()


class Scan:
    """The hits in one address space."""

    def __init__(self, matcher: Matcher) -> None:
        self._sieves = [
            (sieve, np.zeros(len(sieve.patterns), bool)) for each in matcher.tables for sieve in each.sieves
        ]
        self._unanchored = [pattern for each in matcher.tables for pattern in each.unanchored]
        self._hits: dict[Pattern, set[Hit]] = {}
        self._passed: dict[Pattern, range] = {}  # the later anchors of the last match

    def cover(self, read: ReadBytes, start: int, end: int, advance: Callable[[int], None] = lambda size: None) -> None:
        """Searches a range that starts on a word. A match does not grow past its ends."""
        for at in range(start, end, _BLOCK):
            size = min(_BLOCK, end - at)
            block = read(at, min(size + _DOUBLE, end - at)).ljust(size + _DOUBLE, b"\0")
            for sieve, closed in self._sieves:
                for place, index, offset in sieve.anchors(block, closed):
                    pattern = sieve.patterns[index]
                    if place < size and not closed[index] and at + place not in self._passed.get(pattern, ()):
                        if not self._is_full(pattern):
                            self._grow(pattern, at + place, offset, read, range(start, end))
                        closed[index] = self._is_full(pattern)
            for pattern in self._unanchored:
                beyond = min(len(pattern.data) - 1, end - at - size)
                self._find_whole(pattern, block[:size] + read(at + size, beyond), at)
            advance(size)

    def capped(self) -> list[Pattern]:
        return [pattern for pattern in self._hits if self._is_full(pattern)]

    def hits(self) -> list[Hit]:
        """By secret and address. A copy that matches several forms counts once, as the longest."""
        everything = [hit for hits in self._hits.values() for hit in hits]
        kept: list[Hit] = []
        for hit in sorted(
            everything, key=lambda hit: (hit.pattern.secret, hit.start, -hit.end, -hit.size, hit.is_part)
        ):
            last = kept[-1] if kept and kept[-1].pattern.secret == hit.pattern.secret else None
            if last and _is_shifted_text(last, hit):
                kept[-1] = max(last, hit, key=lambda each: each.size)
            elif last is None or hit.end > last.end:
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
            self._hits.setdefault(pattern, set()).add(hit)

    def _find_whole(self, pattern: Pattern, block: bytes, address: int) -> None:
        place = 0
        while not self._is_full(pattern) and (place := block.find(pattern.data, place)) >= 0:
            hit = Hit(pattern, address + place, address + place + len(pattern.data), 0, len(pattern.source))
            self._hits.setdefault(pattern, set()).add(hit)
            place += len(pattern.data)


def _is_shifted_text(one: Hit, other: Hit) -> bool:
    """Latin letters in the other byte order are the same bytes, less than a character further on."""
    form = one.pattern.form
    return form == other.pattern.form and other.start - one.start < CHARACTER_SIZES.get(form, 0)


def _common_prefix(one: bytes, other: bytes) -> int:
    difference = int.from_bytes(one) ^ int.from_bytes(other)
    return len(one) - (difference.bit_length() + 7) // 8
