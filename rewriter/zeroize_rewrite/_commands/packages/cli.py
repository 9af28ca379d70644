"""zeroize-rewrite PACKAGE"""

import argparse
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from zeroize_rewrite._console.terminal import ExitCode, progress_display, show
from zeroize_rewrite._core.options import Options
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._reports.documents import render

from .limits import DEFAULT_MAX_GIB
from .request import PackageRequest
from .summary import package_failures, package_summary

_ONLY_FOR_PACKAGES = ("add", "drop", "drop_signatures", "no_heap_wipe", "max_gib")


def add_package_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("packages: a wheel, jar, npm tarball, .deb, RPM, folder or container image")
    group.add_argument("--in-place", action="store_true", help="replace the files, and keep them for `restore`")
    group.add_argument("--root", metavar="DIR", help="take dependencies from this root file system, not this machine")
    group.add_argument("--add", action="append", metavar="GLOB", help="harden these members too")
    group.add_argument("--drop", action="append", metavar="GLOB", help="leave these members as they are")
    group.add_argument(
        "--drop-signatures", action="store_true", help="accept a signed package, and remove its signature"
    )
    group.add_argument("--no-heap-wipe", action="store_true", help="do not set up the heap wipe in an image")
    group.add_argument(
        "--max-gib", type=float, metavar="N", help=f"unpack at most this much (default: {DEFAULT_MAX_GIB})"
    )
    group.add_argument("--no-cache", action="store_true", help="neither read nor keep hardened members in the cache")


def are_packages(arguments: argparse.Namespace) -> bool:
    from .opening import is_package

    packages = [name for name in arguments.libraries if is_package(name)]
    others = [name for name in arguments.libraries if name not in packages]
    if arguments.in_place or not others:
        return True
    if packages and Path(others[0]).exists():
        raise InputError(f"{packages[0]} is a package and {others[0]} is not; give each in a command of its own")
    given = [name for name in _ONLY_FOR_PACKAGES if getattr(arguments, name)]
    if given and Path(others[0]).exists():
        raise InputError(f"--{given[0].replace('_', '-')} is for a package, and {others[0]} is not one")
    return bool(packages or given)


def run_on_packages(arguments: argparse.Namespace, options: Options, paths: Sequence[Sequence[Path]]) -> int:
    from zeroize_rewrite._system.outputs import write_all

    from .build import harden_packages

    request = PackageRequest(
        packages=arguments.libraries,
        output=arguments.output,
        options=options,
        root=arguments.root,
        adds=arguments.add or (),
        drops=arguments.drop or (),
        in_place=arguments.in_place,
        drops_signatures=arguments.drop_signatures,
        wipes_heap=not arguments.no_heap_wipe,
        max_gib=DEFAULT_MAX_GIB if arguments.max_gib is None else arguments.max_gib,
        dry_run=arguments.dry_run,
        uses_cache=not arguments.no_cache,
    )
    with progress_display() as progress:
        reports = harden_packages(request, progress, list(chain(*paths)))
    write_all({path: render(report, path) for report, own in zip(reports, paths, strict=True) for path in own})
    show(*package_summary(reports, arguments.strict))
    return ExitCode.GAPS if package_failures(reports, arguments.strict) else ExitCode.CLEAN
