"""Finds the scratch registers that hold no argument at a call, only what an earlier callee has left in them.

An argument is set on every path to its call. So a path that is not followed, such as a case of a `switch` or a
landing pad, cannot make an argument of a register that the other paths leave to a callee.
"""

import re
from collections.abc import Callable, Mapping
from functools import cache, reduce
from operator import or_
from typing import NamedTuple

from iced_x86 import FlowControl

from zeroize_analysis import libc
from zeroize_analysis.elf.image import Image
from zeroize_analysis.facts import CallSite, Function, Program
from zeroize_analysis.x86_64.iced import decode_at
from zeroize_analysis.x86_64.usage import ARGUMENTS, AVX512_ONLY, BITS, GENERAL, RESULTS, VECTORS, bits, usage_of

_SCRATCH = bits(*GENERAL) | VECTORS
_MICROSOFT_SAVED = bits("rsi", "rdi", *(f"xmm{number}" for number in range(6, 16)))
_BEYOND_RESULTS = (VECTORS | AVX512_ONLY) & ~RESULTS
# Compilers call these with the function's own arguments still in their registers.
_PRESERVING = re.compile(r"mcount|fentry|probestack|chkstk|morestack|" + libc.TLS_DESCRIPTOR)
_COPYING = re.compile(r"_*mem(p?cpy|move)")
_UPPER_XMM0 = 1 << len(BITS)  # all of it but the low 8 bytes
_BEYOND_ARGUMENTS = bits(*(f"xmm{number}" for number in range(8, 16)))
_LOOKAHEAD = 12  # instructions after a call, for one that reads its result
_MOST_NESTED = 3  # what deeper callees write is taken to be unchanged, which keeps a register


class Leftovers(NamedTuple):
    """As the bits of `usage.BITS`."""

    needed: int  # may hold an argument, or a value that the function keeps across the call
    results: int  # may hold a callee's result, which may be passed on
    left: int  # may have been written by a callee, or hold what the function itself is done with
    computed: int  # the results that a callee in the file is seen to write, and that no declaration settles
    has_vector_data: bool  # a callee has computed or copied in more vector registers than a result takes

    @property
    def free(self) -> int:
        """Those of the general and SSE registers that may be cleared."""
        return (self.left | ARGUMENTS | BITS["r11"]) & ~(self.needed | self.results) & _SCRATCH

    @property
    def has_free_data(self) -> bool:
        return bool(self.left & self.free)

    @property
    def doubtful(self) -> int:
        """Those that must be kept, though they may hold only what a callee left."""
        return self.computed & self.results & ~self.needed & _SCRATCH

    @property
    def is_xmm0_scalar(self) -> bool:
        """Whether xmm0 is needed, but no more than its low 8 bytes."""
        return (self.needed | self.results) & (BITS["xmm0"] | _UPPER_XMM0) == BITS["xmm0"]


class LeftoverAnalysis:
    def __init__(self, image: Image, program: Program, declared_results: Callable[[int], int]) -> None:
        self._image, self._functions, self._declared = image, program.functions, cache(declared_results)
        self._own_writes, self._writes = cache(self._find_own_writes), cache(self._find_writes)

    def at_calls(self, function: Function) -> dict[int, Leftovers]:
        """By call site. It has none for a function whose code is not understood."""
        if function.lost or function.foreign_convention or function.saves_scratch:
            return {}
        calls, states = {call.address: call for call in function.calls}, dict[int, Leftovers]()
        pending = [(function.address, Leftovers(ARGUMENTS | _UPPER_XMM0 | _bits_of(function.inputs), 0, 0, 0, False))]
        while pending:
            address, state = pending.pop()
            if old := states.get(address):
                state = Leftovers(*map(or_, old, state))
                if state == old:
                    continue
            states[address] = state
            changes, following = self._step(address, calls.get(address))
            if (call := calls.get(address)) and not call.is_tail:
                state = self._after(call, state)
            elif changes:
                state = state._replace(needed=state.needed | _with_upper(changes))
            pending += [(place, state) for place in following]
        reached = ((call, states[site]) for site, call in calls.items() if site in states)
        return {call.address: self._at_call(call, state, calls) for call, state in reached}

    def _at_call(self, call: CallSite, state: Leftovers, calls: Mapping[int, CallSite]) -> Leftovers:
        state = state._replace(needed=state.needed | self._also_read(call))
        if call.route != "pointer":
            return state
        if not (state.needed | state.results) & bits("rsi", "rcx"):  # no third argument comes without a second
            state = state._replace(results=state.results & ~BITS["rdx"])
        own = 0 if call.is_tail or not call.returns else state.needed & _BEYOND_ARGUMENTS
        done = own & ~self._read_from(call.address + call.size, own, calls) if own else 0
        return state._replace(
            needed=state.needed & ~done, left=state.left | done, has_vector_data=state.has_vector_data or bool(done)
        )

    def _read_from(self, start: int, registers: int, calls: Mapping[int, CallSite]) -> int:
        """Those that may be read before they are set. A callee of the Microsoft convention would keep them."""
        read, seen, pending = 0, dict[int, int](), [(start, registers)]
        while pending:
            address, unset = pending.pop()
            if not (unset := unset & ~seen.get(address, 0) & ~read):
                continue
            seen[address] = seen.get(address, 0) | unset
            instruction, call = decode_at(self._image, address), calls.get(address)
            usage = usage_of(instruction)
            is_unfollowed = instruction.flow_control == FlowControl.INDIRECT_BRANCH
            read |= unset if is_unfollowed else unset & (usage.needs | usage.may_need)
            read |= unset & self._also_read(call) if call else 0
            pending += [(place, unset & ~usage.replaces) for place in self._step(address, call)[1]]
        return read

    def _also_read(self, call: CallSite) -> int:
        """A jump goes by a register, which a retpoline does not show. A call's target is taken before any clearing."""
        if call.route == "pointer":
            instruction = decode_at(self._image, call.address)
            is_plain = instruction.flow_control == FlowControl.INDIRECT_BRANCH
            return 0 if not call.is_tail else usage_of(instruction).needs if is_plain else bits("rax", "rdx")
        callees = [self._functions[address] for address in call.functions]
        return _with_upper(_SCRATCH) if any(each.foreign_convention or each.inputs for each in callees) else 0

    def _step(self, address: int, call: CallSite | None) -> tuple[int, tuple[int, ...]]:
        """What an instruction writes, and where the function goes on."""
        instruction = decode_at(self._image, address)
        flow, after = instruction.flow_control, instruction.next_ip
        if call:
            goes_on = flow == FlowControl.CONDITIONAL_BRANCH if call.is_tail else call.returns
            return 0, (after,) if goes_on else ()
        if flow == FlowControl.NEXT:
            return usage_of(instruction).changes, (after,)
        if flow == FlowControl.CONDITIONAL_BRANCH:
            return usage_of(instruction).changes, (instruction.near_branch_target, after)
        return 0, (instruction.near_branch_target,) if flow == FlowControl.UNCONDITIONAL_BRANCH else ()

    def _after(self, call: CallSite, state: Leftovers) -> Leftovers:
        if keeps_registers(call):
            return state._replace(needed=state.needed | _with_upper(RESULTS))
        callees = [self._functions[address] for address in call.functions]
        if any(each.lost or each.foreign_convention or each.saves_scratch for each in callees):
            return state._replace(needed=_with_upper(_SCRATCH))
        written = self._written_by(call, _MOST_NESTED)
        # gcc keeps a value in a register that it knows the callee to leave alone.
        lost = written if call.route == "direct" or _is_plain(call) else _SCRATCH & ~_MICROSOFT_SAVED | written
        has_vector_data = bool(written & _BEYOND_RESULTS) and (not call.imports or _is_copy(call))
        kept, results = ~_with_upper(lost), self._results(call, lost) & ~BITS["rax"]
        is_settled = call.route != "pointer" and len(callees) == 1 and self._declared(callees[0].address) != RESULTS
        if is_settled:
            results &= _with_upper(self._declared(callees[0].address))
        return Leftovers(
            state.needed & kept,
            state.results & kept | results,
            state.left | lost,
            state.computed & kept | (0 if is_settled else written & results),
            state.has_vector_data or has_vector_data,
        )

    def _results(self, call: CallSite, lost: int) -> int:
        """A result has two eightbytes at most. If one is in rax, the other is in rdx or in the low half of xmm0."""
        if _is_plain(call):
            return BITS["rax"]
        if lost & BITS["rax"] and self._reads_rax(call.address + call.size):
            return bits("rax", "rdx", "xmm0")
        return _with_upper(RESULTS)

    def _reads_rax(self, address: int) -> bool:
        for _ in range(_LOOKAHEAD):
            instruction = decode_at(self._image, address)
            usage = usage_of(instruction)
            if usage.needs & BITS["rax"]:
                return not usage.changes & BITS["rax"]  # as `or eax, -1` and `sbb eax, eax` do
            if usage.changes & BITS["rax"] or instruction.flow_control != FlowControl.NEXT:
                break
            address = instruction.next_ip
        return False

    def _written_by(self, call: CallSite, depth: int) -> int:
        """Registers that no caller can expect to get back, since a target that is known writes them."""
        if _is_plain(call):
            return _SCRATCH if depth == _MOST_NESTED or _is_copy(call) else bits(*GENERAL)
        return self._writes(call.functions[0], depth) if call.functions and call.route != "pointer" else 0

    def _find_writes(self, address: int, depth: int) -> int:
        function = self._functions[address]
        if function.lost or function.saves_scratch:
            return 0
        calls = (call for call in function.calls if call.returns and depth > 1)
        written = reduce(or_, (self._written_by(call, depth - 1) for call in calls), self._own_writes(address))
        is_microsoft = {"rsi", "rdi"} <= function.preserved and function.saves_xmm6_to_15
        return written & ~_bits_of(function.preserved) & ~(_MICROSOFT_SAVED if is_microsoft else 0)

    def _find_own_writes(self, address: int) -> int:
        calls = {call.address: call for call in self._functions[address].calls}
        written, seen, pending = 0, set[int](), [address]
        while pending:
            if (at := pending.pop()) not in seen:
                seen.add(at)
                changes, following = self._step(at, calls.get(at))
                written |= changes
                pending += following
        return written


def keeps_registers(call: CallSite) -> bool:
    return any(map(_PRESERVING.search, call.imports))


def _with_upper(registers: int) -> int:
    return registers | _UPPER_XMM0 if registers & BITS["xmm0"] else registers


def _bits_of(names: frozenset[str]) -> int:
    return bits(*(name for name in names if name in BITS))


def _is_plain(call: CallSite) -> bool:
    """Whether it calls a function of the C library, which returns rax at most."""
    is_named = bool(call.imports) and not call.functions and not call.is_open
    return is_named and all(libc.describe(name).is_plain and not _PRESERVING.search(name) for name in call.imports)


def _is_copy(call: CallSite) -> bool:
    return any(map(_COPYING.match, call.imports))
