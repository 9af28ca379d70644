"""zeroize-rewrite LIB"""

import argparse
import gc
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from itertools import chain
from pathlib import Path

from zeroize_rewrite._commands.packages.cli import add_package_options, are_packages, run_on_packages
from zeroize_rewrite._console.options import add_options, add_report, read_options, report_paths
from zeroize_rewrite._console.shorten import some_lines
from zeroize_rewrite._console.summary import failures, summary
from zeroize_rewrite._console.terminal import ExitCode, Parser, progress_display, show
from zeroize_rewrite._reports.documents import render
from zeroize_rewrite._reports.model import Report
from zeroize_rewrite._reports.text import some

_FILES_SHOWN, _WAYS_SHOWN = 3, 3
_ABOUT_APP = (
    "`zeroize-rewrite app` makes a program load its copies whatever its RPATH or dlopen say, and wipes its heap"
)
_EPILOG = """other commands:
  search -- COMMAND...         look for your secrets in a process or a core file
  app FILE... -o DIR           harden a program with all its crypto, and wipe its heap
  status PATH                  check that what `app` or --in-place made is current
  restore PATH                 undo --in-place
  verify STOCK HARDENED        check a hardened library again, in an emulator
  audit LIB... -- COMMAND...   run your program and see what each call leaves behind
  evidence REPORT... -o FILE   join the reports into one pack for an evaluator
  explain LIB SYMBOL           why an entry point has its grade
  demo                         a key on the dead stack, before and after

exit codes: 0 written; 1 written, but with gaps; 2 bad usage or input; 3 verification failed"""


def parser() -> Parser:
    parser = Parser(
        prog="zeroize-rewrite",
        description="Copy a library or program, so that its entry points clear the registers and stack they used.\n"
        "Given a package, a folder or a container image, do so for each file in it that holds crypto.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "libraries", nargs="+", metavar="LIB", help="a library or a package; a name is looked up as the linker would"
    )
    parser.add_argument("-o", "--output", metavar="OUT", help="a file or a folder (default: hardened/)")
    add_report(parser)
    parser.add_argument("--dry-run", action="store_true", help="do everything but write the library")
    parser.add_argument(
        "--strict", action="store_true", help="exit 1 for an allowance, a kept register or a weakened setting too"
    )
    parser.add_argument("--version", action="version", version=version("zeroize-rewrite"))
    add_options(parser)
    add_package_options(parser)
    return parser


def run(arguments: argparse.Namespace) -> int:
    options, paths = read_options(arguments), report_paths(arguments.reports, arguments.libraries)
    if are_packages(arguments):
        return run_on_packages(arguments, options, paths)
    from zeroize_rewrite._core.pipeline import prepare
    from zeroize_rewrite._system.outputs import write_all
    from zeroize_rewrite._system.root import needs_in

    if len(arguments.libraries) == 1:
        gc.disable()  # no later library needs the memory
    every_path, processes = list(chain(*paths)), len(os.sched_getaffinity(0))
    with progress_display() as progress:
        outcomes = prepare(
            arguments.libraries,
            arguments.output,
            options,
            arguments.dry_run,
            progress,
            every_path,
            processes,
            needs_in(arguments.root),
        )
    reports = [outcome.report for outcome in outcomes]
    hardened = {outcome.output: outcome.hardened.data for outcome in outcomes if not arguments.dry_run}
    documents = {path: render(report, path) for report, own in zip(reports, paths, strict=True) for path in own}
    write_all(hardened | documents, executable=hardened)
    show(*summary(reports, arguments.strict), *_closing(reports, hardened))
    return ExitCode.GAPS if failures(reports, arguments.strict) else ExitCode.CLEAN


def _closing(reports: Sequence[Report], hardened: Mapping[Path, bytes]) -> Iterator[str]:
    from zeroize_analysis.elf.image import Image

    from .advice import how_to_load

    outputs = some([report.output.path for report in reports], _FILES_SHOWN)
    if not hardened:
        yield f"dry run: did not write {outputs}"
        return
    yield f"wrote {outputs}"
    files_by_way: defaultdict[str, list[str]] = defaultdict(list)
    images = {output: Image(data) for output, data in hardened.items()}
    for report, (output, image) in zip(reports, images.items(), strict=True):
        for way in how_to_load(Path(report.input.path), output, image):
            files_by_way[way].append(output.name)
    lines = [f"to use {some(files, _FILES_SHOWN)}: {way}" for way, files in files_by_way.items()]
    yield from some_lines(lines, _WAYS_SHOWN, "docs/command-line.md has each kind of file")
    if not all(image.is_program for image in images.values()):
        yield _ABOUT_APP
