"""Wipes as an exception leaves a call. runtime/unwinding leads the exception to a landing pad, under any unwinder.

A pad finds the exception in rax, and in rdx the function of that unwinder which lets it go on.
"""

from dataclasses import replace

from zeroize_patches.specs import Cleanup, Clearing, FrameLayout, Settings
from zeroize_patches.x86_64.abi import SCALAR
from zeroize_patches.x86_64.system import saving

from . import callers
from .frames import FRAME
from .marks import with_size
from .registers import finish_label
from .trampolines import frameless_length
from .wipe import GRAIN

KEEPS_EXCEPTION = Clearing(replace(SCALAR, rdx=8))  # rdx holds the function that lets it go on
# A callback's exception takes the unwinder below the callback's allowance, with the library's saved registers.
UNWINDER = 6656
_LEAST_MARGIN = 4096
_CLEANUP_PHASE, _CONTINUE_UNWIND = 2, 8
_PRIVATE_WORDS = 16  # their place in an exception


def resume() -> str:
    """Lets the exception in rax go on. rsp must be at the caller's return address."""
    return f"""
        push rdx
        .cfa rsp, 16
        mov rdi, rax
        mov rsi, qword ptr [rax + {_PRIVATE_WORDS}]
        mov rdx, qword ptr [rax + {_PRIVATE_WORDS + 8}]
        call qword ptr [rsp]
        ud2
    """


def _extra(settings: Settings) -> int:
    """The bytes that an exception adds to a wipe. The tripwire is then missed, so the signal margin is wiped too."""
    depth = UNWINDER if settings.most_below is None else min(UNWINDER, settings.most_below)
    if settings.signals == "ignore":
        return depth
    return GRAIN if settings.most_below is not None else depth - _LEAST_MARGIN


def routines(settings: Settings) -> str:
    return f"""
    {_personality(settings)}

    .routine unwind_tracked             ; the landing pad of every tracked frame
        .falls_into unwind
        {FRAME}
        {settings.branch_target}
        call @release

    .routine unwind                     ; as a `finish` routine, with the exception in rax
        {FRAME}
        leave
        .cfa rsp, 8
        .same rbp
    unwind.frameless:
        call @unwind_wipe
        {resume()}

    .routine unwind.counted
        {callers.from_outside(settings)}
        jb @unwind.frameless
        {with_size("count_out", "rcx")}
        jmp @unwind.frameless

    .routine unwind_wipe
        push rbp
        .cfa rsp, 16
        mov rbp, rsp
        {FRAME}
        add rcx, {_extra(settings)}
        jmp @{finish_label(KEEPS_EXCEPTION)}
    """


def _personality(settings: Settings) -> str:
    return f"""
    .routine personality
        {settings.branch_target}
        xor r11d, r11d                  ; the table is the function's language-specific data
    personality.with_table:
        mov eax, {_CONTINUE_UNWIND}
        test sil, {_CLEANUP_PHASE}
        je @personality.done
        mov rdi, qword ptr [rsp]
        mov rsi, rcx
        mov rdx, r8
        mov rcx, r11
        jmp @land_exception
    personality.done:
        ret
    .embed unwinding
    """


def cleanup_label(cleanup: Cleanup) -> str:
    return f"cleanup_{cleanup.start:x}"


def cleanup(spec: Cleanup, settings: Settings) -> str:
    """A frameless function's personality routine. It asks the function's own first, then lands at a pad that wipes."""
    name = cleanup_label(spec)
    pads = {layout: f"{name}.pad{n}" for n, layout in enumerate(dict.fromkeys(layout for _, layout in spec.calls))}
    rows = "\n".join(f".offsets {spec.start:#x}, {at:#x}, {pads[layout]}" for at, layout in spec.calls)
    own = ""
    if spec.personality is not None:
        push, pop = saving("rsi", "rcx", "r8")
        target = f"qword ptr [rip + @{spec.personality:#x}]" if spec.is_indirect else f"@{spec.personality:#x}"
        own = f"{push}\ncall {target}\n{pop}\ncmp eax, {_CONTINUE_UNWIND}\nje @{name}.ours\nret\n{name}.ours:"
    return f"""
    .routine {name}
        {settings.branch_target}
        {own}
        lea r11, [rip + @{name}.table]
        jmp @personality.with_table
        .outermost
        {"".join(_pad(label, layout, spec, settings) for layout, label in pads.items())}
    {name}.table:
        .data 0000
        {rows}
        .data 00000000
    """


def _pad(name: str, layout: FrameLayout, spec: Cleanup, settings: Settings) -> str:
    """Pops the function's frame as the unwinder would, then goes on to wipe it."""
    restore = "\n".join(f"mov {register}, qword ptr [rcx - {-offset}]" for register, offset in layout.saved)
    return f"""
    {name}:
        {settings.branch_target}
        lea rcx, [{layout.base} + {layout.offset}]
        {restore}
        lea rsi, [rcx + {frameless_length(spec.reserve)}]
        sub rsi, rsp                    ; the frame may have a computed size
        lea rsp, [rcx - 8]
        mov rcx, rsi
        jmp @unwind.{"counted" if spec.counts_out else "frameless"}
    """
