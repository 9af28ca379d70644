"""Settles what each function reserves, given where a mark or a sweep can be put."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace
from zeroize_analysis.facts import CallSite, Program
from zeroize_analysis.program.bounds import Bound, find_bounds
from zeroize_analysis.program.graph import callees_first
from zeroize_analysis.program.reach import Reach, find_reach
from zeroize_patches.specs import WrapStrategy

from zeroize_rewrite._core.groups import MEMBER_ALLOWANCE

from .analysed import AnalysedLibrary
from .reserves import Marking, Reserves, find_reserves
from .strategy import Passing, find_passing, import_arguments, tail_calls


@dataclass(frozen=True)
class Depths:
    passing: Mapping[int, Passing]
    reach: Mapping[int, Reach]
    reserves: Reserves
    bounds: Mapping[int, Bound]
    unframed: Collection[int]  # the functions that may run with no tracked frame above them

    def unframed_calls(self, program: Program) -> Iterator[CallSite]:
        tracked = (program.functions[at] for at in self.unframed if self.reserves.functions[at].is_tracked)
        return (call for function in tracked for call in function.calls)


def find_depths(library: AnalysedLibrary) -> Depths:
    program, assumptions, passing = library.program, library.assumptions, find_passing(library)
    # A hand-over may jump to these once the forwarding frame has gone, so each must mark for itself.
    reading = {
        address
        for address in program.escaping
        if passing[address].size or passing[address].strategy is WrapStrategy.PATCH_EXITS
    }
    required = reading | handed_over(library, passing) if any(each.forwards for each in passing.values()) else set()
    unframed = _unframed(library, passing)
    marking = Marking(
        on_call=lambda call: _can_mark(library, call, passing),
        unmarkable={address for address in program.taken if passing[address].strategy is None},
        required=required | library.part.jumped_to if library.part else required,
        forwarding={at for at, each in passing.items() if each.forwards and library.options.distrust_hints},
        is_of_group=library.membership.may_define if library.membership else lambda name: False,
        always_used=partial(_always_used, library),
        entering_calls=library.part.entering_calls if library.part else (),
        frameless=unframed,
        lazily_bound=_lazily_bound(library, passing),
        sweeping=lambda reserves: _sweeping(library, passing, reserves),
    )
    reach = find_reach(program, assumptions)
    reserves = find_reserves(program, assumptions, reach, library.budget, marking)
    if reserves.unbounded:
        lost = {at: replace(program.functions[at], lost=why) for at, why in reserves.unbounded.items()}
        reach = find_reach(replace(program, functions={**program.functions, **lost}), assumptions)
    return Depths(passing, reach, reserves, find_bounds(program, assumptions, reach, reserves.dying_calls), unframed)


def _always_used(library: AnalysedLibrary, name: str) -> int:
    """Only a member's counts. A library alone marks before a deep import."""
    provider = library.allowances.provider(name) if library.membership else None
    return provider.functions[name].certain if provider else 0


def handed_over(library: AnalysedLibrary, passing: Mapping[int, Passing]) -> set[int]:
    """The frameless functions that a forwarding one may jump to. They then return to the caller, as entry points do."""
    forwarding = (function for at, function in library.program.functions.items() if passing[at].forwards)
    jumps = (call for function in forwarding for call in tail_calls(function) if call.route == "pointer")
    return {callee for call in jumps for callee in call.functions if passing[callee].hidden}


def needs_sweep_after(library: AnalysedLibrary, call: CallSite, passing: Mapping[int, Passing]) -> bool:
    """Whether a mark on this call leaves it to the caller to wipe, when no enclosing call will."""
    return passing[call.functions[0]].strategy is None if call.functions else import_arguments(library, call) is None


def _can_mark(library: AnalysedLibrary, call: CallSite, passing: Mapping[int, Passing]) -> bool:
    room = library.room
    if room.moves_call(call.address):
        return False
    if not needs_sweep_after(library, call, passing) or not call.returns:
        return True
    return not call.is_tail and room.fits(call.address + call.size)


def frameless_chain(library: AnalysedLibrary, passing: Mapping[int, Passing], starts: Iterable[int]) -> set[int]:
    """Those of `starts` that are frameless, and the frameless functions that they can end by jumping to."""

    def following(address: int) -> Iterator[int]:
        return (at for at in _jumped_to(library, address) if passing[at].strategy is WrapStrategy.PATCH_EXITS)

    return set(
        callees_first(
            (address for address in starts if passing[address].strategy is WrapStrategy.PATCH_EXITS), following
        )
    )


def _unframed(library: AnalysedLibrary, passing: Mapping[int, Passing]) -> set[int]:
    """The frameless entry points, and the frameless functions that those lead to without a frame between."""

    def frameless(addresses: Iterable[int]) -> Iterator[int]:
        return (address for address in addresses if passing[address].strategy is WrapStrategy.PATCH_EXITS)

    return set(callees_first(frameless(library.public), lambda at: frameless(library.program.functions[at].callees)))


def _jumped_to(library: AnalysedLibrary, address: int) -> Iterator[int]:
    jumps = (call for call in tail_calls(library.program.functions[address]) if call.route != "pointer")
    return (callee for call in jumps for callee in call.functions)


def _lazily_bound(library: AnalysedLibrary, passing: Mapping[int, Passing]) -> set[int]:
    calls = (call for function in library.program.functions.values() for call in function.calls if call.is_lazy)
    return {
        callee for call in calls for callee in call.functions if passing[callee].strategy is WrapStrategy.PATCH_EXITS
    }


def _sweeping(library: AnalysedLibrary, passing: Mapping[int, Passing], reserves: Reserves) -> set[int]:
    calls = (call for function in library.program.functions.values() for call in function.calls)
    found = reserves.marked_on_entry.union(*(call.functions for call in calls if call.address in reserves.marked_calls))
    # A callback may end by jumping to an entry point, which then returns into the library or its group.
    given = min(reserves.unmarked, MEMBER_ALLOWANCE) if library.membership else reserves.unmarked
    found.update(address for address in library.public if reserves.functions[address].size > given)
    for address in frameless_chain(library, passing, found | library.public):
        found.update(_jumped_to(library, address))
    return {address for address in found if passing[address].strategy is WrapStrategy.PATCH_EXITS}
