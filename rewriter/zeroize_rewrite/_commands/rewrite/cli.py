"""zeroize-rewrite LIB"""

import argparse
import gc
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

from zeroize_rewrite._console.shorten import some_lines
from zeroize_rewrite._console.summary import failures, summary
from zeroize_rewrite._console.terminal import ExitCode, progress_display, show
from zeroize_rewrite._core.options import Options
from zeroize_rewrite._reports.documents import render
from zeroize_rewrite._reports.model import Report
from zeroize_rewrite._reports.text import some

_FILES_SHOWN, _ADVICE_SHOWN = 3, 3
_ABOUT_APP = (
    "`zeroize-rewrite app` makes a program load its copies whatever its RPATH or dlopen say, and wipes its heap"
)


def run_on_libraries(arguments: argparse.Namespace, options: Options, paths: Sequence[Sequence[Path]]) -> int:
    from zeroize_rewrite._core.pipeline import prepare
    from zeroize_rewrite._system.dependencies import needs_in
    from zeroize_rewrite._system.outputs import write_all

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
    files_by_advice: defaultdict[str, list[str]] = defaultdict(list)
    images = {output: Image(data) for output, data in hardened.items()}
    for report, (output, image) in zip(reports, images.items(), strict=True):
        for advice in how_to_load(Path(report.input.path), output, image):
            files_by_advice[advice].append(output.name)
    lines = [f"to use {some(files, _FILES_SHOWN)}: {advice}" for advice, files in files_by_advice.items()]
    yield from some_lines(lines, _ADVICE_SHOWN, "docs/commands.md has each kind of file")
    if not all(image.is_program for image in images.values()):
        yield _ABOUT_APP
