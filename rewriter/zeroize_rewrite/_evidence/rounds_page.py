"""The parts of a pack's page that only `check` can fill: each round, the cost, and the keys that were learned."""

import statistics
from collections.abc import Callable
from xml.etree.ElementTree import Element

from zeroize_rewrite._reports.evidence import Evidence, Round
from zeroize_rewrite._reports.page import Content, tag
from zeroize_rewrite._reports.search import SoughtSecret
from zeroize_rewrite._reports.text import counted, with_counts

from .markup import cited, section, table

_MOST_KEYS = 200  # of one round; its report has them all


def rounds(pack: Evidence) -> Element:
    how = "did its own work" if pack.rounds[0].attempts is None else "was used by the tester's command"
    rows = (
        [tag("th", _name(each), " ", cited([each.report]), scope="row"), _finds(each), _service(each)]
        for each in pack.rounds
    )
    introduction = f"In each round the program was started anew and {how}. It and its children were then searched."
    return section(
        "rounds", "Every round", introduction, table("comparison", ["Round", "Secrets", "The program"], rows)
    )


def _name(each: Round) -> str:
    return f"Hardened, round {each.number}" if each.number else "Stock"


def _finds(each: Round) -> Element:
    if each.found:
        return tag("td.bad", tag("b", f"{each.found:,} of {each.sought:,} found"), f": {with_counts(each.places)}")
    tone = "good" if each.number and not each.doubt and not each.failure else "doubtful"
    return tag(f"td.{tone}", tag("b", f"None of {each.sought:,} found"), each.doubt and f", but {each.doubt}")


def _service(each: Round) -> Element:
    if each.failure:
        return tag("td.bad", tag("b", "Failed"), f": {each.failure}")
    if each.attempts is None:
        return tag("td.good", tag("b", "Ran"), " without a failure")
    return tag("td.good", tag("b", "Worked"), f": the command succeeded at attempt {each.attempts:,}")


def cost(pack: Evidence) -> Element:
    stock, working = pack.rounds[0], [each for each in pack.rounds[1:] if not each.failure]
    measures: list[tuple[str, Callable[[Round], float | None], float, str]] = [
        ("Time of the command that uses it", lambda each: each.use_seconds, 1e3, "ms"),
        ("Processor time, with its start", lambda each: each.processor_seconds, 1e3, "ms"),
        ("Peak memory of its largest process", lambda each: each.peak_bytes, 1e-6, "MB"),
    ]
    rows = [
        _cost_row(name, [before], [value for value in map(measure, working) if value], scale, unit)
        for name, measure, scale, unit in measures
        if (before := measure(stock))
    ]
    if pack.files:
        sizes = [[sum(getattr(file, side).size for file in pack.files)] for side in ("stock", "hardened")]
        rows.append(_cost_row("Size of the files that were hardened", sizes[0], sizes[1], 1e-6, "MB"))
    introduction = (
        f"One stock round against the median of {counted(len(working), 'hardened round')}, with their range. "
        "The program was being traced, so take the times as a rough guide, and not as a benchmark."
    )
    return section("cost", "The cost", introduction, table("comparison", ["", "Stock", "Hardened", "Change"], rows))


def _cost_row(name: str, before: list[float], after: list[float], scale: float, unit: str) -> Content:
    def shown(values: list[float]) -> Element:
        if not values:
            return tag("td.faint", "not measured")
        spread = f" ({scale * min(values):,.1f} to {scale * max(values):,.1f})" if len(values) > 1 else None
        return tag("td", f"{scale * statistics.median(values):,.1f} {unit}", tag("span.faint", spread))

    change = f"{statistics.median(after) / before[0] - 1:+.0%}" if after else None
    return [tag("th", name, scope="row"), shown(before), shown(after), tag("td", change)]


def learned_keys(pack: Evidence) -> Element | None:
    rows: list[Content] = []
    for each in pack.rounds:
        ranked = sorted(each.learned, key=lambda key: not key.finds)
        rows += ([tag("td", _name(each)), tag("td", tag("code", key.name)), *_fate(key)] for key in ranked[:_MOST_KEYS])
        if rest := len(ranked[_MOST_KEYS:]):
            rows.append(
                [tag("td", _name(each)), tag("td.faint", f"{rest:,} more in ", cited([each.report]), colspan="3")]
            )
    introduction = (
        "Each key is named by the function that took it, the file that gave it, and a fingerprint. A key in use must "
        "be in live memory, so only its copies in freed heap, on a dead stack or in a register count."
    )
    keys = table("keys", ["Round", "Key", "When it was searched for", "Result"], rows)
    return section("learned", "Every learned key", introduction, keys) if rows else None


def _fate(key: SoughtSecret) -> list[Element]:
    state = f"in use, with {counted(key.held, 'live copy', 'live copies')}" if key.state == "in use" else "released"
    result = (
        tag("td.bad", f"{counted(key.finds, 'copy', 'copies')} left") if key.finds else tag("td.plain", "nothing left")
    )
    return [tag("td", state), result]
