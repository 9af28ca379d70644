"""What may survive a call, stated once for every checker. docs/guarantee.md says it in words."""

from typing import Literal

from zeroize_patches.specs import Clearing
from zeroize_patches.x86_64.abi import Results

Grade = Literal["bounded", "tracked", "assumed", "untouched", "waived", "uncovered"]

# Carry, parity, adjust, zero, sign and overflow; and what they are after a call.
ARITHMETIC_FLAGS, CONSTANT_FLAGS = 0x8D5, 0x44
X87_BYTES = 16
_MICROSOFT_SAVED = {"rsi": 8, "rdi": 8} | {f"xmm{number}": 16 for number in range(6, 16)}


def result_bytes(results: Results) -> dict[str, int]:
    """By register, how many of its low bytes hold the result. They must be as the stock library leaves them."""
    widths = {"rax": results.rax, "rdx": results.rdx, "xmm0": results.xmm0, "xmm1": results.xmm1}
    widths |= {f"st{number}": X87_BYTES for number in range(results.x87)}
    return {name: width for name, width in widths.items() if width}


def returned_bytes(clearing: Clearing) -> dict[str, int]:
    """The same, with the registers that the Microsoft convention has a function preserve."""
    return result_bytes(clearing.results) | (_MICROSOFT_SAVED if clearing.microsoft else {})


def surviving_bytes(clearing: Clearing) -> dict[str, int]:
    """By register, how many low bytes may differ from both zero and their old value. In any other, none may."""
    widths = returned_bytes(clearing)
    if clearing.results.signed and 0 < clearing.results.rax < 4:  # extended for callers that read an int
        widths["rax"] = 4
    return widths


def is_residue(before: int, after: int, surviving: int = 0) -> bool:
    """Whether a register, beyond its surviving bytes, is neither zero nor as it was."""
    return after >> 8 * surviving not in (0, before >> 8 * surviving)


def stack_residue(stack: bytes, paint: int) -> tuple[int, int]:
    """How many bytes of a painted stack are neither zero nor as they were, and how far from its top they reach."""
    clean = bytes([0, paint])
    return len(stack.translate(None, clean)), len(stack.lstrip(clean))


def kept_registers(kept: Results, needed: Results) -> list[str]:
    """Those of which `kept` holds more than `needed` does."""
    least = result_bytes(needed)
    return [name for name, width in result_bytes(kept).items() if width > least.get(name, 0)]
