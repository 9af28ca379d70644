"""zeroize-rewrite restore PATH..."""

import argparse

from zeroize_rewrite._console.shorten import some_lines
from zeroize_rewrite._console.terminal import ExitCode, Parser, show
from zeroize_rewrite._reports.text import counted

_CHANGED_SHOWN = 8


def parser() -> Parser:
    parser = Parser(
        prog="zeroize-rewrite restore",
        description="Put back the files that --in-place replaced, also after a run that was interrupted.",
        epilog="exit codes: 0 restored; 2 bad usage or input",
    )
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a file or folder that was given to --in-place")
    return parser


def run(arguments: argparse.Namespace) -> int:
    from .in_place import hardened_in_place

    for place in [hardened_in_place(path) for path in arguments.paths]:
        restored, changed = place.restore()
        show(f"Restored {counted(len(restored), 'file')} in {place.path}.")
        lines = [f"note: {name} has changed since it was hardened, and stays as it is now" for name in changed]
        show(*some_lines(lines, _CHANGED_SHOWN, "the same goes for those"))
    return ExitCode.CLEAN
