"""Follows every path through one function."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile

from zeroize_analysis import libc
from zeroize_analysis.facts import Depth, Instruction, Problem, RegisterEffects

from .decode import (
    IN_MMX,
    IN_RAX,
    IN_X87,
    NAMES,
    R8,
    R9,
    R10,
    R11,
    RAX,
    RCX,
    RDI,
    RDX,
    RIP,
    RSI,
    RSP,
    WATCHED,
    Operation,
    Register,
    operation,
)
from .effects import CALLEE_SAVED, Effects, Flows, LostError, PathState
from .targets import Destination, Targets
from .values import AT_ENTRY, ENTRY_BASE, Address, Case, Incoming, Loaded, Stack, Vague, Value, join, only

SCRATCH = (RAX, RCX, RDX, RSI, RDI, R8, R9, R10, R11)
_ARGUMENTS = (RDI, RSI, RDX, RCX, R8, R9)
_ANYTHING = RegisterEffects(0, WATCHED, 0)
_AFTER_PLAIN_IMPORT = RegisterEffects(IN_X87 | IN_MMX, IN_RAX, WATCHED & ~(IN_RAX | IN_X87 | IN_MMX))
_NEVER_COMPILED = {"in", "out", "insb", "insd", "outsb", "outsd", "cli", "sti", "xlatb", "int", "int1", "wait", "hlt"}
_NEAR_JUMP = 5
# Real loops settle in two or three rounds.
_MAX_ROUNDS = 8
_MAX_VISITS = 200
_MAX_RESTARTS = 32
_MAX_STEPS = 4_000_000


@dataclass
class Transfer:
    """A call or a tail jump."""

    size: int
    is_tail: bool
    depth: Depth
    in_place: bool  # the instruction itself names where it goes
    returns: bool = False
    destinations: set[Destination] = field(default_factory=set)
    pointers: set[Address | Loaded | None] = field(default_factory=set)


@dataclass
class Trace:
    effects: Effects
    sites: dict[int, Transfer] = field(default_factory=dict)
    exit: PathState | None = None  # over all returns
    returned: set[int] = field(default_factory=set)  # addresses that it returns in rax
    switches: set[int] = field(default_factory=set)  # jumps through tables, or to places not found
    visited: set[int] = field(default_factory=set)
    returns_at: set[int] = field(default_factory=set)
    unrestored: Problem | None = None
    lost: Problem | None = None
    is_constant: bool = True

    @property
    def preserved(self) -> frozenset[int]:
        return frozenset(n for n in SCRATCH if self.exit and self.exit.registers[n] == Incoming(n))

    @property
    def is_plausible(self) -> bool:
        """Whether this behaves as a function must. Data that happens to decode does not for long."""
        restored = self.exit and all(self.exit.registers[n] in (Incoming(n), Vague.RELOADED) for n in CALLEE_SAVED)
        return not self.lost and not self.effects.is_odd and bool(restored or (self.sites and not self.exit))


class _Restart(Exception):
    """A write to rsp turned out to need a mark."""


def walk(entry: int, targets: Targets, flows: Flows, callee: Callable[[int], Trace | None], large_frame: int) -> Trace:
    """`callee` gives another function's trace, or None while that is itself being walked."""
    marks: dict[int, bool] = {}
    for _ in range(_MAX_RESTARTS):
        walker = _Walker(targets, Effects(targets.image, targets.decoder, flows, marks, large_frame), callee)
        try:
            return walker.run(entry)
        except _Restart:
            continue
    walker.trace.lost = Problem("too many changes to rsp in loops", entry)
    return walker.trace


class _Walker:
    def __init__(self, targets: Targets, effects: Effects, callee: Callable[[int], Trace | None]) -> None:
        self.targets, self.effects, self.callee, self.flows = targets, effects, callee, effects.flows
        self.trace = Trace(effects)
        self.states: dict[int, PathState] = {}
        self.visits: dict[int, int] = {}
        self.growth: dict[int, int] = {}
        self.pending: list[int] = []
        self.steps = 0
        self.framed_jumps: set[int] = set()  # through a pointer, and too deep to be tail calls
        self.unresolved: dict[int, PathState] = {}

    def run(self, entry: int) -> Trace:
        self.go(entry, PathState.at_entry(), entry)
        while self.pending:
            while self.pending:
                leader = heapq.heappop(self.pending)
                if leader not in self.pending[:3]:
                    self.run_block(leader, self.states[leader].copy())
            self.adopt_orphans()
        for jump in self.framed_jumps - self.trace.switches:
            if not self.targets.labels(jump) and not self.trace.exit:
                self.trace.lost = self.trace.lost or Problem("a jump to a place that is not known", jump)
        effects, exit = self.effects, self.trace.exit
        if rare := [site for site in effects.large_frames if exit and not exit.passed & effects.bit(site)]:
            effects.marks.update(dict.fromkeys(rare, False))
            raise _Restart
        self.flows.leaders.update(self.states)
        return self.trace

    def run_block(self, address: int, state: PathState) -> None:
        decode, trace, previous = self.targets.decoder.at, self.trace, None
        try:
            while True:
                at = decode(address)
                self.steps += 1
                if at is None or self.steps > _MAX_STEPS:
                    raise LostError("too many paths" if at else "an instruction that cannot be decoded")
                trace.visited.add(address)
                op = operation(at.mnemonic, at.text)
                trace.is_constant = trace.is_constant and _keeps_constant(op)
                self.effects.is_odd |= op.name in _NEVER_COMPILED
                if op.name in ("ud2", "hlt", "int3", "ud1", "ud0"):
                    return None
                if not op.is_branch:
                    self.effects.apply(state, at, op)
                elif not self.branch(state, at, op, previous):
                    return None
                previous, address = op, address + at.size
                if address in self.states:
                    return self.go(address, state, at.address)
        except LostError as error:
            trace.lost = trace.lost or Problem(str(error), address)

    def go(self, target: int, state: PathState, source: int) -> None:
        old = self.states.get(target)
        new = state.copy() if old is None else self.merge(old, state, target)
        if new == old:
            return
        self.visits[target] = self.visits.get(target, 0) + 1
        if old and new.rsp.depth != old.rsp.depth and source >= target:
            self.growth[target] = self.growth.get(target, 0) + 1
            if self.growth[target] > _MAX_ROUNDS:
                if not state.lowered_at or self.effects.marks.get(state.lowered_at):
                    raise LostError("a loop that pushes without end")
                self.effects.marks[state.lowered_at] = True
                raise _Restart
        self.states[target] = new
        heapq.heappush(self.pending, target)

    def merge(self, old: PathState, new: PathState, target: int) -> PathState:
        registers = old.registers.copy()
        for number, (mine, theirs) in enumerate(zip(old.registers, new.registers, strict=True)):
            if mine is theirs or (mine == theirs and type(mine) is type(theirs)):
                continue
            value = join(mine, theirs)
            if number == RSP and not isinstance(value, Stack):
                value = Stack(-2 - target, 0, old.rsp.depth.deepest(new.rsp.depth))
            elif number != RSP and isinstance(value, Stack) and self.visits.get(target, 0) > _MAX_VISITS:
                value = Vague.ON_STACK
            elif not isinstance(value, Stack):
                for lost in (side for side in (mine, theirs) if isinstance(side, Stack)):
                    self.effects.use(lost, Instruction(target, 0, "", ""))
            registers[number] = value
        slots = old.slots
        if slots is not new.slots:
            slots = {slot: value for slot, value in slots.items() if new.slots.get(slot) == value}
        register_effects = old.register_effects.either(new.register_effects)
        return PathState(
            registers, slots, register_effects, old.passed & new.passed, min(old.reached, new.reached), old.lowered_at
        )

    def branch(self, state: PathState, at: Instruction, op: Operation, previous: Operation | None) -> bool:
        """True if the next instruction can follow."""
        if op.name == "ret":
            self.leave(state, at, op)
            return False
        if op.name == "call":
            return self.call(state, at, op)
        target = op.operands[0]
        if not isinstance(target, int):
            self.jump_indirectly(state, at, op)
        elif op.name == "jne" and target < at.address and (limit := _probe_limit(state, previous)):
            self.flows.leaders.add(target)
            self.effects.end_probe_loop(state, limit)
        # A short jump cannot be retargeted, so what it leads to counts as part of this function.
        elif at.size >= _NEAR_JUMP and _at_entry(state) and self.targets.is_function(target):
            self.transfer(state.copy(), at, self.targets.direct(target), is_tail=True, in_place=True)
        elif op.name == "ja" and target in self.targets.boundaries and self.targets.frames_differ(at.address, target):
            pass  # a switch's impossible default: an empty `.cold` part, where another function's begins
        else:
            for number in op.writes:
                state.registers[number] = None
            self.go(target, state, at.address)
        return op.name != "jmp"

    def leave(self, state: PathState, at: Instruction, op: Operation | None = None) -> None:
        if (state.rsp.base == ENTRY_BASE and state.rsp.offset) or (op and op.operands):
            raise LostError("a return that leaves rsp moved")
        if op:
            self.trace.returns_at.add(at.address)
        for number in CALLEE_SAVED:
            if state.registers[number] not in (Incoming(number), Vague.RELOADED) and not self.trace.unrestored:
                self.trace.unrestored = Problem(f"it does not restore {NAMES[number]}", at.address)
        if isinstance(result := state.registers[RAX], Address):
            self.trace.returned |= result.choices
        self.flows.leak(result)
        self.flows.leak(state.registers[RDX])
        self.trace.exit = state.copy() if self.trace.exit is None else self.merge(self.trace.exit, state, at.address)

    def call(self, state: PathState, at: Instruction, op: Operation) -> bool:
        after = at.address + at.size
        if op.operands[0] == after:  # to learn its own address
            self.effects.push(state, at, after)
            return True
        self.flows.leaders.add(after)
        returns = self.transfer(state, at, *self.destination(state, at, op), is_tail=False)
        if self.trace.sites[at.address].is_tail:  # a retpoline
            return False
        if frame := self.targets.frames.at(at.address):
            for pad in (site.landing_pad for site in frame.landing_ranges if site.start <= at.address < site.end):
                thrown = state.copy()
                thrown.registers[RSP] = state.rsp.moved(frame.row(at.address).pushed_arguments)
                thrown.register_effects = _ANYTHING
                self.go(pad, thrown, at.address)
        # What follows a call that never returns is other code. The unwind table shows that where the callee does not.
        is_certain = returns and all(
            self.is_seen_to_return(to) for to in self.trace.sites[at.address].destinations or [None]
        )
        following = self.targets.decoder.past_padding(after, self.targets.boundaries)
        is_inside = is_certain and frame is not None and following < frame.end
        if (following in self.targets.boundaries and not is_inside) or self.targets.decoder.at(following) is None:
            return False
        if frame:
            depth = frame.row(at.address).depth
            if depth != frame.row(following).depth and not (is_certain and following == after and self.pops(after)):
                return False
            if depth is not None and state.rsp.base == ENTRY_BASE and depth > state.rsp.depth.total:
                site = self.trace.sites[at.address]
                site.depth = site.depth.deepest(state.rsp.depth.plus(depth - state.rsp.depth.total))
        return returns

    def is_seen_to_return(self, to: Destination | None) -> bool:
        return to is not None and (to.imported is None or libc.is_known(to.imported))

    def pops(self, address: int) -> bool:
        """Hand-written unwind rules often come before the instruction that they describe."""
        found = self.targets.decoder.at(address)
        return found is not None and (found.mnemonic in ("pop", "leave") or found.text.startswith("rsp,"))

    def destination(
        self, state: PathState, at: Instruction, op: Operation
    ) -> tuple[Destination | Address | Loaded | None, bool]:
        if isinstance(op.operands[0], int):
            return self.targets.direct(op.operands[0]), True
        value = self.effects.read(state, at, op.operands[0])
        if isinstance(value, Loaded) and (cell := only(value.pointer)) is not None:
            in_place = op.memory is not None and op.memory.base == RIP
            if found := self.targets.through(cell + value.offset):
                return found, in_place
        if isinstance(value, Case) and value.base is not None:
            functions = frozenset(takewhile(self.targets.starts.__contains__, self.targets.entries(value)))
            value = Address(functions) if functions else None
        if isinstance(value, Address | Loaded):
            return value, False
        self.flows.leak(value)
        return None, False

    def transfer(
        self,
        state: PathState,
        at: Instruction,
        to: Destination | Address | Loaded | None,
        in_place: bool,
        is_tail: bool,
    ) -> bool:
        """Record a call or a tail jump and apply what it does. True if it can return."""
        depth = state.rsp.depth.plus(-8 * is_tail)
        site = self.trace.sites.setdefault(at.address, Transfer(at.size, is_tail, depth, in_place))
        site.depth = site.depth.deepest(depth)
        register_effects, preserved, returns = _ANYTHING, frozenset[int](), True
        if not isinstance(to, Destination):
            site.pointers.add(to)
        elif to.imported is not None:
            site.destinations.add(to)
            facts = libc.describe(to.imported)
            register_effects, returns = _AFTER_PLAIN_IMPORT if facts.is_plain else _ANYTHING, facts.returns
            if to.imported == libc.TLS_DESCRIPTOR:
                register_effects, preserved = RegisterEffects(WATCHED & ~IN_RAX, IN_RAX, 0), frozenset(SCRATCH) - {RAX}
        else:
            assert to.function is not None
            other = self.callee(to.function)
            if other and other.effects.rewrites_return and not is_tail and _at_entry(state):
                # A retpoline: the callee swaps its return address for a pointer and returns there.
                del self.trace.sites[at.address]
                return self.transfer(state, at, None, False, is_tail=True) and False
            site.destinations.add(to)
            if other and not other.lost:
                returns = other.exit is not None
                if other.exit:
                    register_effects, preserved = (
                        other.exit.register_effects,
                        other.preserved - ({R10, R11} if to.slot else set()),
                    )
                    self.effects.saves_xmm6_to_15 |= is_tail and other.effects.saves_xmm6_to_15
        for number in _ARGUMENTS:
            self.effects.use(state.registers[number], at)
            if state.registers[number] is AT_ENTRY:
                self.effects.hide_arguments("it passes on the address of its caller's frame", at.address)
        for number in SCRATCH:
            if number not in preserved:
                state.registers[number] = None
        site.returns |= returns
        state.register_effects = state.register_effects.then(register_effects)
        state.passed |= self.effects.bit(at.address)
        if is_tail and returns:
            self.leave(state, at)
        return returns

    def jump_indirectly(self, state: PathState, at: Instruction, op: Operation) -> None:
        operand = op.operands[0]
        value: Value = state.registers[operand.number] if isinstance(operand, Register) else None
        if isinstance(value, Case) and value.base is not None:
            self.trace.switches.add(at.address)
            if cases := self.targets.cases(value, at.address):
                for target in sorted(cases):
                    self.go(target, state, at.address)
                start, end = self.targets.extent(at.address)
                if (
                    self.targets.frames.at(at.address) and not start <= value.table < end
                ):  # in case the table was longer
                    self.unresolved[at.address] = state
                return
        if isinstance(value, Address) and not value.choices & self.targets.starts:
            for choice in value.choices:
                self.go(choice, state, at.address)
            return
        to, in_place = self.destination(state, at, op)
        if not isinstance(to, Destination):
            for label in (*self.targets.labels(at.address), *self.targets.extra_cases.get(at.address, ())):
                self.go(label, state, at.address)
            self.unresolved[at.address] = state.copy()
        if state.rsp.base != ENTRY_BASE or _at_entry(state):
            self.transfer(state, at, to, in_place, is_tail=True)
        elif isinstance(to, Destination):
            raise LostError("a jump out of the function with its frame still in place")
        else:
            self.framed_jumps.add(at.address)

    def adopt_orphans(self) -> None:
        """A jump to nowhere known may lead to any part of its function that nothing else reaches."""
        for jump, state in self.unresolved.items():
            start, end = self.targets.extent(jump)
            frame = self.targets.frames.at(jump)
            if frame is None and _at_entry(state):
                continue
            for address in sorted(self.targets.instruction_starts(start, end) - self.trace.visited):
                in_same_frame = frame is None or frame.row(address).depth == frame.row(jump).depth
                if (
                    in_same_frame
                    and address not in self.states
                    and self.targets.decoder.past_padding(address, set()) == address
                ):
                    self.trace.switches.add(jump)
                    return self.go(address, state, jump)
        return None


def _at_entry(state: PathState) -> bool:
    return state.rsp[:2] == (ENTRY_BASE, 0)


def _probe_limit(state: PathState, compare: Operation | None) -> Stack | None:
    if compare and compare.name == "cmp" and Register(RSP, 8) in compare.operands:
        for operand in compare.operands:
            limit = state.registers[operand.number] if isinstance(operand, Register) else None
            if isinstance(limit, Stack) and limit.base == state.rsp.base and limit.offset < state.rsp.offset:
                return limit
    return None


def _keeps_constant(op: Operation) -> bool:
    """Whether the instruction can be part of a function that only returns a constant."""
    if op.name in ("ret", "nop", "endbr64"):
        return True
    if op.name == "jmp":
        return isinstance(op.operands[0], int)
    source = op.operands[-1] if op.writes == (RAX,) and op.operands else None
    fixed = op.name == "lea" and op.memory is not None and op.memory.base == RIP
    return source is not None and (
        fixed
        or (op.name in ("mov", "movabs") and isinstance(source, int))
        or (op.name == "xor" and source == op.operands[0])
    )
