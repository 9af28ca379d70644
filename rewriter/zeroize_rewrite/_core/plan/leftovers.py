"""Finds what the registers hold where code outside the file may run next, and chooses the direct calls that clear."""

from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import NamedTuple

from zeroize_analysis import libc
from zeroize_analysis.facts import CallSite, Function
from zeroize_analysis.program.leftovers import LeftoverAnalysis, Leftovers, keeps_registers
from zeroize_analysis.x86_64.usage import RESULTS, bits, names_of
from zeroize_patches.specs import UPPER_XMM0, Leaving

from .analysed import AnalysedLibrary
from .leaving_imports import LEAVING

# A direct call clears whether or not a callback follows, for a few nanoseconds. In a file that has more of those and of
# pointers with vector data before them, they are part of its inner dispatch.
_MOST_NEAR = 100


class Found(NamedTuple):
    clears: Mapping[int, tuple[str, ...]]  # by direct call
    at_pointers: Mapping[int, Leftovers | None]  # by call that may lead outside; None where the code is not understood
    passed_over: tuple[int, ...] = ()  # the first direct calls that take vector data towards a callback all the same


def find_leftovers(library: AnalysedLibrary, functions: Collection[Function], leaving: Mapping[int, Leaving]) -> Found:
    if library.part:  # its callbacks lie in the file itself
        return Found({}, {})
    analysis = LeftoverAnalysis(library.image, library.program, lambda address: _results(library, address))
    at_calls = cache(lambda address: analysis.at_calls(library.program.functions[address]))

    def states(is_wanted: Callable[[CallSite], bool]) -> dict[int, Leftovers | None]:
        found = dict[int, set[Leftovers | None]]()
        for function in functions:
            for call in filter(is_wanted, function.calls):  # two functions may share it
                found.setdefault(call.address, set()).add(at_calls(function.address).get(call.address))
        return {site: each.pop() if len(each) == 1 else None for site, each in sorted(found.items())}

    def is_on_the_way_out(call: CallSite) -> bool:
        """An import's allowance covers the loader's lazy binding of it, unless the call is handed over to it."""
        if call.address in leaving:
            return leaving[call.address].is_early
        return call.route != "pointer" and call.is_tail and not all(map(libc.is_known, call.imports))

    chosen = {site: state for site, state in states(is_on_the_way_out).items() if state and state.has_free_data}
    at_pointers = states(lambda call: _may_lead_outside(call) and call.address not in leaving)
    room = _MOST_NEAR - sum(state.has_vector_data for state in at_pointers.values() if state)
    near, passed_over = _towards_callbacks(functions, states, max(room, 0))
    clears = {site: registers_of(state) for site, state in (chosen | near).items()}
    return Found(clears, at_pointers, passed_over)


def _may_lead_outside(call: CallSite) -> bool:
    """Rust calls `memcpy` through a register. That needs no more than a direct call does, which is its allowance."""
    is_allowed_for = not call.is_tail and all(libc.cannot_block(name) and name not in LEAVING for name in call.imports)
    is_foreign = call.is_open or (bool(call.imports) and not is_allowed_for)
    return call.route == "pointer" and is_foreign and not keeps_registers(call)


def _towards_callbacks(
    functions: Collection[Function],
    states: Callable[[Callable[[CallSite], bool]], Mapping[int, Leftovers | None]],
    most: int,
) -> tuple[dict[int, Leftovers], tuple[int, ...]]:
    """A function that calls back cannot tell its caller's leftovers from arguments. The nearest callers come first."""
    chosen, seen = dict[int, Leftovers](), set[int]()
    level = {function.address for function in functions if any(call.is_open for call in function.calls)}

    def is_near(call: CallSite) -> bool:
        return call.route != "pointer" and call.returns and not level.isdisjoint(call.functions)

    while level:
        found = states(is_near).items()
        dirty = {site: state for site, state in found if state and state.has_free_data and state.has_vector_data}
        if len(chosen) + len(dirty) > most:
            return chosen, tuple(dirty)
        chosen |= dirty
        seen |= level
        level = {function.address for function in functions if any(map(is_near, function.calls))} - seen
    return chosen, ()


def _results(library: AnalysedLibrary, address: int) -> int:
    """The registers in which a function may return something. Rules speak of entry points only, and DWARF of any."""
    prototype = library.prototype(address) if address in library.public else library.knowledge.debug_prototype(address)
    if prototype is None or not prototype.gives_results:
        return RESULTS
    return bits("rax", "st0", *(name for name in ("rdx", "xmm0", "xmm1") if getattr(prototype.results, name)))


def registers_of(state: Leftovers) -> tuple[str, ...]:
    return (*names_of(state.free), *([UPPER_XMM0] if state.is_xmm0_scalar else []))
