"""What the paths to a function's returns show about its result, beyond which registers it writes."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from operator import and_, or_
from typing import TypeVar

from iced_x86 import FlowControl, Instruction, OpKind, Register

from zeroize_analysis import libc
from zeroize_analysis.elf.image import Image
from zeroize_analysis.facts import CallSite, Program
from zeroize_analysis.x86_64.iced import MNEMONICS, decode_at
from zeroize_analysis.x86_64.usage import BITS, RESULTS, register_bit, usage_of

_State = TypeVar("_State")
_MOST_STEPS, _MOST_NESTED = 4000, 12  # past these, nothing more is concluded
_MOST_X87_RESULTS = 2
_EMPTIES_X87 = ("emms", "femms", "fninit", "finit", "fnsave", "fsave")
_REARRANGES_X87 = re.compile(r"ffreep?|f(inc|dec)stp|fldenv|.*rstor.*")
# Compilers leave what these write unread: they restore rsp with `pop`, and want only the flags of the others.
_HAS_OTHER_PURPOSE = re.compile(r"pop|xchg|xadd|cmpxchg|lods.|bt[crs]")
_ZEROING = re.compile(r"v?(p?xor[dq]?|xorp[sd])|sub")
_SCALAR = re.compile(r"v?(mov[dq]|\w*s[sd])")
WHOLE_XMM1 = BITS["xmm2"]  # no result register has this bit
_AS_ZERO = len(BITS)  # shifts a register's bit to one which says that it was set to zero


class ResultAnalysis:
    def __init__(self, image: Image, program: Program) -> None:
        self._image, self._functions = image, program.functions
        self._x87: dict[int, int | None] = {}
        self._unread: dict[int, int] = {}
        self._nested = 0

    def x87_results(self, function: int) -> int | None:
        """How many values it returns on the x87 stack, or None if that is not known.

        A caller must pop them, so every path returns as many, and one path that can be followed settles it.
        """
        if function not in self._x87:
            self._x87[function] = None  # for a recursive call
            empty: int | None = 0
            ends: Iterator[int | None] = self._ends(function, empty, _x87_depth_after, self._x87_depth_after_call)
            known = (depth for depth in ends if depth is not None)
            depths = set(known) if self._functions[function].uses_x87 else {next(known, -1)}
            if len(depths) == 1 and 0 <= (depth := depths.pop()) <= _MOST_X87_RESULTS:
                self._x87[function] = depth
        return self._x87[function]

    def unread(self, function: int) -> int:
        """The result registers in which some path returns a value that it or a callee has computed and not used.

        That is a result, or else was computed early for another path. Zero does not count, nor does the x87 stack.
        """
        if function not in self._unread:
            self._unread[function] = 0  # for a recursive call
            ends = self._ends(function, 0, _unread_after, lambda call, _: _union(map(self.unread, call.functions)))
            self._unread[function] = _union(ends) & (RESULTS | WHOLE_XMM1)
        return self._unread[function]

    def always_unread(self, function: int) -> int:
        """Those for which the function's own code does so on every path, unless it returns zero there."""
        ends = set(self._ends(function, 0, _unread_after, lambda call, _: 0))
        return reduce(and_, (end | end >> _AS_ZERO for end in ends), _union(ends) & RESULTS)

    def _x87_depth_after_call(self, call: CallSite, depth: int | None) -> int | None:
        if call.imports == (libc.TLS_DESCRIPTOR,):  # it preserves every register but rax
            return depth
        if depth or call.is_open or not all(libc.describe(name).is_plain for name in call.imports):
            return None
        depths = {*map(self.x87_results, call.functions), *(0 for _ in call.imports)}
        return depths.pop() if len(depths) == 1 else None

    def _ends(
        self,
        address: int,
        first: _State,
        after: Callable[[Instruction, _State], _State],
        after_call: Callable[[CallSite, _State], _State],
    ) -> Iterator[_State]:
        """The state at the end of each path that returns. The cases of a jump table are not followed."""
        function = self._functions[address]
        if function.lost or self._nested > _MOST_NESTED:
            return
        calls, pending, seen = {call.address: call for call in function.calls}, [(address, first)], set[object]()
        while pending and len(seen) < _MOST_STEPS:
            at, state = path = pending.pop()
            if path in seen:
                continue
            seen.add(path)
            instruction = decode_at(self._image, at)
            flow, call = instruction.flow_control, calls.get(at)
            if flow == FlowControl.CONDITIONAL_BRANCH:
                pending.append((instruction.next_ip, state))
            if call and call.returns:
                self._nested += 1
                state = after_call(call, state)
                self._nested -= 1
                if call.is_tail:
                    yield state
                else:
                    pending.append((instruction.next_ip, state))
            elif at in function.returns_at:
                yield state
            elif flow in (FlowControl.CONDITIONAL_BRANCH, FlowControl.UNCONDITIONAL_BRANCH) and not call:
                pending.append((instruction.near_branch_target, state))
            elif flow == FlowControl.NEXT:
                pending.append((instruction.next_ip, after(instruction, state)))


def _union(masks: Iterable[int]) -> int:
    return reduce(or_, masks, 0)


def _x87_depth_after(instruction: Instruction, depth: int | None) -> int | None:
    name, change = MNEMONICS[instruction.mnemonic], instruction.fpu_stack_increment_info()
    if name in _EMPTIES_X87:
        return 0
    if depth is None or depth < 0 or change.conditional or _REARRANGES_X87.fullmatch(name):
        return None
    return depth - change.increment  # the top of the stack goes down for a push


def _unread_after(instruction: Instruction, unread: int) -> int:
    usage = usage_of(instruction)
    touched = (usage.needs | usage.may_need | usage.changes) & RESULTS
    if not touched:
        return unread
    unread &= ~(touched | touched << _AS_ZERO | (WHOLE_XMM1 if touched & BITS["xmm1"] else 0))
    if not instruction.op_count or instruction.op0_kind != OpKind.REGISTER:
        return unread
    name, written = MNEMONICS[instruction.mnemonic], register_bit(instruction.op0_register) & usage.changes & RESULTS
    if _ZEROING.fullmatch(name) and not usage.needs:
        return unread | written << _AS_ZERO
    is_stack_protector = instruction.segment_prefix == Register.FS and name in ("sub", "xor")
    if is_stack_protector or _HAS_OTHER_PURPOSE.fullmatch(name):
        return unread
    return unread | written | (WHOLE_XMM1 if written == BITS["xmm1"] and not _SCALAR.fullmatch(name) else 0)
