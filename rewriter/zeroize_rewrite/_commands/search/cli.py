"""zeroize-rewrite search (--pid PID | --core FILE | -- COMMAND...)"""

import argparse
from dataclasses import replace
from pathlib import Path

from zeroize_rewrite._console.options import add_report
from zeroize_rewrite._console.search_summary import search_summary
from zeroize_rewrite._console.secrets import SecretsParser, add_secrets, read_secrets, secret_paths
from zeroize_rewrite._console.terminal import ExitCode, Parser, progress_display, show
from zeroize_rewrite._reports.documents import check_report_name, render

_EPILOG = """exit codes: 0 nothing found; 1 a secret was found;
2 bad usage or input, or nothing was found but memory could not be read or the command failed"""
_EXIT_CODES = {"nothing found": ExitCode.CLEAN, "found": ExitCode.GAPS, "incomplete": ExitCode.BAD_INPUT}


def parser() -> Parser:
    parser = SecretsParser(
        prog="zeroize-rewrite search",
        usage="%(prog)s SECRETS [options] (--pid PID | --core FILE | -- COMMAND...)",
        description="Look for secrets in all the memory and registers of a process, as an evaluator would.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.set_defaults(command=None)
    add_secrets(parser).add_argument(
        "--unknown-keys", action="store_true", help="any AES schedule, ChaCha state or encoded private key"
    )
    where = parser.add_argument_group("where to look, unless a command follows --")
    where.add_argument("--pid", type=int, help="a running process, which is paused meanwhile")
    where.add_argument("--children", action="store_true", help="with --pid: also all its descendants")
    where.add_argument("--core", metavar="FILE", help="a core file from the kernel or from gcore, or a raw dump")
    command = parser.add_argument_group("with a command (it is searched as it exits, and so is each child)")
    command.add_argument(
        "--after", type=float, metavar="SECONDS", help="search the command after this time, then end it"
    )
    command.add_argument(
        "--no-origins", dest="origins", action="store_false", help="do not record who allocates and frees"
    )
    add_report(parser)
    return parser


def run(arguments: argparse.Namespace) -> int:
    secrets = read_secrets(arguments)
    from zeroize_rewrite._search.run import SearchRequest, run_search
    from zeroize_rewrite._system.outputs import check_writable, write_all

    given = ("pid", "core", "secret_files", "keys", "keylogs", "after", "origins", "children", "unknown_keys", "learn")
    request = SearchRequest(
        command=arguments.command or None, secrets=secrets, **{name: getattr(arguments, name) for name in given}
    )
    reports = arguments.reports
    for path in reports:
        check_report_name(path)
    check_writable(reports, [*secret_paths(arguments), Path(request.core or "")])
    with progress_display(runs_a_program=request.command is not None) as progress:
        if request.command is not None:  # a child may be searched while its parent is using the terminal
            progress = replace(progress, advance=lambda done, total: None)
        result = run_search(request, progress)
    write_all({path: render(result, path) for path in reports})
    show(*search_summary(result))
    return _EXIT_CODES[result.verdict]
