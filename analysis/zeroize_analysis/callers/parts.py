"""The parts of the result registers that a caller may or may not read, and what reads or replaces each."""

import re
from typing import NamedTuple

from iced_x86 import EncodingKind, Instruction, OpKind, Register

from zeroize_analysis.x86_64.iced import MNEMONICS
from zeroize_analysis.x86_64.usage import BITS, usage_of

# xmm0 has three parts, for a double, a vector of 16 bytes, and a wider one.
RAX, RDX, XMM0_LOW, XMM0_HIGH, XMM0_WIDE, XMM1, X87 = (1 << number for number in range(7))
XMM0 = XMM0_LOW | XMM0_HIGH | XMM0_WIDE
EVERY_PART = RAX | RDX | XMM0 | XMM1 | X87
# Code that is not followed may take any of them as an argument, and OCaml and Swift pass one in rax.
ARGUMENT_PARTS = EVERY_PART & ~X87
_PARTS = {"rax": RAX, "rdx": RDX, "xmm0": XMM0, "xmm1": XMM1, "st0": X87}
_XMM = 16
_SCALAR = re.compile(
    r"v?((mov|add|sub|mul|div|min|max|sqrt|u?comi|cmp|round|fn?m(add|sub)\d+)s[sd]|cvtt?s[isd]2s[isd]|mov[dq])"
)


class Effect(NamedTuple):
    reads: int
    replaces: int
    changes: int  # whole registers, as the bits of `usage.BITS`


def effect_of(instruction: Instruction) -> Effect:
    name, usage = MNEMONICS[instruction.mnemonic], usage_of(instruction)
    reads, replaces = (
        sum(parts for register, parts in _PARTS.items() if mask & BITS[register])
        for mask in (usage.needs | usage.may_need, usage.replaces)
    )
    if usage.width <= _XMM:
        reads &= ~XMM0_WIDE
    if _SCALAR.fullmatch(name) and not _merges_xmm0(instruction):
        reads &= ~XMM0_HIGH
    elif _SCALAR.fullmatch(name) and instruction.op0_register == Register.XMM0:  # that half stays where it is
        reads, replaces = reads & ~XMM0_HIGH, replaces & ~XMM0_HIGH
    if name == "call":  # the x87 stack is empty only at a call under the psABI, which a thunk's is not
        replaces &= ~X87
    elif name == "vzeroupper":
        replaces = XMM0_WIDE
    elif name == "syscall":
        reads |= RAX | RDX
    elif "save" in name or name in ("int", "sysenter", "vmcall", "vmmcall", "enclu"):
        reads = EVERY_PART
    return Effect(reads, replaces, usage.changes)


def _merges_xmm0(instruction: Instruction) -> bool:
    """A scalar instruction with three operands copies the upper half of the second to the first."""
    has_three = instruction.encoding != EncodingKind.LEGACY and instruction.op_count > 2
    return has_three and instruction.op1_kind == OpKind.REGISTER and instruction.op1_register == Register.XMM0
