"""zeroize-rewrite audit LIB... -- COMMAND..."""

import argparse
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from zeroize_rewrite._console.options import (
    HEADER_FLAGS,
    add_repeatable,
    add_report,
    add_returns,
    read_options,
    report_paths,
)
from zeroize_rewrite._console.shorten import some_lines
from zeroize_rewrite._console.terminal import CommandParser, ExitCode, Parser, progress_display, show
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._reports.audit import Audit
from zeroize_rewrite._reports.documents import render
from zeroize_rewrite._reports.text import how_it_failed
from zeroize_rewrite._system.secrets import read_hex_secret

from .limits import DEFAULT_WINDOW, LONGEST_SECRET
from .summary import audit_summary

_NOTES_SHOWN = 3
_EPILOG = """exit codes: 0 clean; 1 residue, or a call that could not be observed in full;
2 bad usage or input, or the command failed or never called a library"""


def parser() -> Parser:
    parser = CommandParser(
        prog="zeroize-rewrite audit",
        usage="%(prog)s LIB... [options] -- COMMAND...",
        description="Run a program on instrumented copies of libraries, and see what each call leaves behind.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(command=[])
    parser.add_argument(
        "libraries", nargs="+", metavar="LIB", help="a stock or hardened library, or a hardened program"
    )
    parser.add_argument(
        "--secret",
        dest="secrets",
        action="append",
        default=[],
        metavar="HEX",
        help="also say where this was left; @FILE reads the digits from a file",
    )
    add_report(parser)
    known = parser.add_argument_group("what is known about the library")
    add_returns(known)
    add_repeatable(known, *HEADER_FLAGS)
    add_repeatable(known, "--policy", help="results, per function")
    add_repeatable(known, "--entry", help="one more entry point of a stock library, by symbol or 0x address")
    how = parser.add_argument_group("how to watch")
    how.add_argument(
        "--window", type=int, default=DEFAULT_WINDOW, metavar="BYTES", help="stack to watch (default: %(default)s)"
    )
    how.add_argument(
        "--no-trace",
        dest="trace",
        action="store_false",
        help="for a command that cannot run under ptrace; it sees only listed entry points, and never says clean",
    )
    return parser


def run(arguments: argparse.Namespace) -> int:
    from zeroize_rewrite._system.locate import locate
    from zeroize_rewrite._system.outputs import check_writable, write_all

    from .run import audit_together

    if not arguments.command:
        raise InputError("no command to run; put it after --, as in `zeroize-rewrite audit LIB -- your-program`")
    secrets = [read_hex_secret(text, number, LONGEST_SECRET) for number, text in enumerate(arguments.secrets, 1)]
    options, paths = read_options(arguments), report_paths(arguments.reports, arguments.libraries)
    libraries = [locate(library) for library in arguments.libraries]
    check_writable(chain(*paths), [*libraries, *map(Path, [*options.policies, *options.headers])])
    with progress_display(runs_a_program=True) as progress:
        audits = audit_together(
            libraries, arguments.command, options, secrets, arguments.window, arguments.trace, progress
        )
    write_all({path: render(audit, path) for audit, own in zip(audits, paths, strict=True) for path in own})
    if any(audit.verdict != "not called" for audit in audits):
        show(*audit_summary(audits))
    _check_complete(audits)
    return ExitCode.CLEAN if all(audit.verdict == "clean" for audit in audits) else ExitCode.GAPS


def _check_complete(audits: Sequence[Audit]) -> None:
    program, status = audits[0].program, audits[0].exit_status
    if status:
        raise InputError(f"{program} {how_it_failed(status)}, so the audit is not complete")
    if idle := [audit for audit in audits if audit.verdict == "not called"]:
        notes = dict.fromkeys(note for audit in idle for note in audit.notes)
        paths = ", ".join(audit.library.path for audit in idle)
        raise InputError("; ".join([f"{program} never called {paths}", *some_lines(list(notes), _NOTES_SHOWN)]))
