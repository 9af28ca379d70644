"""zeroize-rewrite audit LIB -- COMMAND..."""

import argparse
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from zeroize_rewrite._audit.limits import DEFAULT_WINDOW, LONGEST_SECRET
from zeroize_rewrite._audit.report import Audit, AuditEntry, Sighting
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._inputs.options import Options
from zeroize_rewrite._inputs.secrets import read_hex_secret

from .terminal import ExitCode, Parser, progress_display, show

_ROWS_SHOWN, _NAMES_SHOWN, _REGISTERS_SHOWN, _NAME_COLUMN = 40, 5, 4, 48
_EPILOG = """exit codes: 0 clean; 1 residue, or a call that could not be observed in full;
2 bad usage or input, or the command failed or never called the library"""


class _CommandParser(Parser):
    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        """argparse would also drop a `--` that belongs to the command."""
        cut = args.index("--")
        return super().parse_args(args[:cut], argparse.Namespace(command=args[cut + 1 :]))


def parser() -> Parser:
    parser = _CommandParser(
        prog="zeroize-rewrite audit",
        usage="%(prog)s LIB [options] -- COMMAND...",
        description="Run a program on an instrumented copy of a library, and see what each call leaves behind.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(command=[])
    parser.add_argument("library", metavar="LIB", help="stock or hardened; a path, or a name to look up")
    for flag, name, value, text in (
        ("--secret", "secrets", "HEX", "also say where this was left; @FILE reads the digits from a file"),
        ("--report", "reports", "FILE", "a .json or .html report"),
        ("--entry", "entries", "NAME", "one more entry point of a stock library, by symbol or 0x address"),
        ("--header", "headers", "FILE", "read prototypes from this C or C++ header"),
        ("-I", "include_dirs", "DIR", "where the headers' includes are"),
        ("-D", "defines", "MACRO", "define a macro for the headers"),
        ("--policy", "policies", "FILE.toml", "results, per function"),
    ):
        parser.add_argument(flag, dest=name, action="append", default=[], metavar=value, help=text)
    parser.add_argument("--returns", choices=["scalar"], help="your word that every result is an integer or a pointer")
    parser.add_argument(
        "--window", type=int, default=DEFAULT_WINDOW, metavar="BYTES", help="stack to watch (default: %(default)s)"
    )
    return parser


def run(arguments: argparse.Namespace) -> int:
    from zeroize_rewrite._audit.run import run_audit
    from zeroize_rewrite._inputs.locate import locate
    from zeroize_rewrite._inputs.outputs import check_writable, write_all
    from zeroize_rewrite._report.documents import check_report_name, render

    if not arguments.command:
        raise InputError("no command to run; put it after --, as in `zeroize-rewrite audit LIB -- your-program`")
    secrets = [read_hex_secret(text, number, LONGEST_SECRET) for number, text in enumerate(arguments.secrets, 1)]
    known = ("entries", "headers", "include_dirs", "defines", "policies", "returns")
    options = Options(**{name: getattr(arguments, name) for name in known})
    reports, library = [*map(Path, arguments.reports)], locate(arguments.library)
    for path in reports:
        check_report_name(path)
    check_writable(reports, [library, *map(Path, [*options.policies, *options.headers])])
    with progress_display(runs_a_program=True) as progress:
        result = run_audit(library, arguments.command, options, secrets, arguments.window, progress)
    write_all({path: render(result, path) for path in reports})
    if result.verdict != "not called":
        show(*_summary(result))
    if status := result.exit_status:
        how = (
            f"exited with status {status}" if status > 0 else f"ended on signal {-status} ({signal.strsignal(-status)})"
        )
        raise InputError(f"{result.program} {how}, so the audit is not complete")
    if result.verdict == "not called":
        raise InputError("; ".join([f"{result.program} never called {result.library.path}", *result.notes]))
    return ExitCode.CLEAN if result.verdict == "clean" else ExitCode.GAPS


def _summary(result: Audit) -> Iterator[str]:
    called = [entry for entry in result.entries if entry.calls]
    called.sort(key=lambda entry: (entry.verdict == "clean", not entry.secrets, -entry.stack_bytes, -entry.depth))
    calls, kind = sum(entry.calls for entry in called), "hardened" if result.hardened else "stock"
    yield f"{result.library.path} ({kind}): {calls:,} calls to {len(called)} of {len(result.entries)} entry points"
    yield from _table(called[:_ROWS_SHOWN])
    if len(called) > _ROWS_SHOWN:
        yield f"  and {len(called) - _ROWS_SHOWN} more; --report has them all"
    for entry in called:
        yield from (f"secret {seen.secret}: {entry.name} left {_place(seen)}" for seen in entry.secrets)
        yield from (f"not observed: {entry.name}, {n:,} of its calls: {why}" for why, n in entry.unobserved.items())
    seen = {sighting.secret for entry in called for sighting in entry.secrets}
    yield from (f"secret {number}: not seen" for number in range(1, result.secrets + 1) if number not in seen)
    if unsettled := [
        f"{entry.name} ({' '.join(entry.possible_results)})" for entry in called if entry.possible_results
    ]:
        yield f"not judged, as they may hold results: {_some(unsettled, _NAMES_SHOWN)}"
        yield "  settle them with --header FILE, --returns scalar, or `returns` in a --policy"
    if never := [e for e in result.entries if not e.calls and not e.nested_calls]:
        never.sort(key=lambda entry: (entry.kind, entry.name.startswith("_"), entry.name))
        yield f"never called: {_some([entry.name for entry in never], _NAMES_SHOWN)}"
    yield from (f"note: {text}" for text in result.notes)
    dirty = [entry for entry in called if entry.dirty_calls]
    yield {
        "residue": f"residue: {sum(e.dirty_calls for e in dirty):,} calls to {len(dirty)} entry points left something",
        "incomplete": "incomplete: no residue was seen, but not every call was observed to its end",
        "clean": f"clean: no call left anything on the stack or in the {'judged ' * bool(unsettled)}registers"
        f" ({result.registers_seen})",
    }[result.verdict]


def _table(entries: list[AuditEntry]) -> Iterator[str]:
    width = min(max(len("entry point"), *(len(entry.name) for entry in entries)), _NAME_COLUMN)
    yield f"  {'entry point':{width}} {'calls':>8} {'depth':>7} {'bound':>7} {'stack left':>10}  registers left"
    for entry in entries:
        bound = "-" if entry.bound is None else f"{entry.bound:,}"
        figures = f"{entry.calls:8,} {entry.depth:7,} {bound:>7} {entry.stack_bytes:10,}"
        yield f"  {entry.name:{width}} {figures}  {_some(entry.registers, _REGISTERS_SHOWN) or '-'}"


def _place(seen: Sighting) -> str:
    amount = "all of it, in one piece," if seen.whole else f"{seen.words} of its {seen.of_words} words"
    places = [f"on the stack, down to {seen.depth:,} bytes"] if seen.depth else []
    places += [f"in {', '.join(seen.registers)}"] * bool(seen.registers)
    return f"{amount} {' and '.join(places)}"


def _some(names: list[str], most: int) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)
