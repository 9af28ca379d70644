"""What an audit prints: the verdict first, and one screen however many calls there were."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from zeroize_rewrite._console.shorten import IN_THE_REPORT, notes, readable, some_lines, some_names
from zeroize_rewrite._reports.audit import Audit, AuditEntry, Sighting
from zeroize_rewrite._reports.text import clipped, counted, some

_LIBRARIES_SHOWN, _ROWS_SHOWN, _REGISTERS_SHOWN, _NOTES_SHOWN, _SIGHTINGS_SHOWN = 4, 12, 4, 3, 8
_NAME_COLUMN = 48
_SCOPE = (
    "This judges only the calls: not the heap, the program's own buffers or other code.",
    "To look for a secret in the whole process, use `zeroize-rewrite search`.",
)


def audit_summary(audits: Sequence[Audit]) -> Iterator[str]:
    called = sorted((entry for audit in audits for entry in audit.entries if entry.calls), key=_worst_first)
    yield _verdict(audits, called)
    yield from _SCOPE
    libraries = sorted(audits, key=lambda audit: audit.verdict == "clean")
    yield from some_lines([_library(audit) for audit in libraries], _LIBRARIES_SHOWN)
    yield from _table(audits)
    yield from _secrets(audits[0].secrets, called)
    yield from _unobserved(called)
    if unsettled := [entry for entry in called if entry.possible_results]:
        registers = " ".join(dict.fromkeys(name for entry in unsettled for name in entry.possible_results))
        yield f"not judged, as {registers} may hold results: {some_names([entry.name for entry in unsettled])}"
        yield "  settle them with --header FILE, --returns scalar, or `returns` in a --policy"
    if never := [entry for audit in audits for entry in audit.entries if not entry.calls and not entry.nested_calls]:
        never.sort(key=lambda entry: (entry.kind, entry.name.startswith("_"), entry.name))
        yield f"never called: {some_names([entry.name for entry in never])}"
    yield from notes({audit.library.path: audit.notes for audit in audits}, _NOTES_SHOWN)


def _worst_first(entry: AuditEntry) -> tuple[bool, bool, int, int]:
    return entry.verdict == "clean", not entry.secrets, -entry.stack_bytes, -entry.depth


def _verdict(audits: Sequence[Audit], called: Sequence[AuditEntry]) -> str:
    if dirty := [entry for entry in called if entry.dirty_calls]:
        calls = counted(sum(entry.dirty_calls for entry in dirty), "call")
        return f"residue: {calls} to {counted(len(dirty), 'entry point')} left something"
    if audits[0].exit_status:
        return "incomplete: no residue was seen, but the command failed"
    if any(audit.verdict == "not called" for audit in audits):
        return "incomplete: no residue was seen, but a library was never called"
    if not all(audit.guarded for audit in audits):
        return "incomplete: no residue was seen, but only the listed entry points were watched"
    if any(audit.verdict == "incomplete" for audit in audits):
        return "incomplete: no residue was seen, but not every call was observed in full"
    registers = "judged registers" if any(entry.possible_results for entry in called) else "registers"
    return f"clean: no call left anything on the stack or in the {registers} ({audits[0].registers_seen})"


def _library(audit: Audit) -> str:
    calls = [entry.calls for entry in audit.entries if entry.calls]
    kind = "hardened" if audit.hardened else "stock"
    reach = f"{counted(sum(calls), 'call')} to {len(calls):,} of {len(audit.entries):,} entry points"
    return f"{audit.library.path} ({kind}): {reach}; {audit.verdict}"


def _table(audits: Sequence[Audit]) -> Iterator[str]:
    called = [(audit, entry) for audit in audits for entry in audit.entries if entry.calls]
    called.sort(key=lambda pair: _worst_first(pair[1]))
    rows = []
    for audit, entry in called[:_ROWS_SHOWN]:
        name = readable(entry.name)
        if len(audits) > 1:
            name = f"{Path(audit.library.path).name.partition('.so')[0]}: {name}"
        rows.append((clipped(name, _NAME_COLUMN), entry))
    width = max(len("entry point"), *(len(name) for name, _ in rows))
    yield f"  {'entry point':{width}} {'calls':>8} {'depth':>7} {'bound':>7} {'stack left':>10}  registers left"
    for name, entry in rows:
        bound = "-" if entry.bound is None else f"{entry.bound:,}"
        figures = f"{entry.calls:8,} {entry.depth:7,} {bound:>7} {entry.stack_bytes:10,}"
        yield f"  {name:{width}} {figures}  {some(entry.registers, _REGISTERS_SHOWN) or '-'}"
    if len(called) > _ROWS_SHOWN:
        yield f"  and {len(called) - _ROWS_SHOWN:,} more; {IN_THE_REPORT}"


def _secrets(count: int, called: Sequence[AuditEntry]) -> Iterator[str]:
    """The secrets share the lines, and each has at least one."""
    for number in range(1, count + 1):
        found = [(entry.name, seen) for entry in called for seen in entry.secrets if seen.secret == number]
        found.sort(key=lambda pair: (not pair[1].whole, -pair[1].words))
        lines = [f"secret {number}: {readable(name)} left {_place(seen)}" for name, seen in found]
        shown = lines[: max(1, _SIGHTINGS_SHOWN // count)] or [f"secret {number}: not seen"]
        if len(lines) > len(shown):
            shown[-1] += f"; {counted(len(lines) - len(shown), 'more entry point')} left some too"
        yield from shown


def _place(seen: Sighting) -> str:
    amount = "all of it, in one piece," if seen.whole else f"{seen.words} of its {seen.of_words} words"
    places = []
    if seen.depth:
        places.append(f"on the stack, down to {seen.depth:,} bytes")
    if seen.registers:
        places.append(f"in {some(seen.registers, _REGISTERS_SHOWN)}")
    return f"{amount} {' and '.join(places)}"


def _unobserved(called: Sequence[AuditEntry]) -> Iterator[str]:
    by_reason: defaultdict[str, list[AuditEntry]] = defaultdict(list)
    for entry in called:
        for reason in entry.unobserved:
            by_reason[reason].append(entry)
    for reason, entries in by_reason.items():
        calls = counted(sum(entry.unobserved[reason] for entry in entries), "call")
        yield f"not observed: {calls} to {some_names([entry.name for entry in entries])}: {reason}"
