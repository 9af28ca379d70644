"""What --distrust-hints adds: each marked call gets an inner frame, so that no wipe depends on a hint.

A mark still lowers the frame that its hint leads to, for the sake of a longjmp past the inner frames. So that it finds
the outermost one, an inner frame writes no hints where that frame covers it. Its SHARED word is then zero.
"""

from zeroize_patches.specs import Settings
from zeroize_patches.x86_64.system import saving

from . import frames, tripwire
from .frames import FLOOR, SHARED
from .marks import with_size


def below_inner_frame(settings: Settings) -> int:
    """The outermost frame covers the tripwire of an inner one too, which a longjmp would leave behind."""
    return tripwire.SPAN if settings.uses_tripwire else 0


def mark_or_refuse(name: str, frame_bytes: int, settings: Settings) -> str:
    """Like `mark`, but it sets the carry flag unless the caller's own frame is known without a hint.

    `frame_bytes` is what the inner frame that then follows adds to the reserve.
    """
    return f"""
    .routine {name}
        .clobbers nothing
        push qword ptr [rsp + 8]
        .cfa rsp, 16
        add qword ptr [rsp], {frame_bytes + below_inner_frame(settings) - 16}
        call @mark
        .cfa rsp, 8
        jae @mark_own
        ret 8
    """


def routines() -> str:
    """A function has restored rbp before a tail jump. So if a tracked frame called it, rbp is that frame."""
    push, _ = saving("rax", "rdx")
    return f"""
    .routine mark_own
        {push}
        lea rax, [rip + @tracked_frames]
        cmp rax, qword ptr [rsp + 32]
        ja @mark.none
        lea rax, [rip + @frameless_code]
        cmp rax, qword ptr [rsp + 32]
        jbe @mark.none
        mov rdx, rbp
        jmp @mark.judge

    .routine claim_inner
        .clobbers nothing
        push rax
        .cfa rsp, 16
        mov rax, rsp
        sub rax, r11
        {with_size("covered", "rax", 16)}
        jae @claim_inner.covered
        pop rax
        .cfa rsp, 8
        jmp @claim
    claim_inner.covered:
        .cfa rsp, 16
        {frames.seal()}
        mov qword ptr [rbp - {SHARED}], 0
        pop rax
        .cfa rsp, 8
        jmp @arm
    """


def release_without_hints(otherwise: str) -> str:
    """Goes at the start of `release`, for an inner frame that wrote no hints."""
    return f"""
        cmp qword ptr [rbp - {SHARED}], 0
        jne @{otherwise}
        mov r11, qword ptr [rbp - {FLOOR}]
        mov rcx, rbp
        sub rcx, r11
        ret
    {otherwise}:
    """
