"""The options that say how to harden, shared by the commands that plan a rewrite."""

import argparse
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import get_args

from zeroize_patches.specs import ALL_PARTS, Keys, Signals, WipeStrategy

from zeroize_rewrite._core.options import STEPS, Attacker, BoundaryKind, Handlers, Options
from zeroize_rewrite._reports.documents import check_report_name

# By flag: the field of Options, the name of the value, and the help.
_REPEATABLE = {
    "--only": ("only", "GLOB", "harden only these entry points"),
    "--skip": ("skip", "GLOB", "leave these entry points as they are"),
    "--entry": ("entries", "GLOB", "more entry points, by symbol or 0x address"),
    "--header": ("headers", "FILE", "read prototypes from this C or C++ header"),
    "-I": ("include_dirs", "DIR", "where the headers' includes are"),
    "-D": ("defines", "MACRO", "define a macro for the headers"),
    "--policy": ("policies", "FILE.toml", "results, depths, pointer targets and waivers, per function"),
}
HEADER_FLAGS = ("--header", "-I", "-D")


def add_repeatable(group: argparse._ActionsContainer, *flags: str, help: str | None = None) -> None:
    """`help` is for a command in which the flag means something of its own."""
    for flag in flags:
        field, value, usual_help = _REPEATABLE[flag]
        group.add_argument(flag, dest=field, action="append", metavar=value, help=help or usual_help)


def add_returns(group: argparse._ActionsContainer) -> None:
    group.add_argument("--returns", choices=["scalar"], help="your word that every result is an integer or a pointer")


def add_report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--report",
        dest="reports",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="a .json or .html report",
    )


def add_app_options(parser: argparse.ArgumentParser) -> None:
    """For the commands that harden a whole program into a folder."""
    parser.add_argument("-o", "--output", metavar="DIR", required=True, help="the folder to write, or to renew")
    parser.add_argument("--add", action="append", default=[], metavar="LIB", help="harden this library or program too")
    parser.add_argument(
        "--drop", action="append", default=[], metavar="LIB", help="leave this library or program as it is"
    )
    parser.add_argument("--no-cache", action="store_true", help="neither read nor keep hardened libraries in the cache")


def report_paths(given: Sequence[Path], libraries: Sequence[str]) -> list[list[Path]]:
    """For each library, where its reports go. With several, each one's name goes before the ending."""
    for path in given:
        check_report_name(path)
    if len(libraries) == 1:
        return [list(given)]
    return [[path.with_stem(f"{path.stem}.{Path(library).name}") for path in given] for library in libraries]


def add_options(parser: argparse.ArgumentParser) -> None:
    """Adds a flag for every field of Options. The groups that most users need come first."""
    cover = parser.add_argument_group("what to cover")
    add_repeatable(cover, "--only", "--skip", "--entry")
    cover.add_argument(
        "--boundary",
        choices=get_args(BoundaryKind),
        help="a library's whole file, or only its crypto (default: by size)",
    )
    cover.add_argument("--every-function", action="store_true", help="each function wipes as it returns; slower")
    known = parser.add_argument_group("what is known about the library")
    add_repeatable(known, *HEADER_FLAGS, "--policy")
    add_returns(known)
    known.add_argument("--ignore-integrity", action="store_true", help="rewrite a library that checks its own bytes")

    stronger = parser.add_argument_group("more protection")
    stronger.add_argument("--wipe-heap", action="store_true", help="zero each block that the library frees")
    stronger.add_argument(
        "--wipe-allocators", action="store_true", help="the same in a jemalloc, mimalloc or tcmalloc inside the file"
    )
    stronger.add_argument("--isolate", action="store_true", help="run each call on a private, protected stack")
    stronger.add_argument(
        "--protection-keys",
        choices=get_args(Keys),
        help="with --isolate: use them where there are any (default), fail at load without them, or do without",
    )
    stronger.add_argument(
        "--signal-handlers",
        choices=get_args(Handlers),
        help="with --isolate: your word on where the program's handlers run, which saves blocking signals",
    )
    stronger.add_argument(
        "--isolate-heap", action="store_true", help="also keep what the library allocates under its protection key"
    )
    stronger.add_argument("--attacker", choices=get_args(Attacker), help="speculative: put a fence before each return")

    tuning = parser.add_argument_group("tuning, which is seldom needed")
    tuning.add_argument("--signals", choices=get_args(Signals), help="when to wipe a signal's frame (default: detect)")
    tuning.add_argument("--strategy", choices=get_args(WipeStrategy), help="default: auto, which picks per entry point")
    tuning.add_argument("--step", type=int, choices=STEPS, help="bytes in the widest store (default: 32)")
    tuning.add_argument(
        "--extra-stack", type=int, metavar="BYTES", help="touch at most this much more stack than the stock call"
    )
    tuning.add_argument(
        "--distrust-hints", action="store_true", help="make every mark wipe for itself; slower, and no cleaner"
    )
    tuning.add_argument(
        "--clear",
        type=lambda text: text.replace(",", " ").split(),
        action="extend",
        metavar="PART,...",
        help=f"only these of {', '.join(ALL_PARTS)}",
    )
    tuning.add_argument("--cross-check", action="store_true", help="check the depths with angr, however large the code")


def read_options(arguments: argparse.Namespace) -> Options:
    """An option that the command lacks, or that was not given, has its default."""
    given = {field.name: getattr(arguments, field.name, None) for field in fields(Options)}
    return Options(**{name: value for name, value in given.items() if value is not None})
