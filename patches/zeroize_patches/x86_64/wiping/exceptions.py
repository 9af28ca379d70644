"""Wipes as an exception leaves a call, if the unwinder at work is the one that the library's imports lead to.

A process may hold several: libgcc's, LLVM's, libunwind's, and private copies of any. None can read another's state.
"""

from zeroize_patches.specs import Cleanup, Clearing, FrameLayout, Settings
from zeroize_patches.x86_64.abi import SCALAR
from zeroize_patches.x86_64.cfi import NO_CALL_SITES
from zeroize_patches.x86_64.system import saving

from . import callers
from .frames import FRAME
from .marks import with_size
from .registers import finish_label
from .trampolines import frameless_length
from .wipe import GRAIN

_GET_IP, _GET_START, _GET_TABLE = "_Unwind_GetIP", "_Unwind_GetRegionStart", "_Unwind_GetLanguageSpecificData"
_SET_IP, _SET_REGISTER, _RESUME = "_Unwind_SetIP", "_Unwind_SetGR", "_Unwind_Resume"
# In each of the three unwinders, the code that calls a personality routine lies between two of these.
IMPORTS = (_GET_IP, _GET_START, _GET_TABLE, _SET_IP, _SET_REGISTER, _RESUME, "_Unwind_RaiseException")
# They span 22 KiB in libgcc and less in the others. Functions that lie further apart may be in different files.
_WIDEST_UNWINDER = 1 << 16
KEEPS_EXCEPTION = Clearing(SCALAR)
# A callback's exception takes the unwinder below the callback's allowance, with the library's saved registers.
UNWINDER = 6656
_LEAST_MARGIN = 4096
_CLEANUP_PHASE, _INSTALL_CONTEXT, _CONTINUE_UNWIND = 2, 7, 8


def resume() -> str:
    """Lets the exception in rax go on. rsp must be at the caller's return address."""
    return f"push rdx\n.cfa rsp, 16\nmov rdi, rax\n{_call(_RESUME)}\nud2"


def _call(name: str) -> str:
    return f"call qword ptr [rip + @slot.{name}]"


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
        xor edx, edx
        jmp @{finish_label(KEEPS_EXCEPTION)}
    """


def _personality(settings: Settings) -> str:
    """A table holds two lists of offsets from the function's start, each ended by zero.

    The first has the return addresses of tracked frames, in 16 bits. The second has pairs: another one, and its pad.
    """
    push, pop = saving("rbx", "r12", "r13")
    span = "\n".join(
        f"mov rax, qword ptr [rip + @slot.{name}]\ncmp rax, rdi\ncmovb rdi, rax\ncmp rax, rdx\ncmova rdx, rax"
        for name in IMPORTS
    )
    return f"""
    .routine personality
        {settings.branch_target}
        xor r11d, r11d                  ; the table is the function's language-specific data
    personality.with_table:
        test sil, {_CLEANUP_PHASE}
        je @personality.pass
        mov rdi, -1
        xor edx, edx
        {span}
        cmp rdi, qword ptr [rsp]
        jae @personality.pass
        cmp rdx, qword ptr [rsp]
        jbe @personality.pass
        sub rdx, rdi                    ; an import that is missing is zero, and so fails this too
        cmp rdx, {_WIDEST_UNWINDER}
        jb @personality.ours
    personality.pass:
        mov eax, {_CONTINUE_UNWIND}
        ret
    personality.ours:
        {push}
        .saved rbx, -16
        .saved r12, -24
        .saved r13, -32
        push rcx
        push rcx
        .cfa rsp, 48
        mov rbx, r8
        mov r12, r11
        test r12, r12
        jne @personality.has_table
        mov rdi, rbx
        {_call(_GET_TABLE)}
        lea r12, [rax + {len(NO_CALL_SITES)}]
    personality.has_table:
        mov rdi, rbx
        {_call(_GET_START)}
        mov r13, rax
        mov rdi, rbx
        {_call(_GET_IP)}
        sub rax, r13
        mov ecx, eax
        mov eax, {_CONTINUE_UNWIND}
        lea rsi, [rip + @unwind_tracked]
    personality.tracked:
        movzx edx, word ptr [r12]
        add r12, 2
        test edx, edx
        je @personality.row
        cmp ecx, edx
        jne @personality.tracked
        jmp @personality.land
    personality.row:
        add r12, 8
        cmp dword ptr [r12 - 8], 0
        je @personality.done
        cmp ecx, dword ptr [r12 - 8]
        jne @personality.row
        movsxd rsi, dword ptr [r12 - 4]
        add rsi, r13
    personality.land:
        mov rdi, rbx
        {_call(_SET_IP)}
        mov rdi, rbx
        xor esi, esi
        mov rdx, qword ptr [rsp]
        {_call(_SET_REGISTER)}
        mov eax, {_INSTALL_CONTEXT}
    personality.done:
        add rsp, 16
        .cfa rsp, 32
        {pop}
        ret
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
        lea rdx, [rcx + {frameless_length(spec.reserve)}]
        sub rdx, rsp                    ; the frame may have a computed size
        lea rsp, [rcx - 8]
        mov rcx, rdx
        jmp @unwind.{"counted" if spec.counts_out else "frameless"}
    """
