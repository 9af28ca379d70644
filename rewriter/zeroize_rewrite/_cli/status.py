"""zeroize-rewrite status PATH"""

import argparse
from pathlib import Path

from zeroize_rewrite._console.shorten import some_lines
from zeroize_rewrite._console.terminal import ExitCode, Parser, show
from zeroize_rewrite._reports.text import counted

_PROBLEMS_SHOWN = 8
_OR_FROM_APP = ", or a folder with the app.json that `zeroize-rewrite app` writes"
_AGAIN = "mend these and ask again"


def parser() -> Parser:
    parser = Parser(
        prog="zeroize-rewrite status",
        description="Check that the copies in a folder from `app` are those of the libraries installed now,"
        " or that what --in-place hardened still is.",
        epilog="exit codes: 0 current; 1 a copy is stale, or the process has not loaded them; 2 bad usage or input",
    )
    parser.add_argument(
        "folder", type=Path, metavar="PATH", help="a folder that `app` wrote, or what was given to --in-place"
    )
    parser.add_argument("--pid", type=int, help="also check that this process has loaded the copies")
    return parser


def run(arguments: argparse.Namespace) -> int:
    from zeroize_rewrite._commands.packages.in_place import InPlace
    from zeroize_rewrite._reports.app import RECORD

    path = arguments.folder
    if InPlace(path).exists or not (path / RECORD).exists():
        return _show_in_place(path, arguments.pid)
    return _show_folder(path, arguments.pid)


def _show_in_place(path: Path, pid: int | None) -> int:
    from zeroize_rewrite._commands.packages.in_place import hardened_in_place
    from zeroize_rewrite._commands.packages.status import in_place_status

    status = in_place_status(hardened_in_place(path, _OR_FROM_APP), pid)
    files = counted(status.files, "file")
    if status.is_interrupted:
        show(f"Work on {path} was interrupted (exit 1): run --in-place again to harden it, or `restore` to undo it.")
    elif status.stale:
        show(f"{path} is out of date (exit 1): harden it again with --in-place, then restart what uses it.")
    elif status.unprotected:
        show(f"Process {pid} is not protected (exit 1): start it again.")
    elif pid is None:
        show(f"{path} is current: {files} hardened in place, with the originals kept.")
    else:
        show(f"{path} is current, and process {pid} has loaded {status.loaded} of {files} hardened in place.")
    _show_problems(status.stale, status.unprotected, pid)
    if status.gaps:
        show(f"note: it was hardened with {counted(status.gaps, 'gap')}; --in-place --dry-run lists them")
    return ExitCode.GAPS if status.is_interrupted or status.stale or status.unprotected else ExitCode.CLEAN


def _show_problems(stale: list[str], unprotected: list[str], pid: int | None) -> None:
    show(*some_lines([f"stale: {text}" for text in stale], _PROBLEMS_SHOWN, _AGAIN))
    show(*some_lines([f"process {pid}: {text}" for text in unprotected], _PROBLEMS_SHOWN, _AGAIN))


def _show_folder(folder: Path, pid: int | None) -> int:
    from zeroize_rewrite._commands.app.status import folder_status
    from zeroize_rewrite._reports.app import RECORD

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
    _show_problems(status.stale, status.unprotected, pid)
    show(*(f"note: {text}" for text in status.notes))
    if status.record.gaps:
        show(f"note: it was written with {counted(len(status.record.gaps), 'gap')}, listed in {folder / RECORD}")
    return ExitCode.GAPS if status.stale or status.unprotected else ExitCode.CLEAN
