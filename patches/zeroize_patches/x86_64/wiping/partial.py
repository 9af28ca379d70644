"""Emits what a boundary needs when it is only a part of its file.

`is_inside` tells the part's own calls from all others. A saver gives a caller back the scratch registers that it may
rely on: a compiler that sees both functions knows which ones the callee leaves alone.
"""

from collections.abc import Sequence

from zeroize_patches.specs import ScratchRegisterSaver
from zeroize_patches.x86_64.abi import ARGUMENT_ALIGNMENT
from zeroize_patches.x86_64.processor import AVX

from .callers import search_tree
from .inner_frames import copy_arguments
from .trampolines import entry_label


def body_label(real: int) -> str:
    return f"body_{real:x}"


def saver_label(real: int) -> str:
    return f"keeper_{real:x}"


def body(real: int) -> str:
    """Goes before the detour with a function's first instructions. The `nop` gives the checkers an address."""
    return f"{body_label(real)}:\nnop\n"


def is_inside(ranges: Sequence[tuple[int, int]]) -> str:
    """Sets the carry flag if its caller's return address lies inside.

    It is a binary search, as a tree of comparisons. The added code from here on is inside, too.
    """
    borders = [*(f"{edge:#x}.exact" for pair in ranges for edge in pair), "is_inside", "image_end"]
    tree = search_tree("is_inside", borders, "r11", "qword ptr [rsp + 16]")
    return f"""
    .align 16
    .routine is_inside
        .clobbers nothing
        push r11
        .cfa rsp, 16
        {tree}
    is_inside.yes:
        pop r11
        .cfa rsp, 8
        stc
        ret
        .cfa rsp, 16
    is_inside.no:
        pop r11
        .cfa rsp, 8
        clc
        ret
    """


def saver(real: int, spec: ScratchRegisterSaver) -> str:
    """Calls the trampoline, and gives the caller back the registers that the function itself would have left alone."""
    name, trampoline = saver_label(real), entry_label(real)
    test = _for_callers(name, spec.callers, trampoline) if spec.callers else f"call @is_inside\njb @{trampoline}"
    start = f".align 16\n.routine {name}\n{test}\n"
    if not any(register.startswith("ymm") for register in spec.registers):
        return start + _around(name, spec, trampoline)
    narrow = tuple(register.replace("ymm", "xmm") for register in spec.registers)
    return f"""{start}
        cmp dword ptr [rip + @level], 0
        jne @{name}.known
        call @detect
    {name}.known:
        cmp dword ptr [rip + @level], {AVX}
        jb @{name}.sse
        {_around(f"{name}.avx", spec, trampoline)}
    {name}.sse:
        {_around(name, spec._replace(registers=narrow), trampoline)}
    """


def saver_frame(spec: ScratchRegisterSaver) -> int:
    """With the return address, it moves rsp by a multiple of the alignment that an argument may have."""
    return -(-(spec.copied + sum(map(_size, spec.registers)) + 8) // ARGUMENT_ALIGNMENT) * ARGUMENT_ALIGNMENT - 8


def _for_callers(name: str, callers: Sequence[int], otherwise: str) -> str:
    tests = (f"lea r11, [rip + @{at:#x}.exact]\ncmp r11, qword ptr [rsp + 8]\nje @{name}.judged" for at in callers)
    return "\n".join(["push r11\n.cfa rsp, 16", *tests, f"{name}.judged:\npop r11\n.cfa rsp, 8\njne @{otherwise}"])


def _size(register: str) -> int:
    return {"x": 16, "y": 32}.get(register[0], 8)


def _around(name: str, spec: ScratchRegisterSaver, trampoline: str) -> str:
    size, end, saves, restores = saver_frame(spec), spec.copied, [], []
    for register in spec.registers:
        move = {8: "mov", 16: "movups", 32: "vmovups"}[_size(register)]
        saves.append(f"{move} [rsp + {end}], {register}")
        restores.append(f"{move} {register}, [rsp + {end}]")
        end += _size(register)
    return "\n".join(
        [
            f"sub rsp, {size}\n.cfa rsp, {size + 8}",
            *saves,
            copy_arguments(f"{name}.copy", spec.copied, ("rsp", size + 8), ("rsp", 0)),
            f"call @{trampoline}",
            *restores,
            # The last two words are those that the test of the caller used. None of this touches the flags.
            *(f"mov qword ptr [rsp + {at}], 0" for at in sorted({*range(0, end, 8), size - 16, size - 8})),
            "mov qword ptr [rsp - 8], 0",
            f"lea rsp, [rsp + {size}]\n.cfa rsp, 8\nret",
        ]
    )
