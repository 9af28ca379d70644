"""Decides how each function is wrapped.

A frame can be put above a function only if its stack arguments can be copied across that frame. So the choice follows
from how the function takes its arguments, which `Passing` holds. `Passing.strategy` is the choice for the marks that
lead to a function, and `trampoline_strategy` narrows it for an entry point once the reserves are known.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from zeroize_analysis import libc
from zeroize_analysis.facts import CallSite, Function, Problem
from zeroize_patches.specs import InsideCall, WrapStrategy

from zeroize_rewrite._core.groups import MEMBER_ALLOWANCE

from .analysed import AnalysedLibrary
from .linking import joins_group
from .loading import UNLOAD, is_hooked
from .reserves import Reserve, Reserves

# These return values in, or preserve, registers that the psABI leaves free, and their code need not show it.
_OTHER_CONVENTION = re.compile(r"^__regcall\d__|@@\d+$")


class Passing(NamedTuple):
    """How a function takes its arguments. Each field also covers the functions that it reaches by tail jumps."""

    size: int = 0  # bytes of stack arguments that are known
    hidden: Problem | None = None  # why it may read more than that
    forwards: Problem | None = None  # where it jumps to code that may read more
    ends_outside: bool = False  # it may jump to code outside the file, with whatever arguments
    unusual: Problem | None = None  # why it must have no frame between itself and its caller
    cannot_forward: Problem | None = None  # where such a jump has no room for a detour
    cannot_exit: Problem | None = None  # where a return or a tail jump has no room for a detour
    needs_r10: bool = False  # it takes something in r10 or r11, or its callers may count on it to keep them
    is_bulky: bool = False  # a copy of its arguments would take more stack than the budget allows

    @property
    def is_counted(self) -> bool:
        return not self.hidden and not self.forwards

    @property
    def strategy(self) -> WrapStrategy | None:
        """None if the function cannot be wrapped at all."""
        fits_a_frame = not (self.hidden or self.unusual or self.cannot_forward)
        if fits_a_frame and (not self.is_bulky or self.cannot_exit):
            return WrapStrategy.FORWARDING_FRAME if self.forwards else WrapStrategy.TRACKED_FRAME
        return None if self.cannot_exit else WrapStrategy.PATCH_EXITS

    @property
    def gets_frame(self) -> bool:
        return self.strategy not in (WrapStrategy.PATCH_EXITS, None)

    @property
    def obstacle(self) -> Problem | None:
        """Why the function has no strategy."""
        return None if self.strategy else self.cannot_forward or self.cannot_exit


def trampoline_strategy(passing: Passing, reserve: Reserve, is_isolated: bool) -> WrapStrategy:
    """An isolated call has had all its arguments copied to the private stack, so a plain frame always serves it."""
    if not is_isolated and passing.strategy in (WrapStrategy.PATCH_EXITS, WrapStrategy.FORWARDING_FRAME):
        return passing.strategy
    return WrapStrategy.TRACKED_FRAME if reserve.is_tracked else WrapStrategy.FIXED_FRAME


def inside_call(
    library: AnalysedLibrary,
    address: int,
    strategy: WrapStrategy,
    passing: Passing,
    reserves: Reserves,
    must_not_nest: bool,
    follows_frameless: bool,
) -> InsideCall:
    """`must_not_nest` is for a function that the library's own loop or recursion may reach through its trampoline.

    `follows_frameless` says that a frameless entry point may call it through a pointer.
    """
    reserve, is_frameless = reserves.functions[address], strategy is WrapStrategy.PATCH_EXITS
    if not is_frameless and not library.part and is_hooked(library.image, UNLOAD, address):
        return InsideCall.WIPE  # the added code may call it, in the loader's place
    if address in reserves.marked_on_entry:
        return InsideCall.MARK
    if is_frameless:
        is_marked = address in reserves.sweeping and address not in library.program.taken
        return InsideCall.MARK if is_marked else InsideCall.JUMP
    if follows_frameless and reserve.is_tracked and not library.part:
        return InsideCall.MARK
    if joins_group(library):
        return InsideCall.MARK if reserve.size > MEMBER_ALLOWANCE else InsideCall.JUMP
    if address in library.program.taken or must_not_nest:
        # A callback may end by jumping to an export, which then returns into the library.
        may_be_deep = address in library.exports and not library.part and reserve.size > reserves.unmarked
        return InsideCall.MARK if may_be_deep else InsideCall.JUMP
    # The library and a callback may jump to each other for ever, which must take no more stack than before.
    return InsideCall.MARK if strategy is WrapStrategy.TRACKED_FRAME and passing.ends_outside else InsideCall.WIPE


def tail_calls(function: Function) -> Iterator[CallSite]:
    return (call for call in function.calls if call.is_tail)


def import_arguments(library: AnalysedLibrary, call: CallSite) -> int | None:
    """The most bytes of stack arguments that the call's imports read. None if unknown, or if one needs its caller."""
    if call.fits_registers:
        return 0
    sizes = [library.allowances.stack_arguments(name) for name in call.imports]
    if None in sizes or any(libc.describe(name).needs_caller for name in call.imports):
        return None
    return max(filter(None, sizes), default=0)


def forwards(library: AnalysedLibrary, call: CallSite, passing: Mapping[int, Passing]) -> bool:
    """Whether a tail jump itself can lead to code whose stack arguments were not counted."""
    if call.is_open or import_arguments(library, call) is None:
        return True
    return call.route == "pointer" and any(passing[callee].hidden for callee in call.functions)


def find_passing(library: AnalysedLibrary) -> dict[int, Passing]:
    functions, jumpers = library.program.functions, defaultdict[int, list[int]](list)
    for address, function in functions.items():
        for callee in (callee for call in tail_calls(function) for callee in call.functions):
            jumpers[callee].append(address)
    found, pending = dict.fromkeys(functions, Passing()), sorted(functions)
    while pending:
        changed = set()
        for address in pending:
            old, new = found[address], _passing(library, functions[address], found)
            if (old.size, *map(bool, old)) != (new.size, *map(bool, new)):
                found[address] = new
                changed.update(jumpers[address])
        pending = sorted(changed)
    return found


def _passing(library: AnalysedLibrary, function: Function, known: Mapping[int, Passing]) -> Passing:
    names, room = library.names(function.address), library.room
    hidden, size = function.hidden_arguments, function.stack_arguments
    if function.indexes_frame and library.knowledge.rule(names).structs_by_value is not False:
        hidden = hidden or function.indexes_frame
    if library.part and function.writes_arguments and function.address not in library.exports:
        hidden = hidden or Problem("it may return results in its caller's frame", function.address)
    if function.lost and room.may_use_arguments(library.frames.at(function.address)):
        hidden = hidden or function.lost
    unusual = function.needs_caller or function.foreign_convention
    if any(_OTHER_CONVENTION.search(name) for name in names):
        unusual = unusual or Problem("its name is that of a regcall or vectorcall function", function.address)
    needs_r10 = bool(unusual or function.lost) or not {"r10", "r11"}.isdisjoint(function.inputs | function.preserved)
    jumps_on, cannot_forward, ends_outside = None, None, False
    cannot_exit = function.lost or next(
        (Problem("a return with no room for a detour", at) for at in function.returns_at if not room.fits(at)), None
    )
    for call in tail_calls(function):
        size = max(size, import_arguments(library, call) or 0)
        ends_outside |= call.is_open or bool(call.imports)
        is_stuck = call.route == "pointer" and room.jump_target(call.address) is None
        stuck = Problem("a jump through a pointer with no room for a detour", call.address) if is_stuck else None
        cannot_exit = cannot_exit or stuck
        if forwards(library, call, known):
            jumps_on = jumps_on or Problem("it jumps on to code whose arguments are unknown", call.address)
            cannot_forward = cannot_forward or stuck
        for callee in (known[address] for address in call.functions):
            size, unusual = max(size, callee.size), unusual or callee.unusual
            ends_outside |= callee.ends_outside
            jumps_on, cannot_forward = jumps_on or callee.forwards, cannot_forward or callee.cannot_forward
            if call.route == "pointer":  # a frameless function makes a frame for such a jump
                cannot_exit = cannot_exit or callee.unusual or callee.cannot_forward
            else:
                hidden, cannot_exit = hidden or callee.hidden, cannot_exit or callee.obstacle
    prototype = (
        library.prototype(function.address) if hidden or jumps_on or function.address in library.public else None
    )
    if prototype and prototype.variadic:
        hidden = hidden or Problem("it is variadic", function.address)
    elif prototype and prototype.stack_bytes is not None:
        size, hidden, jumps_on, cannot_forward = max(size, prototype.stack_bytes), None, None, None
    return Passing(
        size,
        hidden,
        jumps_on,
        ends_outside,
        unusual,
        cannot_forward,
        cannot_exit,
        needs_r10,
        size > library.budget.most_copied,
    )
