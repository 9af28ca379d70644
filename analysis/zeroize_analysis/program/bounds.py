"""The static bound on each function's stack, with the call path that attains it."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from zeroize_analysis.facts import ENDLESS, CallSite, Problem, Program

from .graph import callees_first
from .reach import Assumptions, Reach

# Stands for every function whose address escapes, since an open pointer may lead to any of them.
_ESCAPED = -1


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
    def calls(address: int) -> Iterator[CallSite]:
        return (call for call in program.functions[address].calls if call.address not in dying_calls)

    def callees(call: CallSite) -> tuple[int, ...]:
        return (*call.functions, _ESCAPED) if call.is_open else call.functions

    def successors(address: int) -> list[int]:
        return (
            sorted(program.escaping) if address == _ESCAPED else [c for call in calls(address) for c in callees(call)]
        )

    def of_escaped() -> Bound:
        found = [bounds.get(address) for address in sorted(program.escaping)]
        known = [bound for bound in found if isinstance(bound, Bounded)]
        known += [leaf(name, assumptions.imports(name)) for name in sorted(program.escaping_imports)]
        is_whole = all(isinstance(bound, Bounded) for bound in found)
        return max(known, key=lambda bound: bound.size, default=leaf("", 0)) if is_whole else Problem("", 0)

    def leaf(name: str, size: int) -> Bounded:
        return Bounded(size, PathFrame(name, size))

    def of_function(address: int) -> Bound:
        function, name = program.functions[address], program.name(address)
        if address in assumptions.depths:
            return leaf(f"{name} (declared)", assumptions.depths[address])
        if lost := reach[address].lost:
            return lost
        if function.depth.total >= ENDLESS // 2:
            return Problem("a frame whose size is computed", function.marked_writes[0])
        best = leaf(name, function.depth.total)
        for call in calls(address):
            options = [leaf(f"{name} (allowance)", size) for name, size in assumptions.outside(call).items()]
            for callee in callees(call):
                bound = bounds.get(callee, Problem("recursion", call.address))
                if isinstance(bound, Problem):
                    return Problem("a call through an open pointer", call.address) if callee == _ESCAPED else bound
                options.append(bound)
            for option in options:
                if call.depth.total + option.size > best.size:
                    best = Bounded(call.depth.total + option.size, PathFrame(name, call.depth.total), option)
        return best

    bounds: dict[int, Bound] = {}
    for address in callees_first([_ESCAPED, *program.functions], successors):
        bounds[address] = of_escaped() if address == _ESCAPED else of_function(address)
    del bounds[_ESCAPED]
    return bounds
