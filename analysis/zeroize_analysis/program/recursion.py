"""The registers that nothing in a recursion writes. gcc keeps values in them across a call to it.

A walk cannot find them alone: it starts by taking the recursive call to destroy them, and that confirms itself.
"""

from collections.abc import Callable, Mapping

from msgspec.structs import replace

from zeroize_analysis.facts import RegisterEffects
from zeroize_analysis.x86_64.decode import IN_XMM6_TO_15
from zeroize_analysis.x86_64.summary import ANY_WRITES, XMM6_TO_15, Callee, Summary


def untouched_by(members: Mapping[int, Summary], callee_at: Callable[[int], Callee]) -> frozenset[int]:
    """The part of ANY_WRITES that nothing in a cycle writes. `members` are all the functions of that cycle."""
    untouched = ANY_WRITES
    for summary in members.values():
        if summary.function.lost:
            return frozenset()
        untouched -= summary.writes
        for address in summary.returning_callees.difference(members):
            untouched &= _kept_by(callee_at(address))
    return untouched


def _kept_by(callee: Callee) -> frozenset[int]:
    effects = callee.register_effects
    if callee.saves_xmm6_to_15 or not (effects.computed | effects.leftover) & IN_XMM6_TO_15:
        return callee.preserved | {XMM6_TO_15}
    return callee.preserved


def keeping(callee: Callee, untouched: frozenset[int]) -> Callee:
    effects = callee.register_effects
    if XMM6_TO_15 in untouched:
        rest = ~IN_XMM6_TO_15
        effects = RegisterEffects(effects.unchanged | IN_XMM6_TO_15, effects.computed & rest, effects.leftover & rest)
    return replace(callee, preserved=callee.preserved | untouched - {XMM6_TO_15}, register_effects=effects)
