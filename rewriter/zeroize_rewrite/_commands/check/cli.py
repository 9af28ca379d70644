"""zeroize-rewrite check -o DIR [--use COMMAND] [--rounds N] SECRETS... -- PROGRAM..."""

import argparse
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from zeroize_rewrite._console.options import add_app_options, add_options, read_options
from zeroize_rewrite._console.search_summary import described_finds, learned_keys
from zeroize_rewrite._console.secrets import SecretsParser, add_secrets, read_secrets, secret_paths
from zeroize_rewrite._console.shorten import some_lines
from zeroize_rewrite._console.terminal import ExitCode, Parser, progress_display, show
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._reports.evidence import Evidence
from zeroize_rewrite._reports.limits import further_limits, limits_line
from zeroize_rewrite._reports.search import Search
from zeroize_rewrite._reports.text import some

_ROUNDS, _TIMEOUT_SECONDS = 5, 30
_POINTS_SHOWN, _NAMES_SHOWN = 3, 3
_EPILOG = """exit codes: 0 a secret was found in the stock program, none in any hardened round, and it worked each time;
1 written, but it shows less than that, or has a gap; 2 bad usage or input, or the stock program fails the test"""


def parser() -> Parser:
    parser = SecretsParser(
        prog="zeroize-rewrite check",
        usage="%(prog)s -o DIR [--use COMMAND] [--rounds N] SECRETS... [OPTION...] -- PROGRAM...",
        description="Search a program for its secrets, harden all that it had loaded, and search it again.\n"
        "Write DIR as `app` does, with evidence.html for an evaluator.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.set_defaults(command=None)
    add_app_options(parser)
    test = parser.add_argument_group("the test (by default the program does its own work, and is searched as it exits)")
    test.add_argument(
        "--use",
        metavar="COMMAND",
        help="a shell command that uses the service; its SSLKEYLOGFILE is the first --keylog",
    )
    test.add_argument("--rounds", type=int, default=_ROUNDS, metavar="N", help=f"when hardened (default: {_ROUNDS})")
    test.add_argument(
        "--timeout",
        type=float,
        default=_TIMEOUT_SECONDS,
        metavar="SECONDS",
        help=f"how long --use is tried in each round (default: {_TIMEOUT_SECONDS})",
    )
    test.add_argument(
        "--after", type=float, metavar="SECONDS", help="without --use: search after this time, and end it"
    )
    add_secrets(parser)
    add_options(parser)
    return parser


def run(arguments: argparse.Namespace) -> int:
    secrets = read_secrets(arguments)
    if not all([arguments.output, *arguments.add, *arguments.drop]):
        raise InputError("a file's or folder's name is empty; see `zeroize-rewrite check --help`")
    options, folder = read_options(arguments), Path(arguments.output)
    from zeroize_rewrite._app.build import AppRequest
    from zeroize_rewrite._search.run import SearchRequest
    from zeroize_rewrite._system.outputs import check_writable

    from .run import PAGE, CheckRequest, outputs, run_check

    given = {name: getattr(arguments, name) for name in ("secret_files", "keys", "keylogs", "after", "learn")}
    request = CheckRequest(
        # The recorder of origins would be part of the cost, and of the process that is judged.
        search=SearchRequest(pid=None, core=None, command=arguments.command, secrets=secrets, origins=False, **given),
        app=AppRequest(
            files=[],
            folder=folder,
            adds=arguments.add,
            drops=arguments.drop,
            options=options,
            uses_cache=not arguments.no_cache,
        ),
        use=arguments.use,
        rounds=arguments.rounds,
        timeout=arguments.timeout,
    )
    check_writable(outputs(folder), secret_paths(arguments))
    with progress_display(runs_a_program=True) as progress:
        pack, searches, limits = run_check(request, progress)
    show(*_summary(pack, searches, limits), f"wrote {folder / PAGE}")
    if pack.outcome == "gone":
        launcher = shlex.quote(f"{folder}/run")
        show(f"start it with: {launcher} COMMAND...   (for a service, see {folder / 'systemd.conf'})")
    return ExitCode.CLEAN if pack.is_conclusive else ExitCode.GAPS


def _summary(pack: Evidence, searches: Sequence[Search], limits: Sequence[str]) -> Iterator[str]:
    yield f"{pack.outcome}: {pack.headline}"
    yield from further_limits(limits) if pack.is_conclusive else limits_line(limits)
    number, search = next(((n, each) for n, each in enumerate(searches, 1) if each.finds), (0, searches[-1]))
    if number:
        yield f"round {number} kept:"
        yield from described_finds(search)
    yield from learned_keys(search.secrets)
    points = [
        f"open: {some(c.about, _NAMES_SHOWN)}: {c.text}" if c.about else f"open: {c.text}" for c in pack.open_points
    ]
    yield from some_lines(points, _POINTS_SHOWN, "the page has them all")
    yield f"hardened: {some((file.name for file in pack.files), _NAMES_SHOWN) or 'no file'}"
