"""zeroize-rewrite LIB"""

import argparse
import os
import shlex
from collections import Counter
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import get_args

from zeroize_rewrite._report.documents import check_report_name, render
from zeroize_rewrite._report.model import Grade, Report

from .options import add_options, read_options
from .terminal import ExitCode, Parser, progress_display, show

_DEEPEST_SHOWN = 3
_EPILOG = """other commands:
  verify STOCK HARDENED      check a hardened library again, in an emulator
  audit LIB -- COMMAND...    run your program and see what the library leaves behind
  explain LIB SYMBOL         why an entry point has its grade
  demo                       a key on the dead stack, before and after

exit codes: 0 written; 1 written, but with gaps; 2 bad usage or input; 3 verification failed"""


def parser() -> Parser:
    parser = Parser(
        prog="zeroize-rewrite",
        description="Write a copy of a shared library whose entry points clear the registers and the stack they used.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("libraries", nargs="+", metavar="LIB", help="a path, or a name to look up as the linker would")
    parser.add_argument("-o", "--output", metavar="OUT", help="a file or a folder (default: hardened/)")
    parser.add_argument(
        "--report", type=Path, action="append", default=[], metavar="FILE", help="a .json or .html report"
    )
    parser.add_argument("--dry-run", action="store_true", help="do everything but write the library")
    parser.add_argument("--strict", action="store_true", help="exit 1 for an allowance or a kept register too")
    parser.add_argument("--version", action="version", version=version("zeroize-rewrite"))
    add_options(parser)
    return parser


def run(arguments: argparse.Namespace) -> int:
    options = read_options(arguments)
    for path in arguments.report:
        check_report_name(path)
    from zeroize_rewrite._inputs.outputs import write_all
    from zeroize_rewrite._pipeline import prepare

    libraries = arguments.libraries
    reports = [[_report_path(path, library, len(libraries)) for path in arguments.report] for library in libraries]
    every_report = [path for paths in reports for path in paths]
    processes = len(os.sched_getaffinity(0))
    with progress_display() as progress:
        outcomes = prepare(libraries, arguments.output, options, arguments.dry_run, progress, every_report, processes)
    hardened = {outcome.output: outcome.hardened.data for outcome in outcomes if not arguments.dry_run}
    documents = {
        path: render(outcome.report, path) for outcome, paths in zip(outcomes, reports, strict=True) for path in paths
    }
    write_all(hardened | documents, executable=hardened)
    for outcome in outcomes:
        show(*_summary(outcome.report))
    entries = [entry for outcome in outcomes for entry in outcome.report.entries]
    has_gap = any(
        e.grade == "uncovered" or e.not_isolated or (arguments.strict and (e.allowances or e.kept)) for e in entries
    )
    return ExitCode.GAPS if has_gap or (arguments.strict and outcomes[0].report.weakened) else ExitCode.CLEAN


def _report_path(path: Path, library: str, count: int) -> Path:
    return path if count == 1 else path.with_name(f"{path.stem}.{Path(library).name}{path.suffix}")


def _summary(report: Report) -> Iterator[str]:
    entries, grades = report.entries, Counter(entry.grade for entry in report.entries)
    tables = sum(entry.kind == "table" for entry in entries)
    profile = f", with the {report.settings.profile}" if report.settings.profile else ""
    kinds = f"{len(entries) - tables} exported, {tables} by pointer"
    yield f"{report.input.path}: {len(entries)} entry points ({kinds}){profile}"
    yield from (f"  {grade:10}{grades[grade]:6}" for grade in get_args(Grade) if grades[grade])
    deepest = sorted(
        (e for e in entries if e.bound and e.trampoline and e.kind == "export"), key=lambda e: -(e.bound or 0)
    )
    if deepest:
        yield "deepest: " + ", ".join(f"{entry.name} {entry.bound:,} B" for entry in deepest[:_DEEPEST_SHOWN])
    for entry in entries:
        if entry.grade == "uncovered":
            yield f"uncovered: {entry.name}: {entry.reason}; settle it with {entry.remedy}"
    yield from (f"not isolated: {entry.name}: {entry.not_isolated}" for entry in entries if entry.not_isolated)
    kept = [entry for entry in entries if entry.kept]
    for registers in sorted({tuple(entry.kept) for entry in kept}):
        names = ", ".join(entry.name for entry in kept if tuple(entry.kept) == registers)
        yield f"kept {' '.join(registers)}: {names}"
    if kept:
        yield f"{len(kept)} entry points keep registers that may hold a result; settle them with {kept[0].remedy}"
    yield from (f"weakened: {text}" for text in report.weakened)
    yield from (f"note: {text}" for text in report.notes)
    before, after = report.input.size, report.output.size
    yield f"size: {before:,} -> {after:,} bytes (+{100 * (after - before) / before:.0f}%)"
    if report.written:
        folder = shlex.quote(str(Path(report.output.path).absolute().parent))
        yield f"wrote {report.output.path}; use it with LD_LIBRARY_PATH={folder} your-program"
    else:
        yield f"dry run: {report.output.path} was not written"
