"""zeroize-rewrite verify STOCK HARDENED"""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from zeroize_rewrite._console.options import HEADER_FLAGS, add_repeatable, add_report, read_options, report_paths
from zeroize_rewrite._console.shorten import some_lines, some_names
from zeroize_rewrite._console.terminal import ExitCode, Parser, progress_display, show
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._reports.documents import render
from zeroize_rewrite._reports.model import Body, Dependence, Proof, Timing
from zeroize_rewrite._reports.text import with_counts

_REASONS_SHOWN, _PLACES_SHOWN = 8, 12
_TIME_LIMIT = 120  # seconds, as in the public `verify`
_EPILOG = """exit codes: 0 nothing found; 1 the vendor's code depends on a secret; 2 bad usage or input;
3 the contract is broken, or hardening added a dependence on a secret"""
_KINDS = {"branch": "secret branch", "address": "secret address", "import": "secret-dependent call"}


def parser() -> Parser:
    parser = Parser(
        prog="zeroize-rewrite verify",
        description="Check a hardened library against the stock one, in Unicorn.",
        epilog=_EPILOG,
    )
    parser.add_argument("stock", metavar="STOCK")
    parser.add_argument("hardened", metavar="HARDENED")
    parser.add_argument("--constant-time", action="store_true", help="compare traces under different secrets")
    add_report(parser)
    parser.add_argument("-v", "--verbose", action="store_true", help="shorten no list")
    calls = parser.add_argument_group("which calls to run")
    add_repeatable(calls, "--only", help="run the real code of only these entry points")
    add_repeatable(calls, "--policy", help="calls to run, with their secrets")
    add_repeatable(calls, *HEADER_FLAGS)
    calls.add_argument(
        "--time-limit",
        type=float,
        default=_TIME_LIMIT,
        metavar="SECONDS",
        help="for the real code, and again for --constant-time (default: %(default)s)",
    )
    return parser


def run(arguments: argparse.Namespace) -> int:
    from zeroize_rewrite._system.locate import locate
    from zeroize_rewrite._system.outputs import check_writable, write_all

    from .run import verify_files

    options, verbose = read_options(arguments), arguments.verbose
    (paths,) = report_paths(arguments.reports, [arguments.hardened])
    libraries = locate(arguments.stock), locate(arguments.hardened)
    check_writable(paths, [*libraries, *map(Path, [*options.policies, *options.headers])])
    with progress_display() as progress:
        result = verify_files(
            arguments.stock, arguments.hardened, options, arguments.constant_time, arguments.time_limit, progress
        )
    write_all({path: render(result, path) for path in paths})
    show(f"{result.trampolines} trampolines keep the contract on SSE2, AVX and AVX-512 ({result.runs} runs)")
    show(*_proof(result.proof), *_bodies(result.bodies, verbose), *(f"note: {note}" for note in result.notes))
    if result.timings is None:
        return ExitCode.CLEAN
    show(*_timings(result.timings, verbose))
    if dependent := [timing.name for timing in result.timings if timing.dependences]:
        show(f"exit 1: the vendor's code depends on a secret in {_some(dependent, verbose)}")
        return ExitCode.GAPS
    if not any(timing.calls for timing in result.timings):
        raise InputError("--constant-time could compare no call; give one as a [[call]] in a --policy")
    return ExitCode.CLEAN


def _proof(proof: Proof | None) -> Iterator[str]:
    if proof and proof.proved:
        yield f"proved with z3, in {proof.shapes} shapes: {with_counts(proof.proved)}"
    if proof and proof.not_proved:
        yield f"  not proved: {with_counts(proof.not_proved)}"


def _bodies(bodies: Sequence[Body], verbose: bool) -> Iterator[str]:
    labels = {"export": "wrapped exports", "table": "entry points by pointer", "call": "functions of the boundary"}
    for kind, label in labels.items():
        if group := [body for body in bodies if body.kind == kind]:
            count = sum(1 for body in group if body.calls)
            yield f"real code: {count} of {len(group)} {label} ran to their return ({100 * count // len(group)}%)"
    if ran := [body for body in bodies if body.calls]:
        given = sum(body.calls for body in ran if body.given)
        calls = f"{given} given and {sum(body.calls for body in ran) - given} generated calls"
        yield f"  {calls}: the same results and buffers, nothing left, depth within the bound"
        yield f"  the stock library left residue in {sum(body.stock_left_residue for body in ran)} of these {len(ran)}"
    yield from _not_checked(bodies, verbose)


def _timings(timings: Sequence[Timing], verbose: bool) -> Iterator[str]:
    compared = [timing for timing in timings if timing.calls]
    yield f"constant time: compared {len(compared)} of {len(timings)} entry points under different secrets"
    if compared:
        yield "  hardening added no dependence on them"
    if guessed := [timing.name for timing in timings if not timing.secrets_declared]:
        yield f"  every buffer counted as secret, for lack of a [[call]] that names one: {_some(guessed, verbose)}"
    if clean := [timing.name for timing in compared if not timing.dependences and not timing.not_checked]:
        yield f"  no dependence seen in the vendor's code: {_some(clean, verbose)}"
    places: defaultdict[Dependence, list[str]] = defaultdict(list)
    for timing in timings:
        for dependence in timing.dependences:
            places[dependence].append(timing.name)
    lines = [
        f"  vendor's {_KINDS[each.kind]} at {each.address:#x} ({each.place}): {each.instruction};"
        f" reached from {_some(names, verbose)}"
        for each, names in sorted(places.items())
    ]
    yield from _shortened(lines, _PLACES_SHOWN, verbose)
    if follows := [timing.name for timing in timings if timing.wipe_follows]:
        yield f"  the vendor's use of the stack depends on the secret, and the wipe follows: {_some(follows, verbose)}"
    yield from _not_checked(timings, verbose)


def _not_checked(results: Sequence[Body | Timing], verbose: bool) -> Iterator[str]:
    by_reason: defaultdict[str, list[str]] = defaultdict(list)
    for result in results:
        if result.not_checked:
            by_reason[result.not_checked].append(f"{result.name} (in part)" if result.calls else result.name)
    ordered = sorted(by_reason.items(), key=lambda pair: -len(pair[1]))
    lines = [f"  not checked: {len(names)}, as the call {reason}: {_some(names, verbose)}" for reason, names in ordered]
    yield from _shortened(lines, _REASONS_SHOWN, verbose)


def _some(names: Sequence[str], verbose: bool) -> str:
    return ", ".join(names) if verbose else some_names(names)


def _shortened(lines: list[str], most: int, verbose: bool) -> list[str]:
    return lines if verbose else some_lines(lines, most, "-v shows them")
