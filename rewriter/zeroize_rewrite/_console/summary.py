"""What a rewrite prints: the verdict first, and one screen however large or many the libraries are."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from zeroize_rewrite._core.options import SLACK
from zeroize_rewrite._reports.dependencies import remedy, unsettled
from zeroize_rewrite._reports.limits import further_limits, limits_line, limits_of, with_limits
from zeroize_rewrite._reports.model import Entry, RealCode, Report
from zeroize_rewrite._reports.text import clipped, counted, some

from .shorten import IN_THE_REPORT, demangled, notes, some_lines, some_names

_LIBRARIES_SHOWN, _REASONS_SHOWN, _NOTES_SHOWN = 6, 3, 3
_LONGEST_REASON = 200


def failures(reports: Sequence[Report], strict: bool) -> list[str]:
    """Each reason for exit code 1."""
    tests: dict[str, Callable[[Entry], object]] = {
        "uncovered": lambda entry: entry.grade == "uncovered",
        "not isolated": lambda entry: entry.not_isolated,
    }
    if strict:
        tests["with an allowance (--strict)"] = lambda entry: entry.allowances
        tests["with a kept register (--strict)"] = lambda entry: entry.kept
    counts = {what: sum(1 for entry in _entries(reports) if test(entry)) for what, test in tests.items()}
    reasons = [f"{counted(count, 'entry point')} {what}" for what, count in counts.items() if count]
    if count := sum(bool(each.gaps) for report in reports for each in report.allocators):
        reasons.append(f"{counted(count, 'allocator')} not wholly wiped")
    if names := [*dict.fromkeys(each.name for report in reports for each in unsettled(report))]:
        reasons.append(f"{some(names)} not hardened")
    if strict and any(report.weakened for report in reports):
        reasons.append("a weakened setting (--strict)")
    return reasons


def summary(reports: Sequence[Report], strict: bool) -> Iterator[str]:
    yield _verdict(reports, strict)
    yield from (limits_line if failures(reports, strict) else further_limits)(limits_of(reports))
    if len(reports) == 1:
        yield from _counts(reports[0])
    else:
        gaps_first = sorted(reports, key=lambda report: not failures([report], strict))
        yield from some_lines([_one_line(report) for report in gaps_first], _LIBRARIES_SHOWN)
    yield from _uncovered(reports)
    yield from _not_isolated(reports)
    yield from _allocators(reports)
    yield from _dependencies(reports)
    yield from _kept(reports)
    yield from _handing_over(reports)
    if strict:
        yield from _allowances(reports)
    yield from (f"weakened: {text}" for text in dict.fromkeys(text for report in reports for text in report.weakened))
    yield from notes({report.input.path: report.notes for report in reports}, _NOTES_SHOWN)
    yield from _cross_check(reports)
    yield from real_code([report.real_code for report in reports])
    yield from _cost(reports)


def _verdict(reports: Sequence[Report], strict: bool) -> str:
    subject = f"{len(reports)} libraries" if len(reports) > 1 else _name(reports[0])
    subject = f"Hardened {subject}" if reports[0].written else f"Dry run of {subject}"
    if reasons := failures(reports, strict):
        return f"{subject}, with gaps (exit 1): {'; '.join(reasons)}."
    entries = _entries(reports)
    if not entries and any(each.functions for report in reports for each in report.allocators):
        return with_limits(f"{subject}: released blocks are wiped, and there is no entry point", limits_of(reports))
    if not entries:
        return with_limits(f"{subject}: there is no entry point, so there is nothing to wipe", limits_of(reports))
    verdict = f"{subject}: every entry point is covered"
    if waived := sum(1 for entry in entries if entry.grade == "waived"):
        verdict += f" except {waived:,} waived"
    return with_limits(verdict, limits_of(reports))


def _counts(report: Report) -> Iterator[str]:
    entries = report.entries
    counts = Counter(entry.kind for entry in entries)
    kinds = f"{counts['export']:,} exported, {counts['table']:,} reached by pointer"
    if report.allocators and not entries:
        return
    if part := report.boundary:
        kinds += f", {counts['call']:,} only called directly"
        yield f"the boundary is {part.functions:,} of {part.in_file:,} functions, from {'; '.join(part.found_by)}"
    profile = f", with the {report.settings.profile}" if report.settings.profile else ""
    yield f"{report.input.path} has {counted(len(entries), 'entry point')} ({kinds}){profile}:"
    for count, text in _groups(report):
        yield f"{count:8,}  {text}"
    if assumed := [entry for entry in entries if entry.allowances]:
        yield _what_they_rest_on(report, assumed)


def _what_they_rest_on(report: Report, assumed: Sequence[Entry]) -> str:
    simple = {allowance.name for allowance in report.allowances if allowance.kind == "simple"}
    only_simple = sum(1 for entry in assumed if simple.issuperset(entry.allowances))
    if only_simple == len(assumed):
        return f"{only_simple:,} of them call outside code, but only memset and the like, which use almost no stack"
    line = f"{len(assumed):,} of them can call outside code, which gets a fixed allowance of stack"
    return f"{line}; for {only_simple:,} that is only memset and the like" if only_simple else line


def _allocators(reports: Sequence[Report]) -> Iterator[str]:
    allocators = [each for report in reports for each in report.allocators]
    wiped = [f"{each.name}: blocks are wiped in {some(each.functions)}" for each in allocators if each.functions]
    yield from some_lines(wiped, _REASONS_SHOWN)
    yield from some_lines([f"{each.name}: {gap}" for each in allocators for gap in each.gaps], _REASONS_SHOWN)


def _dependencies(reports: Sequence[Report]) -> Iterator[str]:
    by_name = {each.name: each for report in reports for each in unsettled(report)}
    lines = [f"dependency {name}: {clipped(demangled(each.reason), _LONGEST_REASON)}" for name, each in by_name.items()]
    yield from some_lines(lines, _REASONS_SHOWN)
    yield from (f"  settle it with {text}" for text in dict.fromkeys(map(remedy, by_name.values())))


def _cross_check(reports: Sequence[Report]) -> Iterator[str]:
    checks = {_name(report): report.cross_check for report in reports if report.cross_check}
    if ran := [check for check in checks.values() if not check.not_run]:
        parts = [f"angr's graph goes no deeper in {counted(sum(check.functions for check in ran), 'function')}"]
        if adopted := sum(len(check.adopted) for check in ran):
            parts.append(f"{counted(adopted, 'edge')} adopted from it")
        if unfollowed := sum(len(check.unfollowed) for check in ran):
            parts.append(f"it could not follow {counted(unfollowed, 'place')}")
        yield f"cross-check: {'; '.join(parts)}"
    if left_out := {name: check.not_run for name, check in checks.items() if check.not_run}:
        which = f" on {some(list(left_out), 1)}" if len(reports) > 1 else ""
        yield f"cross-check: not run{which}, since {next(iter(left_out.values()))}"


def real_code(of_files: Sequence[RealCode | None]) -> Iterator[str]:
    runs = [run for run in of_files if run and run.inferred]
    if not runs:
        return
    inferred, tried, returned = (sum(getattr(run, name) for run in runs) for name in ("inferred", "tried", "returned"))
    line = f"real code: {tried:,} of {inferred:,} entry points ran, and {returned:,} returned, all as in the stock file"
    if corrected := sum(len(run.corrected) for run in runs):
        line += f", once {corrected:,} had been wrapped in a safer way"
    why_not = next((run.not_run for run in runs if run.not_run), None)
    yield f"real code: not run, since {why_not}" if why_not and not tried else line


def _groups(report: Report) -> list[tuple[int, str]]:
    def graded(grade: str) -> int:
        return sum(1 for entry in report.entries if entry.grade == grade)

    groups = [
        (sum(1 for entry in report.entries if entry.trampoline is not None), "wiped after each call"),
        (graded("untouched"), "with nothing to wipe"),
        (graded("waived"), "waived"),
        (graded("uncovered"), "uncovered"),
    ]
    return [(count, text) for count, text in groups if count]


def _one_line(report: Report) -> str:
    groups = ", ".join(f"{count:,} {text}" for count, text in _groups(report))
    return f"  {_name(report)}: {groups or 'no entry points'}"


def _uncovered(reports: Sequence[Report]) -> list[str]:
    def why(entry: Entry) -> str | None:
        if entry.grade != "uncovered":
            return None
        return f"{_without_address(entry.reason)}; settle it with {entry.remedy}"

    return _by_reason("uncovered", reports, why)


def _not_isolated(reports: Sequence[Report]) -> list[str]:
    return _by_reason("not isolated", reports, lambda entry: _without_address(entry.not_isolated or ""))


def _by_reason(label: str, reports: Sequence[Report], why: Callable[[Entry], str | None]) -> list[str]:
    groups: defaultdict[str, list[Entry]] = defaultdict(list)
    for entry in _entries(reports):
        if reason := why(entry):
            groups[reason].append(entry)
    largest_first = sorted(groups.items(), key=lambda group: -len(group[1]))
    lines = []
    for reason, entries in largest_first[:_REASONS_SHOWN]:
        lines += [f"{label}: {_examples(entries)}", f"  {clipped(demangled(reason), _LONGEST_REASON)}"]
    if rest := [entry for _, entries in largest_first[_REASONS_SHOWN:] for entry in entries]:
        lines.append(f"{label} for other reasons: {_examples(rest)}; {IN_THE_REPORT}")
    return lines


def _kept(reports: Sequence[Report]) -> Iterator[str]:
    if kept := [entry for entry in _entries(reports) if entry.kept]:
        registers = " ".join(dict.fromkeys(register for entry in kept for register in entry.kept))
        yield f"kept registers: {_examples(kept)}"
        yield f"  {registers} are not cleared where they may hold a result; settle it with {kept[0].remedy}"


def _handing_over(reports: Sequence[Report]) -> Iterator[str]:
    if handing := [entry for entry in _entries(reports) if entry.hands_over]:
        yield f"may hand over, by a last jump to code whose arguments are unknown: {_examples(handing)}"


def _allowances(reports: Sequence[Report]) -> Iterator[str]:
    if assumed := [entry for entry in _entries(reports) if entry.allowances]:
        callees = sorted({name for entry in assumed for name in entry.allowances})
        yield f"with an allowance: {_examples(assumed)}"
        yield f"  they can reach code outside the file: {some_names(callees)}"


def _cost(reports: Sequence[Report]) -> Iterator[str]:
    before, after = sum(report.input.size for report in reports), sum(report.output.size for report in reports)
    yield f"size: {before:,} -> {after:,} bytes ({after / before - 1:+.0%})"
    extra = max(report.extra_stack for report in reports)
    usual = max(report.usual_extra_stack or report.extra_stack for report in reports)
    line = f"stack: a hardened call touches at most {extra:,} bytes more than the stock one"
    allowances = sorted((each for report in reports for each in report.allowances), key=lambda each: -each.size)
    deep = [*dict.fromkeys(each.name for each in allowances if each.size > SLACK)]
    yield f"{line}, and {usual:,} unless it calls {some_names(deep)}" if extra - usual > SLACK and deep else line
    if any(report.settings.distrust_hints for report in reports):
        yield "  --distrust-hints adds at least 64 bytes for each further level of a recursion"


def _entries(reports: Sequence[Report]) -> list[Entry]:
    return [entry for report in reports for entry in report.entries]


def _examples(entries: Sequence[Entry]) -> str:
    """Exports come first, and functions that are known only by their address last."""
    ordered = sorted(entries, key=lambda entry: (entry.kind != "export", entry.name.startswith("sub_")))
    return some_names([entry.name for entry in ordered])


def _name(report: Report) -> str:
    return Path(report.input.path).name


def _without_address(reason: str) -> str:
    """So that entry points with one cause make one line. `explain` and the report give the address."""
    return re.sub(r" at 0x[0-9a-f]+", "", reason)
