"""Brings into a batch the dependencies that its crypto can reach and cannot wipe after, and theirs in turn."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from zeroize_rewrite._core.options import Options
from zeroize_rewrite._reports.dependencies import unsettled
from zeroize_rewrite._reports.model import Report
from zeroize_rewrite._reports.text import printable_path, some
from zeroize_rewrite._system.root import Needs

from .survey import general_options

_NAMES_SHOWN = 2


def reached_from(report: Report, needs: Needs) -> Iterator[tuple[Path, str]]:
    """Gives each such file that was found, and the words that complete "it has ..."."""
    paths = {printable_path(name): path for name, path in needs.items()}
    for dependency in unsettled(report):
        if path := paths.get(dependency.name):
            names = f" ({some(dependency.functions, _NAMES_SHOWN)})" if dependency.functions else ""
            yield path, f"functions that {Path(report.input.path).name} calls and cannot wipe after{names}"


def dependency_options(options: Options) -> Options:
    """Such a file serves callers that have nothing to do with crypto, and they must be able to read what it returns."""
    return replace(general_options(options), isolate=False, isolate_heap=False, every_function=False)


def dependency_gaps(report: Report, name: str) -> Iterator[str]:
    for each in unsettled(report):
        remedy = "harden that file too" if each.sha256 else "give its depth with `allowances.imports` in a --policy"
        yield f"{name}: its dependency {each.name} is not hardened, and {each.reason}; {remedy}"
