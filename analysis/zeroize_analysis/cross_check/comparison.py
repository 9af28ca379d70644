"""The second bound on each function's stack, and where the second opinion goes deeper than the first."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import networkx

from zeroize_analysis import libc
from zeroize_analysis.facts import Function, Problem
from zeroize_analysis.program.reach import Assumptions

from .frames import CallEdge, SecondFrame


class SecondBound(NamedTuple):
    size: int | None  # over the paths that angr could follow; None if one of them is recursive
    unfollowed: Problem | None  # one place on those paths where it could not


class Excess(NamedTuple):
    what: str
    address: int
    first: int
    second: int


def second_bounds(
    frames: Mapping[int, SecondFrame], assumptions: Assumptions, dying_calls: Collection[int]
) -> dict[int, SecondBound]:
    """A call that ends the process counts in neither bound, provided that angr too finds no way back from it."""
    edges: dict[int, dict[CallEdge, int | None]] = {address: {} for address in frames}
    for address in frames.keys() - assumptions.depths.keys():
        frame = frames[address]
        left_out = {site for site in frame.ending_calls if site in dying_calls}
        edges[address] = {edge: depth for edge, depth in frame.edges.items() if edge.site not in left_out}
    graph = networkx.DiGraph({at: [edge.target for edge in edges[at] if edge.target in frames] for at in frames})
    cycles, bounds = networkx.condensation(graph), dict[int, SecondBound]()

    def of_function(address: int) -> SecondBound:
        if address in assumptions.depths:
            return SecondBound(assumptions.depths[address], None)
        size, unfollowed = frames[address].depth, min(frames[address].unfollowed, key=_address, default=None)
        for edge, depth in edges[address].items():
            below = libc.LAZY_BINDING_ALLOWANCE if edge.is_lazy else 0
            if isinstance(edge.target, str):
                below = max(below, assumptions.imports(edge.target))
            elif isinstance(edge.target, int) and edge.target in frames:
                callee = bounds.get(edge.target, SecondBound(None, Problem("recursion", edge.site)))
                if callee.size is None:
                    return callee
                below, unfollowed = max(below, callee.size), unfollowed or callee.unfollowed
            if depth is not None:
                size = max(size, depth + below)
        return SecondBound(size, unfollowed)

    for cycle in reversed(list(networkx.topological_sort(cycles))):
        bounds |= {address: of_function(address) for address in cycles.nodes[cycle]["members"]}
    return bounds


def excesses(function: Function, frame: SecondFrame) -> Iterator[Excess]:
    """Function by function, so that a deeper path elsewhere cannot hide a frame that is too small."""
    if frame.depth > function.depth.total:
        yield Excess("its frame", frame.deepest_at, function.depth.total, frame.depth)
    depths = {call.address: call.depth.total for call in function.calls}
    for edge, depth in frame.edges.items():
        if depth is not None and depth > depths.get(edge.site, depth):
            yield Excess("the depth of its call", edge.site, depths[edge.site], depth)


def _address(problem: Problem) -> tuple[int, str]:
    return problem.address, problem.reason
