"""Puts the entries that the guard saw into the report, beside those that the probes saw."""

import mmap
from collections.abc import Iterator, Sequence

import msgspec
from zeroize_analysis.elf.structures import FUNC, NOTYPE

from zeroize_rewrite._reports.audit import AuditEntry
from zeroize_rewrite._reports.text import some

from . import counters
from .interception import Interceptions
from .tracer import CommandRun
from .watched import WatchedEntry, WatchedLibrary, unlisted

_PLACES_NAMED = 8
UNTRACED = "the command was not traced, so an entry into the code at any but a listed entry point would not be seen"
PARTIAL = "only a part of the file is hardened, so only calls through the trampolines of that part could be seen"
THREADS = (
    "it was loaded in a process with threads; while one had a call open, another could have entered unseen "
    "at an unlisted place that has no unwind entry or symbol, or that the library had run itself"
)


def all_entries(
    library: WatchedLibrary, memory: mmap.mmap, seen: Interceptions, secrets: Sequence[bytes]
) -> list[AuditEntry]:
    rows = [*library.watched, *(_place(library, address) for address in seen.spares)]
    entries = [
        msgspec.structs.replace(entry, unlisted=row.target in seen.judged)
        for row, entry in zip(rows, counters.read_entries(memory, rows, secrets), strict=True)
    ]
    for address, times in sorted(seen.unjudged.items()):
        entry = counters.unjudged_entry(_place(library, address), times)
        entries.append(msgspec.structs.replace(entry, unlisted=address not in library.unwatchable))
    return entries


def guard_notes(
    library: WatchedLibrary, entries: Sequence[AuditEntry], seen: Interceptions, run: CommandRun
) -> Iterator[str]:
    if places := [f"{entry.name} at {entry.address:#x}" for entry in entries if entry.unlisted]:
        yield (
            f"entered by a way that the analysis did not find: {some(places, _PLACES_NAMED)}; "
            "hardening does not cover such a call"
        )
    if library.boundary_test is not None:
        yield PARTIAL
    elif not run.was_traced:
        yield UNTRACED
    if seen.had_threads:
        yield THREADS


def _place(library: WatchedLibrary, address: int) -> WatchedEntry:
    return unlisted(library.unwatchable.get(address) or _name(library, address), address)


def _name(library: WatchedLibrary, address: int) -> str:
    if wrapped := next((each for each in library.watched if each.address == address != each.target), None):
        return f"{wrapped.names[0]} (past its trampoline)"
    image = library.image
    symbols = [s for s in (*image.symbols, *image.local_symbols) if s.defined and s.name and s.type in (FUNC, NOTYPE)]
    around = [symbol for symbol in symbols if 0 <= address - symbol.value < max(symbol.size, 1)]
    if not around:
        return f"sub_{address:x}"
    nearest = max(around, key=lambda symbol: symbol.value)
    return nearest.name if nearest.value == address else f"{nearest.name}+{address - nearest.value:#x}"
