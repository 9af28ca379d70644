"""The call graph below one entry point, ready to be drawn."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

from zeroize_analysis.facts import ENDLESS, CallSite
from zeroize_analysis.program.bounds import Bounded
from zeroize_analysis.program.reach import CALLBACK

from zeroize_rewrite._console.shorten import readable
from zeroize_rewrite._core.plan.cross_check import CheckedPlan
from zeroize_rewrite._reports.model import Entry
from zeroize_rewrite._reports.text import plain

NodeKey = int | str  # a function's address, or the name of an allowance
FoundBy = Literal["both", "ours", "angr"]


class GraphNode(NamedTuple):
    name: str  # printable
    detail: str
    is_outside: bool


@dataclass(frozen=True)
class CallGraph:
    title: str
    nodes: dict[NodeKey, GraphNode]  # the deepest path first, and then what lies nearest to it
    edges: dict[tuple[NodeKey, NodeKey], FoundBy]
    deepest_path: list[NodeKey]  # only the entry point, if it has no bound
    is_bounded: bool


def call_graph(checked: CheckedPlan, entry: Entry) -> CallGraph:
    """Calls that end the process are left out, as they are from the bound."""
    path, edges = _deepest_path(checked, entry.address), dict[tuple[NodeKey, NodeKey], FoundBy]()
    pending = list(dict.fromkeys(path))
    nodes = {key: _node(checked, key) for key in pending}
    for caller in pending:
        if isinstance(caller, str):
            continue
        for callee, found_by in _callees(checked, caller):
            if edges.get((caller, callee), "ours") == "ours":
                edges[caller, callee] = found_by
            if callee not in nodes:
                nodes[callee] = _node(checked, callee)
                pending.append(callee)
    for step in pairwise(path):  # one through an open pointer is no edge so far
        edges.setdefault(step, "ours")
    nodes[entry.address] = nodes[entry.address]._replace(name=plain(readable(entry.name)))
    bound = checked.plan.depths.bounds[entry.address]
    verdict = f"the deepest path takes {bound.size:,} bytes" if isinstance(bound, Bounded) else f"no bound: {bound}"
    return CallGraph(f"{nodes[entry.address].name}: {plain(verdict)}", nodes, edges, path, isinstance(bound, Bounded))


def _calls(checked: CheckedPlan, address: int) -> list[CallSite]:
    if address in checked.library.assumptions.depths:
        return []
    dying = checked.plan.depths.reserves.dying_calls
    return [call for call in checked.library.program.functions[address].calls if call.address not in dying]


def _callees(checked: CheckedPlan, address: int) -> Iterator[tuple[NodeKey, FoundBy]]:
    adopted = {each.what.address for each in checked.adopted if each.function == address}
    edges = checked.opinion.frames[address].edges if checked.opinion else {}
    seconded = {(edge.site, edge.target) for edge in edges}
    for call in _calls(checked, address):
        callees: list[NodeKey] = [*call.functions, *checked.library.assumptions.outside(call)]
        for callee in callees:
            if (call.address, callee) not in seconded:
                yield callee, "ours"
            else:
                yield callee, "angr" if call.address in adopted else "both"


def _deepest_path(checked: CheckedPlan, address: int) -> list[NodeKey]:
    """A bound names its frames, and names may repeat. So each is looked for among the callees of the one before."""
    bounds, path = checked.plan.depths.bounds, list[NodeKey]([address])
    link = bounds[address]
    while isinstance(link, Bounded) and link.below:
        link = link.below
        candidates = [to for call in _calls(checked, address) for to in call.functions]
        for address in (*candidates, *sorted(checked.library.program.escaping)):
            bound = bounds[address]
            if isinstance(bound, Bounded) and (bound.size, bound.step) == (link.size, link.step):
                path.append(address)
                break
        else:
            return [*path, link.step.name.removesuffix(" (allowance)")]
    return path


def _node(checked: CheckedPlan, key: NodeKey) -> GraphNode:
    library = checked.library
    if isinstance(key, str):
        size = checked.plan.depths.reserves.allowances.get(key) or library.allowances.of(key)
        return GraphNode(
            "code behind a pointer" if key == CALLBACK else plain(readable(key)), f"allowed {size:,}", True
        )
    frame, bound = library.program.functions[key].depth.total, checked.plan.depths.bounds[key]
    parts = [
        f"frame {frame:,}" if frame < ENDLESS // 2 else "computed frame",
        f"bound {bound.size:,}" if isinstance(bound, Bounded) else "no bound",
    ]
    if (second := checked.second_bounds.get(key)) and second.size is not None:
        parts.append(f"angr {second.size:,}+" if second.unfollowed else f"angr {second.size:,}")
    return GraphNode(plain(readable(library.names(key)[0])), ", ".join(parts), False)
