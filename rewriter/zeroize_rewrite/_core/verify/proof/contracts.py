"""What the proof takes each routine to do that keeps the hints and the trail.

A floor that such a routine gives is the running call's: tests/patches/wiping/test_protocol_model.py checks that.
"""

from typing import NamedTuple

from .state import R10, R11, RAX, RBP, RCX, RDX, RSI, RSP, Flags, SymbolicState, Write
from .terms import ZERO, Sum, at_least, every


class Contract(NamedTuple):
    clobbers: tuple[int, ...]  # with public values
    stack: int  # the bytes below its return address, in which it may leave any register
    pushed: int = 0  # by its caller, which it pops


CONTRACTS = {
    "count_call": Contract((RAX, RSI), 88),
    "release": Contract((RCX, 8, 9, R10, R11), 40),
    "count_in": Contract((), 136, 8),
    "count_out": Contract((), 88, 8),
    "find_floor": Contract((RAX, RCX, RDX, RSI), 16),
    "extend": Contract((RAX, RCX, RSI), 16),
    "lay_trail": Contract((), 64, 8),
    "is_in_frameless": Contract((RAX,), 0),
}
_STAMP = 16  # below a tracked frame's address


class Floors(NamedTuple):
    """`own` is the floor of the call that returns. It may be any up to that, where the call followed a trail."""

    lowest: Sum = ZERO
    own: Sum = ZERO
    may_follow_trail: bool = False


def perform(state: SymbolicState, name: str, floors: Floors) -> list[SymbolicState]:
    """Gives the states in which the routine returns."""
    contract, rsp, before = CONTRACTS[name], state.general[RSP], [*state.general]
    state.place, state.calls = state.read(rsp, 8), state.calls - 1
    state.stack += (Write(rsp - contract.stack, rsp, None, True),)
    state.general[RSP] += 8 + contract.pushed
    for register in contract.clobbers:
        state.general[register] = state.fresh(False)
    state.flags = Flags("unknown")
    if name == "count_call":
        state.write(before[RBP] - _STAMP, 8, state.fresh(False))
    elif name == "release":
        floor = state.general[R11] if floors.may_follow_trail else floors.own
        state.assume(at_least(floors.own, floor), at_least(floor, floors.lowest))
        state.general[R11], state.general[RCX] = floor, before[RBP] - floor
    elif name == "is_in_frameless":
        state.flags = Flags("carry", state.fresh(False, 1))
    elif name in ("find_floor", "extend", "lay_trail"):
        state.has_laid_trail |= name == "lay_trail"
        refused = state.fork()
        refused.flags, state.flags = Flags("carry", Sum(1)), Flags("carry", ZERO)
        floor = state.general[RCX] if name == "find_floor" else before[R11]
        if name == "find_floor":
            state.assume(every(at_least(floor, floors.lowest), at_least(rsp, floor)))
        elif name == "lay_trail":
            floor = rsp + 16 - state.read(rsp + 8, 8)
        else:
            state.require(at_least(before[RCX], floor), "it may raise a floor")
        state.floors += (floor,)
        return [state, refused]
    return [state]
