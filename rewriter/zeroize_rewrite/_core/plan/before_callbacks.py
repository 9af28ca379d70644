"""Chooses the calls and jumps through a pointer that look where it leads, and what they do if that is outside.

Looking takes about a nanosecond and 40 bytes, and most pointers of a large file are its own inner dispatch. So such a
file looks only where a key or a wait is likely, and the report names the other calls.
"""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from zeroize_analysis import libc
from zeroize_analysis.facts import CallSite, Function, Problem
from zeroize_analysis.program.leftovers import Leftovers
from zeroize_patches.specs import BeforeCallback

from .analysed import AnalysedLibrary
from .leaving import obstacle
from .leaving_imports import LEAVING
from .leftovers import Found, registers_of
from .loading import can_import

# Up to this many all look. OpenSSL 3's libcrypto has 1,500, and a handshake passes them 14,000 times.
_MOST_SITES = 1024
# `run` sees for itself when a callback waits or jumps, so only those with leftovers look, and a server pays less.
_MOST_UNDER_RUN = 128
_TOO_MANY = "the file has too many calls through pointers"
_INPUT_OR_OUTPUT = re.compile(r"(?<![a-z])(read|write|recv|receive|send|gets|puts)(?![a-z]|_lock)|Read|Write|Send")


class Lingering(NamedTuple):
    """What may stay because of callbacks, each at the address of a call or a jump."""

    callbacks: tuple[int, ...] = ()  # all: a longjmp or a hidden unwinder passes the frames above by
    unwiped: tuple[Problem, ...] = ()  # the dead stack stays while the code outside runs or waits
    uncleared: tuple[Problem, ...] = ()  # the callback gets what an earlier callee left in registers


def plan_callbacks(
    library: AnalysedLibrary, functions: Collection[Function], sites: Mapping[int, Leftovers | None]
) -> dict[int, BeforeCallback]:
    """`sites` are the calls that may lead outside."""
    calls = {call.address: call for function in functions for call in function.calls if call.address in sites}
    can_wipe = not library.is_for_run and not obstacle(library)
    may_wait = {at for at, call in calls.items() if can_wipe and _may_wait(call)}
    dirty = {at: state for at, state in sites.items() if state and (state.has_free_data or state.doubtful)}
    wanted = dirty.keys() | may_wait
    if len(wanted) > (_MOST_UNDER_RUN if library.is_for_run else _MOST_SITES):
        wanted = {at for at, state in dirty.items() if state.has_vector_data}
    wanted |= may_wait & _for_input_or_output(library) if may_wait else set()

    def before(at: int, state: Leftovers | None) -> BeforeCallback:
        # What may be a result cannot be cleared. The loader, for one, would save it below a callback's allowance.
        is_deep = state is not None and state.doubtful and not calls[at].is_tail and library.budget.room is None
        allowance = libc.LAZY_BINDING_ALLOWANCE if is_deep else 0
        clears = tuple(name for name in registers_of(state) if name != "r11") if state else ()  # that holds the target
        return BeforeCallback(clears, at in may_wait, allowance)

    return {at: before(at, sites[at]) for at in sorted(wanted)}


def _may_wait(call: CallSite) -> bool:
    return call.is_open or not LEAVING.keys().isdisjoint(call.imports)


def _for_input_or_output(library: AnalysedLibrary) -> set[int]:
    """The calls in an export whose name speaks of that, in its callees, and in functions whose address it takes."""
    program, frames = library.program, library.frames
    named = {at for at, names in library.exports.items() if any(map(_INPUT_OR_OUTPUT.search, names))}
    named &= program.functions.keys()
    direct = (call for at in named for call in program.functions[at].calls if call.route == "direct")
    near = {*named, *(callee for call in direct for callee in call.functions)}
    for taken, ends in program.address_loads.items():
        if taken in program.functions and any(record and record.start in named for record in map(frames.at, ends)):
            near.add(taken)
    return {call.address for at in near for call in program.functions[at].calls}


def can_look(library: AnalysedLibrary, jump: int) -> bool:
    """The added code takes the target into r11, and the jump then reads its own operand again."""
    target = library.room.jump_target(jump)
    return target is not None and (target == "r11" or "r11" not in target)


def lingering(
    library: AnalysedLibrary,
    leftovers: Found,
    planned: Collection[int],
    placed: Collection[int],
    calls: Mapping[int, CallSite],
) -> Lingering:
    """`placed` are the calls through pointers that got their added code."""
    sites = leftovers.at_pointers

    def why(at: int) -> str:
        return _TOO_MANY if at in sites and at not in planned else "there is no room for a jump"

    def is_foreign(name: str) -> bool:
        is_of_group = library.membership is not None and name in library.membership.imports
        return not is_of_group and bool(library.allowances.provider(name) or library.allowances.is_unexplained(name))

    unwiped = []
    for at, call in sorted(calls.items()):
        if call.route == "pointer" and _may_wait(call) and (at in sites or not call.is_open):
            if library.is_for_run and at in sites:
                unwiped.append(Problem("that is left to `run`", at))
            elif at not in placed:
                unwiped.append(Problem(why(at), at))
        elif call.route == "slot" and not call.functions and not library.part and any(map(is_foreign, call.imports)):
            unwiped.append(Problem("the function lies in another file", at))
    uncleared = [Problem(_TOO_MANY, at) for at in leftovers.passed_over]
    for at, state in sites.items():
        if state and state.has_free_data and at not in placed:
            uncleared.append(Problem(why(at), at))
        elif state and state.doubtful:
            uncleared.append(Problem("an earlier call's result may be passed on", at))
    return Lingering(tuple(at for at in sites if calls[at].is_open), tuple(unwiped), tuple(uncleared))


def quick_imports(library: AnalysedLibrary) -> tuple[str, ...]:
    """Those that pointers are seen to lead to and that are soon over, such as `malloc`. They need no wipe."""
    taken = library.program.escaping_imports if can_import(library.image) else ()
    return tuple(sorted(name for name in taken if libc.cannot_block(name) and name not in LEAVING))
