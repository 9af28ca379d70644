"""Brings into a batch the dependencies that its crypto can reach and cannot wipe after, and theirs in turn."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from zeroize_rewrite._core.options import Options
from zeroize_rewrite._reports.dependencies import unsettled
from zeroize_rewrite._reports.model import Entry, Report
from zeroize_rewrite._reports.text import printable_path, some
from zeroize_rewrite._system.dependencies import LoadOrder
from zeroize_rewrite._system.linking import LinkedFile
from zeroize_rewrite._system.root import Needs
from zeroize_rewrite._system.runtimes import is_runtime

from .survey import general_options

_NAMES_SHOWN = 2
_REASON = "functions that "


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
    return f"{_REASON}{Path(report.input.path).name} calls and cannot wipe after{names}"


def without_uncalled_gaps(report: Report, reason: str | None, together: Sequence[Report]) -> Report:
    """In a file that was chosen only for its callers' sake, an entry point that none of them calls is no gap."""
    if not (reason or "").startswith(_REASON):
        return report
    callers = [other for other in together if other.input.sha256 != report.input.sha256]
    ways = [way for other in callers for way in other.deep_dependencies if report.input.sha256 in way.sha256]
    called = {each.name for other in callers for each in other.allowances}
    called.update(name for way in ways for name in way.functions)

    def judged(entry: Entry) -> Entry:
        is_called = any(name.partition("@")[0] in called for name in (entry.name, *entry.aliases))
        is_called |= entry.kind == "table" and any(not way.functions for way in ways)
        if entry.grade != "uncovered" or is_called:
            return entry
        why = f"no hardened file is seen to call it, and it could not be wrapped: {entry.reason}"
        return structs.replace(entry, grade="waived", reason=why, remedy=None)

    return structs.replace(report, entries=[*map(judged, report.entries)])


def dependency_options(options: Options) -> Options:
    """Such a file serves callers that have nothing to do with crypto, and they must be able to read what it returns."""
    return replace(general_options(options), isolate=False, isolate_heap=False, every_function=False)


def dependency_gaps(report: Report, name: str) -> Iterator[str]:
    for each in unsettled(report):
        remedy = "harden that file too" if each.sha256 else "give its depth with `allowances.imports` in a --policy"
        yield f"{name}: its dependency {each.name} is not hardened, and {each.reason}; {remedy}"
