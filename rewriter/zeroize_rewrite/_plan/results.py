"""Which result registers an entry point keeps, and which of those are kept for lack of knowledge."""

from typing import NamedTuple

from zeroize_analysis.facts import Function
from zeroize_analysis.x86_64.decode import IN_RAX, IN_RDX, IN_X87, IN_XMM0, IN_XMM1, IN_XMM6_TO_15
from zeroize_patches.specs import Clearing
from zeroize_patches.x86_64.abi import ANYTHING, Results

from zeroize_rewrite._knowledge.prototype import Prototype

_BITS = {"rax": IN_RAX, "rdx": IN_RDX, "xmm0": IN_XMM0, "xmm1": IN_XMM1}


class ResultDecision(NamedTuple):
    clearing: Clearing
    kept: list[str]
    source: str


def decide_results(function: Function, uses_x87: bool, prototype: Prototype | None) -> ResultDecision:
    effects = function.register_effects
    is_declared = bool(prototype and prototype.parameters)  # a header or DWARF, which give only psABI functions
    microsoft = not is_declared and {"rsi", "rdi"} <= function.preserved and function.saves_xmm6_to_15
    kept = ["xmm6-xmm15"] if microsoft and effects.computed & IN_XMM6_TO_15 else []
    if prototype and prototype.exact:
        results = prototype.results
        return ResultDecision(Clearing(results, uses_x87, microsoft), kept, prototype.source)

    # A register holds no result if, on every path, the last to write it was an import that returns none there.
    most = prototype.results if prototype else ANYTHING
    may_hold = effects.unchanged | effects.computed
    widths = {name: getattr(most, name) if may_hold & bit else 0 for name, bit in _BITS.items()}
    x87 = most.x87 if uses_x87 and effects.computed & IN_X87 else 0
    unsettled = [name for name, bit in _BITS.items() if widths[name] and (effects.computed | effects.leftover) & bit]
    results = Results(**widths, x87=x87, signed=most.signed)
    return ResultDecision(Clearing(results, uses_x87, microsoft), unsettled + ["st0", "st1"][:x87] + kept, "inference")
