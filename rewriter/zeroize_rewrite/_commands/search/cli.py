"""zeroize-rewrite search (--pid PID | --core FILE | -- COMMAND...)"""

import argparse
import contextlib
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from zeroize_rewrite._console.options import add_report
from zeroize_rewrite._console.terminal import CommandParser, ExitCode, Parser, progress_display, show
from zeroize_rewrite._reports.documents import check_report_name, render
from zeroize_rewrite._system.secrets import MAX_SECRET_BYTES, read_hex_secret

from .summary import search_summary

_ARGUMENTS_FIELD = 48  # of /proc/self/stat, counted from 1: where the arguments start, and then where they end
_EPILOG = """exit codes: 0 nothing found; 1 a secret was found;
2 bad usage or input, or nothing was found but memory could not be read or the command failed"""
_EXIT_CODES = {"nothing found": ExitCode.CLEAN, "found": ExitCode.GAPS, "incomplete": ExitCode.BAD_INPUT}


class _SearchParser(CommandParser):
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
        ("--secret-file", "secret_files", "FILE", "a value as raw bytes, or as text: a password, hex or base64"),
        ("--key", "keys", "FILE", "a private key in PEM, DER, PKCS#12, OpenSSH or JWK form"),
        ("--keylog", "keylogs", "FILE", "an SSLKEYLOGFILE, read at the time of the search"),
    ):
        secrets.add_argument(flag, dest=name, action="append", default=[], metavar=value, help=text)
    where = parser.add_argument_group("where to look, unless a command follows --")
    where.add_argument("--pid", type=int, help="a running process, which is paused meanwhile")
    where.add_argument("--children", action="store_true", help="with --pid: also all its descendants")
    where.add_argument("--core", metavar="FILE", help="a core file from the kernel or from gcore, or a raw dump")
    command = parser.add_argument_group("with a command (it is searched as it exits, and so is each child)")
    command.add_argument(
        "--after", type=float, metavar="SECONDS", help="search the command after this time, then end it"
    )
    command.add_argument(
        "--no-origins", dest="origins", action="store_false", help="do not record who allocates and frees"
    )
    add_report(parser)
    return parser


def run(arguments: argparse.Namespace) -> int:
    _hide_own_arguments(arguments.secrets)
    from zeroize_rewrite._search.run import SearchRequest, run_search
    from zeroize_rewrite._system.outputs import check_writable, write_all

    secrets = [read_hex_secret(text, number, MAX_SECRET_BYTES) for number, text in enumerate(arguments.secrets, 1)]
    given = ("pid", "core", "secret_files", "keys", "keylogs", "after", "origins", "children")
    request = SearchRequest(
        command=arguments.command or None, secrets=secrets, **{name: getattr(arguments, name) for name in given}
    )
    reports = arguments.reports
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
    show(*search_summary(result))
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
