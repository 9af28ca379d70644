"""Liveness analysis: which scratch registers the callers of a function may read after it returns.

Between the functions of one file the psABI binds nobody. gcc's -fipa-ra keeps a value in any scratch register that
the callee does not write, and hand-written code returns results wherever it likes.
"""

from collections.abc import Iterable, Iterator
from functools import cache, lru_cache, reduce
from operator import or_
from typing import NamedTuple

import iced_x86
from iced_x86 import FlowControl

from zeroize_analysis import libc
from zeroize_analysis.facts import ENDLESS, RETURN_ADDRESS, Program
from zeroize_analysis.x86_64.iced import NEAR_JUMP_SIZE, decode_at, decode_range
from zeroize_analysis.x86_64.outgoing import COPIED_INLINE, written_before
from zeroize_analysis.x86_64.targets import Destination
from zeroize_analysis.x86_64.thunks import drops_return_address, is_return_thunk
from zeroize_analysis.x86_64.usage import (
    ARGUMENTS,
    AVX512_ONLY,
    BITS,
    EVERY,
    INTEGER_ARGUMENTS,
    RESULTS,
    VECTORS,
    Usage,
    bits,
    usage_of,
)
from zeroize_analysis.x86_64.walk import walk

from .cross_references import CrossReferences, IncomingBranch
from .graph import graph_of

# Past any of these, every register that is still undecided counts as live.
_MOST_STEPS, _MOST_NESTED, _MOST_CALLERS = 600, 3, 32
_STEPS_KEPT = 1 << 16
_SMALL_FRAME = 3072  # it can be copied whole, being less than a guard page


class Expected(NamedTuple):
    """The registers that are live after a call, as the bits of `usage.BITS`."""

    needed: int = 0  # some caller is seen to compute with these
    possible: int = 0  # no caller needs any but these
    width: int = 0  # of the widest vector register in the callers' code
    site: int = 0  # of a call after which one that the psABI gives no result is needed

    def joined(self, other: "Expected") -> "Expected":
        width = max(self.width, other.width)
        return Expected(self.needed | other.needed, self.possible | other.possible, width, self.site or other.site)


# An address, the return addresses above it, and the registers still undecided. A negative address stands for the
# return of that function.
_Path = tuple[int, tuple[int, ...], int]


class _Step(NamedTuple):
    instruction: iced_x86.Instruction
    usage: Usage


class Liveness:
    def __init__(self, xrefs: CrossReferences, program: Program) -> None:
        self._xrefs, self._program = xrefs, program
        self._step = lru_cache(_STEPS_KEPT)(self._decode)
        self._own_changes = cache(self._find_own_changes)
        self._width = cache(self._find_width)
        self._after = cache(self._after_call)
        self._walk = cache(lambda function: walk(function, xrefs.targets, {}, ENDLESS))
        self.changed_by = cache(self._find_changes)

    def of_callers(self, incoming_branches: Iterable[IncomingBranch], asked: int) -> Expected:
        """Which of the registers in `asked` are live after any of these calls."""
        return reduce(Expected.joined, (self._after(branch, asked) for branch in incoming_branches), Expected())

    def of_entry(self, function: int, asked: int) -> int:
        """The registers in `asked` that a function is seen to compute with before it has written them."""
        return self._explore([(function, (function,), asked)], set(), ends_at=function)[0]

    def most_stack_arguments(self, branch: IncomingBranch) -> int | None:
        """Arguments lie in the caller's own frame. Of a large one, only the part that was just written counts."""
        summary = self._walk(branch.caller)
        call = summary.transfers.get(branch.site)
        if call is None or call.is_tail or summary.function.lost:
            return None
        frame = call.depth.total - RETURN_ADDRESS
        imports = (to.imported or "" for each in summary.transfers.values() for to in each.destinations)
        if frame <= _SMALL_FRAME or (frame > COPIED_INLINE and any(name.endswith("memcpy") for name in imports)):
            return frame
        ends = {site for site, each in summary.transfers.items() if each.is_tail or not each.returns}
        written = written_before(self._xrefs.targets.decoder, summary.joins, summary.instructions, ends)
        return written[branch.site].arguments(frame) if branch.site in written else None

    def _find_changes(self, function: int) -> int:
        """The registers that a function or its callees may write before it returns."""
        functions = self._program.functions

        def callees(address: int) -> Iterator[int]:
            calls = () if self._own_changes(address) == EVERY else functions[address].calls
            return (callee for call in calls if call.returns for callee in call.functions)

        return reduce(or_, map(self._own_changes, graph_of([function], callees)))

    def _find_own_changes(self, function: int) -> int:
        facts = self._program.functions[function]
        leaving = (call for call in facts.calls if call.returns and call.imports != (libc.TLS_DESCRIPTOR,))
        if facts.lost or any(call.is_open or call.imports for call in leaving):
            return EVERY
        written = (self._decode(at).usage.changes for at in self._program.bodies[function])
        return reduce(or_, written, BITS["flags"])

    def _decode(self, address: int) -> _Step:
        instruction = decode_at(self._xrefs.image, address)
        return _Step(instruction, usage_of(instruction))

    def _find_width(self, function: int) -> int:
        image, stretches = self._xrefs.image, self._xrefs.stretches[function]
        code = (each for start, end in stretches for each in decode_range(image, start, end))
        used = [usage_of(each) for each in code if each.encoding != iced_x86.EncodingKind.LEGACY]
        return max((64 if (each.needs | each.changes) & AVX512_ONLY else each.width for each in used), default=0)

    def _after_call(self, branch: IncomingBranch, asked: int) -> Expected:
        if (
            branch.is_call and branch.end - branch.site > NEAR_JUMP_SIZE
        ):  # compiled as a call through the GOT, under the psABI
            asked &= RESULTS
        visited_callers = {branch.caller}
        needed, possible = self._explore(
            [(branch.end if branch.is_call else -branch.caller, (), asked)], visited_callers
        )
        width = max(map(self._width, visited_callers)) if possible & (VECTORS | AVX512_ONLY) else 0
        return Expected(needed, possible, width, branch.site if needed & ~RESULTS else 0)

    def _explore(self, pending: list[_Path], visited_callers: set[int], ends_at: int = 0) -> tuple[int, int]:
        """Follows every path until each register is read or replaced, and gives `needed` and `possible`."""
        xrefs, needed, possible = self._xrefs, 0, 0
        seen: dict[tuple[int, tuple[int, ...]], int] = {}
        for _ in range(_MOST_STEPS):
            if not pending:
                break
            address, stack, undecided = pending.pop()
            undecided &= ~seen.get((address, stack), 0)
            if not undecided or (address == ends_at and not stack):
                continue
            seen[address, stack] = seen.get((address, stack), 0) | undecided
            if address < 0:
                visited_callers.add(-address)
                branches = xrefs.incoming_branches.get(-address, [])
                if len(branches) > _MOST_CALLERS:
                    possible |= undecided
                    continue
                if xrefs.is_taken(-address):
                    possible |= undecided & RESULTS
                visited_callers.update(each.caller for each in branches)
                pending += [(each.end if each.is_call else -each.caller, (), undecided) for each in branches]
                continue
            instruction, usage = self._step(address)
            # A variadic function saves all the registers that might hold an argument.
            is_spill = bool(stack) and instruction.op0_kind == iced_x86.OpKind.MEMORY
            needed |= 0 if is_spill else undecided & usage.needs
            possible |= undecided & (usage.needs | usage.may_need)
            undecided &= ~(usage.replaces | usage.needs)
            following, may_read = self._successors(instruction, stack)
            possible |= undecided & may_read
            pending += [(place, above, undecided) for place, above in following]
        return needed, reduce(or_, (undecided for _, _, undecided in pending), possible)

    def _successors(
        self, instruction: iced_x86.Instruction, stack: tuple[int, ...]
    ) -> tuple[list[tuple[int, tuple[int, ...]]], int]:
        """Where a path goes on, and what may be read by code that is not followed."""
        xrefs, flow, after = self._xrefs, instruction.flow_control, instruction.next_ip
        here = xrefs.owner(instruction.ip)
        back = (stack[-1], stack[:-1]) if stack else (-here, ())
        if flow == FlowControl.RETURN:
            return [back], 0
        if flow in (FlowControl.EXCEPTION, FlowControl.INTERRUPT):
            return [], EVERY if instruction.is_invalid else 0
        target = instruction.near_branch_target
        if not target and flow not in (FlowControl.INDIRECT_CALL, FlowControl.INDIRECT_BRANCH):
            return [(after, stack)], 0
        to: Destination | None = None
        if target and xrefs.image.is_code(target):
            to = xrefs.targets.direct(target)
        elif instruction.is_ip_rel_memory_operand:
            to = xrefs.targets.through(instruction.ip_rel_memory_address)
        is_call = flow in (FlowControl.CALL, FlowControl.INDIRECT_CALL)
        straight_on = [(after, stack)] if flow == FlowControl.CONDITIONAL_BRANCH else []
        if to is None:  # a jump may be that of a `switch`
            return [], ARGUMENTS if is_call else EVERY
        if to.imported == libc.TLS_DESCRIPTOR:
            return [(after, stack)], 0
        if to.function is None:
            return straight_on, _arguments_of(to.imported or "")
        if not is_call:
            returns = is_return_thunk(xrefs.image, to.function)
            return [*straight_on, back if returns else (to.function, stack)], 0
        if drops_return_address(xrefs.image, to.function):
            return [(to.function, stack)], 0
        if to.function not in xrefs.functions:  # a thunk, which may jump to any label
            return [], EVERY
        if to.function not in xrefs.returning or xrefs.owner(after) != here:
            return [], ARGUMENTS
        return ([(to.function, (*stack, after))], 0) if len(stack) < _MOST_NESTED else ([], EVERY)


def reads_at_entry(xrefs: CrossReferences, function: int, register: str) -> bool:
    """Whether a function, or one that it hands the register on to, is seen to read it before writing it."""
    bit, pending, seen = BITS[register], [function], set[int]()
    while pending and len(seen) < _MOST_STEPS:
        if (address := pending.pop()) in seen:
            continue
        seen.add(address)
        instruction = decode_at(xrefs.image, address)
        usage, flow = usage_of(instruction), instruction.flow_control
        if usage.needs & bit:
            return True
        if usage.replaces & bit:
            continue
        if (target := instruction.near_branch_target) and xrefs.image.is_code(target):
            pending += filter(None, [xrefs.targets.direct(target).function])
        if flow in (FlowControl.NEXT, FlowControl.CONDITIONAL_BRANCH):
            pending.append(instruction.next_ip)
    return False


def _arguments_of(imported: str) -> int:
    if libc.describe(imported).has_stack_arguments:
        return ARGUMENTS
    return INTEGER_ARGUMENTS if libc.may_take_third_argument(imported) else bits("rdi", "rsi")
