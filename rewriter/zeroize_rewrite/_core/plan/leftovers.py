"""Chooses the calls before which leftovers are cleared, so that code outside the file does not save them."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from zeroize_analysis import libc
from zeroize_analysis.facts import CallSite, Function
from zeroize_analysis.program.leftovers import LeftoverAnalysis, Leftovers
from zeroize_analysis.x86_64.usage import names_of
from zeroize_patches.specs import UPPER_XMM0, Leaving

from .analysed import AnalysedLibrary

# Each takes about 100 bytes, and a few nanoseconds. A file with more of a kind has them in its own inner dispatch.
_MOST_SITES = 100


class Clears(NamedTuple):
    by_site: Mapping[int, tuple[str, ...]]
    passed_over: int = 0  # calls that may lead outside with leftovers in registers


def plan_clears(library: AnalysedLibrary, functions: Collection[Function], leaving: Mapping[int, Leaving]) -> Clears:
    """Calls with vector data in the registers come first. The other calls are taken only if all of them fit."""
    if library.part:  # its callbacks lie in the file itself
        return Clears({})
    early = {site for site, each in leaving.items() if each.is_early}
    calling_back = {function.address for function in functions if any(call.is_open for call in function.calls)}

    def leads_outside(call: CallSite) -> bool:
        """An import's allowance covers the loader's lazy binding of it, unless the call is handed over to it."""
        if call.route == "pointer":
            return (call.is_open or bool(call.imports)) and call.address not in leaving
        return call.is_tail and not all(map(libc.is_known, call.imports)) and call.address not in leaving

    def is_near(call: CallSite) -> bool:
        return call.route != "pointer" and call.returns and not calling_back.isdisjoint(call.functions)

    analysis, found = LeftoverAnalysis(library.image, library.program), dict[int, list[Leftovers | None]]()
    calls: dict[int, CallSite] = {}
    for function in functions:
        wanted = [call for call in function.calls if leads_outside(call) or is_near(call) or call.address in early]
        states = analysis.at_calls(function) if wanted and len(function.calls) > 1 else {}
        for call in wanted:  # two functions may share it
            calls[call.address] = call
            found.setdefault(call.address, []).append(states.get(call.address))
    known = {site: states[0] for site, states in sorted(found.items()) if len(set(states)) == 1 and states[0]}
    dirty = {site: state for site, state in known.items() if state and state.left & state.free}
    outside = [site for site in dirty if leads_outside(calls[site])]
    kinds = (
        [site for site in outside if dirty[site].has_vector_data],
        [site for site in outside if not dirty[site].has_vector_data],
        [site for site, state in dirty.items() if is_near(calls[site]) and state.has_vector_data],
    )
    chosen = kinds[0][:_MOST_SITES]
    for kind in kinds[1:]:
        chosen += kind if len(chosen) + len(kind) <= _MOST_SITES else []
    by_site = {site: _registers(dirty[site]) for site in {*chosen, *early.intersection(dirty)}}
    return Clears(by_site, sum(site not in by_site for site in outside))


def _registers(state: Leftovers) -> tuple[str, ...]:
    return (*names_of(state.free), *([UPPER_XMM0] if state.is_xmm0_scalar else []))
