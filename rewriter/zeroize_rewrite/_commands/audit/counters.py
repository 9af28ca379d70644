"""The counters that the audited processes share: what they are told, and what they saw."""

import ctypes
import mmap
import os
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import msgspec
from zeroize_patches.specs import Clearing
from zeroize_patches.x86_64.audit import probes
from zeroize_patches.x86_64.audit.layout import (
    BLOCK,
    MAP_BLOCKS,
    REGISTERS,
    SNAPSHOT_BYTES,
    SPARE_PROBES,
    WORD,
    Find,
    Row,
    Secret,
    Tally,
)

from zeroize_rewrite._contract import surviving_bytes
from zeroize_rewrite._reports.audit import AuditEntry, Sighting, Span, Verdict

from .limits import words_of
from .watched import WatchedEntry, unlisted

FOREIGN = "it ran on a fibre's or a signal's stack, or on one whose end the C library does not tell"
TOO_DEEP = "it reached the end of the watched stack; try a larger --window"
NO_RETURN = "it did not return"
NOT_JUDGED = "a call cannot be measured at that address, and later entries at unlisted addresses were not looked for"
# This much is watched below a known bound, whatever the window, in case a signal comes or the bound is wrong.
_PAST_BOUND = 16384
_STATE_BITS = {"AVX-512": 0b1110_0110, "AVX": 0b110, "SSE2": 0}
_MFD_CLOEXEC = 1
_MASK_BYTES = SNAPSHOT_BYTES // 8


@contextmanager
def shared_memory(rows: int) -> Iterator[tuple[mmap.mmap, bytes]]:
    """Gives the memory and a path to it. It holds the secrets, so it is in no file system and ends with the run."""
    with open(_memory_file(), "r+b") as file:
        file.truncate(probes.tally_size(rows))
        with mmap.mmap(file.fileno(), 0) as memory:
            try:
                yield memory, f"/proc/{os.readlink('/proc/self')}/fd/{file.fileno()}".encode()
            finally:
                memory[Tally.SECRET_COUNT : Tally.ROWS] = bytes(Tally.ROWS - Tally.SECRET_COUNT)


def _memory_file() -> int:
    """Calls the C library, because conda's Python is built without os.memfd_create."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"zeroize-audit", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"cannot make shared memory: {os.strerror(ctypes.get_errno())}")
    return descriptor


def prepare(memory: mmap.mmap, watched: Sequence[WatchedEntry], secrets: Sequence[bytes], window: int) -> None:
    struct.pack_into("<Q", memory, Tally.SECRET_COUNT, len(secrets))
    for index, secret in enumerate(secrets):
        at, words = Tally.SECRETS + index * Secret.SIZE, words_of(secret)
        struct.pack_into("<Q", memory, at + Secret.LENGTH, len(secret))
        struct.pack_into("<Q", memory, at + Secret.WORD_COUNT, len(words))
        struct.pack_into(f"{WORD * len(words)}s", memory, at + Secret.WORDS, b"".join(words))
        struct.pack_into(f"{len(secret)}s", memory, at + Secret.BYTES, secret)
    for index, each in enumerate([*watched, *[unlisted("", 0)] * SPARE_PROBES]):
        at = probes.row_offset(index)
        struct.pack_into("<Q", memory, at + Row.WINDOW, window_of(each, window))
        memory[at + Row.JUDGED : at + Row.JUDGED + _MASK_BYTES] = _judged_bytes(each).to_bytes(_MASK_BYTES, "little")


def window_of(watched: WatchedEntry, least: int) -> int:
    return max(least, watched.bound + _PAST_BOUND) if watched.bound else least


def was_loaded(memory: mmap.mmap) -> bool:
    return bool(_count(memory, Tally.LOADS))


def registers_seen(memory: mmap.mmap) -> str:
    return next(name for name, bits in _STATE_BITS.items() if _count(memory, Tally.ENABLED_STATE) & bits == bits)


def read_entries(memory: mmap.mmap, watched: Sequence[WatchedEntry], secrets: Sequence[bytes]) -> list[AuditEntry]:
    """`watched` has what each row stands for, the spare ones that are in use included."""
    rows = (memory[at : at + Row.SIZE] for at in map(probes.row_offset, range(len(watched))))
    return [_entry(row, each, secrets) for row, each in zip(rows, watched, strict=True)]


def unjudged_entry(watched: WatchedEntry, times: int) -> AuditEntry:
    entry = _entry(bytes(Row.SIZE), watched, ())
    return msgspec.structs.replace(entry, verdict="incomplete", calls=times, unobserved={NOT_JUDGED: times})


def _mask(places: Iterable[int]) -> int:
    return sum(1 << at for at in places)


_MASKS = {name: _mask(places) for name, places in REGISTERS.items()}
_EVERY_BYTE = sum(_MASKS.values())


def _judged_bytes(watched: WatchedEntry) -> int:
    """A bit for each byte of a snapshot that can hold no result."""
    widths = surviving_bytes(Clearing(watched.results))
    return _EVERY_BYTE & ~_mask(at for name, width in widths.items() for at in REGISTERS[name][:width])


def _names(mask: int) -> list[str]:
    return [name for name, bits in _MASKS.items() if mask & bits]


def _count(data: bytes | mmap.mmap, at: int, size: int = 8) -> int:
    return int.from_bytes(data[at : at + size], "little")


def _entry(row: bytes, watched: WatchedEntry, secrets: Sequence[bytes]) -> AuditEntry:
    calls, dirty, foreign, depth = (_count(row, at) for at in (Row.CALLS, Row.DIRTY_CALLS, Row.FOREIGN, Row.DEPTH))
    gaps = {
        FOREIGN: foreign,
        TOO_DEEP: _count(row, Row.TOO_DEEP),
        NO_RETURN: calls - foreign - _count(row, Row.RETURNED),
    }
    unobserved = {reason: count for reason, count in gaps.items() if count > 0}
    left, judged = _count(row, Row.LEFT, _MASK_BYTES), _count(row, Row.JUDGED, _MASK_BYTES)
    return AuditEntry(
        name=watched.names[0],
        aliases=watched.names[1:],
        kind="export" if watched.is_export else "table",
        address=watched.address,
        wrapped=watched.wrapped,
        verdict=_verdict(calls, dirty, unobserved),
        calls=calls,
        dirty_calls=dirty,
        unobserved=unobserved,
        depth=depth,
        bound=watched.bound,
        stack_bytes=_count(row, Row.STACK_BYTES),
        residue=_spans(_count(row, Row.MAP, MAP_BLOCKS // 8), depth),
        registers=_names(left & judged),
        possible_results=[] if watched.results_are_known else _names(left & ~judged),
        secrets=list(_sightings(row, secrets)),
        nested_calls=_count(row, Row.NESTED),
    )


def _verdict(calls: int, dirty_calls: int, unobserved: dict[str, int]) -> Verdict:
    if dirty_calls:
        return "residue"
    if unobserved:
        return "incomplete"
    return "clean" if calls else "not called"


def _spans(blocks: int, depth: int) -> list[Span]:
    runs = re.finditer("1+", f"{blocks:b}"[::-1])
    return [Span(BLOCK * r.start(), depth if r.end() == MAP_BLOCKS else min(BLOCK * r.end(), depth)) for r in runs]


def _sightings(row: bytes, secrets: Sequence[bytes]) -> Iterator[Sighting]:
    for index, secret in enumerate(secrets):
        find = row[Row.FINDS + index * Find.SIZE :][: Find.SIZE]
        if words := _count(find, Find.WORDS):
            places = _count(find, Find.REGISTERS, Find.SIZE - Find.REGISTERS)
            yield Sighting(
                secret=index + 1,
                words=words,
                of_words=len(words_of(secret)),
                whole=bool(find[Find.WHOLE]),
                depth=_count(find, Find.DEPTH) or None,
                registers=_names(_mask(WORD * n for n in range(places.bit_length()) if places >> n & 1)),
            )
