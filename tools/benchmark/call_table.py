"""The table of overheads for one library."""

from tools import markdown
from tools.benchmark.timing import RowTiming
from tools.benchmark.variants import DEFAULT, KEYLESS, PEER, STOCK
from tools.benchmark.verdict import verdict

PEER_THRESHOLD, PEER_SHARE = 0.05, 2 / 3  # where the peer costs more than the first, we may cost this share of it
ISOLATE_TICKS = 60


def render(library: str, timings: list[RowTiming], in_ticks: bool) -> str:
    rows = [_cells(library, timing, in_ticks) for timing in timings]
    return markdown.table(list(rows[0]), [list(row.values()) for row in rows])


def _cells(library: str, timing: RowTiming, in_ticks: bool) -> dict[str, str]:
    cells = {library: timing.row.label, "stock, ticks": f"{timing.ticks(STOCK):,.0f}"}
    for variant in timing.variants:
        if variant != STOCK:
            cells[variant] = f"{timing.ticks(variant):,.0f}" if in_ticks else f"{timing.overhead(variant):+.2%}"
        if variant == DEFAULT:
            cells |= _default_verdicts(timing)
        if variant == KEYLESS and DEFAULT in timing.variants:
            added = timing.added_ticks(KEYLESS, DEFAULT)
            cells["its ticks over default"] = f"{added:+,.0f}; {verdict(added, ISOLATE_TICKS, 'd')}"
    return cells


def _default_verdicts(timing: RowTiming) -> dict[str, str]:
    overhead, target = timing.overhead(DEFAULT), timing.row.target
    cells = {"target": "" if target is None else verdict(overhead, target, ".1%")}
    if PEER in timing.variants:
        peer = timing.overhead(PEER)
        cells["2/3 of the peer"] = verdict(overhead, peer * PEER_SHARE, ".1%") if peer > PEER_THRESHOLD else ""
    return cells
