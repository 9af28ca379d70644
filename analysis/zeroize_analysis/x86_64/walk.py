"""Follows every path through one function."""

import heapq
from collections.abc import Iterable, Mapping
from itertools import takewhile

from msgspec.structs import replace

from zeroize_analysis.facts import Floats, Function, Instruction, Problem

from .continuation import continues_after, unreached_continuation
from .decode import (
    ARGUMENTS,
    CALLEE_SAVED,
    IN_MMX,
    IN_X87,
    IN_XMM6_TO_15,
    NAMES,
    R8,
    R9,
    R10,
    R11,
    RAX,
    RCX,
    RDX,
    RIP,
    RSP,
    Operation,
    Register,
    operation,
)
from .effects import Effects, LostError
from .iced import NEAR_JUMP_SIZE
from .imports import floats_converted, imported, is_seen_to_return
from .labels import Labels
from .state import PathState
from .summary import ANY_EFFECTS, ANY_WRITES, SCRATCH, UNBALANCED, UNKNOWN_CALLEE, XMM6_TO_15, Callee, Summary, Transfer
from .targets import Destination, Targets
from .thunks import Retpoline, drops_return_address, retpoline_at, retpoline_called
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
_CALL = b"\xe8"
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
        walker = _Walker(targets, Effects(targets, marks, large_frame), callees)
        try:
            walker.run(entry)
            break
        except _Restart:
            continue
    else:
        walker.lost = Problem("too many changes to rsp in loops", entry)
    return walker.summary(entry)


class _Walker:
    def __init__(self, targets: Targets, effects: Effects, callees: Mapping[int, Callee]) -> None:
        self.targets, self.effects, self.callees, self.addresses = targets, effects, callees, effects.addresses
        self.states: dict[int, PathState] = {}  # at the start of each block
        self.visits: dict[int, int] = {}
        self.growth: dict[int, int] = {}
        self.pending: list[int] = []
        self.entry = self.steps = 0
        self.framed_jumps: set[int] = set()  # through a pointer, and too deep to be tail calls
        self.pointer_jumps: dict[int, PathState] = {}  # jumps through a pointer, which may lead to a label
        self.unresolved: dict[int, PathState] = {}  # those, and the jumps through a table that may be longer
        self.non_returning: dict[int, PathState] = {}  # calls that are taken not to return to the code after them
        self.resumed: set[int] = set()  # those of them that must, since nothing else leads there
        self.thunks: set[int] = set()  # the bytes of those that lie among its own code
        # What goes into the summary:
        self.exit: PathState | None = None  # over all returns
        self.transfers: dict[int, Transfer] = {}
        self.asked: set[int] = set()
        self.returning_callees: set[int] = set()
        self.returned: set[Pointer | None] = set()
        self.switches: set[int] = set()
        self.visited: set[int] = set()
        self.leaders: set[int] = set()
        self.labels: dict[int, set[int]] = {}  # by jump
        self.unreached: dict[int, set[int]] = {}  # the same for code that nothing names
        self.ruled_out: dict[int, int] = {}
        self.ends: set[int] = set()
        self.returns_at: set[int] = set()
        self.unrestored: Problem | None = None
        self.lost: Problem | None = None
        self.is_constant = True

    def run(self, entry: int) -> None:
        self.entry = entry
        self.go(entry, PathState.at_entry(), entry)
        self.run_pending()
        steps = 0
        while steps != (steps := self.steps) and not self.lost:
            if self.unresolved:
                self.follow_unresolved()
                self.run_pending()
            if steps == self.steps:
                self.resume_after_calls()
        for jump in sorted(self.framed_jumps - self.switches - self.labels.keys()):
            # Beside another switch, it may lead to the cases that were taken for that one's.
            if not (self.exit and self.switches):
                self.lost = self.lost or Problem("a jump to a place that is not known", jump)
        if self.exit and (rare := [site for site in self.effects.large_frames if not self.is_on_every_path(site)]):
            self.effects.marks.update(dict.fromkeys(rare, False))
            raise _Restart

    def run_pending(self) -> None:
        while self.pending:
            leader = heapq.heappop(self.pending)
            if leader not in self.pending[:3]:
                self.run_block(leader, self.states[leader].copy())

    def is_on_every_path(self, site: int) -> bool:
        return self.exit is not None and bool(self.exit.passed & self.effects.bit(site))

    def summary(self, entry: int) -> Summary:
        effects, end, lost = self.effects, self.exit, self.lost
        preserved = frozenset(n for n in SCRATCH if end and end.registers[n] == Incoming(n))
        leaves_xmm6_to_15 = end is not None and not end.register_effects.computed & IN_XMM6_TO_15
        inputs = frozenset(self.addresses.inputs.difference(ARGUMENTS))
        writes = effects.writes | ({XMM6_TO_15} if effects.written & IN_XMM6_TO_15 else set())
        function = Function(
            address=entry,
            depth=effects.depth,
            certain_depth=end.reached if end else 0,
            calls=(),
            marked_writes=tuple(sorted(effects.marks)),
            releases=tuple(sorted(effects.releases)),
            returns_at=tuple(sorted(self.returns_at)),
            returns=end is not None or lost is not None,
            register_effects=end.register_effects if end and not lost else ANY_EFFECTS,
            preserved=frozenset(NAMES[number] for number in preserved),
            saves_xmm6_to_15=effects.saves_xmm6_to_15 or leaves_xmm6_to_15,
            saves_scratch={RCX, R8, R9} <= effects.pushed_scratch & preserved,
            foreign_convention=self.unrestored or min(effects.undefined_inputs.values(), default=None),
            inputs=frozenset(NAMES[number] for number in inputs),
            uses_x87=bool(effects.written & (IN_X87 | IN_MMX)),
            stack_arguments=effects.arguments.size,
            hidden_arguments=effects.arguments.hidden,
            indexes_frame=effects.arguments.indexed,
            needs_caller=effects.needs_caller,
            lost=lost,
            is_constant=self.is_constant and end is not None,
            writes_arguments=effects.arguments.are_written,
        )
        labels = frozenset[int]().union(*self.labels.values())
        as_callee = Callee(function.returns, rewrites_return=effects.rewrites_return, inputs=inputs)
        if end and not lost:
            as_callee = replace(
                as_callee,
                register_effects=end.register_effects,
                preserved=preserved,
                saves_xmm6_to_15=effects.saves_xmm6_to_15,
                unrestored=frozenset(n for n in CALLEE_SAVED if end.registers[n] != Incoming(n)) - effects.saved,
            )
        return Summary(
            function=function,
            as_callee=as_callee,
            transfers={
                at: replace(each, on_every_path=self.is_on_every_path(at), labels=self.labels_of(at))
                for at, each in self.transfers.items()
            },
            callees=frozenset(self.asked),
            returning_callees=frozenset(self.returning_callees),
            writes=ANY_WRITES if writes >= ANY_WRITES else ANY_WRITES & writes,
            uses=self.addresses.frozen(),
            returned=frozenset(self.returned),
            switches=frozenset(self.switches),
            instructions=frozenset(self.visited),
            joins=frozenset(self.leaders | self.states.keys()),
            labels=labels,
            parts=labels & self.targets.starts - {entry},
            framed_jumps=frozenset(self.framed_jumps),
            ruled_out=self.ruled_out,
            reads_through=effects.arguments.reads_through,
            ends=frozenset(self.ends),
            reads_r11=effects.only_input_in(R11),
            is_plausible=self.is_plausible(),
        )

    def labels_of(self, jump: int) -> frozenset[int]:
        return frozenset((*self.labels.get(jump, ()), *self.unreached.get(jump, ())))

    def is_plausible(self) -> bool:
        if self.lost or self.effects.looks_like_data:
            return False
        if self.exit is None:
            return bool(self.transfers)
        return all(self.exit.registers[n] in (Incoming(n), Vague.RELOADED) for n in CALLEE_SAVED)

    def run_block(self, address: int, state: PathState) -> None:
        decode, apply, previous = self.targets.decoder.at, self.effects.apply, None
        visited, states, boundaries = self.visited, self.states, self.targets.boundaries
        try:
            while True:
                at = decode(address)
                self.steps += 1
                if at is None or self.steps > _MAX_STEPS:
                    raise LostError("too many paths" if at else self.targets.decoder.why_not(address))
                visited.add(address)
                op = operation(at.mnemonic, at.text)
                if self.is_constant:
                    self.is_constant = _keeps_constant(op)
                if op.name in _UNUSUAL and self.stops_at(at, op):
                    return None
                if not op.is_branch:
                    apply(state, at, op)
                elif not self.branch(state, at, op, previous):
                    if op.name != "call":
                        self.ends.add(address + at.size)
                    return None
                previous, address = op, address + at.size
                if address in boundaries and self.is_impossible(state, at, address):
                    return None
                if address in states:
                    return self.go(address, state, at.address)
        except LostError as error:
            self.lost = self.lost or Problem(str(error), address)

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
                if not state.lowered_at or self.effects.marks.get(state.lowered_at):
                    raise LostError("a loop that pushes without end")
                self.effects.marks[state.lowered_at] = True
                raise _Restart
        self.states[target] = new
        heapq.heappush(self.pending, target)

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
        """True if the next instruction can follow."""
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
            self.leaders.add(target)
            self.effects.end_probe_loop(state, limit)
        elif op.name == "jmp" and (retpoline := self.retpoline_at(target)):
            self.visited.add(target)
            self.jump_indirectly(state, at, operation("jmp", retpoline.register))
        # A short jump cannot be retargeted, so what it leads to counts as part of this function.
        elif at.size >= NEAR_JUMP_SIZE and state.has_no_frame and self.leaves_function(target):
            self.transfer(state.copy(), at, self.targets.direct(target), is_tail=True, in_place=True)
        elif not self.is_impossible(state, at, target):
            for number in op.writes:
                state.registers[number] = None
            self.effects.writes.update(op.writes)
            self.transfers.pop(at.address, None)  # an earlier round may have taken it for a tail call
            self.go(target, state, at.address)
        return op.name != "jmp"

    def is_impossible(self, state: PathState, at: Instruction, target: int) -> bool:
        if (other := self.targets.impossible_target(at, target, state.has_no_frame)) is not None:
            self.ruled_out[at.address] = other
        return other is not None

    def retpoline_at(self, address: int) -> Retpoline | None:
        return retpoline_at(self.targets.image, address) if self.targets.image.rest(address, 1) == _CALL else None

    def leaves_function(self, target: int) -> bool:
        """Whether a jump with no frame in place is a tail call. What stands between the two may then use the stack."""
        targets = self.targets
        if targets.direct(target).slot is not None or target in targets.exported:
            return True
        return target in targets.starts and not self.effects.uses_red_zone and not targets.cold_parts.is_part(target)

    def leave(self, state: PathState, at: Instruction, op: Operation | None = None) -> None:
        if (state.rsp.base == ENTRY_BASE and state.rsp.offset) or (op and op.operands):
            raise LostError(UNBALANCED)
        if op:
            self.returns_at.add(at.address)
        for number in CALLEE_SAVED:
            # One that was saved is taken to come back: hand-written code reloads it by ways that are not followed.
            if state.registers[number] != Incoming(number) and number not in self.effects.saved and not self.unrestored:
                self.unrestored = Problem(f"it does not restore {NAMES[number]}", at.address)
        result = state.registers[RAX]
        self.returned |= pointers_in(result)
        if not isinstance(result, Address | Loaded):
            self.returned.add(None)
        for value in (result, state.registers[RDX]):
            if isinstance(value, Perhaps) or value == Incoming(RAX):  # to leave rax alone is not to read it
                self.addresses.leaked |= pointers_in(value)
            else:
                self.addresses.leak(value)
        self.exit = state.copy() if self.exit is None else self.merge(self.exit, state, at.address)

    def call(self, state: PathState, at: Instruction, op: Operation) -> bool:
        after = at.address + at.size
        if op.operands[0] == after:  # to learn its own address
            self.effects.push(state, at, after)
            return True
        if op.operands[0] == 0 and self.targets.image.is_program:  # a weak symbol that the linker did not find
            return False
        if isinstance(op.operands[0], int) and self.jumps_by_call(state, at, op.operands[0]):
            return False
        returns = self.transfer(state, at, *self.destination(state, at, op), is_tail=False)
        if frame := self.targets.frames.at(at.address):
            for pad in (site.landing_pad for site in frame.landing_ranges if site.start <= at.address < site.end):
                thrown = state.copy()
                thrown.registers[RSP] = state.rsp.moved(frame.row(at.address).pushed_arguments)
                thrown.register_effects = ANY_EFFECTS
                self.go(pad, thrown, at.address)
        transfer = self.transfers[at.address]
        is_certain = returns and not transfer.pointers and all(map(is_seen_to_return, transfer.destinations))
        goes_on = continues_after(self.targets, at, is_certain, state.has_no_frame)
        if not (goes_on and returns):
            self.non_returning[at.address] = state
        if not goes_on:
            if is_certain and frame is None:
                self.ruled_out[at.address] = self.targets.decoder.past_padding(after, self.targets.starts)
            return False
        depth = frame.row(at.address).depth if frame else None
        if depth is not None and state.rsp.base == ENTRY_BASE and depth > state.rsp.depth.total:
            described = state.rsp.depth.plus(depth - state.rsp.depth.total)
            self.transfers[at.address] = replace(transfer, depth=transfer.depth.deepest(described))
        return returns

    def jumps_by_call(self, state: PathState, at: Instruction, target: int) -> bool:
        """Follows a call whose target replaces or drops the return address. False for any other."""
        targets, after = self.targets, at.address + at.size
        if target in targets.exported or (targets.is_function(target) and targets.frames.at(target)):
            return False
        if called := self.retpoline_at(target):  # an ordinary call, to a thunk in the middle of this function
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

    def destination(
        self, state: PathState, at: Instruction, op: Operation
    ) -> tuple[Destination | Pointer | None, bool]:
        if isinstance(op.operands[0], int):
            return self.targets.direct(op.operands[0]), True
        value = self.effects.read(state, at, op.operands[0])
        if isinstance(value, Address | Loaded):
            self.addresses.follow(value)
        if (cell := cell_of(value)) is not None:
            in_place = op.memory is not None and op.memory.base == RIP
            if found := self.targets.through(cell):
                return found, in_place
        if isinstance(value, TableEntry) and value.base is not None and value.width == 4:
            functions = frozenset(takewhile(self.targets.starts.__contains__, self.targets.entries(value)))
            if functions:
                self.addresses.called_tables.add(value.table)
                value = Address(functions)
        if isinstance(value, Address | Loaded):
            return value, False
        self.addresses.leak(value)
        return None, False

    def transfer(
        self,
        state: PathState,
        at: Instruction,
        to: Destination | Pointer | None,
        in_place: bool,
        is_tail: bool,
    ) -> bool:
        """Record a call or a tail jump and apply what it does. True if it can return."""
        callee = self.callee(to)
        for number in callee.inputs:
            self.addresses.leak(state.registers[number])
        if callee.rewrites_return and not is_tail:
            raise LostError("a call that returns to another place")
        passed = self.effects.arguments.call(state, at, callee, is_named=isinstance(to, Destination))
        depth, name = state.rsp.depth.plus(-8) if is_tail else state.rsp.depth, getattr(to, "imported", None)
        floats = floats_converted(self.targets.image, state, name) if name else Floats.NONE
        self.record(at, to, Transfer(at.size, is_tail, depth, in_place, callee.returns, floats=floats, passed=passed))
        if callee.returns:
            self.note_writes(to, callee)
        self.effects.saves_xmm6_to_15 |= is_tail and callee.saves_xmm6_to_15
        registers = state.registers
        for number in ARGUMENTS:
            self.effects.use(registers[number], at)
        for number in SCRATCH:
            if number not in callee.preserved:
                registers[number] = None
        for number in callee.unrestored & self.effects.saved:
            if state.registers[number] == Incoming(number):  # what is read from it later is no argument
                state.registers[number] = None
        state.register_effects = state.register_effects.then(callee.register_effects)
        state.passed |= self.effects.bit(at.address)
        if is_tail and callee.returns:
            self.leave(state, at)
        return callee.returns

    def note_writes(self, to: Destination | Pointer | None, callee: Callee) -> None:
        if isinstance(to, Destination) and to.function is not None:
            self.returning_callees.add(to.function)
            self.effects.writes.update((R10, R11) if to.slot else ())
        else:
            self.effects.writes |= ANY_WRITES - callee.preserved

    def callee(self, to: Destination | Pointer | None) -> Callee:
        if not isinstance(to, Destination):
            return UNKNOWN_CALLEE
        if to.function is None:
            return imported(to.imported or "")
        self.asked.add(to.function)
        callee = self.callees.get(to.function, UNKNOWN_CALLEE)
        # The loader's resolver may run on the way through a slot.
        if to.slot and not callee.preserved.isdisjoint((R10, R11)):
            return replace(callee, preserved=callee.preserved - {R10, R11})
        return callee

    def record(self, at: Instruction, to: Destination | Pointer | None, new: Transfer) -> None:
        old = self.transfers.get(at.address, new)
        self.transfers[at.address] = Transfer(
            at.size,
            old.is_tail,
            old.depth.deepest(new.depth),
            old.in_place,
            old.returns or new.returns,
            destinations=old.destinations | {to} if isinstance(to, Destination) else old.destinations,
            pointers=old.pointers if isinstance(to, Destination) else old.pointers | {to},
            floats=max(old.floats, new.floats),
            passed=old.passed | new.passed,
        )

    def jump_indirectly(self, state: PathState, at: Instruction, op: Operation) -> None:
        operand = op.operands[0]
        value: Value = state.registers[operand.number] if isinstance(operand, Register) else None
        if op.memory and op.memory.base is None and self.targets.image.is_fixed:
            value = self.effects.read(state, at, operand)
        if isinstance(value, TableEntry) and value.base is not None:
            self.switches.add(at.address)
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
        to, in_place = self.destination(state, at, op)
        cell = None if isinstance(to, Destination) else cell_of(to)
        is_ifunc = cell is not None and self.targets.image.is_slot(cell)
        if not isinstance(to, Destination) and not is_ifunc:
            self.go_to_labels(self.targets.extra_cases.get(at.address, ()), state, at.address)
            if at.address != self.entry or at.mnemonic != "call":  # a thunk has no labels, wherever it lies
                self.pointer_jumps[at.address] = self.unresolved[at.address] = state.copy()
        if state.rsp.base != ENTRY_BASE or state.has_no_frame:
            self.transfer(state, at, to, in_place, is_tail=True)
        elif isinstance(to, Destination):
            raise LostError("a jump out of the function with its frame still in place")
        else:
            self.framed_jumps.add(at.address)

    def go_to_labels(self, labels: Iterable[int], state: PathState, jump: int) -> None:
        for label in sorted(labels):
            self.labels.setdefault(jump, set()).add(label)
            self.go(label, state, jump)

    def follow_unresolved(self) -> None:
        """A jump to nowhere known may lead to any label of its function, and to any part that nothing else reaches."""
        targets = self.targets
        # gcc does not put the unwind rules right again after a thunk among a function's own code.
        labels = Labels(targets, self.entry, [*self.unresolved], self.addresses, trusts_rules=not self.thunks)
        for jump, state in [*self.pointer_jumps.items()]:
            self.go_to_labels(labels.of(jump), state, jump)
            if labels.bases:
                self.leaders.update(labels.instructions(jump, but=self.leaders))
        for jump, state in [] if self.pending or targets.image.is_fixed else [*self.pointer_jumps.items()]:
            self.go_to_labels(labels.beside(jump) - self.visited, state, jump)
        if self.pending:
            return
        # With no FDE, the end of the function is a guess. A tail call is likelier, unless it works with a label.
        jumps = [
            jump
            for jump, state in self.unresolved.items()
            if targets.frames.at(jump) or not state.has_no_frame or labels.bases
        ]
        for jump in labels.one_for_each_depth(jumps):
            state = self.unresolved[jump]
            for address in labels.instructions(jump, but=self.visited):
                is_new = address not in self.visited and address not in self.states and address not in self.thunks
                if is_new and targets.decoder.past_padding(address, ()) == address:
                    self.switches.add(jump)
                    self.unreached.setdefault(jump, set()).add(address)
                    self.go(address, state, jump)
                    self.run_pending()

    def resume_after_calls(self) -> None:
        for site, state in [*self.non_returning.items()]:
            at, transfer = self.targets.decoder.at(site), self.transfers[site]
            if at and (
                site in self.resumed or unreached_continuation(self.targets, at, transfer.returns, self.visited)
            ):
                self.resumed.add(site)
                self.transfers[site] = replace(transfer, returns=True)
                self.go(site + at.size, state, site)
                self.run_pending()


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
