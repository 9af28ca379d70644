"""Draws a call graph: as SVG, which needs no other program, or whole in Graphviz's language."""

from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

import networkx

from zeroize_rewrite._errors import InputError
from zeroize_rewrite._reports.text import clipped

from .call_graph import CallGraph, FoundBy, NodeKey

_MOST_BOXES = 60  # more cannot be read
_LONGEST_NAME = 38
# In pixels.
_WIDTH, _HEIGHT, _LANE, _COLUMN_GAP, _ROW_GAP, _MARGIN, _HEADING, _LEAST_WIDTH = 290, 40, 2, 56, 10, 16, 84, 900
_DEEPEST, _ADOPTED, _PLAIN, _OUTSIDE = "#cc3d1f", "#b57600", "#868f9b", "#e9ebef"
_LEGEND = (
    "Red is the deepest path. A dashed call is one that angr does not confirm, and an amber one only angr found.",
    "Grey boxes are code outside the file. Figures are bytes; + means that angr could not follow every path.",
)


def drawer(path: Path) -> Callable[[CallGraph], str]:
    found = {".svg": as_svg, ".dot": as_dot}.get(path.suffix.lower())
    if found is None:
        raise InputError(f"{path}: a graph's name must end in .svg or .dot")
    return found


def as_dot(graph: CallGraph) -> str:
    def quoted(*lines: str) -> str:
        escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
        return '"' + "\\n".join(line.translate(escapes) for line in lines) + '"'

    numbers, deepest = {key: number for number, key in enumerate(graph.nodes)}, set(pairwise(graph.deepest_path))
    lines = [f"label={quoted(graph.title, *_LEGEND)}", "labelloc=t", "rankdir=LR", "node [shape=box, style=filled]"]
    for key, node in graph.nodes.items():
        colours = f'color="{_outline(graph, key)}", fillcolor="{_OUTSIDE if node.is_outside else "white"}"'
        lines.append(f"n{numbers[key]} [label={quoted(node.name, node.detail)}, {colours}]")
    for (caller, callee), found_by in graph.edges.items():
        colour, width = _stroke(found_by, (caller, callee) in deepest)
        style = "dashed" if found_by == "ours" else "solid"
        lines.append(f'n{numbers[caller]} -> n{numbers[callee]} [color="{colour}", penwidth={width}, style={style}]')
    return "digraph calls {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"


class _Spot(NamedTuple):
    """A function's box, or a lane by which calls to it cross an earlier column."""

    key: NodeKey
    column: int


def as_svg(graph: CallGraph) -> str:
    shown = list(graph.nodes)[: max(_MOST_BOXES, len(graph.deepest_path))]
    edges = networkx.DiGraph([edge for edge in graph.edges if edge[0] in shown and edge[1] in shown])
    edges.add_nodes_from(shown)
    columns = _columns(edges, graph.deepest_path)
    routes = {
        (caller, callee): [_Spot(caller, columns[caller])]
        + [_Spot(callee, column) for column in range(columns[caller] + 1, columns[callee] + 1)]
        for caller, callee in edges.edges
    }
    middles = _middles(columns, list(routes.values()), graph.deepest_path)

    width = max(_left(max(columns.values())) + _WIDTH + _COLUMN_GAP, _LEAST_WIDTH)
    height = max(middles.values()) + _HEIGHT + _MARGIN
    picture = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "monospace", "font-size": "11"})
    picture.attrib |= {"width": str(width), "height": str(height), "viewBox": f"0 0 {width} {height}"}
    _add(picture, "title", graph.title)
    _add(picture, "rect", width=width, height=height, fill="white")
    _add(picture, "text", graph.title, x=_MARGIN, y=22, font_size=14, font_weight="bold")
    left_out = len(graph.nodes) - len(shown)
    captions = [*_LEGEND, f"{left_out:,} more boxes are left out; a .dot file has them all."] if left_out else _LEGEND
    for number, caption in enumerate(captions):
        _add(picture, "text", caption, x=_MARGIN, y=40 + 14 * number)
    deepest = set(pairwise(graph.deepest_path))
    for edge in sorted(routes, key=deepest.__contains__):
        colour, thickness = _stroke(graph.edges[edge], edge in deepest)
        callee = _Spot(edge[1], columns[edge[1]])
        line = _curve(routes[edge], middles) if len(routes[edge]) > 1 else _curve_back(routes[edge][0], callee, middles)
        dashes = "5 4" if graph.edges[edge] == "ours" else "none"
        _add(picture, "path", d=line, fill="none", stroke=colour, stroke_width=thickness, stroke_dasharray=dashes)
        _add(picture, "path", d=f"M{_left(callee.column)} {middles[callee]}l-8 -4v8z", fill=colour)
    for key in shown:
        node, x, y = graph.nodes[key], _left(columns[key]), middles[_Spot(key, columns[key])] - _HEIGHT // 2
        box, fill = _add(picture, "g"), _OUTSIDE if node.is_outside else "white"
        _add(box, "title", node.name)
        _add(box, "rect", x=x, y=y, width=_WIDTH, height=_HEIGHT, rx=4, fill=fill, stroke=_outline(graph, key))
        _add(box, "text", clipped(node.name, _LONGEST_NAME), x=x + 8, y=y + 16, font_weight="bold")
        _add(box, "text", node.detail, x=x + 8, y=y + 31)
    return tostring(picture, encoding="unicode") + "\n"


def _columns(edges: networkx.DiGraph, path: list[NodeKey]) -> dict[NodeKey, int]:
    """Each function lies to the right of its callers, except over the calls that close a cycle."""
    order = list(networkx.dfs_postorder_nodes(edges, path[0]))[::-1]
    columns: dict[NodeKey, int] = {}
    for key in order:
        columns[key] = max((columns[caller] + 1 for caller in edges.predecessors(key) if caller in columns), default=0)
    return columns


def _middles(columns: dict[NodeKey, int], routes: list[list[_Spot]], path: list[NodeKey]) -> dict[_Spot, int]:
    """The deepest path runs along the top. Below it, each spot is as near as it can be to those that lead to it."""
    sources: defaultdict[_Spot, list[_Spot]] = defaultdict(list)
    for route in routes:
        for source, spot in pairwise(route):
            sources[spot].append(source)
    on_top = {_Spot(to, at) for key, to in pairwise(path) for at in range(columns[key] + 1, columns[to] + 1)}
    middles = {_Spot(path[0], 0): _HEADING + _HEIGHT // 2}
    for column in range(1, max(columns.values()) + 1):
        spots, y = [spot for spot in sources if spot.column == column], _HEADING
        for spot in sorted(spots, key=lambda spot: (spot not in on_top, fmean(middles[at] for at in sources[spot]))):
            height = _HEIGHT if columns[spot.key] == column or spot in on_top else _LANE
            middles[spot] = y + height // 2
            y += height + _ROW_GAP
    return middles


def _curve(route: list[_Spot], middles: dict[_Spot, int]) -> str:
    line = f"M{_left(route[0].column)} {middles[route[0]]}"
    for source, spot in pairwise(route):
        x, bend = _left(spot.column), _left(spot.column) - _COLUMN_GAP // 2
        line += f"H{x - _COLUMN_GAP}C{bend} {middles[source]} {bend} {middles[spot]} {x} {middles[spot]}"
    return line


def _curve_back(caller: _Spot, callee: _Spot, middles: dict[_Spot, int]) -> str:
    """Recursion: out to the right, back through the gap under the caller, and in from the left."""
    under, before = middles[caller] + (_HEIGHT + _ROW_GAP) // 2, _left(callee.column) - 12
    return f"M{_left(caller.column) + _WIDTH} {middles[caller]}h12V{under}H{before}V{middles[callee]}h12"


def _left(column: int) -> int:
    return _MARGIN + column * (_WIDTH + _COLUMN_GAP)


def _outline(graph: CallGraph, key: NodeKey) -> str:
    return _DEEPEST if graph.is_bounded and key in graph.deepest_path else _PLAIN


def _stroke(found_by: FoundBy, is_deepest: bool) -> tuple[str, int]:
    if found_by == "angr":
        return _ADOPTED, 3 if is_deepest else 2
    return (_DEEPEST, 3) if is_deepest else (_PLAIN, 1)


def _add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> Element:
    element = SubElement(parent, tag, {name.replace("_", "-"): str(value) for name, value in attributes.items()})
    element.text = text
    return element
