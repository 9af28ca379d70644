"""zeroize-rewrite explain LIB SYMBOL"""

import argparse
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

from zeroize_rewrite._console.options import add_options, read_options
from zeroize_rewrite._console.shorten import demangled, readable
from zeroize_rewrite._console.terminal import ExitCode, Parser, progress_display, show
from zeroize_rewrite._reports.model import Entry, Report
from zeroize_rewrite._reports.vocabulary import ENTRY_KINDS


def parser() -> Parser:
    parser = Parser(
        prog="zeroize-rewrite explain",
        description="Show why an entry point gets its grade, with these options. No library is written.",
    )
    parser.add_argument("library", metavar="LIB", help="the stock library")
    parser.add_argument("symbol", metavar="SYMBOL", help="a name, or an address as 0x1a2b0 or sub_1a2b0")
    parser.add_argument("--graph", type=Path, metavar="FILE", help="draw its call graph, as .svg or Graphviz's .dot")
    add_options(parser)
    return parser


def run(arguments: argparse.Namespace) -> int:
    options = read_options(arguments)
    from zeroize_rewrite._system.locate import locate
    from zeroize_rewrite._system.outputs import check_writable, write_all

    from .call_graph import call_graph
    from .explanation import explain
    from .graph_drawing import drawer

    if picture := arguments.graph:
        draw = drawer(picture)
        check_writable([picture], [locate(arguments.library), *map(Path, (*options.policies, *options.headers))])
    with progress_display() as progress:
        found = explain(arguments.library, arguments.symbol, options, progress)
    if picture:
        write_all({picture: draw(call_graph(found.checked, found.entry)).encode()})
    show(*_verdict(found.report, found.entry), *_path(found.entry), *_allowances(found.report, found.entry))
    if found.listing:
        show("", "trampoline:", *found.listing)
    if picture:
        show("", f"wrote {picture}")
    return ExitCode.CLEAN


def _verdict(report: Report, entry: Entry) -> Iterator[str]:
    yield f"{entry.name} at {entry.address:#x}, {ENTRY_KINDS[entry.kind]}"
    in_source = demangled(entry.name)
    facts = {
        "in the source": "" if in_source == entry.name else in_source,
        "also named": ", ".join(entry.aliases),
        "grade": f"{entry.grade}: {entry.reason}",
        "rests on": demangled(entry.rests_on or ""),
        "second bound": _second_bound(report, entry),
    }
    if entry.trampoline is not None:
        arguments, reserve = entry.stack_arguments, f"{entry.reserve:,} bytes"
        facts |= {
            "reserve": f"{reserve}, and whatever the call records beyond that" if entry.tracked else reserve,
            "stack arguments": "any number" if arguments is None else f"{arguments} bytes",
            "results from": entry.results_from or "",
            "kept registers": f"{' '.join(entry.kept)}, which may hold a result" if entry.kept else "none but results",
        }
        limit = report.settings.extra_stack
        facts["extra stack"] = f"at most {entry.extra_stack:,} bytes more than the stock call"
        if limit is not None:
            facts["extra stack"] += f", under --extra-stack {limit}"
        if entry.hands_over:
            facts["hands over"] = (
                f"{entry.hands_over}; the stack is wiped before that jump, and the argument registers are left to"
                " the code that it leads to"
            )
        if entry.isolated:
            facts["private stack"] = "yes"
        elif entry.not_isolated:
            facts["private stack"] = f"no: {entry.not_isolated}"
        if entry.wipes_heap:
            facts["freed blocks"] = "wiped"
    facts["settle it with"] = entry.remedy or ""
    yield from (f"  {name + ':':17}{text}" for name, text in facts.items() if text)


def _second_bound(report: Report, entry: Entry) -> str:
    if report.cross_check and report.cross_check.not_run:
        return f"none, since {report.cross_check.not_run}"
    if entry.second_bound is None:
        return f"none: angr's graph has {entry.unfollowed}"
    text = f"{entry.second_bound:,} bytes by angr's graph"
    return f"{text}, which leaves out {entry.unfollowed}" if entry.unfollowed else text


def _path(entry: Entry) -> Iterator[str]:
    if entry.path:
        yield from ("", f"deepest path, {entry.bound:,} bytes:", "     frame     total  function")
        for frame, total in zip(entry.path, accumulate(frame.size for frame in entry.path), strict=True):
            yield f"{frame.size:10,}{total:10,}  {readable(frame.function)}"
    elif entry.trampoline is not None:
        yield from ("", "deepest path: there is no static bound, so no path is the deepest")


def _allowances(report: Report, entry: Entry) -> Iterator[str]:
    sources = {allowance.name: allowance.source for allowance in report.allowances}
    if entry.allowances:
        yield from ("", "allowances, in bytes:")
        yield from (f"{size:10,}  {name}: {sources[name]}" for name, size in entry.allowances.items())
