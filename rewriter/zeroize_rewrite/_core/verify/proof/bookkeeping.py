"""Takes its contract in place of a routine that keeps the hints and the trail.

A floor that such a routine gives is the running call's: tests/patches/wiping/test_protocol_model.py checks that.
"""

from typing import NamedTuple

from zeroize_rewrite._core.verify.breach import BreachError
from zeroize_rewrite._core.verify.contracts import CONTRACTS, GRANULES, Contract

from .state import R11, RAX, RBP, RCX, RDX, RSI, RSP, Flags, SymbolicState, Write
from .terms import ZERO, Sum, at_least, every, within


class Floors(NamedTuple):
    """`own` is the floor of the call that returns. It may be any up to that, where the call followed a trail."""

    lowest: Sum = ZERO
    own: Sum = ZERO
    may_follow_trail: bool = False


def perform(state: SymbolicState, name: str, table: Sum, floors: Floors) -> list[SymbolicState]:
    """Gives the states in which the routine returns."""
    contract, rsp, before = CONTRACTS[name], state.general[RSP], [*state.general]
    _check_arguments(state, contract, table)
    state.place, state.calls = state.read(rsp, 8), state.calls - 1
    state.stack += (Write(rsp - contract.stack, rsp, None, True),)
    state.general[RSP] += 8 + contract.pushed
    for register in contract.clobbers:
        state.general[register] = state.fresh(False)
    for offset in contract.frame_writes:
        state.write(before[RBP] - offset, 8, state.fresh(False))
    state.flags = Flags("carry", state.fresh(False, 1)) if contract.gives_carry else Flags("unknown")
    if name in ("release", "release_frameless"):
        own = floors.own if name == "release" else before[RAX]
        floor = state.general[R11] if floors.may_follow_trail else own
        state.assume(at_least(own, floor), at_least(floor, floors.lowest))
        state.general[R11] = floor
        if name == "release":
            state.general[RCX] = before[RBP] - floor
    elif name in ("find_floor", "extend", "lay_trail"):
        state.has_laid_trail |= name == "lay_trail"
        refused = state.fork()
        refused.flags, state.flags = Flags("carry", Sum(1)), Flags("carry", ZERO)
        if contract.gives_hint:
            state.general[RDX], state.general[RSI] = table, state.fresh(False, GRANULES - 1)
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


def _check_arguments(state: SymbolicState, contract: Contract, table: Sum) -> None:
    general, has_frame = state.general, contract.frame_reads or contract.frame_writes
    words = [general[RSP] + 8 + at for at in range(0, contract.pushed, 8)]
    words += [general[RBP] - offset for offset in contract.frame_reads]
    given = [general[register] for register in (*contract.reads, *([RBP] if has_frame else []))]
    if any(value.is_secret for value in (*given, *(state.read(word, 8) for word in words))):
        raise BreachError("a routine that keeps the hints is given the function's data")
    if contract.takes_hint:
        is_hint = general[RDX] == table and not general[RSI].is_secret
        if not (is_hint and state.proves(within(general[RSI], ZERO, Sum(GRANULES)))):
            raise BreachError("it may reach outside the table of hints")
