"""Emits inner frames, and the routine that hands over.

An inner frame is the tracked frame that a mark makes where neither a floor nor a trail will do. Handing over wipes a
forwarding frame and takes it down, so that the target of a tail jump finds its stack arguments where the caller put
them.
"""

from collections.abc import Sequence
from typing import NamedTuple

from zeroize_patches.specs import Clearing, Mark, Settings
from zeroize_patches.x86_64.abi import ARGUMENT_ALIGNMENT, RED_ZONE
from zeroize_patches.x86_64.directives import scratch
from zeroize_patches.x86_64.processor import AVX
from zeroize_patches.x86_64.system import saving

from . import callers, frames
from .frames import FORWARDS, FRAME
from .marks import raise_words
from .registers import finish_label, trim_integers
from .wipe import GRAIN, signal_check

# Room for what `claim` and `arm` push on their first call.
LEAST_LENGTH = 256
# `hand_over` starts with a `nop` of this size, in which an audit can put a jump.
HAND_OVER_PADDING = 5
# Beyond this the arguments are copied in a loop.
_UNROLLED = 256
# Keystone cannot encode these.
_FIVE_BYTE_NOP = ".bytes 0f1f440000"
_CALL_BELOW_RSP = ".bytes 3eff5424f8 ; notrack call qword ptr [rsp - 8]"
_JUMP_BELOW_RSP = ".bytes 3eff6424f0 ; notrack jmp qword ptr [rsp - 16]"
READ_SHADOW_POINTER = ".bytes f3480f1ec8 ; rdsspq rax, which does nothing without a shadow stack"
_POP_SHADOW_STACK = ".bytes f3480faee8 ; incsspq rax"
NOTE_PLAIN_CODE = """
    lea rax, [rip + @image_start]
    mov qword ptr [rip + @plain_start], rax
    lea rax, [rip + @reading_arguments]
    mov qword ptr [rip + @plain_end], rax
"""


class InnerFrame(NamedTuple):
    copied: int
    forwards: bool
    clearing: Clearing | None = None  # set if it wipes for a frameless entry point that has made a tail jump
    copies_back: bool = True

    @classmethod
    def of(cls, mark: Mark, clearing: Clearing | None = None) -> "InnerFrame":
        assert mark.copied is not None
        return cls(mark.copied, mark.forwards, clearing, mark.is_counted or not mark.copied)

    @property
    def label(self) -> str:
        ending = ""
        if self.clearing:
            results = self.clearing.results
            ending = f"_{results.rax}_{results.rdx}_{results.signed:d}_{finish_label(self.clearing)}"
        return f"frame_{self.copied}_{self.forwards:d}{ending}{'' if self.copies_back else '_at_most'}"


def copy_area(copied: int) -> int:
    """With a tracked frame, the return address and rbp, this moves rsp by a multiple of what an argument may need."""
    return -(-copied // ARGUMENT_ALIGNMENT) * ARGUMENT_ALIGNMENT


def copy_arguments(name: str, size: int, source: tuple[str, int], target: tuple[str, int]) -> str:
    """Each place is a register and an offset."""
    if size <= _UNROLLED:
        moves = (
            f"mov r11, qword ptr [{source[0]} + {source[1] + at}]\nmov qword ptr [{target[0]} + {target[1] + at}], r11"
            for at in range(0, size, 8)
        )
        return scratch("r11", "\n".join(moves))
    return f"""
        .scratch r11
        mov r11d, {size - 8}
    {name}:
        push qword ptr [{source[0]} + r11 + {source[1]}]
        pop qword ptr [{target[0]} + r11 + {target[1]}]
        sub r11, 8
        jae @{name}
        .end_scratch
    """


def enter(target: str, reserve: int, frame: InnerFrame) -> str:
    """Calls `target` in an inner frame, which then returns to the caller."""
    return f"""
        mov dword ptr [rsp - 8], {reserve}
        mov qword ptr [rsp - 16], r11
        lea r11, [rip + @{target}]
        jmp @{frame.label}
    """


def enter_short(target: str, frame: InnerFrame, jump: str = "jmp") -> str:
    """The same with the reserve in r11. This form is the shortest, but needs r10."""
    return scratch("r10", f"lea r10, [rip + @{target}]\n{jump} @{frame.label}.short")


def _frame_bytes(frame: InnerFrame) -> int:
    """How far below its saved rbp the reserve of its function starts."""
    return frames.SIZE + copy_area(frame.copied) + LEAST_LENGTH // 2


def _short_way(frame: InnerFrame) -> str:
    return f"""
    .routine {frame.label}.short
        .falls_into {frame.label}
        mov dword ptr [rsp - 8], r11d
        mov qword ptr [rsp - 16], r11
        mov r11, r10
    """


def inner_frame(frame: InnerFrame, settings: Settings, unwinds: bool) -> str:
    """Every register but rbp reaches the function as it came, and every one comes back as the function left it."""
    name, area = frame.label, copy_area(frame.copied)
    if frame.clearing:
        ending = f"""
        {trim_integers(frame.clearing.results, settings)}
        call @release
        add rcx, {GRAIN}                ; off the tripwire, which knows nothing of a signal before the jump
        jmp @{finish_label(frame.clearing)}
        """
    elif frame.copied and frame.copies_back:  # hand-written code may leave results in its caller's frame
        back = copy_arguments(f"{name}.out", frame.copied, ("rsp", 8), ("rbp", 16))
        ending = f"push r11\n{back}\npop r11\njmp @leave_inner_frame"
    else:
        ending = "jmp @leave_inner_frame"
    # The two words wait in the frame until `claim` needs it, and then below the arguments.
    return f"""
    {"" if frame.clearing else _short_way(frame)}
    .routine {name}
        mov qword ptr [rsp - 24], r11
        mov r11d, dword ptr [rsp - 8]
        push rbp
        .cfa rsp, 16
        mov rbp, rsp
        {FRAME}
        sub rsp, {frames.SIZE}
        push qword ptr [rbp - 16]
        push qword ptr [rbp - 8]
        neg r11
        lea r11, [rbp + r11 - {_frame_bytes(frame)}]
        call @probe
        call @{"claim" if frame.clearing else "claim_inner"}
        {f"mov qword ptr [rbp - {FORWARDS}], {frame.copied + 1}" if frame.forwards else ""}
        {_lower_two_words(area) if area else ""}
        {copy_arguments(f"{name}.in", frame.copied, ("rbp", 16), ("rsp", 16))}
        pop r11
        add rsp, 8
        {_CALL_BELOW_RSP}
    {name}.back:
        {ending}
        {f".landing {name}.back, shared" if unwinds else ""}
    """


def _lower_two_words(area: int) -> str:
    return f"""
        sub rsp, {area - 16}
        push qword ptr [rbp - {frames.SIZE + 8}]
        push qword ptr [rbp - {frames.SIZE + 16}]
    """


def leaving(settings: Settings) -> str:
    """Wipes as an inner frame returns."""
    names = ("rcx", "r8", "r9", "r10", "r11")
    check, check_paths = signal_check("leave_inner_frame", settings)
    return f"""
    .routine leave_inner_frame
        {FRAME}
        push rax
        {_each("push", names)}
        call @release
        {check}
    leave_inner_frame.sized:
        mov rax, rbp
        sub rax, rcx
        {_each("pop", names[::-1])}
        pop qword ptr [rbp - 8]
        lea rsp, [rbp - 8]
        call @erase
        pop rax
        pop rbp
        .cfa rsp, 8
        .same rbp
        ret
        {FRAME}
        {check_paths}
    """


def _each(mnemonic: str, names: Sequence[str]) -> str:
    return "\n".join(f"{mnemonic} {name}" for name in names)


def before_jump(target: str, routine: str = "hand_over") -> str:
    """Gives a jump's target to a routine. It keeps the red zone, which may still be live."""
    return f"""
        lea rsp, [rsp - {RED_ZONE}]
        .cfa rsp, {RED_ZONE + 8}
        push {target}
        .cfa rsp, {RED_ZONE + 16}
        call @{routine}
        .cfa rsp, {RED_ZONE + 8}
        lea rsp, [rsp + {RED_ZONE}]
        .cfa rsp, 8
    """


def unless_plain(register: str, then: str) -> str:
    """Jumps unless `hand_over` would let a jump to that address be. The end is written last, and so is read first."""
    return f"""
        cmp {register}, qword ptr [rip + @plain_end]
        jae @{then}
        cmp {register}, qword ptr [rip + @plain_start]
        jb @{then}
    """


def hand_over(settings: Settings, bare_targets: Sequence[int]) -> str:
    """Takes down and wipes the forwarding frames that the jump would return to, unless its target needs no arguments.

    The code from `tracked_frames` to `frameless_code` is all that a tracked frame's function can return to. What lies
    between the library's start and `reading_arguments` reads no stack argument, apart from `bare_targets`.
    """
    push, pop = saving("rax")
    bare = "\n".join(
        f"lea rax, [rip + @{target:#x}]\ncmp rax, qword ptr [rsp + 16]\nje @hand_over.leaves" for target in bare_targets
    )
    names = ("rcx", "rdx", "r8", "r9", "r10", "r11")
    words = len(names) + 3
    back = 8 * words + RED_ZONE  # the function's return address, from rsp
    # Zeroes the saved words apart from the return address, and below them what `erase` pushed.
    zeros = "\n".join(f"mov qword ptr [rsp - {8 * n}], 0" for n in range(1, words + 5) if n != 2)
    gap = "\n".join(f"mov qword ptr [rsp + {at}], 0" for at in range(8 * words, back, 8))
    return f"""
    .align 16
    .routine hand_over
        .clobbers rbp
        {_FIVE_BYTE_NOP}
        {push}
        lea rax, [rip + @reading_arguments]
        cmp rax, qword ptr [rsp + 16]
        jbe @hand_over.leaves
        lea rax, [rip + @image_start]
        cmp rax, qword ptr [rsp + 16]
        ja @hand_over.leaves
        {bare}
    hand_over.stay:
        {pop}
        ret 8
    hand_over.leaves:
        .outermost
        {_is_forwarding(24 + RED_ZONE, "hand_over.stay")}
        {_each("push", names)}
    hand_over.frame:
        mov rcx, qword ptr [rbp - {FORWARDS}]
        jmp @hand_over.counted
    hand_over.copy:                     ; the function may have changed them for the code that it jumps to
        mov rax, qword ptr [rsp + rcx + {back + 7}]
        mov qword ptr [rbp + rcx + 15], rax
    hand_over.counted:
        sub rcx, 8
        jae @hand_over.copy
        call @release
        lea rdx, [rbp - {back - 8}]
        sub rdx, rsp
        mov rbp, qword ptr [rbp]
        {raise_words("hand_over", words)}
        mov rax, r11
        call @erase_with_margin
        {gap}
        {_pop_shadow_stack("hand_over.frame_popped")}
        {_is_forwarding(back, "hand_over.last")}
        jmp @hand_over.frame
    hand_over.last:
        {_pop_shadow_stack("hand_over.self_popped")}
        {callers.in_this_file("r11", f"qword ptr [rsp + {back}]")}
        jb @hand_over.go
        call @clear_spare
    hand_over.go:
        {_each("pop", names[::-1])}
        pop rax
        add rsp, 16
        {zeros}
        {"lfence" if settings.is_fenced else ""}
        {_JUMP_BELOW_RSP}
    {_clear_spare(settings)}
    """


def _is_forwarding(back: int, otherwise: str) -> str:
    return f"""
        lea rax, [rip + @tracked_frames]
        cmp rax, qword ptr [rsp + {back}]
        ja @{otherwise}
        lea rax, [rip + @frameless_code]
        cmp rax, qword ptr [rsp + {back}]
        jbe @{otherwise}
        cmp qword ptr [rbp - {FORWARDS}], 0
        je @{otherwise}
    """


def _pop_shadow_stack(done: str) -> str:
    return f"xor eax, eax\n{READ_SHADOW_POINTER}\ntest rax, rax\nje @{done}\nmov eax, 1\n{_POP_SHADOW_STACK}\n{done}:"


def _clear_spare(settings: Settings) -> str:
    """Clears the vector registers that can hold no argument."""
    if "vector" not in settings.clear:
        return ".routine clear_spare\n.clobbers nothing\nret"
    numbers = range(8, 16)
    return "\n".join(
        [
            ".routine clear_spare\n.clobbers nothing",
            f"cmp dword ptr [rip + @level], {AVX}\njb @clear_spare.sse",
            *(f"vpxor xmm{n}, xmm{n}, xmm{n}" for n in numbers),
            "ja @clear_high\nret\nclear_spare.sse:",
            *(f"xorps xmm{n}, xmm{n}" for n in numbers),
            "ret",
        ]
    )
