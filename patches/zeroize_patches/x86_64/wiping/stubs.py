"""The code that calls and writes to rsp inside the library are led through."""

import re

from zeroize_patches.specs import Detour, Moved, Settings, Stub
from zeroize_patches.x86_64.abi import FUNCTION_ALIGNMENT, RED_ZONE
from zeroize_patches.x86_64.heap import stand_ins


def stub_label(stub: Stub) -> str:
    return "stub_" + "_".join(f"{part:x}" if isinstance(part, int) else part or "" for part in stub)


def detour_label(detour: Detour) -> str:
    return f"detour_{detour.start:x}"


def stub(spec: Stub, trampoline: str | None, settings: Settings, is_pointed_to: bool) -> str:
    """`trampoline` is the label that the slot holds unless the function is interposed."""
    name = stub_label(spec)
    # The return address is part of the reserve, and is already pushed.
    mark = "" if spec.reserve is None else f"push {spec.reserve}\n.cfa rsp, 16\ncall @mark\n.cfa rsp, 8"
    far = f"@{spec.fallback:#x}" if spec.fallback is not None else f"qword ptr [rip + @{spec.slot or 0:#x}]"
    start = (
        f".align {FUNCTION_ALIGNMENT}\n{name}:\n{'endbr64' * settings.branch_tracking}" if is_pointed_to else f"{name}:"
    )
    head = f"{start}\n{mark}"
    if spec.release:
        return f"{head}\njmp @{stand_ins.label(spec.release)}"
    if spec.slot is None:
        return f"{head}\njmp @{spec.target:#x}"
    if trampoline is None:
        return f"{head}\njmp {far}"
    return f"""
        {head}
        lea r11, [rip + @{trampoline}]
        cmp r11, qword ptr [rip + @{spec.slot:#x}]
        je @{spec.target:#x}
        jmp {far}
    """


def detour(spec: Detour) -> str:
    lines = [f"{detour_label(spec)}:"]
    for moved in spec.instructions:
        if moved.reserve is not None:
            lines.append(_mark_before(moved, moved.reserve))
        is_jump = moved.mnemonic.startswith("j")
        lines.append(f"{moved.mnemonic} @{int(moved.operands, 0):#x}" if is_jump else f".bytes {moved.code.hex()}")
    return "\n".join([*lines, f"jmp @{spec.end:#x}"])


def _mark_before(moved: Moved, reserve: int) -> str:
    """Run the instruction on a copy of rsp. Marking first leaves no moment at which rsp is below the mark."""
    copy = next(name for name in ("rcx", "rdx", "rsi") if name[1:] not in moved.operands)
    mnemonic, operands = moved.mnemonic, re.sub(r"\brsp\b", copy, moved.operands)
    if mnemonic == "xchg":
        mnemonic, operands = "mov", f"{copy}, {moved.operands.replace('rsp', '').strip(', ')}"
    # pushfq is slow, and the arithmetic instructions set the flags anew.
    save, restore = ("pushfq", "popfq") if mnemonic in ("mov", "lea") else (f"push {copy}", f"pop {copy}")
    return f"""
        lea rsp, [rsp - {RED_ZONE}]
        {save}
        push {copy}
        lea {copy}, [rsp + {RED_ZONE + 16}]
        {mnemonic} {operands}
        neg {copy}
        lea {copy}, [rsp + {copy} + {reserve}]
        push {copy}
        call @mark
        pop {copy}
        {restore}
        lea rsp, [rsp + {RED_ZONE}]
    """
