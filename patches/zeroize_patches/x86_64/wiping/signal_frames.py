"""Works out how far below a floor signals may have left registers.

One frame and its handler fit in the margin. Frames stack when signals come together or interrupt a handler, and each
holds the general registers again, so the kernel's magic number is followed from one frame's header to the next.
"""

from zeroize_patches.specs import Settings
from zeroize_patches.x86_64.abi import RED_ZONE
from zeroize_patches.x86_64.processor import TILE_STATE
from zeroize_patches.x86_64.system import saving

from . import tripwire

# FP_XSTATE_MAGIC1, and where it lies in the register area, which is aligned to 64 bytes.
MAGIC, MAGIC_AT, ALIGNMENT = 0x46505853, 464, 64
# The header of a frame that interrupted the deepest handler lies this much below the margin.
LOOKAHEAD = RED_ZONE + ALIGNMENT
# Nothing above the floor is read: it is the function's data, and a short call's stack may end just above it.
_MAGIC_END = MAGIC_AT + 4
READS_BEYOND_MARGIN = LOOKAHEAD + 4


def below_signals(settings: Settings) -> str:
    """Lowers the floor in r11 past all that signals may have left."""
    if settings.signals == "ignore":
        return ".routine below_signals\n.clobbers nothing\ncmp dword ptr [rip + @level], 0\nje @detect\nret"
    push, pop = saving("rax", "rcx", "rdx")
    return f"""
    .routine below_signals
        .clobbers r11
        cmp dword ptr [rip + @level], 0
        jne @below_signals.known
        call @detect
    below_signals.known:
        {push}
        mov ecx, dword ptr [rip + @margin]
        {_with_tiles(settings) + _following_frames(settings) if settings.most_below is None else "sub r11, rcx"}
        {pop}
        ret
    """


def _with_tiles(settings: Settings) -> str:
    """AMX adds 8 KiB to a frame. Few threads use it, and the others may not have that much stack to spare."""
    in_use = f"mov ecx, 1\nxgetbv\nmov ecx, dword ptr [rip + @margin]\ntest eax, {TILE_STATE}\nje @below_signals.sized"
    return f"""
        cmp dword ptr [rip + @tile_margin], 0
        je @below_signals.sized
        {"" if settings.signals == "always" else in_use}
        mov ecx, dword ptr [rip + @tile_margin]
    below_signals.sized:
    """


def _following_frames(settings: Settings) -> str:
    """rax is a place where a register area could start, and rdx the lowest that is worth a look."""
    return f"""
        lea rax, [r11 - {_MAGIC_END - ALIGNMENT}]
        and rax, {-ALIGNMENT}
        sub r11, rcx
        cmp byte ptr [rip + @tripwire_enabled], 1
        jne @below_signals.done
        lea rdx, [r11 - {_MAGIC_END + LOOKAHEAD}]
    below_signals.look:
        sub rax, {ALIGNMENT}
        cmp rax, rdx
        jb @below_signals.done
        cmp dword ptr [rax + {MAGIC_AT}], {MAGIC}
        jne @below_signals.look
        lea rdx, [rax - {tripwire.overhang(settings)}]
        cmp rdx, r11
        cmovb r11, rdx
        lea rdx, [rax - {LOOKAHEAD}]
        sub rdx, rcx
        jmp @below_signals.look
    below_signals.done:
    """
