"""The contract, as claims about the state in which a path ends."""

from collections.abc import Collection, Sequence

from zeroize_patches.specs import Clearing, Settings

from zeroize_rewrite._contract import returned_bytes, surviving_bytes
from zeroize_rewrite._core.verify.breach import BreachError

from .semantics import sign_extended
from .state import GENERAL, LANE, RSP, OtherRegisters, SymbolicState, secret_registers
from .terms import ZERO, Statement, Sum, either, every, negation, remainder, unknown, within
from .world import RETURN_ADDRESS, SCRATCH, stack_argument

ANY_BYTE = unknown("any byte")
_CALL_ALIGNMENT, _ARGUMENT_ALIGNMENT = 16, 64


def check_kept(state: SymbolicState, general: Sequence[Sum], others: OtherRegisters, free: Collection[int]) -> None:
    for number, name in enumerate(GENERAL):
        if number not in free and not state.is_same(state.general[number], general[number]):
            raise BreachError(f"it changes {name}")
    if state.others != others:
        raise BreachError("it changes a vector, mask or x87 register")


def check_arguments(state: SymbolicState, top: Sum, copied: int, free: Collection[int]) -> int:
    """The function starts with what the caller passed. Gives how much lower its rsp is than the caller left it."""
    check_kept(state, *secret_registers("caller"), (RSP, *free))
    rsp = state.general[RSP]
    lower = top - 8 - rsp
    if lower.terms or lower.constant < 0 or lower.constant % (_ARGUMENT_ALIGNMENT if copied else _CALL_ALIGNMENT):
        raise BreachError("rsp is not aligned as the caller had it")
    if any(state.read(rsp + 8 + offset, 8) != stack_argument(offset) for offset in range(0, copied, 8)):
        raise BreachError("a stack argument is lost")
    if state.read(top - 8, 8) != RETURN_ADDRESS:
        raise BreachError("the return address has left its place")
    return lower.constant


def check_returns(state: SymbolicState, top: Sum) -> None:
    if state.place != RETURN_ADDRESS or not state.is_same(state.general[RSP], top):
        raise BreachError("it does not return to its caller")


def check_writes(state: SymbolicState, *allowed: Statement) -> None:
    """`allowed` are statements about ANY_BYTE."""
    state.require(either(negation(state.is_written(ANY_BYTE)), *allowed), "it may write outside the stated range")


def check_clean(state: SymbolicState, low: Sum, high: Sum, settings: Settings) -> None:
    if "stack" in settings.clear:
        is_left = every(within(ANY_BYTE, low, high), state.is_dirty(ANY_BYTE))
        state.require(negation(is_left), "the stack may be left dirty")


def check_cleared(state: SymbolicState, left: SymbolicState, clearing: Clearing, settings: Settings) -> None:
    """`left` is the state as the function left it."""
    _check_general(state, left, clearing, "general" in settings.clear)
    _check_others(state, left.others, clearing, "vector" in settings.clear)
    if settings.is_fenced and not state.is_fenced:
        raise BreachError("it returns without a fence")
    operation, first, second, _ = state.flags
    if "flags" in settings.clear and (operation != "sub" or first != second):  # only then are all six defined
        raise BreachError("the flags are not constant")


def _check_general(state: SymbolicState, left: SymbolicState, clearing: Clearing, clears: bool) -> None:
    returned, surviving, callers = returned_bytes(clearing), surviving_bytes(clearing), secret_registers("caller")[0]
    for number, name in enumerate(GENERAL):
        value, width = state.general[number], returned.get(name, 0)
        if number not in SCRATCH:
            if number != RSP and not state.is_same(value, callers[number]):
                raise BreachError(f"{name} is not restored")
            continue
        if width and not state.is_same(value, left.general[number], width):
            raise BreachError(f"the result in {name} is clobbered")
        expected = remainder(left.general[number], 1 << 8 * width) if width else ZERO
        if surviving.get(name, 0) > width:
            expected = remainder(sign_extended(expected, width), 1 << 8 * surviving[name])
        if clears and not state.is_same(value, expected):
            raise BreachError(f"{name} is not cleared")
    if clears and state.processor.has_apx and any(value != ZERO for value in state.others.extended):
        raise BreachError("one of r16 to r31 is not cleared")


def _check_others(state: SymbolicState, left: OtherRegisters, clearing: Clearing, clears: bool) -> None:
    returned, others, full = returned_bytes(clearing), state.others, state.processor.vector_bytes
    for number in range(32 if full == 64 else 16):
        kept = min(returned.get(f"xmm{number}", 0), full) // LANE
        if others.vectors[number][:kept] != left.vectors[number][:kept]:
            raise BreachError(f"the result in xmm{number} is clobbered")
        if clears and any(lane != ZERO for lane in others.vectors[number][kept : full // LANE]):
            raise BreachError(f"vector register {number} is not cleared")
    if clears and full == 64 and any(mask != ZERO for mask in others.masks):
        raise BreachError("a mask register is not cleared")
    results = clearing.results.x87
    if others.x87_pushed or others.x87[:results] != left.x87[:results]:
        raise BreachError("the result in st0 is clobbered")
    if clears and clearing.x87 and any(value != ZERO for value in others.x87[results:]):
        raise BreachError("an x87 register is not cleared")
