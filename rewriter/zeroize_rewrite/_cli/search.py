"""zeroize-rewrite search (--pid PID | --core FILE | -- COMMAND...)"""

import argparse
import contextlib
import os
import re
import shutil
import signal
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from zeroize_rewrite._inputs.secrets import LONGEST_SOUGHT, read_hex_secret
from zeroize_rewrite._search.report import Caller, Search, SecretFind

from .terminal import ExitCode, Parser, progress_display, show

_PLACES_SHOWN, _SECRETS_SHOWN, _NAMES_SHOWN, _GAPS_SHOWN, _NOTES_SHOWN, _WIDEST = 4, 3, 3, 3, 4, 120
_ARGUMENTS_FIELD = 48  # of /proc/self/stat, counted from 1: where the arguments start, and then where they end
_EPILOG = """exit codes: 0 nothing found; 1 a secret was found;
2 bad usage or input, or nothing was found but memory could not be read or the command failed"""
_EXIT_CODES = {"nothing found": ExitCode.CLEAN, "found": ExitCode.GAPS, "incomplete": ExitCode.BAD_INPUT}


class _SearchParser(Parser):
    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        """argparse would also drop a `--` that belongs to the command."""
        cut = args.index("--")
        return super().parse_args(args[:cut], argparse.Namespace(command=args[cut + 1 :] or None))

    def error(self, message: str) -> NoReturn:
        """argparse quotes what it cannot place, and that may be a secret."""
        if message.startswith("unrecognized arguments"):
            message = "some arguments are not understood; put a command after --, and a secret with spaces in quotes"
        super().error(re.sub(r"(?<=value): .*|(?<=explicit argument) .*|=\S*", "", message))


def parser() -> Parser:
    parser = _SearchParser(
        prog="zeroize-rewrite search",
        usage="%(prog)s SECRETS [options] (--pid PID | --core FILE | -- COMMAND...)",
        description="Look for secrets in all the memory and registers of a process, as an evaluator would.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.set_defaults(command=None)
    secrets = parser.add_argument_group("what to look for (each may be repeated)")
    for flag, name, value, text in (
        ("--secret", "secrets", "HEX", "a value in hexadecimal; @FILE reads the digits from a file"),
        ("--secret-file", "secret_files", "FILE", "a value as raw bytes, or a line of text"),
        ("--key", "keys", "FILE", "a private key in PEM, DER or OpenSSH form"),
        ("--keylog", "keylogs", "FILE", "an SSLKEYLOGFILE, read at the time of the search"),
    ):
        secrets.add_argument(flag, dest=name, action="append", default=[], metavar=value, help=text)
    where = parser.add_argument_group("where to look (a command is searched as it exits, and so is each child)")
    where.add_argument("--pid", type=int, help="a running process, which is paused meanwhile")
    where.add_argument("--core", metavar="FILE", help="a core file from the kernel or from gcore")
    where.add_argument("--after", type=float, metavar="SECONDS", help="search the command after this time, then end it")
    where.add_argument(
        "--no-origins", dest="origins", action="store_false", help="do not record who allocates and frees in a command"
    )
    parser.add_argument(
        "--report", dest="reports", action="append", default=[], metavar="FILE", help="a .json or .html report"
    )
    return parser


def run(arguments: argparse.Namespace) -> int:
    _hide_own_arguments(arguments.secrets)
    from zeroize_rewrite._inputs.outputs import check_writable, write_all
    from zeroize_rewrite._report.documents import check_report_name, render
    from zeroize_rewrite._search.run import SearchRequest, run_search

    secrets = [read_hex_secret(text, number, LONGEST_SOUGHT) for number, text in enumerate(arguments.secrets, 1)]
    given = ("pid", "core", "command", "secret_files", "keys", "keylogs", "after", "origins")
    request = SearchRequest(secrets=secrets, **{name: getattr(arguments, name) for name in given})
    reports = [*map(Path, arguments.reports)]
    for path in reports:
        check_report_name(path)
    inputs = [text[1:] for text in arguments.secrets if text.startswith("@")]
    check_writable(
        reports, map(Path, [*inputs, *request.secret_files, *request.keys, *request.keylogs, request.core or ""])
    )
    with progress_display(runs_a_program=request.command is not None) as progress:
        if request.command is not None:  # a child may be searched while its parent is using the terminal
            progress = replace(progress, advance=lambda done, total: None)
        result = run_search(request, progress)
    write_all({path: render(result, path) for path in reports})
    show(*_summary(result))
    return _EXIT_CODES[result.verdict]


def _hide_own_arguments(secrets: list[str]) -> None:
    """A process that lists the others, as ps does, would read the secrets from /proc into its own memory."""
    fields = ["pid", "name", *Path("/proc/self/stat").read_text(errors="replace").rpartition(")")[2].split()]
    start, end = map(int, fields[_ARGUMENTS_FIELD - 1 :][:2])
    with contextlib.suppress(OSError), open("/proc/self/mem", "r+b", buffering=0) as memory:
        words = os.pread(memory.fileno(), end - start, start)
        for secret in (os.fsencode(text) for text in secrets if not text.startswith("@")):
            words = words.replace(secret + b"\0", b"*" * len(secret) + b"\0")
        os.pwrite(memory.fileno(), words, start)


def _summary(result: Search) -> Iterator[str]:
    width = min(shutil.get_terminal_size((_WIDEST, 0)).columns, _WIDEST)
    yield _verdict(result)
    groups: dict[tuple[str, ...], list[SecretFind]] = {}
    for find in result.finds:
        groups.setdefault(_heading(result, find), []).append(find)
    ranked = sorted(groups.items(), key=lambda group: -sum(find.size for find in group[1]))
    for (place, *origin), finds in ranked[:_PLACES_SHOWN]:
        yield f"  in {place}" + (f" ({_some(f.register for f in finds if f.register)})" if finds[0].register else "")
        yield from (f"    {line}" for line in (*_secrets_among(finds), *origin))
    if rest := ranked[_PLACES_SHOWN:]:
        yield f"  and in {len(rest)} more: {_some(heading[0] for heading, _ in rest)}; --report has them all"
    remedies: dict[str, list[str]] = {}
    for _, finds in ranked[:_PLACES_SHOWN]:
        remedies.setdefault(finds[0].remedy, []).append(finds[0].place)
    for remedy, places in remedies.items():
        yield from textwrap.wrap(f"what to do ({_some(places)}): {remedy}", width, subsequent_indent="  ")
    reasons: dict[str, int] = {}
    for gap in result.unsearched:
        reasons[gap.reason] = reasons.get(gap.reason, 0) + (gap.size or 0)
    gaps = [f"not searched{f' ({size:,} bytes)' if size else ''}: {reason}" for reason, size in reasons.items()]
    for lines, most in ((gaps, _GAPS_SHOWN), ([f"note: {note}" for note in result.notes], _NOTES_SHOWN)):
        yield from lines[:most]
        if len(lines) > most:
            yield f"  and {len(lines) - most:,} more; --report has them all"
    threads, size = sum(p.threads for p in result.processes), sum(p.bytes_searched for p in result.processes)
    processes = _counted(len(result.processes), "process", "processes")
    yield f"searched {size / 1e6:,.1f} MB in {processes}, and the registers of {_counted(threads, 'thread', 'threads')}"


def _verdict(result: Search) -> str:
    total, found = len(result.secrets), sum(1 for secret in result.secrets if secret.finds)
    failure = ""
    if status := result.exit_status:
        failure = (
            f"exited with status {status}" if status > 0 else f"ended on signal {-status} ({signal.strsignal(-status)})"
        )
    if result.verdict == "found":
        which = "the secret is" if total == 1 else f"{found:,} of {total:,} secrets {'is' if found == 1 else 'are'}"
        ending = f", which {failure}" if failure else ""
        return f"found: {which} still in {result.target}{ending} ({_counted(len(result.finds), 'copy', 'copies')})"
    if result.verdict == "nothing found":
        which = "the secret" if total == 1 else f"the {total:,} secrets"
        return f"nothing found: no piece of {which} is in {result.target}"
    if failure:
        return f"incomplete: nothing was found, but {result.target} {failure} and may not have used the secrets"
    return f"incomplete: nothing was found, but not all of {result.target} could be searched"


def _heading(result: Search, find: SecretFind) -> tuple[str, ...]:
    """The place, and then the lines on its block's origin."""
    place = f"registers of thread {find.thread}" if find.register else find.where
    if len(result.processes) > 1:
        program = next(process.program for process in result.processes if process.pid == find.pid)
        place += f", in {os.path.basename(program)} ({find.pid})"
    if find.origin is None:
        return (place,)
    freed = [] if find.origin.freed_by is None else [f"freed by {_callers(find.origin.freed_by)}"]
    return place, "; ".join([f"allocated by {_callers(find.origin.allocated_by)}", *freed])


def _secrets_among(finds: list[SecretFind]) -> Iterator[str]:
    by_secret: dict[str, list[SecretFind]] = {}
    for find in sorted(finds, key=lambda find: (not find.whole, -find.size)):
        by_secret.setdefault(find.secret, []).append(find)
    names = list(by_secret)
    listed = names if len(names) <= _SECRETS_SHOWN else names[: _SECRETS_SHOWN - 1]
    for name in listed:
        best, *others = by_secret[name]
        more = f", and {_counted(len(others), 'more copy', 'more copies')}" if others else ""
        yield f"{name}: {'whole' if best.whole else f'{best.size} bytes'}, {best.form}{more}"
    if len(listed) < len(names):
        yield f"and {len(names) - len(listed):,} more secrets"


def _callers(stack: list[Caller]) -> str:
    """Innermost first. Functions with no name or an internal one say little, so they give way to the others."""
    names = [caller.function for caller in stack if caller.function and not caller.function.startswith("_")]
    if not names:
        names = [c.function or f"{os.path.basename(c.file or 'code')}+{c.address:#x}" for c in stack[:1]]
    return " < ".join(list(dict.fromkeys(names))[:_NAMES_SHOWN]) or "an unknown caller"


def _some(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join([*distinct[:_NAMES_SHOWN], "..."] if len(distinct) > _NAMES_SHOWN else distinct)


def _counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"
