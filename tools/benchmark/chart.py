"""Overhead against message length, as an SVG with one panel for each operation."""

import math
from collections import defaultdict
from collections.abc import Iterator

from tools.benchmark.cases import LENGTHS
from tools.benchmark.timing import RowTiming
from tools.benchmark.variants import DEFAULT, OPTIONS, PEER, UNBLOCKED

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = dict(
    zip(
        [*(variant for variant in OPTIONS if variant != UNBLOCKED), PEER],
        ["#0072b2", "#56b4e9", "#009e73", "#e69f00", "#cc79a7", "#f0e442", "#000000", "#999999", "#d55e00"],
        strict=True,
    )
)
COLUMNS, PANEL_WIDTH, PANEL_HEIGHT = 3, 300, 260
LEFT, RIGHT, TOP, BOTTOM = 55, 275, 35, 225  # the plot inside a panel
HEADER = 60
GRID = (0.001, 0.01, 0.1, 1.0, 10.0)  # overheads; anything outside is drawn at the edge


def draw(timings: dict[str, list[RowTiming]]) -> str:
    series = defaultdict(list)
    for library, rows in timings.items():
        for timing in rows:
            if timing.row.length:
                series[f"{library}: {timing.row.operation}"].append(timing)
    panels = {title: rows for title, rows in series.items() if len(rows) == len(LENGTHS)}
    shown = [variant for variant in COLOURS if any(variant in rows[0].variants for rows in panels.values())]

    width, height = COLUMNS * PANEL_WIDTH, HEADER + math.ceil(len(panels) / COLUMNS) * PANEL_HEIGHT
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}"'
        ' font-family="sans-serif" font-size="12">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        '<text x="15" y="22" font-size="15">Time added to a call, by message length (both scales logarithmic)</text>',
        *_legend(shown, width),
    ]
    for index, (title, rows) in enumerate(panels.items()):
        line, column = divmod(index, COLUMNS)
        origin = f"{column * PANEL_WIDTH} {HEADER + line * PANEL_HEIGHT}"
        parts += [f'<g transform="translate({origin})">', *_axes(title), *_lines(rows), "</g>"]
    return "\n".join([*parts, "</svg>", ""])


def _legend(variants: list[str], width: int) -> Iterator[str]:
    for index, variant in enumerate(variants):
        x = 15 + index * (width - 15) // len(COLOURS)
        yield f'<path d="M{x} 44h14" stroke="{COLOURS[variant]}" stroke-width="3"/>'
        yield f'<text x="{x + 18}" y="48">{variant}</text>'


def _axes(title: str) -> Iterator[str]:
    yield f'<text x="{LEFT}" y="{TOP - 14}" font-weight="bold">{title}</text>'
    for overhead in GRID:
        label = f"{'&#8804;' if overhead == GRID[0] else ''}{overhead * 100:g}%"
        yield f'<path d="M{LEFT} {_y(overhead)}H{RIGHT}" stroke="#ddd"/>'
        yield f'<text x="{LEFT - 6}" y="{_y(overhead)}" dy="4" text-anchor="end">{label}</text>'
    for length, label in LENGTHS.items():
        yield f'<text x="{_x(length)}" y="{BOTTOM + 18}" text-anchor="middle">{label}</text>'


def _lines(rows: list[RowTiming]) -> Iterator[str]:
    for variant in reversed(COLOURS):  # the default comes out on top
        if variant in rows[0].variants:
            points = " ".join(f"{_x(n)},{_y(row.overhead(variant))}" for n, row in zip(LENGTHS, rows, strict=True))
            thickness = 3 if variant in (DEFAULT, PEER) else 1.2
            yield f'<polyline points="{points}" fill="none" stroke="{COLOURS[variant]}" stroke-width="{thickness}"/>'


def _x(length: int) -> float:
    return round(LEFT + (RIGHT - LEFT) * _position(length, min(LENGTHS), max(LENGTHS)), 1)


def _y(overhead: float) -> float:
    return round(BOTTOM + (TOP - BOTTOM) * _position(overhead, GRID[0], GRID[-1]), 1)


def _position(value: float, low: float, high: float) -> float:
    return math.log(min(max(value, low), high) / low, high / low)
