"""The table of overheads for one library."""

from tools import markdown
from tools.benchmark.timing import RowTiming
from tools.benchmark.variants import DEFAULT, STOCK, UNDER_RUN


def render(library: str, timings: list[RowTiming], in_ticks: bool) -> str:
    rows = [_cells(library, timing, in_ticks) for timing in timings]
    return markdown.table(list(rows[0]), [list(row.values()) for row in rows])


def _cells(library: str, timing: RowTiming, in_ticks: bool) -> dict[str, str]:
    cells = {library: timing.row.label, "stock, ticks": f"{timing.ticks(STOCK):,.0f}"}
    for variant in timing.variants:
        if variant != STOCK:
            cells[variant] = f"{timing.ticks(variant):,.0f}" if in_ticks else f"{timing.overhead(variant):+.2%}"
        if variant in (DEFAULT, UNDER_RUN):
            goal = timing.row.goal
            cells[f"goal, {variant}"] = f"{goal[variant == UNDER_RUN]:+.1%}" if goal else ""
        if variant.startswith("isolate") and DEFAULT in timing.variants:
            cells[f"{variant}, ticks over default"] = f"{timing.added_ticks(variant, DEFAULT):+,.0f}"
    return cells
