"""The corpus table and the notes under it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tools import markdown
from tools.corpus.comparison import Comparison, failures, passes
from tools.harden import HardenedSet

REQUIRED_COVERAGE = 0.995
SHOWN_DIFFERENCES = 20


@dataclass(frozen=True)
class SubjectResult:
    name: str
    hardened: HardenedSet
    comparisons: list[Comparison]

    @property
    def entries(self) -> list[dict[str, Any]]:
        return [entry for report in self.hardened.reports for entry in report["entries"]]

    def graded(self, grade: str) -> list[dict[str, Any]]:
        return [entry for entry in self.entries if entry["grade"] == grade]

    @property
    def coverage(self) -> float:
        return 1 - len(self.graded("uncovered")) / len(self.entries)

    @property
    def growth(self) -> float:
        before, after = (sum(report[side]["size"] for report in self.hardened.reports) for side in ("input", "output"))
        return float(after / before - 1)

    @property
    def acceptable(self) -> bool:
        return self.coverage >= REQUIRED_COVERAGE and not any(each.differences for each in self.comparisons)


def render(outcomes: list[SubjectResult]) -> str:
    heading = ("library", "entry points", "covered", "waived", "keep a register", "size", "suite", "result")
    notes = [note for outcome in outcomes for note in _notes(outcome)]
    return "\n".join([markdown.table(heading, map(_row, outcomes)), "", *notes])


def _row(outcome: SubjectResult) -> list[str]:
    entries = outcome.entries
    return [
        outcome.name,
        f"{len(entries):,}",
        f"{outcome.coverage:.2%}",
        str(len(outcome.graded("waived"))),
        f"{sum(bool(entry['kept']) for entry in entries) / len(entries):.1%}",
        f"{outcome.growth:+.0%}",
        "; ".join(comparison.suite.title for comparison in outcome.comparisons),
        "; ".join(map(_result, outcome.comparisons)),
    ]


def _result(comparison: Comparison) -> str:
    if comparison.differences:
        return f"**{len(comparison.differences):,} differ from stock**"
    failed = len(failures(comparison.hardened))
    passed = len(passes(comparison.hardened))
    return f"{passed:,} pass and {failed} fail, as stock" if failed else f"{passed:,} pass, as stock"


def _notes(outcome: SubjectResult) -> Iterator[str]:
    if outcome.coverage < REQUIRED_COVERAGE:
        yield f"- {outcome.name}: **less than {REQUIRED_COVERAGE:.1%} is covered**"
    by_reason = defaultdict(list)
    for entry in outcome.graded("uncovered"):
        by_reason[entry["reason"]].append(f"`{entry['name']}`")
    for reason, names in by_reason.items():
        yield f"- {outcome.name}, uncovered: {', '.join(names)} ({reason})"
    for comparison in outcome.comparisons:
        subject = f"{outcome.name}, {comparison.suite.title}"
        if failed := failures(comparison.stock):
            yield f"- {subject}, failing on the stock library: {', '.join(f'`{name}`' for name in failed)}"
        if comparison.differences:
            yield f"- {subject}, differences (output in {comparison.log}):"
        for name, (stock, hardened) in list(comparison.differences.items())[:SHOWN_DIFFERENCES]:
            yield f"  - `{name}`: stock {stock}, hardened {hardened}"
