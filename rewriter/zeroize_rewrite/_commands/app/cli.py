"""zeroize-rewrite app FILE... -o DIR"""

import argparse
import shlex
from collections.abc import Iterator
from pathlib import Path

from zeroize_rewrite._console.options import add_app_options, add_options, read_options
from zeroize_rewrite._console.shorten import some_lines
from zeroize_rewrite._console.summary import real_code
from zeroize_rewrite._console.terminal import ExitCode, Parser, progress_display, show
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._reports.app import RECORD, AppRecord
from zeroize_rewrite._reports.limits import further_limits, limits_line, with_limits
from zeroize_rewrite._reports.text import counted

_COPIES_SHOWN, _GAPS_SHOWN, _NOTES_SHOWN = 8, 4, 2
_EPILOG = """Options about one library, such as --policy or --skip, apply to those named as a FILE or with --add.

exit codes: 0 written; 1 written, but with gaps; 2 bad usage or input"""


def parser() -> Parser:
    parser = Parser(
        prog="zeroize-rewrite app",
        usage="%(prog)s [FILE...] [--pid PID] -o DIR [OPTION...]",
        description="Harden all the crypto of a program, and write DIR/run, which starts it with those copies\n"
        "and wipes all the memory that it frees.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("files", nargs="*", metavar="FILE", help="a program, a module that it opens, or a library")
    parser.add_argument("--pid", type=int, help="also take the program and libraries of this running process")
    add_app_options(parser)
    add_options(parser)
    return parser


def run(arguments: argparse.Namespace) -> int:
    if not arguments.files and arguments.pid is None:
        raise InputError("name a program, or give --pid; see `zeroize-rewrite app --help`")
    if not all([arguments.output, *arguments.files, *arguments.add, *arguments.drop]):
        raise InputError("a file's or folder's name is empty; see `zeroize-rewrite app --help`")
    options = read_options(arguments)
    from zeroize_rewrite._app.build import AppRequest, build_app

    request = AppRequest(
        files=arguments.files,
        folder=Path(arguments.output),
        pid=arguments.pid,
        adds=arguments.add,
        drops=arguments.drop,
        options=options,
        uses_cache=not arguments.no_cache,
    )
    with progress_display() as progress:
        record = build_app(request, progress)
    show(*_summary(record, request.folder))
    return ExitCode.GAPS if record.gaps else ExitCode.CLEAN


def _summary(record: AppRecord, folder: Path) -> Iterator[str]:
    programs = sum(each.is_program for each in record.copies)
    libraries = len(record.copies) - programs
    parts = [counted(programs, "program")] if programs else []
    if libraries or not programs:
        parts.append("1 library" if libraries == 1 else f"{libraries} libraries")
    hardened = " and ".join(parts)
    if record.gaps:
        yield f"Hardened {hardened}, with {counted(len(record.gaps), 'gap')} (exit 1): a secret may still be left."
        yield from limits_line(record.limits)
    else:
        yield with_limits(f"Hardened {hardened}, and freed memory is wiped in the whole process", record.limits)
        yield from further_limits(record.limits)
    rest = f"{folder / RECORD} lists them all"
    copies = [f"  {Path(each.stock).name} has {each.reason}" for each in record.copies]
    yield from some_lines(copies, _COPIES_SHOWN, rest)
    yield from real_code([each.real_code for each in record.copies])
    yield from some_lines([f"gap: {text}" for text in record.gaps], _GAPS_SHOWN, rest)
    yield from some_lines([f"note: {text}" for text in record.notes], _NOTES_SHOWN, rest)
    launcher = shlex.quote(f"{folder}/run")
    yield f"start it with: {launcher} COMMAND...   (for a service, see {folder / 'systemd.conf'})"
    yield f"check it with: zeroize-rewrite search --secret @FILE -- {launcher} COMMAND..."
