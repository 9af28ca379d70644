"""Words below the deepest point of a call that show whether a signal came.

The kernel leaves holes in a signal frame (1,600 bytes on AMD processors without AVX-512), but always writes the
416 bytes that hold the x87 and SSE registers. The words lie closer together than that, down to where those bytes
fall for a signal at the deepest point. A signal that they miss put those bytes inside the wiped area; only a call
deeper than the register area leaves room for that, and such a call always wipes OVERHANG more.

With AVX the kernel also writes bytes 464 to 831, so a *sparse* tripwire of half as many words will do. If one of those
lies in the hole between, the next lies among the general registers, 416 to 216 bytes below the area. It is less likely
to notice code that goes past its allowance, so only a call that has no such code gets one.
"""

from collections.abc import Sequence

from zeroize_patches.specs import RUN_WIPES, Settings
from zeroize_patches.x86_64.abi import PAGE
from zeroize_patches.x86_64.processor import AVX, SIGNAL_CONTEXT
from zeroize_patches.x86_64.system import saving

SPACING = 384
SPAN = SPACING * 8
_SPARSE_SPACING = 824  # so that a whole word lies in the first 832 bytes of any register area
PAINT = -0x5A17C0DF
# Below the floor, from high to low.
OFFSETS, SPARSE_OFFSETS = tuple(range(8, SPAN, SPACING)), tuple(range(8, SPAN, _SPARSE_SPACING))


def overhang(settings: Settings) -> int:
    return SIGNAL_CONTEXT + settings.handler_allowance


def unless_run_wipes(spare: str, then: str) -> str:
    """Jumps unless the library that `run` preloads now wipes every signal's frame, so that no tripwire is needed.

    That promise may be withdrawn during a call. Its tripwire is then found missing, as after a signal.
    """
    return f"""
        mov {spare}, qword ptr [rip + @slot.{RUN_WIPES}]
        test {spare}, {spare}
        je @{then}
        cmp dword ptr [{spare}], 0
        je @{then}
    """


def _stores(offsets: Sequence[int], value: int | str) -> str:
    return "\n".join(f"mov qword ptr [r11 - {offset}], {value}" for offset in offsets)


def arm_sparse() -> str:
    return f"""
    .routine arm_sparse
        .clobbers nothing
        cmp dword ptr [rip + @level], {AVX}
        jb @arm_sparse.other
        cmp byte ptr [rip + @tripwire_enabled], 1
        jne @arm.done
        {_stores(SPARSE_OFFSETS, PAINT)}
        ret
    arm_sparse.other:
        cmp dword ptr [rip + @level], 0
        jne @arm
        call @detect
        jmp @arm_sparse
    """


def arm(settings: Settings) -> str:
    """`arm` writes the tripwire below the floor in r11."""
    push, pop = saving("rax")
    under_run = f"{push}\n{unless_run_wipes('rax', 'arm.needed')}\n{pop}\nret\n.cfa rsp, 16\narm.needed:\n{pop}"
    return f"""
    .routine arm
        .clobbers nothing
        cmp byte ptr [rip + @tripwire_enabled], 1
        jne @arm.disabled
        {under_run if settings.may_rely_on_run else ""}
        {_stores(OFFSETS, PAINT) if settings.uses_tripwire else ""}
    arm.done:
        ret
    arm.disabled:
        cmp dword ptr [rip + @level], 0
        jne @arm.done
        call @detect
        jmp @arm

    .routine probe                      ; touches each page on the way down, so that `arm` does not jump a guard page
        .clobbers nothing
        cmp byte ptr [rip + @tripwire_enabled], 1
        je @probe.enabled
        cmp dword ptr [rip + @level], 0
        jne @arm.done
        call @detect
        jmp @probe
    probe.enabled:
        push rax
        .cfa rsp, 16
        mov rax, rsp
    probe.page:
        cmp byte ptr [rax], 0
        sub rax, {PAGE}
        cmp rax, r11
        ja @probe.page
        pop rax
        .cfa rsp, 8
        ret
    """


def check(offsets: Sequence[int] = OFFSETS) -> str:
    """Sets ZF if every word below the floor in r11 is as `arm` wrote it."""
    adds = "\n".join(f"add r10, qword ptr [r11 - {offset}]" for offset in offsets)
    return f"mov r10, {-PAINT * len(offsets)}\n{adds}"


def erase(offsets: Sequence[int]) -> str:
    """Zeroes the tripwire. It must follow a check that passed, which leaves r10 zero."""
    return _stores(offsets, "r10")
