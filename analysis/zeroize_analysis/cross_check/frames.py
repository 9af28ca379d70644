"""The second walk: follows rsp along angr's edges, to find each function's frame and the depth of each call."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from iced_x86 import FlowControl, Instruction, Mnemonic, OpKind

from zeroize_analysis import libc
from zeroize_analysis.facts import RED_ZONE, Problem

from .callee_reads import ArgumentRead, read_by_callee
from .code import RecoveredCode
from .stack import CALLEE_SAVED, RSP, WORD, StackRegisters, falls_through, reached_by, read_above, step

# Compiled code comes to each place with one rsp. More than a few mean a loop that lowers it.
_MOST_DEPTHS = 4


class CallEdge(NamedTuple):
    """A call or a tail jump, and one place that it leads to."""

    site: int
    size: int
    is_tail: bool
    target: int | str | None  # a function, an import, or anywhere
    is_named: bool  # by the instruction itself or by a slot of the loader's, and not by a pointer that may change
    slot: int | None = None
    is_lazy: bool = False


@dataclass
class SecondFrame:
    """What the second walk finds in one function. Depths include the return address and the red zone."""

    depth: int = WORD + RED_ZONE
    deepest_at: int = 0
    edges: dict[CallEdge, int | None] = field(default_factory=dict)  # -> the depth of the call, where that is known
    ending_calls: set[int] = field(default_factory=set)  # those that nothing follows
    returns: bool = False  # on a path that angr followed
    has_open_end: bool = False  # a path that angr did not follow to its end
    returns_at: set[int] = field(default_factory=set)
    leaders: set[int] = field(default_factory=set)
    instructions: set[int] = field(default_factory=set)
    unfollowed: set[Problem] = field(default_factory=set)
    ruled_out: set[Problem] = field(default_factory=set)  # edges of angr's that cannot be taken
    arguments: ArgumentRead = ArgumentRead()  # noqa: RUF009 (it cannot change)

    @property
    def may_return(self) -> bool:
        return self.returns or self.has_open_end


def walk_all(code: RecoveredCode) -> dict[int, SecondFrame]:
    """A function is taken to return until its walk has followed every path, and then its callers are walked again."""
    found: dict[int, SecondFrame] = {}
    never_return: set[int] = set()
    callers: defaultdict[int | str | None, set[int]] = defaultdict(set)
    pending = set(code.functions)
    while pending:
        for entry in pending:
            found[entry] = _SecondWalk(code, never_return).run(entry)
            for edge in found[entry].edges:
                callers[edge.target].add(entry)
        ending = {entry for entry in pending - never_return if not found[entry].may_return}
        never_return |= ending
        pending = {caller for entry in ending for caller in callers[entry]}
    return found


class _SecondWalk:
    def __init__(self, code: RecoveredCode, never_return: Collection[int]) -> None:
        self.code, self.never_return, self.frame = code, never_return, SecondFrame()
        self.states: dict[int, StackRegisters] = {}
        self.deepened = Counter[int]()
        self.pending: list[int] = []
        self.entry = 0

    def run(self, entry: int) -> SecondFrame:
        self.entry = self.frame.deepest_at = entry
        self.go(entry, {RSP: WORD})
        while self.pending:
            start = heapq.heappop(self.pending)
            if self.pending[:1] != [start]:
                self.run_block(start, dict(self.states[start]))
        self.frame.leaders = set(self.states)
        return self.frame

    def go(self, target: int, registers: StackRegisters) -> None:
        old = self.states.get(target)
        new = dict(registers) if old is None else {name: at for name, at in old.items() if registers.get(name) == at}
        if old and RSP in old and RSP in registers:
            self.deepened[target] += registers[RSP] > old[RSP]
            if self.deepened[target] < _MOST_DEPTHS:
                new[RSP] = max(old[RSP], registers[RSP])
            else:
                self.frame.unfollowed.add(Problem("a loop that lowers rsp", target))
        if new != old:
            self.states[target] = new
            heapq.heappush(self.pending, target)

    def give_up(self, reason: str, address: int) -> None:
        self.frame.unfollowed.add(Problem(reason, address))
        self.frame.has_open_end = True

    def run_block(self, start: int, registers: StackRegisters) -> None:
        frame, block = self.frame, self.code.flow.blocks.get(start)
        if block is None:
            if not _is_trap(self.code.at(start)):
                self.give_up("code that angr does not decode", start)
            return
        instructions, lost_at = self.code.run(start, block.end), None
        for last in instructions:
            frame.instructions.add(last.ip)
            depth, was_known = reached_by(last, registers), RSP in registers
            if (size := read_above(last, registers)) > frame.arguments.size:
                frame.arguments = ArgumentRead(size, last.ip)
            if falls_through(last):
                step(last, registers)
            if RSP in registers:
                depth = max(depth, registers[RSP] + RED_ZONE)
            elif was_known:
                lost_at = last.ip
            if depth > frame.depth:
                frame.depth, frame.deepest_at = depth, last.ip
            if not falls_through(last):
                break
            if registers.get(RSP) != WORD and (why := self.code.why_not_taken(last, last.next_ip)):
                frame.ruled_out.add(Problem(why, last.ip))
                return
        # An epilogue that loads rsp from memory only gives stack back.
        if lost_at is not None and last.flow_control != FlowControl.RETURN:
            frame.unfollowed.add(Problem("a computed write to rsp", lost_at))
        self.leave_block(instructions, last, block.targets, registers)

    def leave_block(
        self, block: list[Instruction], last: Instruction, targets: tuple[int, ...], registers: StackRegisters
    ) -> None:
        flow = last.flow_control
        if falls_through(last):
            self.go(last.next_ip, registers)
        elif flow == FlowControl.RETURN:
            self.frame.returns = True
            self.frame.returns_at.add(last.ip)
        elif flow in (FlowControl.CALL, FlowControl.INDIRECT_CALL):
            self.call(last, targets, registers)
        elif flow == FlowControl.INDIRECT_BRANCH:
            self.jump_indirectly(last, targets, registers)
        elif (limit := _probe_limit(block, registers)) is not None:
            self.go(last.next_ip, registers | {RSP: limit})
            if limit + RED_ZONE > self.frame.depth:
                self.frame.depth, self.frame.deepest_at = limit + RED_ZONE, last.ip
        elif flow in (FlowControl.CONDITIONAL_BRANCH, FlowControl.UNCONDITIONAL_BRANCH):
            self.jump(last, targets, registers)
        elif not _is_trap(last):
            self.give_up("an instruction that angr does not follow", last.ip)

    def jump(self, jump: Instruction, targets: tuple[int, ...], registers: StackRegisters) -> None:
        if jump.near_branch_target not in targets:
            self.give_up("a branch that angr does not follow", jump.ip)
        if jump.flow_control == FlowControl.UNCONDITIONAL_BRANCH and self.code.is_retpoline(jump.near_branch_target):
            self.jump_indirectly(jump, (), registers)
            return
        # A short jump cannot be retargeted, so the first walk counts what it leads to as part of the function.
        is_near = not (jump.is_jmp_short or jump.is_jcc_short or jump.is_loop or jump.is_jcx_short)
        for target in targets:
            leaves = is_near and target == jump.near_branch_target and registers.get(RSP, WORD) == WORD
            if leaves and (self.code.slot_of(jump) is not None or self.code.leaves_function(jump, target)):
                self.frame.returns |= self.record(jump, [target], 0, is_tail=True)
            elif target == jump.near_branch_target and (why := self.code.why_not_taken(jump, target)):
                self.frame.ruled_out.add(Problem(why, jump.ip))
            else:
                self.go(target, registers)

    def jump_indirectly(self, jump: Instruction, targets: tuple[int, ...], registers: StackRegisters) -> None:
        if jump.op0_kind != OpKind.NEAR_BRANCH64 and self.code.slot_of(jump) is not None:
            self.frame.returns |= self.record(jump, (), 0, is_tail=True)
            return
        impossible, has_no_frame = self.code.impossible_cases(jump, targets), registers.get(RSP, WORD) == WORD
        if not has_no_frame:
            impossible |= self.code.functions_elsewhere(jump, targets)
        self.frame.ruled_out.update(Problem(why, jump.ip) for why in impossible.values())
        cases = [target for target in targets if target not in impossible]
        for start in {*self.code.unreached_around(jump.ip), *self.code.labels_of(jump.ip)}:
            self.go(start, registers)
        leaving = [case for case in cases if has_no_frame and self.code.leaves_function(jump, case)]
        # Among a switch's cases, one that looks like a function is the `.cold` part of this one.
        if len(leaving) < len(cases) and jump.ip not in self.code.tail_jumps:
            leaving = []
        if leaving:
            self.frame.returns |= self.record(jump, leaving, 0, is_tail=True)
        for case in set(cases).difference(leaving):
            self.go(case, registers)
        if not cases:
            self.give_up("a jump through a pointer or a table that angr finds no target for", jump.ip)

    def call(self, call: Instruction, targets: tuple[int, ...], registers: StackRegisters) -> None:
        depth = registers.get(RSP)
        if self.code.learns_own_address(call):
            self.go(call.next_ip, registers if depth is None else registers | {RSP: depth + WORD})
            return
        if call.is_call_near and self.code.swaps_return_address(call.near_branch_target):
            if call.ip == self.entry:  # a thunk has no labels, wherever it lies
                self.give_up("a jump through a retpoline", call.ip)
            else:
                self.jump_indirectly(call, (), registers)
            return
        if call.is_call_near and self.code.drops_return_address(call.near_branch_target):
            self.go(call.near_branch_target, registers if depth is None else registers | {RSP: depth + WORD})
            return
        for target in targets:
            self.frame.arguments = max(self.frame.arguments, read_by_callee(self.code, target, registers))
        returns = self.record(call, targets, depth, is_tail=False)
        kept = {name: at for name, at in registers.items() if name in CALLEE_SAVED}
        for pad, popped in self.code.landing_pads(call.ip):
            self.go(pad, kept if depth is None else kept | {RSP: depth - popped})
        if returns and (why := self.code.why_no_return(call)):
            self.frame.ruled_out.add(Problem(why, call.ip))
        elif returns:
            self.go(call.next_ip, kept)

    def record(self, branch: Instruction, targets: Collection[int], depth: int | None, is_tail: bool) -> bool:
        """Records the edges of a call or a tail jump, and tells whether the callee can return."""
        edge = CallEdge(branch.ip, branch.len, is_tail, None, is_named=branch.op0_kind == OpKind.NEAR_BRANCH64)
        if (cell := self.code.slot_of(branch)) is not None:
            target, is_lazy = self.code.slot(cell)
            edges = [edge._replace(target=target, is_named=target is not None, slot=cell, is_lazy=is_lazy)]
            if target is None:
                self.frame.unfollowed.add(Problem("a call to what an IFUNC resolver chooses", branch.ip))
        elif targets:
            edges = [edge._replace(target=target) for target in targets]
            if not edge.is_named:
                self.frame.unfollowed.add(Problem("a pointer of which angr may know only some values", branch.ip))
        else:
            edges = [edge._replace(is_named=False)]
            self.frame.unfollowed.add(Problem("a call that angr finds no target for", branch.ip))
        for each in edges:
            known = [at for at in (depth, self.frame.edges.get(each)) if at is not None]
            self.frame.edges[each] = max(known, default=None)
        if any(map(self.may_return, edges)):
            return True
        self.frame.ending_calls.add(branch.ip)
        return False

    def may_return(self, edge: CallEdge) -> bool:
        if isinstance(edge.target, str):
            return libc.describe(edge.target).returns
        return not edge.is_named or edge.target not in self.never_return


def _is_trap(instruction: Instruction) -> bool:
    return instruction.mnemonic in (Mnemonic.UD0, Mnemonic.UD1, Mnemonic.UD2, Mnemonic.HLT, Mnemonic.INT3)


def _probe_limit(block: list[Instruction], registers: StackRegisters) -> int | None:
    """Where rsp ends, if the block closes a loop that lowers it page by page until it equals another register."""
    if len(block) < 2 or block[-1].mnemonic != Mnemonic.JNE or block[-2].mnemonic != Mnemonic.CMP:
        return None
    compared = {block[-2].op0_register, block[-2].op1_register}
    if RSP not in compared or block[-1].near_branch_target > block[-1].ip:
        return None
    return next((registers[name] for name in compared - {RSP} if name in registers), None)
