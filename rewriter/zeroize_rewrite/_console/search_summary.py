"""The result of a search on one screen, with the verdict first."""

import os
import shutil
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from zeroize_rewrite._reports.search import Caller, Search, SecretFind, SoughtSecret
from zeroize_rewrite._reports.text import counted, how_it_failed, some

from .shorten import IN_THE_REPORT, demangled, readable, some_lines

_PLACES_SHOWN, _SECRETS_SHOWN, _NAMES_SHOWN, _GAPS_SHOWN, _NOTES_SHOWN, _WIDEST = 3, 2, 3, 2, 2, 120
_LEARNED_SHOWN = 4
_LONGEST_CALLERS = 100  # more than any one readable name


def search_summary(result: Search) -> Iterator[str]:
    yield _verdict(result)
    yield from described_finds(result)
    yield from learned_keys(result.secrets)
    missed = Counter[str]()
    for gap in result.unsearched:
        missed[gap.reason] += gap.size or 0
    gaps = [f"not searched{f' ({size:,} bytes)' if size else ''}: {reason}" for reason, size in missed.items()]
    yield from some_lines(gaps, _GAPS_SHOWN)
    yield from some_lines([f"note: {note}" for note in result.notes], _NOTES_SHOWN)
    size = sum(process.bytes_searched for process in result.processes)
    threads = counted(sum(process.threads for process in result.processes), "thread")
    processes = counted(len(result.processes), "process", "processes")
    if _is_raw(result):
        yield f"searched {size / 1e6:,.1f} MB"
    else:
        yield f"searched {size / 1e6:,.1f} MB in {processes}, and the registers of {threads}"


def learned_keys(secrets: Sequence[SoughtSecret]) -> list[str]:
    """A line for the keys that one file gave to one function."""
    groups = defaultdict[str, list[SoughtSecret]](list)
    for secret in secrets:
        if secret.state:
            groups[secret.name.removesuffix(f", {secret.fingerprint}")].append(secret)
    lines = []
    for name, keys in groups.items():
        states = Counter(key.state for key in keys)
        counts = ", ".join(f"{count:,} {state}" for state, count in states.items())
        lines.append(f"learned: {name}: {counts}; {sum(bool(key.finds) for key in keys) or 'none'} found")
    return some_lines(lines, _LEARNED_SHOWN)


def _is_raw(result: Search) -> bool:
    return result.source == "core" and not result.processes[0].threads


def _verdict(result: Search) -> str:
    total, failure = len(result.secrets), how_it_failed(result.exit_status) if result.exit_status else ""
    if result.verdict == "found":
        found = sum(1 for secret in result.secrets if secret.finds)
        which = "the secret is" if total == 1 else f"{found:,} of {total:,} secrets {'is' if found == 1 else 'are'}"
        if result.unknown_keys and all(secret.fingerprint and not secret.state for secret in result.secrets):
            which = f"{counted(found, 'key')} {'is' if found == 1 else 'are'}"
        where = _programs(result, {find.pid for find in result.finds})
        pieces = "" if any(find.whole for find in result.finds) else " in pieces"
        ending = f"; the command {failure}" if failure else ""
        return f"found: {which} still in {where}{pieces}, at {counted(len(result.finds), 'place')}{ending}"
    if result.verdict == "nothing found":
        which = "the secret" if total == 1 else f"the {total:,} secrets"
        where = _programs(result, {process.pid for process in result.processes})
        if result.source == "core" and not _is_raw(result):
            where = f"what {result.target} holds of {where}"
        if not total:
            return f"nothing found: no AES schedule, ChaCha state or encoded private key is in {where}"
        in_use = sum(secret.state == "in use" for secret in result.secrets)
        held = f", but for the live copies of {counted(in_use, 'key')} in use" if in_use else ""
        return f"nothing found: no piece of {which} is in {where}{held}"
    if failure:
        return f"incomplete: nothing was found, but {result.target} {failure}, and may never have held a secret"
    return "incomplete: nothing was found, but not everything could be searched"


def _programs(result: Search, pids: set[int]) -> str:
    """Names the searched programs, since the command may be only a launcher. The command is searched last."""
    return _distinct(os.path.basename(process.program) for process in result.processes[::-1] if process.pid in pids)


def described_finds(result: Search) -> Iterator[str]:
    programs = {process.pid: os.path.basename(process.program) for process in result.processes}
    groups: dict[tuple[str, ...], list[SecretFind]] = defaultdict(list)
    for find in result.finds:
        place = f"the registers of thread {find.thread}" if find.register else demangled(find.where)
        if find.place == "dump":
            place += f", at offset {find.address:#x}"
        if len(programs) > 1:
            place += f", in {programs[find.pid]} (process {find.pid})"
        groups[place, *_origin(find)].append(find)
    ranked = sorted(groups.items(), key=lambda group: -sum(find.size for find in group[1]))
    remedies: dict[str, list[str]] = defaultdict(list)
    for (place, *origin), finds in ranked[:_PLACES_SHOWN]:
        registers = _distinct(find.register for find in finds if find.register)
        yield f"  in {place}: {registers}" if registers else f"  in {place}"
        yield from (f"    {line}" for line in (*_secrets_among(finds), *origin))
        remedies[finds[0].remedy].append(finds[0].place)
    if rest := [find for _, finds in ranked[_PLACES_SHOWN:] for find in finds]:
        yield f"  and {len(rest):,} more ({_distinct(find.place for find in rest)}); {IN_THE_REPORT}"
    width = min(shutil.get_terminal_size((_WIDEST, 0)).columns, _WIDEST)
    for remedy, places in remedies.items():
        text = f"what to do ({_distinct(places)}): {remedy}"
        yield from textwrap.wrap(text, width, subsequent_indent="  ", break_on_hyphens=False)


def _origin(find: SecretFind) -> Iterator[str]:
    if find.frames:
        yield f"{'in the frame' if find.place == 'live stack' else 'where there was a frame'} of {_frames(find.frames)}"
    if find.origin:
        yield f"allocated by {_callers(find.origin.allocated_by)}"
        if find.origin.freed_by is not None:
            yield f"freed by {_callers(find.origin.freed_by)}"


def _secrets_among(finds: list[SecretFind]) -> list[str]:
    """Describes the most complete copy of each secret."""
    best: dict[str, SecretFind] = {}
    for find in sorted(finds, key=lambda find: (not find.whole, -find.size)):
        best.setdefault(find.secret, find)
    lines = [
        f"{name}: {'whole' if find.whole else f'{find.size} bytes'}, {find.form}"
        + (f" ({find.chance})" if find.chance else "")
        for name, find in best.items()
    ]
    shown = lines[:_SECRETS_SHOWN]
    if len(lines) > len(shown):
        shown[-1] += f"; and {counted(len(lines) - len(shown), 'more secret')}"
    return shown


def _frames(stack: list[Caller]) -> str:
    """The frame's own function comes first, even if it has no name."""
    callers = [_callers(stack[1:])] if any(caller.function for caller in stack[1:]) else []
    return " < ".join([_callers(stack[:1]), *callers])


def _callers(stack: list[Caller]) -> str:
    """Lists the innermost caller first. Unnamed and internal functions say little, so the others are preferred."""
    names = [readable(caller.function) for caller in stack if caller.function]
    names = [name for name in names if not name.startswith("_")]
    if names := list(dict.fromkeys(names))[:_NAMES_SHOWN]:
        while len(" < ".join(names)) > _LONGEST_CALLERS:
            names.pop()
        return " < ".join(names)
    if not stack:
        return "an unknown caller"
    return readable(stack[0].function or f"{os.path.basename(stack[0].file or 'code')}+{stack[0].address:#x}")


def _distinct(names: Iterable[str]) -> str:
    return some(list(dict.fromkeys(names)), _NAMES_SHOWN)
