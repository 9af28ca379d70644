"""Finds the dependencies that a wrapped call can reach, and that may leave bytes where it does not wipe."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from zeroize_analysis.facts import CallSite, Problem
from zeroize_analysis.program.graph import callees_first

from zeroize_rewrite._core.plan.allowances import NeededLibrary
from zeroize_rewrite._core.plan.analysed import AnalysedLibrary
from zeroize_rewrite._core.plan.dependency import StackUse
from zeroize_rewrite._core.plan.plan import Plan
from zeroize_rewrite._core.plan.strategy import forwards, tail_calls
from zeroize_rewrite._reports.model import DeepDependency
from zeroize_rewrite._system.runtimes import is_runtime

# Stands for the functions whose address a dependency hands out.
_BY_POINTER = ""


class _Way(NamedTuple):
    """A call that can lead to an import."""

    wiped: int
    site: int


def deep_dependencies(library: AnalysedLibrary, plan: Plan) -> list[DeepDependency]:
    ways = _least_wiped(library, plan) if library.allowances.needed else {}
    found = []
    for needed in library.allowances.needed:
        if not is_runtime(needed.name) and (reasons := dict(_reasons(library, needed, ways))):
            digests = [] if needed.why_unknown else needed.digests
            names = sorted(reasons.keys() - {_BY_POINTER})
            found.append(DeepDependency(needed.name, digests, names, reasons[names[0] if names else _BY_POINTER]))
    return found


def _reasons(library: AnalysedLibrary, needed: NeededLibrary, ways: Mapping[str, _Way]) -> Iterator[tuple[str, str]]:
    for name, way in ways.items():
        use = needed.behind_pointers if name == _BY_POINTER else needed.functions.get(name)
        called = f"the call at {way.site:#x} can reach {name or 'a function of it through a pointer'}"
        if use and use.goes_past(way.wiped):
            yield name, f"{called}, which {_in_words(use, way)}"
        elif needed.why_unknown and name != _BY_POINTER and (use or library.allowances.is_unexplained(name)):
            yield name, f"{called}, and the library was not analysed: {needed.why_unknown}"


def _in_words(use: StackUse, way: _Way) -> str:
    if not way.wiped:
        return "runs after the stack has been wiped"
    if isinstance(use.deepest, Problem):
        return f"has no bound on its stack ({use.deepest})"
    return f"may take {use.deepest:,} bytes of stack where {way.wiped:,} are wiped"


def _least_wiped(library: AnalysedLibrary, plan: Plan) -> dict[str, _Way]:
    """For each import that a wrapped call can reach, the call below which the least is wiped.

    What --extra-stack takes off an allowance is not counted, since the report lists that as a weakened wipe.
    """
    program, reserves, allowances = library.program, plan.depths.reserves, library.allowances
    handing_over, ways = _handing_over(library, plan), dict[str, _Way]()
    behind_open_pointers = dict.fromkeys([*sorted(program.escaping_imports), _BY_POINTER], reserves.unmarked)

    def note(name: str, wiped: int, call: CallSite) -> None:
        way = _Way(0 if call.address in handing_over else wiped, call.address)
        ways[name] = min(way, ways.get(name, way))

    for address in plan.boundary.protected - library.assumptions.depths.keys():
        for call in (call for call in program.functions[address].calls if call.address not in reserves.dying_calls):
            for name in call.imports:
                note(name, allowances.of(name), call)
            for name, wiped in behind_open_pointers.items() if call.is_open else ():
                note(name, wiped, call)
    return ways


def _handing_over(library: AnalysedLibrary, plan: Plan) -> set[int]:
    """The tail jumps before which an entry point's call is wiped and ends."""
    functions, passing = library.program.functions, plan.depths.passing

    def jumped_to(address: int) -> Iterator[int]:
        return (at for call in tail_calls(functions[address]) for at in call.functions if passing[at].forwards)

    chain = callees_first((entry.address for entry in plan.boundary.entries if entry.hands_over), jumped_to)
    return {call.address for at in chain for call in tail_calls(functions[at]) if forwards(library, call, passing)}
