"""Finds what the registers hold where code outside the file may run next, and chooses the direct calls that clear."""

from collections.abc import Collection, Mapping

from zeroize_analysis import libc
from zeroize_analysis.facts import CallSite, Function
from zeroize_analysis.program.leftovers import LeftoverAnalysis, Leftovers
from zeroize_analysis.x86_64.usage import RESULTS, bits, names_of
from zeroize_patches.specs import UPPER_XMM0, Leaving

from .analysed import AnalysedLibrary

# These clear whether or not a callback follows, for a few nanoseconds. A file with more has them in its inner dispatch.
_MOST_NEAR = 100


def may_lead_outside(call: CallSite) -> bool:
    return call.route == "pointer" and (call.is_open or bool(call.imports))


def find_leftovers(
    library: AnalysedLibrary, functions: Collection[Function], leaving: Mapping[int, Leaving]
) -> tuple[dict[int, tuple[str, ...]], dict[int, Leftovers | None]]:
    """Gives the registers to clear before direct calls, and what is known at each pointer that may lead outside."""
    if library.part:  # its callbacks lie in the file itself
        return {}, {}
    calling_back = {function.address for function in functions if any(call.is_open for call in function.calls)}

    def is_near(call: CallSite) -> bool:
        return call.route != "pointer" and call.returns and not calling_back.isdisjoint(call.functions)

    def is_wanted(call: CallSite) -> bool:
        """An import's allowance covers the loader's lazy binding of it, unless the call is handed over to it."""
        if call.address in leaving:
            return leaving[call.address].is_early
        is_handed_over = call.route != "pointer" and call.is_tail and not all(map(libc.is_known, call.imports))
        return may_lead_outside(call) or is_handed_over

    analysis = LeftoverAnalysis(library.image, library.program, lambda address: _results(library, address))
    calls, found = dict[int, CallSite](), dict[int, set[Leftovers | None]]()
    for function in functions:
        wanted = [call for call in function.calls if is_wanted(call) or is_near(call)]
        states = analysis.at_calls(function) if wanted and (len(function.calls) > 1 or is_wanted(wanted[0])) else {}
        for call in wanted:  # two functions may share it
            calls[call.address] = call
            found.setdefault(call.address, set()).add(states.get(call.address))
    known = {site: states.pop() if len(states) == 1 else None for site, states in sorted(found.items())}
    by_pointer = {site: state for site, state in known.items() if calls[site].route == "pointer"}
    dirty = {site: state for site, state in known.items() if site not in by_pointer and state and state.has_free_data}
    near = [site for site, state in dirty.items() if not is_wanted(calls[site]) and state.has_vector_data]
    chosen = [site for site in dirty if is_wanted(calls[site])] + (near if len(near) <= _MOST_NEAR else [])
    return {site: registers_of(dirty[site]) for site in chosen}, by_pointer


def _results(library: AnalysedLibrary, address: int) -> int:
    """The registers in which a function may return something. Rules speak of entry points only, and DWARF of any."""
    prototype = library.prototype(address) if address in library.public else library.knowledge.debug_prototype(address)
    if prototype is None or not prototype.gives_results:
        return RESULTS
    return bits("rax", "st0", *(name for name in ("rdx", "xmm0", "xmm1") if getattr(prototype.results, name)))


def registers_of(state: Leftovers) -> tuple[str, ...]:
    return (*names_of(state.free), *([UPPER_XMM0] if state.is_xmm0_scalar else []))
