"""zeroize-rewrite status DIR"""

import argparse
from pathlib import Path

from .shorten import counted, some_lines
from .terminal import ExitCode, Parser, show

_PROBLEMS_SHOWN = 8
_AGAIN = "mend these and ask again"


def parser() -> Parser:
    parser = Parser(
        prog="zeroize-rewrite status",
        description="Check that the copies in a folder from `app` are those of the libraries installed now.",
        epilog="exit codes: 0 current; 1 a copy is stale, or the process has not loaded them; 2 bad usage or input",
    )
    parser.add_argument("folder", type=Path, metavar="DIR", help="a folder that `zeroize-rewrite app` wrote")
    parser.add_argument("--pid", type=int, help="also check that this process has loaded the copies")
    return parser


def run(arguments: argparse.Namespace) -> int:
    from zeroize_rewrite._app.record import RECORD
    from zeroize_rewrite._app.status import folder_status

    folder, pid = arguments.folder, arguments.pid
    status = folder_status(folder, pid)
    copies = counted(len(status.record.copies), "hardened file")
    if status.stale:
        show(f"{folder} is out of date (exit 1): run `zeroize-rewrite app` again, then restart the program.")
    elif status.unprotected:
        show(f"Process {pid} is not protected (exit 1): start it again through {folder}/run.")
    elif pid is None:
        show(f"{folder} is current: it has {copies}, made from what is installed now.")
    else:
        show(f"{folder} is current, and process {pid} has loaded the heap wipe and {len(status.loaded)} of {copies}.")
    show(*some_lines([f"stale: {text}" for text in status.stale], _PROBLEMS_SHOWN, _AGAIN))
    show(*some_lines([f"process {pid}: {text}" for text in status.unprotected], _PROBLEMS_SHOWN, _AGAIN))
    show(*(f"note: {text}" for text in status.notes))
    if status.record.gaps:
        show(f"note: it was written with {counted(len(status.record.gaps), 'gap')}, listed in {folder / RECORD}")
    return ExitCode.GAPS if status.stale or status.unprotected else ExitCode.CLEAN
