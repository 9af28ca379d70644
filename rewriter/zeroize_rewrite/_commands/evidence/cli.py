"""zeroize-rewrite evidence REPORT... -o FILE.html"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

from zeroize_rewrite._console.shorten import some_lines
from zeroize_rewrite._console.terminal import ExitCode, Parser, show
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._reports.evidence import Evidence
from zeroize_rewrite._reports.limits import limits_line
from zeroize_rewrite._reports.text import counted, some

_POINTS_SHOWN, _NAMES_SHOWN = 6, 3
_EPILOG = """exit codes: 0 secrets were found before hardening and none after it, with no open point;
1 written, but it shows less than that; 2 bad usage or input, or the reports' hashes do not agree"""


def parser() -> Parser:
    parser = Parser(
        prog="zeroize-rewrite evidence",
        description="Join reports into one pack for an evaluator, and check that their hashes agree.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "reports",
        nargs="*",
        type=Path,
        metavar="REPORT",
        help="of a rewrite, verify, audit or search; or a folder that `app` wrote",
    )
    parser.add_argument(
        "-o",
        "--output",
        dest="outputs",
        type=Path,
        action="append",
        required=True,
        metavar="FILE",
        help="FILE.html for the page, FILE.json for the in-toto statement; may be repeated",
    )
    sides = parser.add_argument_group("for a search without hashes, as of a core file")
    for side in ("before", "after"):
        sides.add_argument(
            f"--{side}",
            type=Path,
            action="append",
            default=[],
            metavar="SEARCH",
            help=f"a search from {side} hardening",
        )
    return parser


def run(arguments: argparse.Namespace) -> int:
    from zeroize_rewrite._evidence.claims import verdict_limits
    from zeroize_rewrite._evidence.pack import make_pack
    from zeroize_rewrite._evidence.page import evidence_page
    from zeroize_rewrite._evidence.sources import Sources
    from zeroize_rewrite._evidence.statement import statement
    from zeroize_rewrite._system.outputs import check_writable, write_all

    forms = {".html": evidence_page, ".json": statement}
    for path in arguments.outputs:
        if path.suffix.lower() not in forms:
            raise InputError(f"{path}: the name must end in .html for the page, or .json for the in-toto statement")
    if not (arguments.reports or arguments.before or arguments.after):
        raise InputError("no report to join; see `zeroize-rewrite evidence --help`")
    sources = Sources(arguments.reports, arguments.before, arguments.after)
    check_writable(arguments.outputs, sources.paths)
    pack = make_pack(sources)
    write_all({path: forms[path.suffix.lower()](pack).encode() for path in arguments.outputs})
    show(*_summary(pack, verdict_limits(sources)), f"wrote {', '.join(map(str, arguments.outputs))}")
    return ExitCode.CLEAN if pack.is_conclusive else ExitCode.GAPS


def _summary(pack: Evidence, limits: Sequence[str]) -> Iterator[str]:
    yield f"{pack.outcome}: {pack.headline}"
    yield from limits_line(limits)
    points = [
        f"open: {some(c.about, _NAMES_SHOWN)}: {c.text}" if c.about else f"open: {c.text}" for c in pack.open_points
    ]
    yield from some_lines(points, _POINTS_SHOWN, "the pack has them all")
    agreement = "; their hashes agree" if pack.agreements else ""
    yield f"{counted(len(pack.reports), 'report')} about {counted(len(pack.files), 'hardened file')}{agreement}"
