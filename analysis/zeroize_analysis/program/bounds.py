"""The static bound on each function's stack, with the call path that attains it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from zeroize_analysis.facts import ENDLESS, Problem, Program

from .graph import components, graph_of
from .reach import Assumptions, Reach


class PathFrame(NamedTuple):
    name: str
    frame: int


@dataclass(frozen=True, slots=True)
class Bounded:
    size: int
    step: PathFrame
    below: "Bounded | None" = None

    def path(self, limit: int) -> list[PathFrame]:
        """The frames from this function down; those past `limit` are summed into one."""
        steps, link = [self.step], self.below
        while link and len(steps) < limit:
            steps.append(link.step)
            link = link.below
        return [*steps, PathFrame("(further frames)", link.size)] if link else steps


Bound = Bounded | Problem


def find_bounds(
    program: Program, assumptions: Assumptions, reach: dict[int, Reach], dying_calls: Collection[int]
) -> dict[int, Bound]:
    calls = {
        address: [call for call in function.calls if call.address not in dying_calls]
        for address, function in program.functions.items()
    }
    calls |= {address: [] for address in assumptions.depths.keys() & calls.keys()}
    order = components(graph_of(calls, lambda address: (to for call in calls[address] for to in call.functions)))
    bounds: dict[int, Bound] = {}

    def of_function(address: int, component: set[int], escaped: Bounded | None) -> Bound:
        function, name = program.functions[address], program.name(address)
        if address in assumptions.depths:
            return _leaf(f"{name} (declared)", assumptions.depths[address])
        if lost := reach[address].lost:
            return lost
        if function.depth.total >= ENDLESS // 2:
            return Problem("a frame whose size is computed", function.marked_writes[0])
        best = _leaf(name, function.depth.total)
        for call in calls[address]:
            options = [_leaf(f"{name} (allowance)", size) for name, size in assumptions.outside(call).items()]
            for callee in call.functions:
                bound = Problem("recursion", call.address) if callee in component else bounds[callee]
                if isinstance(bound, Problem):
                    return bound
                options.append(bound)
            if call.is_open:
                if escaped is None:
                    return Problem("a call through an open pointer", call.address)
                options.append(escaped)
            for option in options:
                if call.depth.total + option.size > best.size:
                    best = Bounded(call.depth.total + option.size, PathFrame(name, call.depth.total), option)
        return best

    def settle(escaped: Bounded | None) -> None:
        for component in order:
            bounds.update({address: of_function(address, component, escaped) for address in component})

    # An open pointer may lead to any function whose address escapes, so it has a bound only if none of those has
    # such a call itself.
    settle(None)
    escaping = [bound for address in sorted(program.escaping) if isinstance(bound := bounds[address], Bounded)]
    if len(escaping) == len(program.escaping):
        escaping += [_leaf(name, assumptions.imports(name)) for name in sorted(program.escaping_imports)]
        settle(max(escaping, key=lambda bound: bound.size, default=_leaf("", 0)))
    return bounds


def _leaf(name: str, size: int) -> Bounded:
    return Bounded(size, PathFrame(name, size))
