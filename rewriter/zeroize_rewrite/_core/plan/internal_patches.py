"""Lists the changes inside the library: calls that go through a stub, and instructions that move to a detour."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache

from zeroize_analysis import libc
from zeroize_analysis.elf.structures import WORD, R, align_up
from zeroize_analysis.facts import CallSite, Function
from zeroize_patches.specs import (
    Action,
    AfterCall,
    CallbackSite,
    Detour,
    DetourStep,
    Exit,
    Jump,
    Mark,
    PointerJump,
    Route,
    RspWrite,
    Stub,
    ThroughSlot,
    ToCallerStack,
    ToFunction,
    ToSetjmp,
    ToStandIn,
    WrapStrategy,
)
from zeroize_patches.x86_64.wiping.marks import LEAST_BELOW_RSP

from .analysed import AnalysedLibrary
from .before_callbacks import Lingering, can_look, lingering, plan_callbacks
from .callbacks import CallerStackCalls, PointerCalls, place_pointer_calls
from .depths import Depths, needs_sweep_after
from .exits import Exits
from .heap import has_stand_in
from .layouts import Layouts
from .leaving import plan_leaving
from .leftovers import find_leftovers
from .outgoing import Outgoing
from .strategy import forwards, import_arguments, tail_calls


@dataclass(frozen=True)
class InternalPatches:
    calls: Mapping[tuple[int, int], Stub | int]  # (site, size) -> a stub, or the function itself
    detours: tuple[Detour, ...]
    callbacks: PointerCalls
    after_calls: Mapping[int, AfterCall]  # by return address
    sweeping: frozenset[int]  # the functions that sweep after a call or as they raise rsp
    lingering: Lingering


def function_mark(depths: Depths, address: int, at_least: int = 0) -> Mark:
    passing, reserve = depths.passing[address], max(depths.reserves.functions[address].size, at_least)
    may_clobber_r10_r11 = (
        not passing.needs_r10 and not depths.reach[address].lost
    )  # what a lost function writes is unknown
    if passing.gets_frame:
        return Mark(reserve, passing.size, passing.strategy is WrapStrategy.FORWARDING_FRAME, may_clobber_r10_r11)
    return Mark(reserve, None, may_clobber_r10_r11=may_clobber_r10_r11)


class InternalPatchPlanner:
    """`protected` are the functions that a call to a trampoline can reach; `wiping` those whose `free` wipes.

    `entry_patched` are those whose first bytes are replaced by a jump.
    """

    def __init__(
        self,
        library: AnalysedLibrary,
        depths: Depths,
        exits: Exits,
        protected: Collection[int],
        wrapped: Collection[int],
        wiping: Collection[int],
        entry_patched: Collection[int],
        leaving_calls: CallerStackCalls,
        release_sites: Collection[int],
        own_slots: Collection[int],
    ) -> None:
        self._entry_patched, self._release_sites = entry_patched, release_sites
        self._own_slots, self._slot_jumps = own_slots, cache(library.room.only_jumps_through_slot)
        self._library, self._depths, self._exits = library, depths, exits
        self._protected, self._wrapped, self._wiping, self._leaving_calls = protected, wrapped, wiping, leaving_calls

    def plan(self, forwarding: Iterable[int]) -> InternalPatches:
        """`forwarding` are the functions that a trampoline or a door may give a forwarding frame."""
        functions, reserves = self._library.program.functions, self._depths.reserves
        protected = [functions[address] for address in sorted(self._protected)]
        sites = {call.address: call for function in protected for call in function.calls}
        marks = {at: self._mark(call) for at, call in sites.items() if at in reserves.marked_calls}
        marks |= self._counted_by_callers(protected, marks)
        plain = marks.keys() - self._exits.by_site.keys()
        streams = {at: sizes for at in plain if (sizes := self._by_stream(sites[at]))}
        marks |= {at: marks[at]._replace(reserve=buffered) for at, (buffered, _) in streams.items()}
        jumps = {at: self._jump(exit, sites[at]) for at, exit in self._exits.by_site.items() if at in sites}
        framed = [*marks.items(), *((at, jump.onward) for at, jump in jumps.items())]
        under_frames = [callee for at, mark in framed if mark.forwards for callee in sites[at].functions]
        handing_over = self._handing_over([*forwarding, *under_frames])
        wipes_first = plan_leaving(self._library, self._depths, protected)
        leftovers = find_leftovers(self._library, protected, wipes_first)
        clears, at_pointers = leftovers.clears, plan_callbacks(self._library, protected, leftovers.at_pointers)

        calls: dict[tuple[int, int], Stub | int] = {}
        for address, function in functions.items():
            for call in (call for call in function.calls if call.route != "pointer"):
                route, site = self._route(call, address in self._wiping), call.address
                stub = Stub(route, marks.get(site), site in handing_over, jumps.get(site))
                if site in wipes_first or (site in clears and not self._library.room.moves_call(site)):
                    stub = stub._replace(leaving=wipes_first.get(site), clears=clears.get(site, ()))
                if site in streams:
                    stub = stub._replace(if_unbuffered=streams[site][1])
                if stub != Stub(route) or isinstance(route, ToStandIn | ToCallerStack | ToSetjmp):
                    calls[site, call.size] = stub
                elif shortcut := self._past_trampoline(call, route):
                    calls.setdefault((site, call.size), shortcut)
        leaving = {at for at, each in self._leaving_calls.by_site.items() if each.kind == "jump"}
        before = {at: each for at, each in at_pointers.items() if at not in self._leaving_calls.by_site}
        at_jumps = {at: each for at, each in before.items() if sites[at].is_tail and can_look(self._library, at)}
        pointer_jumps = {
            at: self._pointer_jump(sites[at], jumps.get(at))._replace(before=at_jumps.get(at))
            for at in handing_over | jumps.keys() | leaving | at_jumps.keys()
            if sites[at].route == "pointer"
        }
        after_calls = {
            at + sites[at].size: AfterCall(mark.reserve)
            for at, mark in marks.items()
            if mark.copied is None
            and sites[at].returns
            and not sites[at].is_tail
            and needs_sweep_after(self._library, sites[at], self._depths.passing)
        }
        rsp_writes = self._rsp_writes(protected)
        sweeping = frozenset(
            function.address
            for function in protected
            if not rsp_writes.keys().isdisjoint(function.marked_writes)
            or any(call.address + call.size in after_calls for call in function.calls)
        )
        clearing_calls = {at: CallbackSite((), None, each) for at, each in before.items() if not sites[at].is_tail}
        clearing_calls |= {
            at: CallbackSite((), None, None, each) for at, each in wipes_first.items() if each.is_by_pointer
        }
        detours, callbacks = self._detours(rsp_writes, pointer_jumps, after_calls, sites, clearing_calls)
        placed = {*at_jumps, *self._leaving_calls.by_site, *(s.instructions[-1].address for s in callbacks.sites)}
        left = lingering(self._library, leftovers, at_pointers, placed, sites)
        return InternalPatches(calls, detours, callbacks, after_calls, sweeping, left)

    def _mark(self, call: CallSite) -> Mark:
        library, depths = self._library, self._depths
        outside = library.budget.allow(max(library.assumptions.outside(call).values(), default=0))
        if call.route == "pointer":  # whatever it leads to marks for itself or lies within the function's own reserve
            sizes = [depths.passing[callee].size for callee in call.functions]
            reserves = [
                depths.reserves.functions[at].size for at in {*call.functions} - depths.reserves.marked_on_entry
            ]
            reserve = max([outside, depths.reserves.unmarked, *reserves])
            return Mark(reserve, max([import_arguments(library, call) or 0, *sizes]), forwards=True)
        if call.functions:
            return function_mark(depths, call.functions[0], outside)
        is_plain = all(libc.is_known(name) or library.allowances.is_plain(name) for name in call.imports)
        return Mark(outside, import_arguments(library, call), may_clobber_r10_r11=is_plain)

    def _by_stream(self, call: CallSite) -> tuple[int, int] | None:
        """What to mark for a stream with a buffer and for one without, if the call's stub can look at its stream."""
        library = self._library
        if call.route != "slot" or len(call.imports) != 1 or not self._is_symbolic(call):
            return None
        sizes = library.allowances.by_stream(libc.converting(call.imports[0], call.floats))
        return sizes and (library.budget.allow(sizes[0]), library.budget.allow(sizes[1]))

    def _counted_by_callers(self, functions: Iterable[Function], marks: Mapping[int, Mark]) -> dict[int, Mark]:
        """An import's stack arguments may be unknown while each call shows the most that it passes."""
        library, outgoing, sizes = self._library, Outgoing(self._library), dict[int, list[int | None]]()
        for function in functions:
            for call in function.calls:
                is_open = call.address in marks and marks[call.address].copied is None
                if is_open and not call.is_tail and not call.functions and all(map(self._takes_frame, call.imports)):
                    sizes.setdefault(call.address, []).append(outgoing.at_call(function, call))
        most = {at: max(size or 0 for size in each) for at, each in sizes.items() if None not in each}
        return {
            at: marks[at]._replace(copied=align_up(size, WORD.size), is_counted=False)
            for at, size in most.items()
            if size <= library.budget.most_copied
        }

    def _takes_frame(self, name: str) -> bool:
        return not libc.describe(name).needs_caller if libc.is_known(name) else self._library.allowances.is_plain(name)

    def _jump(self, exit: Exit, call: CallSite) -> Jump:
        onward = self._mark(call)
        return Jump(exit, onward, stays_frameless=onward.copied is None and bool(call.functions))

    def _handing_over(self, roots: Iterable[int]) -> set[int]:
        """The tail jumps before which a forwarding frame must be taken down."""
        library, passing = self._library, self._depths.passing
        sites, seen, pending = set(), set(), list(roots)
        while pending:
            address = pending.pop()
            if address in seen or not passing[address].forwards:
                continue
            seen.add(address)
            for call in tail_calls(library.program.functions[address]):
                pending += call.functions
                may_be_interposed = call.route == "slot" and any(passing[at].forwards for at in call.functions)
                if forwards(library, call, passing) or (may_be_interposed and self._is_symbolic(call)):
                    sites.add(call.address)
        return sites

    def _is_symbolic(self, call: CallSite) -> bool:
        return call.slot is not None and self._library.image.relocations[call.slot].type != R.RELATIVE

    def _route(self, call: CallSite, wipes_heap: bool) -> Route:
        image, room, target = self._library.image, self._library.room, next(iter(call.functions), 0)
        if call.slot is None or not self._is_symbolic(call):
            if call.imports:  # the import is linked into the file
                target = (room.direct_target(call.address) if call.slot is None else image.pointer_at(call.slot)) or 0
            return ToFunction(target)
        if wipes_heap and call.imports and has_stand_in(self._library, call.imports[0]):
            return ToStandIn(call.imports[0])
        plt = room.direct_target(call.address)
        plt = None if plt is None or self._slot_jumps(plt) else plt
        if leaving := self._leaving_calls.by_site.get(call.address):
            return ToCallerStack(target, call.slot, plt, leaving)
        return (ToSetjmp if call.address in self._leaving_calls.setjmps else ThroughSlot)(target, call.slot, plt)

    def _past_trampoline(self, call: CallSite, route: ToFunction | ThroughSlot) -> Stub | int | None:
        """Where to lead a call that needs no added work, if it would otherwise enter a trampoline in vain."""
        if part := self._library.part:
            stays = call.address in part.entering_calls or self._library.room.moves_call(call.address)
            is_patched = isinstance(route, ToFunction) and route.target in self._entry_patched
            return route.target if is_patched and not stays else None
        if call.route != "slot" or route.target not in self._wrapped or call.slot in self._own_slots:
            return None
        return route.target if isinstance(route, ToFunction) else Stub(route)

    def _pointer_jump(self, call: CallSite, jump: Jump | None) -> PointerJump:
        site = call.address
        target, frame = self._library.room.jump_target(site), self._library.frames.at(site)
        assert target is not None
        function = (frame.start, frame.end) if frame else (site, site)
        if frame is None and (part := self._library.part):
            function = part.xrefs.targets.extent(site)
        return PointerJump(target, function, jump, self._leaving_calls.by_site.get(site), call.cold_parts)

    def _rsp_writes(self, protected: Iterable[Function]) -> dict[int, RspWrite]:
        room, found = self._library.room, dict[int, RspWrite]()
        for function in protected:
            if function.address in self._library.assumptions.depths or self._depths.reach[function.address].lost:
                continue
            below = self._depths.reserves.functions[function.address].below_marks
            for site in (*function.marked_writes, *function.releases):
                reserve = max(below, found[site].reserve if site in found else LEAST_BELOW_RSP)
                is_release = site not in function.marked_writes and (site not in found or found[site].is_release)
                found[site] = RspWrite(reserve, room.needs_flags(site), is_release)
        return found

    def _detours(
        self,
        rsp_writes: Mapping[int, RspWrite],
        pointer_jumps: Mapping[int, PointerJump],
        after_calls: Mapping[int, AfterCall],
        calls: Collection[int],
        pointer_calls: Mapping[int, CallbackSite],
    ) -> tuple[tuple[Detour, ...], PointerCalls]:
        image, room = self._library.image, self._library.room
        returns = {at: exit for at, exit in self._exits.by_site.items() if at not in calls}
        detours, layouts = [], Layouts(self._library)
        hooked = {*map(room.entry_patch_site, self._entry_patched), *rsp_writes, *pointer_jumps, *after_calls, *returns}
        hooked.update(self._release_sites)
        callbacks = place_pointer_calls(self._library, self._leaving_calls, hooked, pointer_calls)
        actions: dict[int, Action] = {**callbacks.in_detours, **pointer_jumps, **returns, **rsp_writes}
        for window in room.windows({*hooked, *callbacks.in_detours}):
            steps = (
                DetourStep(
                    address=each.address,
                    code=image.read(each.address, each.size),
                    mnemonic=each.mnemonic,
                    operands=each.text,
                    refers_to=room.refers_to(each),
                    action=actions.get(each.address),
                    after_call=after_calls.get(each.address),
                    layout=layouts.at(each.address),
                )
                for each in window.instructions
            )
            detours.append(Detour(tuple(steps), window.padding, window.island, layouts.at(window.end)))
        return tuple(detours), callbacks
