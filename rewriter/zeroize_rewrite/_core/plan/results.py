"""Decides which result registers an entry point keeps, and which of those it keeps only for lack of knowledge."""

from dataclasses import replace
from typing import NamedTuple

from zeroize_analysis.facts import Function
from zeroize_analysis.program.liveness import Expected
from zeroize_analysis.x86_64 import usage
from zeroize_analysis.x86_64.decode import IN_RAX, IN_RDX, IN_X87, IN_XMM0, IN_XMM1, IN_XMM6_TO_15
from zeroize_patches.specs import Clearing
from zeroize_patches.x86_64.abi import ANYTHING, Results

from zeroize_rewrite._core.knowledge.prototype import Prototype

_XMM = 16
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


def fit_to_callers(decision: ResultDecision, expected: Expected, changed: int, by_pointer: Results) -> ResultDecision:
    """What the direct callers are seen to use is kept, and nothing that neither they nor the others may use."""
    results, kept, widths = decision.clearing.results, set(decision.kept), {}
    for name in _BITS:
        bit, width = usage.BITS[name], getattr(results, name)
        whole = _XMM if name == "xmm0" and expected.width <= _XMM else getattr(ANYTHING, name)
        if expected.possible & bit & ~changed:  # it holds a value of the caller's own
            width = getattr(ANYTHING, name)
        elif expected.needed & bit:
            width = width if getattr(by_pointer, name) and width else min(width, whole) or whole
            kept.discard(name)
        elif not expected.possible & bit and by_pointer != ANYTHING:
            width = min(width, getattr(by_pointer, name))
            kept.discard(name)
        widths[name] = width
    x87 = results.x87
    if not by_pointer.x87 and not expected.possible & usage.BITS["st0"]:
        x87, kept = 0, kept - {"st0", "st1"}
    fitted = Results(**widths, x87=x87, signed=results.signed and 0 < widths["rax"] < 4)
    source = "its callers" if decision.source == "inference" and fitted != results else decision.source
    still_kept = [name for name in decision.kept if name in kept]
    return ResultDecision(replace(decision.clearing, results=fitted), still_kept, source)


def kept_for_callers(expected: Expected, changed: int) -> tuple[str, ...]:
    """The registers that a trampoline would clear although the function leaves them alone, and a caller may know it."""
    is_wide = expected.width > _XMM
    as_results = usage.RESULTS & ~usage.BITS["xmm1"] if is_wide else usage.RESULTS
    names = usage.names_of(expected.possible & ~(changed | as_results | usage.AVX512_ONLY))
    return tuple(name.replace("xmm", "ymm") for name in names) if is_wide else names
