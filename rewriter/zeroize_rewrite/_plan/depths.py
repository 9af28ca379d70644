"""Settles what each function reserves, given where a mark or a sweep can be put."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from zeroize_analysis.facts import CallSite
from zeroize_analysis.program.bounds import Bound, find_bounds
from zeroize_analysis.program.reach import Reach, find_reach

from .analysed import AnalysedLibrary
from .passing import Passing, find_passing, import_arguments, tail_calls
from .reserves import Marking, Reserves, find_reserves


@dataclass(frozen=True)
class Depths:
    passing: Mapping[int, Passing]
    reach: Mapping[int, Reach]
    reserves: Reserves
    bounds: Mapping[int, Bound]


def find_depths(library: AnalysedLibrary) -> Depths:
    program, assumptions, passing = library.program, library.assumptions, find_passing(library)
    # These may be entered in place of a forwarding frame, for which the caller reserved nothing.
    reading = {address for address in program.escaping if passing[address].size or passing[address].way == "exits"}
    marking = Marking(
        on_call=lambda call: not needs_sweep_after(library, call, passing) or _can_sweep_after(library, call),
        unmarkable={address for address in program.taken if passing[address].way is None},
        required=reading | handed_over(library, passing) if any(each.forwards for each in passing.values()) else (),
        sweeping=lambda reserves: _sweeping(library, passing, reserves),
    )
    reach = find_reach(program, assumptions)
    reserves = find_reserves(program, assumptions, reach, library.budget, marking)
    if reserves.unbounded:
        lost = {at: replace(program.functions[at], lost=why) for at, why in reserves.unbounded.items()}
        reach = find_reach(replace(program, functions={**program.functions, **lost}), assumptions)
    return Depths(passing, reach, reserves, find_bounds(program, assumptions, reach, reserves.dying_calls))


def handed_over(library: AnalysedLibrary, passing: Mapping[int, Passing]) -> set[int]:
    """Frameless functions that a forwarding one may jump to. They then return to the caller, as entry points do."""
    forwarding = (function for at, function in library.program.functions.items() if passing[at].forwards)
    jumps = (call for function in forwarding for call in tail_calls(function) if call.route == "pointer")
    return {callee for call in jumps for callee in call.functions if passing[callee].hidden}


def needs_sweep_after(library: AnalysedLibrary, call: CallSite, passing: Mapping[int, Passing]) -> bool:
    """Whether a mark on this call leaves it to the caller to wipe, when no enclosing call will."""
    return passing[call.functions[0]].way is None if call.functions else import_arguments(library, call) is None


def _can_sweep_after(library: AnalysedLibrary, call: CallSite) -> bool:
    return not call.returns or (not call.is_tail and library.room.fits(call.address + call.size))


def _sweeping(library: AnalysedLibrary, passing: Mapping[int, Passing], reserves: Reserves) -> set[int]:
    functions = library.program.functions
    frameless = {address for address in functions if passing[address].way == "exits"}
    found = set(reserves.marked_on_entry)
    for address, function in functions.items():
        for call in function.calls:
            if call.address in reserves.cut_calls or (
                address in frameless and call.is_tail and call.route != "pointer"
            ):
                found.update(call.functions)
    # A callback may end by jumping to an entry point, which then returns into the library.
    found.update(address for address in library.public if reserves.functions[address].size > reserves.unmarked)
    return found & frameless
