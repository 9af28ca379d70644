"""The options that say how to harden, shared by the commands that plan a rewrite."""

import argparse
from dataclasses import fields
from typing import get_args

from zeroize_patches.specs import ALL_PARTS, Keys, Signals, Strategy

from zeroize_rewrite._inputs.options import STEPS, Attacker, Options


def add_options(parser: argparse.ArgumentParser) -> None:
    scope = parser.add_argument_group("what to cover")
    known = parser.add_argument_group("what is known about the library")
    for group, flag, name, value, text in (
        (scope, "--only", "only", "GLOB", "harden only these entry points"),
        (scope, "--skip", "skip", "GLOB", "leave these entry points as they are"),
        (scope, "--entry", "entries", "NAME", "one more entry point, by symbol or 0x address"),
        (known, "--header", "headers", "FILE", "read prototypes from this C or C++ header"),
        (known, "-I", "include_dirs", "DIR", "where the headers' includes are"),
        (known, "-D", "defines", "MACRO", "define a macro for the headers"),
        (known, "--policy", "policies", "FILE.toml", "results, depths, pointer targets and waivers, per function"),
    ):
        group.add_argument(flag, dest=name, action="append", metavar=value, help=text)
    known.add_argument("--returns", choices=["scalar"], help="your word that every result is an integer or a pointer")
    known.add_argument("--ignore-integrity", action="store_true", help="rewrite a library that checks its own bytes")

    how = parser.add_argument_group("how to wipe")
    how.add_argument("--signals", choices=get_args(Signals), help="when to wipe a signal's frame (default: detect)")
    how.add_argument("--strategy", choices=get_args(Strategy), help="default: auto, which picks per entry point")
    how.add_argument("--step", type=int, choices=STEPS, help="bytes in the widest store (default: 32)")
    how.add_argument(
        "--clear",
        type=lambda text: text.replace(",", " ").split(),
        action="extend",
        metavar="PART,...",
        help=f"only these of {', '.join(ALL_PARTS)}",
    )

    stronger = parser.add_argument_group("stronger attackers")
    stronger.add_argument("--attacker", choices=get_args(Attacker), help="speculative: fence the way out")
    stronger.add_argument("--isolate", action="store_true", help="run each call on a private, protected stack")
    stronger.add_argument(
        "--protection-keys",
        choices=get_args(Keys),
        help="with --isolate: use them where there are any (default), fail at load without them, or do without",
    )
    stronger.add_argument("--wipe-heap", action="store_true", help="zero each block that the library frees")


def read_options(arguments: argparse.Namespace) -> Options:
    given = {field.name: getattr(arguments, field.name) for field in fields(Options)}
    return Options(**{name: value for name, value in given.items() if value is not None})
