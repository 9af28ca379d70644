"""Where two traces of one function differ.

After a branch that the two runs took differently, the comparison goes on where they must meet again: at the branch's
post-dominator in the graph of all that either trace did. What lies between is not compared.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import networkx
from zeroize_analysis.facts import Instruction

from zeroize_rewrite._core.emulate.instructions import bare

_RETURN = -1


class Site(NamedTuple):
    address: int
    kind: Literal["branch", "address"]
    caller: int  # the instruction that called the function which it is in
    touched: int = 0  # one of the addresses that it used


class Step(NamedTuple):
    """Straight-line code, known by the branch that ends it."""

    start: int
    branch: int
    level: int  # of nested calls
    accesses: dict[int, list[int]]  # by instruction
    call: int  # the instruction that called the function which it is in


def steps(trace: Iterable[int], lines: Mapping[int, Instruction | None]) -> list[Step]:
    """`trace` names the instruction of each access."""
    found: list[Step] = []
    calls, start, events = [0], None, iter(trace)
    accesses: dict[int, list[int]] = {}
    for event in events:
        if event < 0:
            accesses.setdefault(~event, []).append(~next(events))
            continue
        if start is None:
            start, accesses = event, {}
        if last := lines[event]:
            found.append(Step(start, last.address, len(calls), accesses, calls[-1]))
            start, name = None, bare(last.mnemonic)
            if name == "call":
                calls.append(last.address)
            elif name == "ret" and len(calls) > 1:
                calls.pop()
    return found


def divergences(first: Sequence[Step], second: Sequence[Step]) -> set[Site]:
    sites: dict[tuple[int, str, int], Site] = {}
    meetings: dict[int, int] | None = None
    i = j = 0
    while i < len(first) and j < len(second):
        a, b = first[i], second[j]
        for instruction in a.accesses.keys() & b.accesses.keys() if a.accesses != b.accesses else ():
            for one, other in zip(a.accesses[instruction], b.accesses[instruction], strict=False):
                if one != other:
                    sites[instruction, "address", a.call] = Site(instruction, "address", a.call, one)
        i, j = i + 1, j + 1
        if i < len(first) and j < len(second) and (first[i][:2] != second[j][:2]):
            sites[a.branch, "branch", a.call] = Site(a.branch, "branch", a.call)
            meetings = meetings or _post_dominators(first, second)
            meeting = meetings.get(a.branch, _RETURN)
            i, j = _skip(first, i, meeting, a.level), _skip(second, j, meeting, b.level)
            if i < len(first) and j < len(second) and first[i].branch != second[j].branch:
                break  # as after a longjmp
    return set(sites.values())


def _skip(trace: Sequence[Step], at: int, meeting: int, level: int) -> int:
    while at < len(trace) and trace[at].level >= level and (trace[at].level, trace[at].branch) != (level, meeting):
        at += 1
    return at


def _post_dominators(*traces: Sequence[Step]) -> dict[int, int]:
    backwards = set()
    for trace in traces:
        last: dict[int, int] = {}  # by level
        for step in trace:
            if step.level + 1 in last:
                backwards.add((_RETURN, last.pop(step.level + 1)))
            if step.level in last:
                backwards.add((step.branch, last[step.level]))
            last[step.level] = step.branch
        backwards |= {(_RETURN, branch) for branch in last.values()}
    return dict(networkx.immediate_dominators(networkx.DiGraph(sorted(backwards)), _RETURN))
