"""zeroize-rewrite status PATH, for a folder from `app` or for what --in-place hardened."""

import argparse
from pathlib import Path
from typing import NamedTuple

from zeroize_rewrite._batch.status import Status
from zeroize_rewrite._console.shorten import some_lines
from zeroize_rewrite._console.terminal import ExitCode, Parser, show
from zeroize_rewrite._reports.text import counted

_PROBLEMS_SHOWN = 8
_OR_FROM_APP = ", or a folder with the app.json that `zeroize-rewrite app` writes"
_AGAIN = "mend these and ask again"


class _Wording(NamedTuple):
    interrupted: str
    stale: str
    unprotected: str
    current: str
    loaded: str
    gaps: str


_FOR_APP = _Wording(
    interrupted="run `zeroize-rewrite app` again",
    stale="run `zeroize-rewrite app` again, then restart the program",
    unprotected="start it again through {path}/run",
    current="it has {copies}, made from what is installed now",
    loaded="the heap wipe and {loaded} of {copies}",
    gaps="it was written with {gaps}, listed in {path}/app.json",
)
_FOR_IN_PLACE = _Wording(
    interrupted="run --in-place again to harden it, or `restore` to undo it",
    stale="harden it again with --in-place, then restart what uses it",
    unprotected="start it again",
    current="{files} hardened in place, with the originals kept",
    loaded="{loaded} of {files} hardened in place",
    gaps="it was hardened with {gaps}; --in-place --dry-run lists them",
)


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
    parser.add_argument("--pid", type=int, help="also check that this process and its children have loaded the copies")
    return parser


def run(arguments: argparse.Namespace) -> int:
    from zeroize_rewrite._app.status import folder_status
    from zeroize_rewrite._commands.packages.in_place import InPlace, hardened_in_place
    from zeroize_rewrite._commands.packages.status import in_place_status
    from zeroize_rewrite._reports.app import RECORD

    path, pid = arguments.folder, arguments.pid
    if InPlace(path).exists or not (path / RECORD).exists():
        return _show(in_place_status(hardened_in_place(path, _OR_FROM_APP), pid), _FOR_IN_PLACE, path, pid)
    return _show(folder_status(path, pid), _FOR_APP, path, pid)


def _show(status: Status, templates: _Wording, path: Path, pid: int | None) -> int:
    files, copies = counted(status.files, "file"), counted(status.files, "hardened file")
    values = {"path": path, "files": files, "copies": copies, "loaded": status.loaded}
    words = _Wording(*(text.format(**values, gaps=counted(status.gaps, "gap")) for text in templates))
    if status.is_interrupted:
        show(f"Work on {path} was interrupted (exit 1): {words.interrupted}.")
    elif status.stale:
        show(f"{path} is out of date (exit 1): {words.stale}.")
    elif status.unprotected:
        show(f"Process {pid} is not protected (exit 1): {words.unprotected}.")
    elif pid is None:
        show(f"{path} is current: {words.current}.")
    else:
        show(f"{path} is current, and process {pid} has loaded {words.loaded}.")
    show(*some_lines([f"stale: {text}" for text in status.stale], _PROBLEMS_SHOWN, _AGAIN))
    show(*some_lines([f"process {pid}: {text}" for text in status.unprotected], _PROBLEMS_SHOWN, _AGAIN))
    show(*(f"note: {text}" for text in status.notes))
    if status.gaps:
        show(f"note: {words.gaps}")
    return ExitCode.GAPS if status.is_interrupted or status.stale or status.unprotected else ExitCode.CLEAN
