"""Decides what is wiped where a frameless function returns, makes a tail jump, or is left by an exception."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce

from zeroize_analysis import libc
from zeroize_analysis.facts import CallSite, Problem
from zeroize_analysis.program.graph import callees_first
from zeroize_patches.specs import AfterCall, Cleanup, Clearing, Exit

from zeroize_rewrite._core.knowledge.prototype import widest

from .analysed import AnalysedLibrary
from .depths import Depths, frameless_chain
from .layouts import Layouts
from .strategy import tail_calls


@dataclass(frozen=True)
class Exits:
    by_site: Mapping[int, Exit]  # at each `ret` and tail jump
    functions: frozenset[int]  # the functions that those sites lie in
    sites: Mapping[int, tuple[int, ...]]  # by entry point: the sites in the function itself
    clearings: Mapping[int, Clearing]  # by entry point: the least that its exits clear, since they may be shared
    counted: frozenset[int]  # the functions in which each call from outside has been counted in


def plan_exits(
    library: AnalysedLibrary,
    depths: Depths,
    frameless: Mapping[int, Clearing],
    unwrapped: Mapping[int, Clearing],
    protected: Collection[int],
) -> Exits:
    """`unwrapped` gives the results of the entry points that have no trampoline. They may share a `ret`."""
    functions, reserves = library.program.functions, depths.reserves
    reached = {address: frameless_chain(library, depths.passing, [address]) for address in frameless}
    clearings: dict[int, Clearing | None] = dict.fromkeys(reserves.sweeping.intersection(protected))
    for address, chain in reached.items():
        clearings |= {each: _either(clearings.get(each), frameless[address]) for each in chain}
    uncounted = _reached_by_jumps(library, {*unwrapped, *library.called_by_loader})
    own = {}
    for address, clearing in clearings.items():
        is_marked = not (library.part or address in library.public or address in library.program.taken)
        own[address] = Exit(reserves.functions[address].size, clearing, address in reserves.sweeping, True, is_marked)
    by_site: dict[int, Exit] = {}
    for address, exit in own.items():
        for site in _sites(library, depths, address):
            by_site[site] = _merged(by_site.get(site, exit), exit)
    for address, clearing in unwrapped.items():
        for site in functions[address].returns_at:
            if site in by_site and by_site[site].clearing:
                by_site[site] = _merged(by_site[site], Exit(0, clearing, False))
    for site in (site for address in uncounted for site in _sites(library, depths, address) if site in by_site):
        by_site[site] = by_site[site]._replace(counts_out=False)
    least = {}
    for address, chain in reached.items():
        exits = [by_site[site] for each in chain for site in _sites(library, depths, each)]
        least[address] = reduce(_merged, exits, own[address]).clearing or frameless[address]
    sites = {address: tuple(_sites(library, depths, address)) for address in frameless}
    counted = frozenset(address for address, exit in own.items() if exit.clearing).difference(uncounted)
    return Exits(by_site, frozenset(own), sites, least, counted)


def _reached_by_jumps(library: AnalysedLibrary, starts: Collection[int]) -> list[int]:
    """A pointer leads to a trampoline, so only other jumps keep a call that no trampoline has counted."""

    def following(address: int) -> Iterator[int]:
        jumps = (call for call in tail_calls(library.program.functions[address]) if call.route != "pointer")
        return (callee for call in jumps for callee in call.functions)

    return callees_first(starts, following)


def _sites(library: AnalysedLibrary, depths: Depths, address: int) -> Iterator[int]:
    function = library.program.functions[address]
    yield from function.returns_at
    yield from (call.address for call in tail_calls(function) if call.address not in depths.reserves.dying_calls)


def _either(first: Clearing | None, second: Clearing | None) -> Clearing | None:
    if first is None or second is None:
        return first or second
    return Clearing(widest(first.results, second.results), first.x87 or second.x87, first.microsoft or second.microsoft)


def _merged(first: Exit, second: Exit) -> Exit:
    clearing = _either(first.clearing, second.clearing)
    sweeps, counts_out = first.sweeps or second.sweeps, first.counts_out and second.counts_out
    return Exit(max(first.reserve, second.reserve), clearing, sweeps, counts_out, first.is_marked and second.is_marked)


def plan_cleanups(
    library: AnalysedLibrary, depths: Depths, functions: Collection[int], sweeps: Mapping[int, AfterCall], exits: Exits
) -> tuple[list[Cleanup], list[Problem]]:
    """Plans the wipes for exceptions that pass these functions. `sweeps` are those after calls, by return address.

    Also gives the calls at which the unwind rules are not plain enough to wipe for an exception.
    """

    def unwinds(call: CallSite) -> bool:
        imports, callees = map(libc.describe, call.imports), (depths.reach[callee] for callee in call.functions)
        in_import = any(each.unwinds for each in imports) or not all(map(libc.cannot_block, call.imports))
        return call.is_open or in_import or any(each.unwinds or each.can_block for each in callees)

    by_record = defaultdict[int, dict[int, int]](dict)  # start of the record -> return address -> reserve below it
    uncounted = set[int]()  # records that a call from outside may be in without having been counted
    for address in functions:
        reserve = depths.reserves.functions[address]
        for call in library.program.functions[address].calls:
            if not call.is_tail and unwinds(call) and (frame := library.frames.at(call.address)):
                back, below = call.address + call.size, max(reserve.size - call.depth.fixed, reserve.below_marks)
                calls = by_record[frame.start]
                uncounted.update(() if address in exits.counted else [frame.start])
                swept = sweeps[back].reserve if back in sweeps else 0
                calls[back] = max(calls.get(back, 0), min(below, reserve.size + reserve.below_marks), swept)
    cleanups, problems, layouts = [], [], Layouts(library)
    for start, calls in sorted(by_record.items()):
        frame = library.frames.at(start)
        assert frame is not None
        rules, found = layouts.rules(frame), []
        for back in sorted(calls):
            if layout := layouts.at(back - 1):
                # The unwinder drops the call's stack arguments before it goes to a landing pad.
                dropped = frame.row(back - 1).pushed_arguments if layout.base == "rsp" else 0
                found.append((back, layout._replace(offset=layout.offset - dropped)))
            else:
                problems.append(Problem(f"{library.program.name(start)}'s call", back))
        if rules and found:
            own = rules.personality, rules.is_indirect, rules.lsda
            wipe = max(calls.values()), tuple(found), start not in uncounted
            cleanups.append(Cleanup(start, frame.end - start, rules.program, *own, *wipe))
    return cleanups, problems
