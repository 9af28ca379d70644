"""Tries every order of calls, marks, returns, longjmps and interruptions on the emitted code, up to a bound.

A fibre is a list of activations, and has its own copy of the stack, so that two with one `stack` are copied in and out
of it. The added code keeps nothing by thread, so fibres that take turns also stand for one that moves between threads.
An interruption stops the added code before any access to the shared tables. Other fibres then run as threads do, and
calls on top of it as a signal handler's do. Only the loops that write zeros are not run, but recorded.
"""

from bisect import bisect_left
from collections import deque
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import NamedTuple

from zeroize_patches import specs
from zeroize_patches.specs import Clearing, Detour, DetourStep, Mark, Settings, Stub, ToFunction, WrapStrategy
from zeroize_patches.x86_64 import memory, processor, runtime
from zeroize_patches.x86_64.abi import RED_ZONE, VOID
from zeroize_patches.x86_64.wiping import detours, stubs, trampolines, tripwire, wipe

from .interpreter import REGISTERS, Interpreter

RAX, RCX, RSP, RBP = 0, 1, 4, 5
CODE, DATA, OUTSIDE, GARBAGE = 0x10_0000, 0x20_0000, 0x5500_0000_0000, 0xBAD0
FUNCTION, CALL, FRAMELESS_CALL, ALLOCA = 0x1000, 0x2000, 0x3000, 0x4000
ROOM = 384  # that a function uses below the deepest place from which it calls
ROUNDING = 448  # an inner frame's own words, a step of the trail, and the grain
VARIABLES = memory.addresses(DATA)
CLOCK, IS_FULL, OWNERS, STARTS, LEAVES = (
    VARIABLES["hints"] + at
    for at in (memory.CLOCK_AT, memory.IS_FULL_AT, memory.OWNERS_OF_LEAVES_AT, memory.STARTS_AT, memory.LEAVES_AT)
)
_NO_FREE_LEAF = 0  # in the tables, in place of a thousand other stacks' words
_FIRST_TIME = 0x5A5A << 32  # so that a time is known by its value
_FLAGS_OF_A_TIME = 3 << 62
ENTRIES = ("tracked", "frameless", "uncovered")
MARKS = ("mark", "quick mark", "sweeping mark")


class ViolationError(Exception):
    pass


class Fibre(NamedTuple):
    stack: str
    places: tuple[int, ...]  # the values of rsp at which a function may start, from the top down
    events: tuple[str, ...]  # of ENTRIES and MARKS, "tail jump", "alloca", "longjmp" and "signal"


@dataclass(frozen=True)
class Scenario:
    fibres: tuple[Fibre, ...]
    asks: int  # the most calls and marks; returns and longjmps are free
    interruptions: int = 0
    start: tuple[tuple, ...] = ()  # events that come first, each after the number of its fibre
    settings: Settings = Settings(signals="ignore")  # noqa: RUF009, since it is frozen
    free_leaves: int | None = None  # none of them is left after this many calls and marks
    can_own: bool = True  # whether a call alone on these stacks must be an owner
    has_excuses: bool = True  # for the two gaps that docs/guarantee.md states


class Activation(NamedTuple):
    kind: str
    rsp: int
    first: int = 0  # it started at this one of the places, and has asked for stack down to the one at `last`
    last: int = 0
    rbp: int = GARBAGE
    low: int = 0
    is_unframed: bool = False
    # Only for an entry point. The sets have a bit for each word below the fibre's top.
    dirty: int = 0
    jumped_past: int = 0
    deepest: int = 0  # that anything has asked for on its stack since it started
    has_lost_its_time: bool = False
    # Only for an interruption: the next instruction, the registers, and whether the activation below it is returning.
    paused: tuple = ()


class State(NamedTuple):
    tables: dict[int, int]
    activations: tuple[tuple[Activation, ...], ...]
    stacks: tuple[dict[int, int], ...]
    history: tuple[str, ...] = ()
    asks: int = 0
    interruptions: int = 0
    may_stay_slow: bool = False


class Library:
    """A trampoline, stub or detour of each kind, for each reserve."""

    def __init__(self, reserves, settings):
        clearing, entries, marks, steps = Clearing(VOID, x87=False), {}, {}, {}
        for number, reserve in enumerate(sorted(reserves)):
            at = 0x10000 + 0x100 * number
            entries["tracked", reserve] = specs.Trampoline(at, reserve, WrapStrategy.TRACKED_FRAME, 0, clearing)
            entries["frameless", reserve] = specs.Trampoline(at + 16, reserve, WrapStrategy.PATCH_EXITS, 0, clearing)
            for kind, mark in zip(
                MARKS, (Mark(reserve, 0), Mark(reserve, 0, False, True), Mark(reserve, None)), strict=True
            ):
                marks[kind, reserve] = Stub(ToFunction(FUNCTION), mark)
            steps["exit", reserve] = DetourStep(at + 32, b"\xc3", "ret", "", None, specs.Exit(reserve, clearing, False))
            steps["sweep", reserve] = DetourStep(at + 48, b"\x90", "nop", "", None, None, specs.AfterCall(reserve))
        steps["alloca", ROOM] = DetourStep(
            ALLOCA, b"\x48\x89\xc4", "mov", "rsp, rax", None, specs.RspWrite(ROOM, False)
        )
        # A stub looks at the floor by itself. A trampoline calls a routine for that, and so do the jumps here.
        jumps = {("tail jump", size): f"jump_{size}" for size in sorted(reserves)}
        assembly = runtime.assemble(
            specs.Additions(
                settings,
                tuple(entries.values()),
                tuple(marks.values()),
                detours=tuple(Detour((step,)) for step in steps.values()),
                frameless_calls=((FRAMELESS_CALL - 5, FRAMELESS_CALL),),
            )
        )
        for (_, size), name in jumps.items():
            assembly.add(f".routine {name}\n{stubs.marking(Mark(size, 0, False, True), hex(FUNCTION))}")
        outside = {"image_start": 0, "image_end": DATA, "image_size": DATA - 8, "c_variables": 0}
        labels = {name: CODE + at for name, at in assembly.labels.items()}
        self.starts = {key: labels[trampolines.entry_label(entry.real)] for key, entry in entries.items()}
        self.starts |= {key: labels[stubs.stub_label(stub)] for key, stub in marks.items()}
        self.starts |= {key: labels[detours.moved_label(step)] for key, step in steps.items()}
        self.starts |= {key: labels[name] for key, name in jumps.items()}
        self.sites = {key: step.address for key, step in steps.items()}
        self.wipe, self.erase = labels[wipe.wipe_label(16, has_avx=False)], labels["erase"]
        self.interpreter = Interpreter(assembly.link(CODE, VARIABLES | outside), CODE, {self.wipe, self.erase})
        self.margin = processor.margin(0, settings) + tripwire.SPACING if settings.uses_tripwire else 0


class Run:
    """One fibre's next event. `paused` gathers the states in which it may be interrupted."""

    def __init__(self, model, state, number):
        self.model, self.library, self.state, self.number = model, model.library, state, number
        self.fibre = model.scenario.fibres[number]
        self.tables, self.stack = dict(state.tables), dict(state.stacks[number])
        self.all = [list(each) for each in state.activations]
        self.own, self.registers = self.all[number], [GARBAGE] * REGISTERS
        self.paused, self.is_returning, self._last_touched, self._lowest, self._may_pause = [], False, 0, 0, False

    def load(self, address, size):
        word = (self.stack if address >> 24 else self.tables).get(address & -8, 0)
        if not word and self._is_taken_for_good(address):
            return GARBAGE
        return word if size == 8 else word >> 8 * (address & 7) & (1 << 8 * size) - 1

    def _is_taken_for_good(self, address):
        return OWNERS <= address < STARTS and _NO_FREE_LEAF in self.tables

    def store(self, address, size, value):
        words = self.stack if address >> 24 else self.tables
        if words is self.stack and not self._lowest <= address <= self.fibre.places[0]:
            raise ViolationError("it writes to memory that was not asked for")
        if size < 8:
            shift = 8 * (address & 7)
            value = words.get(address & -8, 0) & ~((1 << 8 * size) - 1 << shift) | value << shift
        words[address & -8] = value

    def touch(self, address, place, is_torn):
        """Only its own stack's code writes a step of the trail, so a run of those counts as one access."""
        if address >= CLOCK and not address >> 24 and not self._is_taken_for_good(address):
            if is_torn:
                raise ViolationError("it changes a shared word without a lock")
            if self._may_pause and not (address >= LEAVES and self._last_touched >= LEAVES):
                pause = Activation("signal", self.registers[RSP], paused=(place, *self.registers, self.is_returning))
                self.own.append(pause)
                self.paused.append(self.result(dict(self.tables), f"interrupted at {place - CODE:#x}", 1))
                self.own.pop()
            self._last_touched = address

    def result(self, tables, note="", interruptions=0):
        state, live = self.state, self.own[-1].rsp - (RED_ZONE if self.own[-1].paused else 0) if self.own else 1 << 64
        stacks = [*state.stacks]
        stacks[self.number] = {at: word for at, word in self.stack.items() if at >= live}
        return state._replace(
            tables=tables,
            activations=tuple(map(tuple, self.all)),
            stacks=tuple(stacks),
            history=(*state.history, note) if note else state.history,
            interruptions=state.interruptions + interruptions,
        )

    def enter(self, kind, first, last):
        rsp = self.fibre.places[first]
        if kind == "frameless":
            for each in self.all:
                each[:] = [self._overwritten(other, first) for other in each]
        elif kind == "uncovered" and self.own and self.own[-1].paused:
            self.state = self.state._replace(may_stay_slow=True)
        self.stack[rsp] = OUTSIDE
        self.own.append(Activation(kind, rsp, first, last, is_unframed=kind == "frameless", deepest=rsp))
        self._start(FUNCTION if kind == "uncovered" else self.library.starts[kind, self._reserve()], rsp)

    def _overwritten(self, other, first):
        is_same = other.kind == "frameless" and other.rsp == self.fibre.places[first]
        return other._replace(has_lost_its_time=True) if is_same else other

    def mark(self, kind, first, last):
        rsp, is_unframed = self.fibre.places[first], self.own[-1].is_unframed
        self.own.append(Activation(kind, rsp, first, last, is_unframed=is_unframed))
        call = FRAMELESS_CALL if is_unframed else CALL
        self.stack[rsp] = self.library.sites["sweep", self._reserve()] if kind == "sweeping mark" else call
        self._start(self.library.starts[kind, self._reserve()], rsp)

    def tail_jump(self, last):
        top = self.own[-1] = self.own[-1]._replace(last=last)
        self.registers[RBP] = top.rbp
        self._start(self.library.starts["tail jump", self._reserve()], top.rsp)

    def alloca(self, first):
        top, self.registers[RAX] = self.own[-1], self.fibre.places[first]
        self.own.append(Activation("alloca", self.registers[RAX], first, first, is_unframed=top.is_unframed))
        self._start(self.library.starts["alloca", ROOM], top.rsp)

    def leave(self):
        top, starts = self.own[-1], self.library.starts
        self.is_returning, self.registers[RBP], self.registers[RSP] = True, top.rbp, top.rsp
        if top.kind == "alloca":
            self.registers[RAX] = self.own[-2].rsp
            return self._run(starts["alloca", ROOM])
        if top.kind == "frameless":
            return self._run(starts["exit", self._reserve()])
        self.registers[RSP] += 8
        return self._run(starts["sweep", self._reserve()] if top.kind == "sweeping mark" else self.stack[top.rsp])

    def resume(self):
        place, *self.registers, self.is_returning = self.own.pop().paused
        self._run(place)

    def longjmp(self, depth):
        places, dropped = self.fibre.places, self.own[depth:]
        del self.own[depth:]
        if any(each.kind in ("frameless", "signal") or each.rsp != places[each.first] for each in dropped):
            self.state = self.state._replace(may_stay_slow=True)
        if self.own:
            at = self._entry()
            below = ~self._words(min(each.low for each in self.own[at:]), places[0])
            self.own[at] = self.own[at]._replace(jumped_past=self.own[at].jumped_past | self.own[at].dirty & below)

    def _entry(self):
        return max(at for at, each in enumerate(self.own) if each.kind in ENTRIES)

    def _reserve(self):
        return self.fibre.places[self.own[-1].first] - self.fibre.places[self.own[-1].last] + ROOM

    def _words(self, low, high):
        top = self.fibre.places[0]
        return (1 << (top - low) // 8) - (1 << max(top - high + 7, 0) // 8) if low < min(high, top) else 0

    def _start(self, place, rsp):
        self.registers[RSP], low = rsp, self.own[-1].rsp - self._reserve()
        for fibre, each in zip(self.model.scenario.fibres, self.all, strict=True):
            if fibre.stack == self.fibre.stack:
                each[:] = [other._replace(deepest=low) if other.deepest > low else other for other in each]
        self._run(place)

    def _run(self, place):
        registers, library = self.registers, self.library
        self._may_pause = self.state.interruptions < self.model.scenario.interruptions
        self._lowest = self.own[self._entry()].deepest - ROUNDING - library.margin
        while (place := library.interpreter.run(place, registers, self)) in (library.wipe, library.erase):
            if place == library.wipe:
                self._wipe(registers[RBP] - registers[RCX], registers[RBP] + 8)
                registers[RSP], registers[RBP] = registers[RBP] + 8, self.load(registers[RBP], 8)
            else:
                self._wipe(registers[RAX], registers[RSP])
            place, registers[RSP] = self.load(registers[RSP], 8), registers[RSP] + 8
        if self.is_returning:
            self._check_clean(self.own.pop())
            return
        top, rsp, at = self.own[-1], registers[RSP], self._entry()
        low, high = rsp + 8 - self._reserve(), self.own[-2].rsp if top.kind == "alloca" else rsp
        self.own[-1] = top._replace(
            rsp=rsp, rbp=registers[RBP], low=low, is_unframed=top.is_unframed and rsp == top.rsp
        )
        self.own[at] = self.own[at]._replace(dirty=self.own[at].dirty | self._words(low, high))

    def _wipe(self, low, high):
        if not self._lowest <= low <= high:
            raise ViolationError("it wipes memory that was not asked for")
        wiped = self._words(low, high)
        self.own[:] = [
            each._replace(dirty=each.dirty & ~wiped, jumped_past=each.jumped_past & ~wiped) if each.dirty else each
            for each in self.own
        ]

    def _check_clean(self, call):
        is_excused = self.model.scenario.has_excuses and (call.has_lost_its_time or self.tables.get(IS_FULL))
        if call.kind != "uncovered" and call.dirty & ~(call.jumped_past if is_excused else 0):
            raise ViolationError("a call returns with stack that is not wiped")


class Model:
    def __init__(self, scenario):
        self.scenario = scenario
        pairs = (pair for fibre in scenario.fibres for pair in combinations_with_replacement(fibre.places, 2))
        self.library = Library({high - low + ROOM for high, low in pairs}, scenario.settings)

    def first_state(self):
        count = len(self.scenario.fibres)
        tables = {VARIABLES["level"]: processor.SSE2 | 1 << 32, CLOCK: _FIRST_TIME, DATA - 8: DATA}
        tables[VARIABLES["margin"]] = processor.margin(0, self.scenario.settings)
        state = State(tables, ((),) * count, ({},) * count)
        for number, *event in self.scenario.start:
            state = self.perform(state, number, event)[0]
        return state

    def explore(self):
        """Gives the number of states, or raises ViolationError with the events that lead to one."""
        count, pending, seen = len(self.scenario.fibres), deque([self.first_state()]), set()
        while pending:
            state = pending.popleft()  # those with the fewest asks first, so the first visit can go furthest
            if (key := self._key(state)) in seen:
                continue
            seen.add(key)
            if not any(state.activations) and not state.may_stay_slow and self.scenario.can_own:
                self._check_quick(state)
            for number in range(count):
                for cost, *event in self._events(state, number):
                    (pending.extend if cost else pending.extendleft)(self.perform(state, number, event, cost))
        return len(seen)

    def perform(self, state, number, event, cost=0):
        state = state._replace(history=(*state.history, f"fibre {number}: {event}"), asks=state.asks + cost)
        if cost and state.asks - 1 == self.scenario.free_leaves:
            state = state._replace(tables=state.tables | {_NO_FREE_LEAF: 1})
        run = Run(self, state, number)
        try:
            getattr(run, event[0])(*event[1:])
        except (ViolationError, TimeoutError) as error:
            raise ViolationError("\n".join([f"{error or 'it does not end'}, after:", *state.history])) from None
        return [run.result(run.tables), *run.paused]

    def _check_quick(self, state):
        """A call that lays no trail is an owner, and its mark is believed."""
        state = state._replace(interruptions=self.scenario.interruptions)
        for number, fibre in enumerate(self.scenario.fibres):
            last = len(fibre.places) - 1
            for first in range(last + 1):
                (after,) = self.perform(state, number, ("enter", "tracked", first, min(first + 1, last)))
                for place in range(first + 1, last + 1):
                    (after,) = self.perform(after, number, ("mark", "quick mark", place, last))
                if after.tables[CLOCK] != state.tables[CLOCK]:
                    raise ViolationError("\n".join(["it stays slow with no call open, after:", *after.history]))

    def _events(self, state, number):
        """Each with what it counts towards the bound."""
        fibre, own = self.scenario.fibres[number], state.activations[number]
        for other, activations in zip(self.scenario.fibres, state.activations, strict=True):
            if activations is not own and other.stack == fibre.stack and any(each.paused for each in activations):
                return  # a stack is copied away only by the code that runs on it
        top = own[-1] if own else None
        if top:
            yield 0, "resume" if top.paused else "leave"
        for depth in range(len(own)) if "longjmp" in fibre.events else ():
            if not own[depth].paused and not (depth and own[depth - 1].paused):
                yield 0, "longjmp", depth
        if state.asks < self.scenario.asks and not (top and top.paused and "signal" not in fibre.events):
            yield from ((1, *event) for event in self._asks(fibre, top))

    @staticmethod
    def _asks(fibre, top):
        places, is_running = fibre.places, top and not top.paused
        for first, last in combinations_with_replacement(range(len(places)), 2):
            if top is None or places[first] < top.rsp - (RED_ZONE if top.paused else 0):
                yield from (("enter", kind, first, last) for kind in ENTRIES if kind in fibre.events)
            if is_running and places[first] < top.rsp and first <= top.last:
                yield from (("mark", kind, first, last) for kind in MARKS if kind in fibre.events)
            if is_running and "alloca" in fibre.events and first == last and places[first] < top.rsp:
                yield "alloca", first
            may_jump = is_running and top.kind not in ("frameless", "alloca", "sweeping mark")
            if may_jump and "tail jump" in fibre.events and first == top.first and last > top.last:
                yield "tail_jump", last

    def _key(self, state):
        """Between events only the order of times matters, and that of the trail's only against the calls' own."""
        tables, stacks = state.tables, state.stacks
        if not any(each.paused for own in state.activations for each in own):
            words = (word & ~_FLAGS_OF_A_TIME for stack in stacks for word in stack.values())
            times = {word for word in words if word >> 32 == _FIRST_TIME >> 32}
            if not any(each.kind == "frameless" for own in state.activations for each in own):  # its time is hashed
                times = sorted({*times, tables[CLOCK]})
                tables, *stacks = (_ranked(words, times) for words in (tables, *stacks))
        filled = self.scenario.free_leaves is not None and state.asks
        contents = (frozenset(words.items()) for words in (tables, *stacks))
        return hash((state.activations, state.interruptions, state.may_stay_slow, filled, *contents))


def _ranked(words, times):
    def rank(word):
        return word & _FLAGS_OF_A_TIME | _FIRST_TIME + bisect_left(times, word & ~_FLAGS_OF_A_TIME)

    ranks = {word: rank(word) for word in set(words.values()) if (word & ~_FLAGS_OF_A_TIME) >> 32 == _FIRST_TIME >> 32}
    return {at: ranks.get(word, word) for at, word in words.items() if word}
