"""Wipes as an exception leaves an entry point, through libgcc's personality routine for C cleanups."""

from zeroize_patches.specs import Clearing, Settings
from zeroize_patches.x86_64.abi import SCALAR

from . import records
from .registers import finish_label
from .wipe import FRAME

PERSONALITY, RESUME = "__gcc_personality_v0", "_Unwind_Resume"
KEEPS_EXCEPTION = Clearing(SCALAR)
# A callback's exception takes the unwinder below the callback's allowance, with the library's saved registers.
_UNWINDER = 6656
_LEAST_MARGIN = 4096
_CONTINUE_UNWIND = 8
_LIBGCC_SPAN = 1 << 17


def resume(frame: int) -> str:
    """With rsp at the caller's return address, `frame` below the frame address."""
    return f"push rdx\n.cfa rsp, {frame + 8}\nmov rdi, rax\ncall qword ptr [rip + @slot.{RESUME}]\nud2"


def routines(settings: Settings) -> str:
    # With the length changed the tripwire is not found, so the signal margin is wiped as well.
    extra = _UNWINDER - _LEAST_MARGIN * (settings.signals != "ignore")
    return f"""
    .routine personality
        {"endbr64" * settings.branch_tracking}
        mov rax, qword ptr [rip + @slot.{PERSONALITY}]
        lea r11, [rax + {_LIBGCC_SPAN}]
        sub r11, qword ptr [rsp]
        cmp r11, {2 * _LIBGCC_SPAN}
        jae @personality.foreign        ; absent, or the caller is another unwinder, whose context it cannot read
        jmp rax
    personality.foreign:
        mov eax, {_CONTINUE_UNWIND}
        ret

    .routine unwind                     ; as `finish`, with the exception in rax
        {FRAME}
        leave
        .cfa rsp, 8
        .same rbp
        call @unwind_wipe
        {resume(8)}

    {records.leave("unwind_record")}
        pop rbp                         ; the frame address stays shifted: the handler was found by it
        .cfa rsp, 16
        .same rbp
        call @unwind_wipe
        {resume(16)}

    .routine unwind_wipe
        push rbp
        .cfa rsp, 16
        mov rbp, rsp
        {FRAME}
        add rcx, {extra}
        xor edx, edx
        jmp @{finish_label(KEEPS_EXCEPTION)}
    """
