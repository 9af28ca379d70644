"""Follows every path through one function, with a worklist of basic blocks, until no block's state changes."""

import heapq
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from zeroize_analysis import libc
from zeroize_analysis.facts import Instruction, Problem

from .calls import Calls
from .continuation import continues_after, unreached_continuation
from .decode import CALLEE_SAVED, NAMES, RAX, RDX, RIP, RSP, Operation, Register, operation
from .effects import Effects
from .findings import Findings
from .iced import NEAR_JUMP_SIZE
from .labels import Labels
from .stack_pointer import StackPointer
from .state import LostError, PathState
from .summary import ANY_EFFECTS, UNBALANCED, Callee, Summary
from .targets import Destination, Targets
from .thunks import drops_return_address, retpoline_at, retpoline_called
from .values import (
    ENTRY_BASE,
    Address,
    Incoming,
    Loaded,
    Perhaps,
    Pointer,
    Stack,
    TableEntry,
    Vague,
    Value,
    cell_of,
    join,
    pointers_in,
)

_NEVER_COMPILED = {"in", "out", "insb", "insd", "outsb", "outsd", "cli", "sti", "xlatb", "int", "int1", "wait", "hlt"}
_TRAPS = ("ud2", "hlt", "ud1", "ud0")
_UNUSUAL = {*_NEVER_COMPILED, *_TRAPS, "int3"}
_MAX_ROUNDS = 8  # real loops settle in two or three; one that still deepens gets a mark, or else the function is lost
_MAX_VISITS = 200  # of one block; after that a stack address that keeps moving counts as anywhere on the stack
_MAX_RESTARTS = 32  # past this or the next the function is lost
_MAX_STEPS = 4_000_000


class _Restart(Exception):
    """A write to rsp turned out to need a mark."""


def walk(entry: int, targets: Targets, callees: Mapping[int, Callee], large_frame: int) -> Summary:
    """A function that is missing from `callees` may do anything that the psABI allows."""
    marks: dict[int, bool] = {}
    for _ in range(_MAX_RESTARTS):
        walker = _Walker(targets, Effects(targets, StackPointer(targets.decoder, marks, large_frame)), callees)
        try:
            walker.run(entry)
            break
        except _Restart:
            continue
    else:
        walker.found.lost = Problem("too many changes to rsp in loops", entry)
    walker.found.leaders.update(walker.states)
    return walker.found.summary(entry, walker.calls)


class _Walker:
    def __init__(self, targets: Targets, effects: Effects, callees: Mapping[int, Callee]) -> None:
        self.targets, self.effects, self.addresses = targets, effects, effects.addresses
        self.calls, self.found = Calls(targets, effects, callees), Findings(effects)
        self.states: dict[int, PathState] = {}  # at the start of each basic block
        self.visits: dict[int, int] = {}
        self.growth: dict[int, int] = {}
        self.worklist: list[int] = []
        self.entry = self.steps = 0
        self.pointer_jumps: dict[int, PathState] = {}  # jumps through a pointer, which may lead to a label
        self.unresolved: dict[int, PathState] = {}  # the same, and jumps through a table that may be longer
        self.non_returning: dict[int, PathState] = {}  # calls that are taken not to return to the code after them
        self.resumed: set[int] = set()  # those that must return after all, since nothing else leads there
        self.thunks: set[int] = set()  # the bytes of the Spectre thunks inside this function

    def run(self, entry: int) -> None:
        self.entry = entry
        self.go(entry, PathState.at_entry(), entry)
        self.run_worklist()
        steps = 0
        while steps != (steps := self.steps) and not self.found.lost:
            if self.unresolved:
                self.follow_unresolved()
                self.run_worklist()
            if steps == self.steps:
                self.resume_after_calls()
        for jump in sorted(self.found.framed_jumps - self.found.switches - self.found.labels.keys()):
            # If the function has another jump table, this jump may lead to cases that were credited to that one.
            if not (self.found.exit and self.found.switches):
                self.found.lost = self.found.lost or Problem("a jump to a place that is not known", jump)
        rare = [site for site in self.effects.stack.large_frames if not self.found.is_on_every_path(site)]
        if self.found.exit and rare:
            self.effects.stack.marks.update(dict.fromkeys(rare, False))
            raise _Restart

    def run_worklist(self) -> None:
        while self.worklist:
            leader = heapq.heappop(self.worklist)
            if leader not in self.worklist[:3]:
                self.run_block(leader, self.states[leader].copy())

    def run_block(self, address: int, state: PathState) -> None:
        decode, apply, previous = self.targets.decoder.at, self.effects.apply, None
        visited, states, boundaries = self.found.visited, self.states, self.targets.boundaries
        try:
            while True:
                at = decode(address)
                self.steps += 1
                if at is None or self.steps > _MAX_STEPS:
                    raise LostError("too many paths" if at else self.targets.decoder.why_not(address))
                visited.add(address)
                op = operation(at.mnemonic, at.text)
                if self.found.is_constant:
                    self.found.is_constant = _keeps_constant(op)
                if op.name in _UNUSUAL and self.stops_at(at, op):
                    return None
                if not op.is_branch:
                    apply(state, at, op)
                elif not self.branch(state, at, op, previous):
                    if op.name != "call":
                        self.found.ends.add(address + at.size)
                    return None
                previous, address = op, address + at.size
                if address in boundaries and self.is_impossible(state, at, address):
                    return None
                if address in states:
                    return self.go(address, state, at.address)
        except LostError as error:
            self.found.lost = self.found.lost or Problem(str(error), address)

    def stops_at(self, at: Instruction, op: Operation) -> bool:
        self.effects.looks_like_data |= op.name in _NEVER_COMPILED
        return op.name in _TRAPS or (op.name == "int3" and not continues_after(self.targets, at, False, False))

    def go(self, target: int, state: PathState, source: int) -> None:
        old = self.states.get(target)
        new = state.copy() if old is None else self.merge(old, state, target)
        if new == old:
            return
        self.visits[target] = self.visits.get(target, 0) + 1
        if old and new.rsp.depth != old.rsp.depth and source >= target:
            self.growth[target] = self.growth.get(target, 0) + 1
            if self.growth[target] > _MAX_ROUNDS:
                if not state.lowered_at or self.effects.stack.marks.get(state.lowered_at):
                    raise LostError("a loop that pushes without end")
                self.effects.stack.marks[state.lowered_at] = True
                raise _Restart
        self.states[target] = new
        heapq.heappush(self.worklist, target)

    def merge(self, old: PathState, new: PathState, target: int) -> PathState:
        registers = old.registers.copy()
        for number, (mine, theirs) in enumerate(zip(old.registers, new.registers, strict=True)):
            if mine is theirs or mine == theirs:
                continue
            is_frame_address = number != RSP and (old.is_frame_address(mine) or new.is_frame_address(theirs))
            value = join(mine, theirs, is_frame_address)
            if is_frame_address and value is Vague.ON_STACK:
                self.effects.arguments.hide("the address of its frame meets another stack address", target)
            if number == RSP and not isinstance(value, Stack):
                value = Stack(-2 - target, 0, old.rsp.depth.deepest(new.rsp.depth))
            elif number != RSP and isinstance(value, Stack) and self.visits.get(target, 0) > _MAX_VISITS:
                value = Vague.ON_STACK
            elif not isinstance(value, Stack):
                for side in (mine, theirs):
                    if type(side) is Stack or type(side) is TableEntry:
                        self.effects.use(side, Instruction(target, 0, "", ""))
            registers[number] = value
        return old.joined(new, registers)

    def branch(self, state: PathState, at: Instruction, op: Operation, previous: Operation | None) -> bool:
        """Follows a branch, and tells whether control can fall through it."""
        if op.name == "ret":
            self.leave(state, at, op)
            return False
        if op.name == "call":
            return self.call(state, at, op)
        target = op.operands[0]
        if not isinstance(target, int):
            self.jump_indirectly(state, at, op)
        elif target == 0 and self.targets.image.is_program:
            pass
        elif op.name == "jne" and target < at.address and (limit := _probe_limit(state, previous)):
            self.found.leaders.add(target)
            self.effects.stack.end_probe_loop(state, limit)
        elif op.name == "jmp" and (retpoline := retpoline_at(self.targets.image, target)):
            self.found.visited.add(target)
            self.jump_indirectly(state, at, operation("jmp", retpoline.register))
        # A short jump cannot be retargeted, so what it leads to counts as part of this function.
        elif at.size >= NEAR_JUMP_SIZE and state.has_no_frame and self.leaves_function(target):
            self.tail_call(state.copy(), at, self.targets.direct(target), in_place=True)
        elif not self.is_impossible(state, at, target):
            for number in op.writes:
                state.registers[number] = None
            self.effects.writes.update(op.writes)
            self.calls.transfers.pop(at.address, None)  # an earlier round may have taken it for a tail call
            self.go(target, state, at.address)
        return op.name != "jmp"

    def is_impossible(self, state: PathState, at: Instruction, target: int) -> bool:
        if (other := self.targets.impossible_target(at, target, state.has_no_frame)) is not None:
            self.found.ruled_out[at.address] = other
        return other is not None

    def leaves_function(self, target: int) -> bool:
        """Whether a jump with no frame in place is a tail call. Added code between the two may then use the stack."""
        targets = self.targets
        if targets.direct(target).slot is not None or target in targets.exported:
            return True
        return target in targets.starts and not self.effects.uses_red_zone and not targets.cold_parts.is_part(target)

    def leave(self, state: PathState, at: Instruction, op: Operation | None = None) -> None:
        if (state.rsp.base == ENTRY_BASE and state.rsp.offset) or (op and op.operands):
            raise LostError(UNBALANCED)
        if op:
            self.found.returns_at.add(at.address)
        for number in CALLEE_SAVED:
            # A saved register counts as restored: hand-written code reloads it by ways that are not followed.
            is_changed = state.registers[number] != Incoming(number) and number not in self.effects.saved
            if is_changed and not self.found.unrestored:
                self.found.unrestored = Problem(f"it does not restore {NAMES[number]}", at.address)
        result = state.registers[RAX]
        self.found.returned |= pointers_in(result)
        if not isinstance(result, Address | Loaded):
            self.found.returned.add(None)
        for value in (result, state.registers[RDX]):
            if isinstance(value, Perhaps) or value == Incoming(RAX):  # to leave rax alone is not to read it
                self.addresses.leaked |= pointers_in(value)
            else:
                self.addresses.leak(value)
        self.found.exit = state.copy() if self.found.exit is None else self.merge(self.found.exit, state, at.address)

    def call(self, state: PathState, at: Instruction, op: Operation) -> bool:
        after = at.address + at.size
        if op.operands[0] == after:  # to learn its own address
            self.effects.push(state, at, after)
            return True
        if op.operands[0] == 0 and self.targets.image.is_program:  # a weak symbol that the linker did not find
            return False
        if isinstance(op.operands[0], int) and self.jumps_by_call(state, at, op.operands[0]):
            return False
        returns = self.calls.apply(state, at, *self.calls.destination(state, at, op), is_tail=False)
        if frame := self.targets.frames.at(at.address):
            for pad in (site.landing_pad for site in frame.landing_ranges if site.start <= at.address < site.end):
                thrown = state.copy()
                thrown.registers[RSP] = state.rsp.moved(frame.row(at.address).pushed_arguments)
                thrown.register_effects = ANY_EFFECTS
                self.go(pad, thrown, at.address)
        transfer = self.calls.transfers[at.address]
        is_certain = returns and not transfer.pointers and all(map(_is_seen_to_return, transfer.destinations))
        goes_on = continues_after(self.targets, at, is_certain, state.has_no_frame)
        if not (goes_on and returns):
            self.non_returning[at.address] = state
        if not goes_on:
            if is_certain and frame is None:
                self.found.ruled_out[at.address] = self.targets.decoder.past_padding(after, self.targets.starts)
            return False
        depth = frame.row(at.address).depth if frame else None
        if depth is not None and state.rsp.base == ENTRY_BASE and depth > state.rsp.depth.total:
            described = state.rsp.depth.plus(depth - state.rsp.depth.total)
            self.calls.transfers[at.address] = replace(transfer, depth=transfer.depth.deepest(described))
        return returns

    def jumps_by_call(self, state: PathState, at: Instruction, target: int) -> bool:
        """Follows a call whose target replaces or drops the return address, and returns False for any other."""
        targets, after = self.targets, at.address + at.size
        if target in targets.exported or (targets.is_function(target) and targets.frames.at(target)):
            return False
        if called := retpoline_at(targets.image, target):  # an ordinary call, to a thunk inside this function
            self.thunks.update(range(target, called.end))
        elif retpoline := retpoline_called(targets.image, target):
            self.thunks.update(range(after, retpoline.end))
            self.jump_indirectly(state, at, operation("jmp", retpoline.register))
            return True
        elif drops_return_address(targets.image, target):
            self.thunks.update(range(after, target))
            self.effects.push(state, at, after)
            self.go(target, state, at.address)
            return True
        return False

    def tail_call(self, state: PathState, at: Instruction, to: Destination | Pointer | None, in_place: bool) -> None:
        if self.calls.apply(state, at, to, in_place, is_tail=True):
            self.leave(state, at)

    def jump_indirectly(self, state: PathState, at: Instruction, op: Operation) -> None:
        operand = op.operands[0]
        value: Value = state.registers[operand.number] if isinstance(operand, Register) else None
        if op.memory and op.memory.base is None and self.targets.image.is_fixed:
            value = self.effects.read(state, at, operand)
        if isinstance(value, TableEntry) and value.base is not None:
            self.found.switches.add(at.address)
            if cases := self.targets.cases(value, at.address):
                self.addresses.switch_tables.add(value.table)
                for target in sorted(cases):
                    self.go(target, state, at.address)
                start, end = self.targets.extent(at.address)
                if self.targets.frames.at(at.address) and not start <= value.table < end:
                    self.unresolved[at.address] = state  # in case the table was longer
                return
        if isinstance(value, Address) and not value.choices & self.targets.starts:
            self.addresses.follow(value)
            self.go_to_labels(value.choices, state, at.address)
            return
        to, in_place = self.calls.destination(state, at, op)
        cell = None if isinstance(to, Destination) else cell_of(to)
        is_ifunc = cell is not None and self.targets.image.is_slot(cell)
        if not isinstance(to, Destination) and not is_ifunc:
            self.go_to_labels(self.targets.extra_cases.get(at.address, ()), state, at.address)
            if at.address != self.entry or at.mnemonic != "call":  # a thunk has no labels, wherever it lies
                self.pointer_jumps[at.address] = self.unresolved[at.address] = state.copy()
        if state.rsp.base != ENTRY_BASE or state.has_no_frame:
            self.tail_call(state, at, to, in_place)
        elif isinstance(to, Destination):
            raise LostError("a jump out of the function with its frame still in place")
        else:
            self.found.framed_jumps.add(at.address)

    def go_to_labels(self, labels: Iterable[int], state: PathState, jump: int) -> None:
        for label in sorted(labels):
            self.found.labels.setdefault(jump, set()).add(label)
            self.go(label, state, jump)

    def follow_unresolved(self) -> None:
        """An unresolved jump may lead to any label of its function, and to any code that nothing else reaches."""
        targets = self.targets
        # gcc does not put the unwind rules right again after a thunk among a function's own code.
        labels = Labels(targets, self.entry, [*self.unresolved], self.addresses, trusts_rules=not self.thunks)
        for jump, state in [*self.pointer_jumps.items()]:
            self.go_to_labels(labels.of(jump), state, jump)
            if labels.bases:
                self.found.leaders.update(labels.instructions(jump, but=self.found.leaders))
        for jump, state in [] if self.worklist or targets.image.is_fixed else [*self.pointer_jumps.items()]:
            self.go_to_labels(labels.beside(jump) - self.found.visited, state, jump)
        if self.worklist:
            return
        # With no FDE, the end of the function is a guess. A tail call is likelier, unless it works with a label.
        jumps = [
            jump
            for jump, state in self.unresolved.items()
            if targets.frames.at(jump) or not state.has_no_frame or labels.bases
        ]
        for jump in labels.one_for_each_depth(jumps):
            state = self.unresolved[jump]
            for address in labels.instructions(jump, but=self.found.visited):
                is_new = address not in self.found.visited and address not in self.states and address not in self.thunks
                if is_new and targets.decoder.past_padding(address, ()) == address:
                    self.found.switches.add(jump)
                    self.found.unreached.setdefault(jump, set()).add(address)
                    self.go(address, state, jump)
                    self.run_worklist()

    def resume_after_calls(self) -> None:
        for site, state in [*self.non_returning.items()]:
            at, transfer = self.targets.decoder.at(site), self.calls.transfers[site]
            if at and (
                site in self.resumed or unreached_continuation(self.targets, at, transfer.returns, self.found.visited)
            ):
                self.resumed.add(site)
                self.calls.transfers[site] = replace(transfer, returns=True)
                self.go(site + at.size, state, site)
                self.run_worklist()


def _is_seen_to_return(to: Destination) -> bool:
    return to.imported is None or libc.is_known(to.imported)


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
