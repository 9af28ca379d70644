"""What the paths to a function's returns show about its result, beyond which registers it writes."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from functools import reduce
from operator import and_, or_
from typing import NamedTuple, TypeVar

from iced_x86 import FlowControl, Instruction, OpKind, Register, RegisterExt

from zeroize_analysis import libc
from zeroize_analysis.elf.image import Image
from zeroize_analysis.facts import CallSite, Program
from zeroize_analysis.x86_64.decode import IN_RAX
from zeroize_analysis.x86_64.iced import MNEMONICS, decode_at
from zeroize_analysis.x86_64.usage import BITS, RESULTS, register_bit, usage_of

_State = TypeVar("_State")
_MOST_STEPS, _MOST_NESTED = 4000, 12  # past these, nothing more is concluded
_MOST_X87_RESULTS = 2
_WIDEST_VECTOR, _MOST_PIECES = 64, 4
_IMMEDIATES = (OpKind.IMMEDIATE32, OpKind.IMMEDIATE32TO64, OpKind.IMMEDIATE64)
_EMPTIES_X87 = ("emms", "femms", "fninit", "finit", "fnsave", "fsave")
_REARRANGES_X87 = re.compile(r"ffreep?|f(inc|dec)stp|fldenv|.*rstor.*")
# Compilers leave what these write unread: they restore rsp with `pop`, and want only the flags of the others.
_HAS_OTHER_PURPOSE = re.compile(r"pop|xchg|xadd|cmpxchg|lods.|bt[crs]")
_ZEROING = re.compile(r"v?(p?xor[dq]?|xorp[sd])|sub")
_SCALAR = re.compile(r"v?(mov[dq]|\w*s[sd])")
WHOLE_XMM1 = BITS["xmm2"]  # no result register has this bit
_AS_ZERO = len(BITS)  # shifts a register's bit to one which says that it was set to zero


class _InRax(IntEnum):
    HARMLESS = 0  # what it held on entry, a constant, or what an import returned
    UNREAD = 1  # computed for no other use than as the result
    WORKING = 2


class _Vectors(NamedTuple):
    """Of the first vector registers, by number."""

    sizes: tuple[int, ...] = (0,) * (_MOST_PIECES + 1)  # of the last write; 0 for a scalar or a zero
    read: frozenset[int] = frozenset()  # since then
    has_effects: bool = False  # the path has called something, or stored outside its frame

    @property
    def pieces(self) -> range:
        count = _WIDEST_VECTOR // (self.sizes[0] or _WIDEST_VECTOR)
        return range(count if count > 1 and len(set(self.sizes[:count])) == 1 else 0)

    @property
    def has_only_pieces(self) -> bool:
        """A compiler computes nothing in vain. So an unused value in the next register too is a sign of assembly."""
        count = len(self.pieces)
        is_next_unused = bool(self.sizes[count]) and count not in self.read
        return bool(count) and not (self.has_effects or is_next_unused or self.read.intersection(self.pieces))


class ResultAnalysis:
    def __init__(self, image: Image, program: Program) -> None:
        self._image, self._functions = image, program.functions
        self._x87: dict[int, int | None] = {}
        self._unread: dict[int, int] = {}
        self._in_rax: dict[int, _InRax] = {}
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

    def may_leave_in_rax(self, function: int) -> bool:
        """Whether it may return with a working value in rax, were it void."""
        return self._rax_at_return(function) is _InRax.WORKING

    def may_return_in_pieces(self, function: int, is_declared_wide: bool) -> bool:
        """Without AVX-512, Clang returns a vector of 64 bytes in two or four registers, against the psABI.

        With no declaration, that shows only where every path computes such pieces and does nothing else with them.
        """
        ends = self._ends(function, _Vectors(), _vectors_after, lambda call, _: _Vectors(has_effects=True))
        if is_declared_wide:
            return any(end.pieces for end in ends)
        return {end.has_only_pieces for end in ends} == {True}

    def _rax_at_return(self, function: int) -> _InRax:
        if function not in self._in_rax:
            self._in_rax[function] = _InRax.WORKING  # for a recursive call
            ends = self._ends(function, _InRax.HARMLESS, _rax_after, self._rax_after_call, [_InRax.WORKING])
            self._in_rax[function] = max(ends, default=_InRax.HARMLESS)
        return self._in_rax[function]

    def _rax_after_call(self, call: CallSite, before: _InRax) -> _InRax:
        """A void function may ignore a callee's result."""
        is_kept = any(self._functions[at].register_effects.unchanged & IN_RAX for at in call.functions)
        may_hold = call.is_open or (is_kept and before) or any(map(self._rax_at_return, call.functions))
        return _InRax.WORKING if may_hold else _InRax.HARMLESS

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
        unfollowed: Sequence[_State] = (),
    ) -> Iterator[_State]:
        """The state at the end of each path that returns, and `unfollowed` for the others, as of a jump table.

        So it does for a short jump into another function, although that is followed too.
        """
        function = self._functions[address]
        if function.lost or self._nested > _MOST_NESTED:
            yield from unfollowed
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
                yield from unfollowed if instruction.near_branch_target in self._functions else ()
            elif flow == FlowControl.NEXT:
                pending.append((instruction.next_ip, after(instruction, state)))
            elif flow == FlowControl.INDIRECT_BRANCH and not call:
                yield from unfollowed
        yield from unfollowed if pending else ()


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
    if _checks_canary(instruction) or _HAS_OTHER_PURPOSE.fullmatch(name):
        return unread
    return unread | written | (WHOLE_XMM1 if written == BITS["xmm1"] and not _SCALAR.fullmatch(name) else 0)


def _rax_after(instruction: Instruction, held: _InRax) -> _InRax:
    usage, unread = usage_of(instruction), _unread_after(instruction, 0)
    if not usage.changes & BITS["rax"]:
        return _InRax.WORKING if held and (usage.needs | usage.may_need) & BITS["rax"] else held
    name = MNEMONICS[instruction.mnemonic]
    is_whole = instruction.op0_register in (Register.RAX, Register.EAX)
    is_address = name == "lea" and instruction.is_ip_rel_memory_operand
    is_constant = is_address or (name == "mov" and instruction.op1_kind in _IMMEDIATES)
    if is_whole and (is_constant or _checks_canary(instruction) or unread >> _AS_ZERO):
        return _InRax.HARMLESS
    return _InRax.UNREAD if unread & BITS["rax"] else _InRax.WORKING


def _vectors_after(instruction: Instruction, vectors: _Vectors) -> _Vectors:
    usage, name = usage_of(instruction), MNEMONICS[instruction.mnemonic]
    bits = [BITS[f"xmm{number}"] for number in range(len(vectors.sizes))]
    sizes, read = list(vectors.sizes), {n for n, bit in enumerate(bits) if (usage.needs | usage.may_need) & bit}
    read |= vectors.read
    for number in (number for number, bit in enumerate(bits) if usage.changes & bit):
        is_zero = _ZEROING.fullmatch(name) and not usage.needs
        is_piece = register_bit(instruction.op0_register) == bits[number] and not (is_zero or _SCALAR.fullmatch(name))
        sizes[number] = RegisterExt.size(instruction.op0_register) if is_piece else 0
        read.discard(number)
    stores = instruction.op0_kind == OpKind.MEMORY and instruction.memory_base not in (Register.RSP, Register.RBP)
    return _Vectors(tuple(sizes), frozenset(read), vectors.has_effects or stores)


def _checks_canary(instruction: Instruction) -> bool:
    return instruction.segment_prefix == Register.FS and MNEMONICS[instruction.mnemonic] in ("sub", "xor")
