"""The evaluator's test: what the searches found before hardening and after it, and what that shows."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from zeroize_rewrite._batch.heap_wipe import WIPE
from zeroize_rewrite._reports.evidence import Claim, Copies, SearchRun, SecretRow, SecretTally, Side, TestOutcome
from zeroize_rewrite._reports.search import Caller, Search, SecretFind
from zeroize_rewrite._reports.text import counted, listed
from zeroize_rewrite._reports.vocabulary import MOMENTS

from .joining import JoinedReports, SidedSearch, base_name, is_same_name

_KEY_LOG_NAME = re.compile(r".*:\d+ ([A-Z][A-Z0-9_]*)", re.DOTALL)
_FINGERPRINT = re.compile(r", [0-9a-f]{16}\Z")
_UNKNOWN = "keys that their structure gives away"
_CALLERS_NAMED = 3


class BeforeAndAfter:
    def __init__(self, joined: JoinedReports) -> None:
        self._joined = joined
        self._sides: dict[Side, list[SidedSearch]] = {"before": [], "after": []}
        for search in joined.searches:
            self._sides[search.side].append(search)
        self.runs = [self._run(search) for searches in self._sides.values() for search in searches]
        before, after = (_counts_by_secret([s.source.document for s in searches]) for searches in self._sides.values())
        rows = [SecretRow(name, before.get(name), after.get(name)) for name in before | after]
        self.rows = sorted(rows, key=lambda row: (-_copies(row.after), -_copies(row.before)))

    def subjects(self) -> list[str]:
        """The programs in which a secret was found, or else all that were searched."""
        holders = {program for search in self._joined.searches for program, _ in self._held(search)}
        return sorted(holders or {name for run in self.runs for name in run.programs})

    def conclusion(self) -> tuple[TestOutcome, str]:
        if not self.runs:
            return "not shown", "No search is among the reports, so the pack does not show that a secret is gone."
        (found, sought), (left, sought_after) = self._totals("before"), self._totals("after")
        before = f"Before hardening, {found:,} of {counted(sought, 'secret')} could be found." if sought else ""
        if left:
            return "left", f"{before} After hardening, {left:,} of {sought_after:,} can still be found.".lstrip()
        if not sought_after:
            return "not shown", f"{before} No search was made after hardening.".lstrip()
        after = f"After hardening, none of {sought_after:,} was found"
        if doubt := next(self._doubts(), None):
            return "not shown", f"{before} {after}, but {doubt}.".lstrip()
        return "gone", f"{before} {after}."

    def open_points(self) -> Iterator[Claim]:
        for search in self._joined.searches:
            report, cited = search.source.document, [search.source.number]
            if not search.is_checked:
                yield Claim(
                    f"That this search was made {search.side} hardening is the word of who made the pack.", [], cited
                )
            if search.side == "after":
                yield from (Claim(text, [], cited) for text in _gaps(report))
                yield from self._other_files(search)
        moments = {side: {m for run in self.runs if run.side == side for m in run.moments} for side in self._sides}
        if moments["after"] == {MOMENTS["exit"]} and moments["before"] - moments["after"]:
            yield Claim(
                "After hardening, the program was searched only at its exit, when its clean-up had already run."
            )

    def limits(self) -> Iterator[Claim]:
        if len(after := self._sides["after"]) == 1:
            text = "Only one search was made after hardening, and what a program leaves may differ from run to run."
            yield Claim(f"{text} `zeroize-rewrite check` makes five.", [], [after[0].source.number])

    def _totals(self, side: Side) -> tuple[int, int]:
        totals = [counts for row in self.rows if (counts := getattr(row, side))]
        return sum(counts.found for counts in totals), sum(counts.sought for counts in totals)

    def _doubts(self) -> Iterator[str]:
        """Why an empty search afterwards shows nothing."""
        after = [run for run in self.runs if run.side == "after"]
        if not all(run.is_complete for run in after):
            yield "that search was not complete"
        if not self._sides["before"]:
            yield "there is no search from before it to show that the test can fail"
        if not self._totals("before")[0]:
            yield "the test found none before it either, so it does not show that hardening removed one"
        if missed := [row.name for row in self.rows if _copies(row.before) and row.after is None]:
            yield f"it did not look for {listed(missed)}"
        held = {pair for search in self._sides["before"] for pair in self._held(search)}
        searched = {
            (program, row)
            for search in self._sides["after"]
            for program in set(self._programs(search).values())
            for row in sought_rows(search.source.document)
        }
        for program, name in sorted(held - searched):
            yield f"it did not search {program} for {name}"

    def _programs(self, search: SidedSearch) -> dict[int, str]:
        """Names the program of each process. A hardened program goes by the name of its stock file."""
        report, names = search.source.document, {}
        for file in report.files:
            for pair in filter(None, [self._joined.with_hardened(file.sha256), *self._joined.with_stock(file.sha256)]):
                names[file.path] = pair.stock.path
        return {each.pid: base_name(names.get(each.program, each.program)) for each in report.processes}

    def _held(self, search: SidedSearch) -> set[tuple[str, str]]:
        """Which program held which secret."""
        programs = self._programs(search)
        return {(programs[find.pid], row_name(find.secret)) for find in search.source.document.finds}

    def _run(self, search: SidedSearch) -> SearchRun:
        report = search.source.document
        hardened = [file for file in report.files if file.hardened or self._joined.with_hardened(file.sha256)]
        return SearchRun(
            report=search.source.number,
            side=search.side,
            side_from="hashes" if search.is_checked else "user",
            programs=list(dict.fromkeys(self._programs(search).values())),
            moments=list(dict.fromkeys(MOMENTS[process.moment] for process in report.processes)),
            processes=len(report.processes),
            bytes_searched=sum(process.bytes_searched for process in report.processes),
            is_complete=report.verdict != "incomplete" and not any(_gaps(report)),
            hardened_files=list(dict.fromkeys(self._joined.name_of(file.path, file.sha256) for file in hardened)),
            wipes_heap=any(base_name(file.path) == WIPE for file in report.files),
        )

    def _other_files(self, search: SidedSearch) -> Iterator[Claim]:
        """What a search after hardening had loaded that is not what the rewrites were about."""
        joined, files, cited = self._joined, search.source.document.files, [search.source.number]
        for file in files:
            for pair in joined.with_stock(file.sha256):
                yield Claim("After hardening, a searched process had still loaded the stock file.", [pair.name], cited)
            if search.is_checked and any(pair.is_named_like(file.path) for pair in joined.pairs):
                if not file.sha256:
                    yield Claim(f"{file.path} was loaded, and could not be read to take its hash.", [], cited)
                elif file.hardened and not joined.with_hardened(file.sha256):
                    yield Claim(f"{file.path} was loaded, and is not the copy that was written.", [], cited)
        # An allowance holds for the dependency's hardened copy too, which wipes for itself.
        loaded = [(f.path, p.stock.sha256 if (p := joined.with_hardened(f.sha256)) else f.sha256) for f in files]
        for pair in filter(None, (joined.with_hardened(file.sha256) for file in files)):
            for path, sha256 in (pair.rewrite.dependencies if pair.rewrite else {}).items():
                hashes = {digest for name, digest in loaded if digest and is_same_name(name, path)}
                if hashes and sha256 not in hashes:
                    text = f"It ran with another {base_name(path)} than the one whose use of the stack was allowed for."
                    yield Claim(text, [pair.name], [pair.source.number, *cited])


def _gaps(report: Search) -> Iterator[str]:
    if report.exit_status:
        yield f"The searched command failed with status {report.exit_status}, and may never have used its secrets."
    if not report.processes:
        yield "No process was searched."
    for reason, count in Counter(gap.reason for gap in report.unsearched).items():
        yield f"Not searched, in {counted(count, 'place')}: {reason}."


def _copies(counts: SecretTally | None) -> int:
    return sum(each.count for each in counts.copies) if counts else 0


def row_name(secret: str) -> str:
    """Each connection has secrets of its own, and a key's file may be reached by another path."""
    if _FINGERPRINT.search(secret):
        return _UNKNOWN if secret.startswith("unknown ") else _FINGERPRINT.sub("", secret)
    from_key_log = _KEY_LOG_NAME.fullmatch(secret)
    return f"TLS {from_key_log[1]}" if from_key_log else secret.rpartition("/")[2]


def sought_rows(report: Search) -> list[str]:
    """The row of each secret. A search for unknown keys that found none has still looked for them."""
    rows = [row_name(secret.name) for secret in report.secrets]
    return rows + [_UNKNOWN] * (report.unknown_keys and _UNKNOWN not in rows)


def _counts_by_secret(reports: Sequence[Search]) -> dict[str, SecretTally]:
    sought = Counter(row for report in reports for row in sought_rows(report))
    found = Counter(row_name(secret.name) for report in reports for secret in report.secrets if secret.finds)
    finds: defaultdict[str, list[SecretFind]] = defaultdict(list)
    for find in (find for report in reports for find in report.finds):
        finds[row_name(find.secret)].append(find)
    return {
        name: SecretTally(sought=n, found=found[name], copies=_grouped_copies(finds[name]))
        for name, n in sought.items()
    }


def _grouped_copies(finds: Sequence[SecretFind]) -> list[Copies]:
    groups: defaultdict[tuple[str, str, str | None, str | None], list[SecretFind]] = defaultdict(list)
    for find in finds:
        stacks = (find.origin.allocated_by, find.origin.freed_by) if find.origin else (None, None)
        groups[find.place, find.form, _callers(stacks[0]), _callers(stacks[1])].append(find)
    return [
        Copies(
            place=place,
            form=form,
            count=len(group),
            whole=sum(find.whole for find in group),
            allocated_by=allocated_by,
            freed_by=freed_by,
            remedy=group[0].remedy,
        )
        for (place, form, allocated_by, freed_by), group in sorted(groups.items(), key=lambda item: -len(item[1]))
    ]


def _callers(stack: Sequence[Caller] | None) -> str | None:
    names = [caller.function for caller in stack or () if caller.function and not caller.function.startswith("_")]
    return " < ".join(names[:_CALLERS_NAMED]) or None
