"""Brings into a batch the dependencies that its crypto can reach and cannot wipe after, and theirs in turn."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from zeroize_rewrite._core.options import Options
from zeroize_rewrite._reports.dependencies import unsettled
from zeroize_rewrite._reports.model import Report
from zeroize_rewrite._reports.text import printable_path, some
from zeroize_rewrite._system.dependencies import LoadOrder
from zeroize_rewrite._system.linking import LinkedFile
from zeroize_rewrite._system.root import Needs
from zeroize_rewrite._system.runtimes import is_runtime

from .survey import general_options

_NAMES_SHOWN = 2


def reached_from(report: Report, needs: Needs) -> Iterator[tuple[Path, str]]:
    """Gives each such file that was found, and the words that complete "it has ..."."""
    paths = {printable_path(name): path for name, path in needs.items()}
    for dependency in unsettled(report):
        if path := paths.get(dependency.name):
            yield path, _reason(report, dependency.functions)


def reached_without_linking(report: Report, file: LinkedFile, order: LoadOrder) -> Iterator[tuple[Path, str]]:
    """The same for imports that come from a library which `file` does not name, and so were never analysed.

    What a module takes from the files that were there before it is its host's interface, and counts as a callback does.
    """
    is_at_start, by_file = file in order.at_start, defaultdict[LinkedFile, list[str]](list)
    for name in (each.name for each in report.allowances if each.kind == "unknown"):
        provider = next((other for other in order.files if name in other.defines), None)
        if provider and not provider.is_program and (provider in order.at_start) == is_at_start:
            by_file[provider].append(name)
    for provider, names in by_file.items():
        if not is_runtime(provider.soname or provider.path.name):
            yield provider.path, _reason(report, names)


def _reason(report: Report, functions: Sequence[str]) -> str:
    names = f" ({some(functions, _NAMES_SHOWN)})" if functions else ""
    return f"functions that {Path(report.input.path).name} calls and cannot wipe after{names}"


def dependency_options(options: Options) -> Options:
    """Such a file serves callers that have nothing to do with crypto, and they must be able to read what it returns."""
    return replace(general_options(options), isolate=False, isolate_heap=False, every_function=False)


def dependency_gaps(report: Report, name: str) -> Iterator[str]:
    for each in unsettled(report):
        remedy = "harden that file too" if each.sha256 else "give its depth with `allowances.imports` in a --policy"
        yield f"{name}: its dependency {each.name} is not hardened, and {each.reason}; {remedy}"
