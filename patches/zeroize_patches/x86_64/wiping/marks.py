"""Marks, which tell the enclosing call how deep the library goes, and sweeps, which wipe where there is no such call.

Each routine takes a size pushed before the call, counted from where rsp was before that push.
"""

from zeroize_patches.specs import Settings
from zeroize_patches.x86_64.abi import RED_ZONE
from zeroize_patches.x86_64.system import saving

from . import tripwire
from .frames import CANARY, CANARY_VALUE, FLOOR, GRANULE, PREVIOUS, REACH, SEAL, SHARED, index

_WORDS_A_ROUND = 8
# What a detour has put on the stack when it calls `move_rsp`: the red zone, the flags, one register and two arguments.
DETOUR_BYTES = RED_ZONE + 32


def with_size(routine: str, size: int | str, depth: int = 8) -> str:
    """Calls one of these routines, from `depth` bytes below the caller's rsp."""
    return f"push {size}\n.cfa rsp, {depth + 8}\ncall @{routine}\n.cfa rsp, {depth}"


def _find_frame(name: str) -> str:
    """Gives the enclosing frame in rdx and the wanted floor in rax, or goes to `name.none`. Follows two pushes."""
    return f"""
        {index("eax", "esp")}
        lea rdx, [rip + @hints]
        mov rdx, qword ptr [rdx + rax*8]
    {name}.judge:
        mov rax, rdx
        sub rax, rsp
        cmp rax, {REACH}
        jae @{name}.none
        mov rax, qword ptr [rdx - {FLOOR}]
        add rax, qword ptr [rdx - {SEAL}]
        add rax, rdx
        jne @{name}.none
        lea rax, [rsp + 32]
        sub rax, qword ptr [rsp + 24]
    """


def reserved() -> str:
    """The part of `mark` that most calls need. Gives in r11 how far below its caller's rsp the floor lies, or zero.

    It takes no size.
    """
    return f"""
    .align 64
    .routine reserved
        .clobbers r10, r11
        {index("r11d", "esp")}
        lea r10, [rip + @hints]
        mov r10, qword ptr [r10 + r11*8]
        mov r11, r10
        sub r11, rsp
        cmp r11, {REACH}
        jae @reserved.none
        lea r11, [rsp + 8]
        sub r11, qword ptr [r10 - {FLOOR}]
        add r10, qword ptr [r10 - {SEAL}]
        lea r10, [rsp + r10 + 8]
        cmp r10, r11
        jne @reserved.none
        ret
    reserved.none:
        xor r11d, r11d
        ret
    """


def mark(settings: Settings) -> str:
    """Clears the carry flag if an enclosing call will wipe that much, and sets it if none is found."""
    push, pop = saving("rax", "rdx")
    may_lack_hints = f"cmp qword ptr [rdx - {SHARED}], 0\nje @mark.hinted" if settings.distrusts_hints else ""
    return f"""
    .align 64
    .routine mark
        .clobbers nothing
        {push}
        {_find_frame("mark")}
        cmp rax, qword ptr [rdx - {FLOOR}]
        jb @mark.lower
    mark.done:
        {pop}
        ret 8
        .cfa rsp, 24
    mark.none:
        stc
        jmp @mark.done
    mark.lower:
        cmp qword ptr [rdx - {CANARY}], {CANARY_VALUE}
        jne @mark.none
        cmp rsp, qword ptr [rdx - {FLOOR}]
        jb @mark.none                   ; code outside the file went past its allowance, and called back
        push rcx
        .cfa rsp, 32
        push rsi
        .cfa rsp, 40
        lea rcx, [rdx - {REACH - tripwire.SPAN}]
        cmp rax, rcx
        jb @mark.lowered
        mov rcx, rax
        {_move_tripwire() if settings.uses_tripwire else ""}
    mark.store:
        mov rcx, qword ptr [rdx - {FLOOR}]
        lea rsi, [rax + rdx]
        neg rsi
        mov qword ptr [rdx - {FLOOR}], rax
        mov qword ptr [rdx - {SEAL}], rsi
        {may_lack_hints}
        or rcx, {GRANULE - 1}
    mark.granule:
        sub rcx, {GRANULE}
        cmp rcx, qword ptr [rdx - {FLOOR}]
        jb @mark.hinted
        {index("eax", "ecx")}
        lea rsi, [rip + @hints]
        lea rsi, [rsi + rax*8]
        mov rax, qword ptr [rsi]
        mov qword ptr [rsi], rdx
        cmp rax, qword ptr [rdx - {PREVIOUS}]
        jne @mark.granule
        mov qword ptr [rdx - {SHARED}], rcx
        jmp @mark.granule
    mark.hinted:
        clc
    mark.lowered:
        pop rsi
        .cfa rsp, 32
        pop rcx
        .cfa rsp, 24
        jmp @mark.done
    """


def _move_tripwire() -> str:
    """Moves the tripwire from the frame's floor to that in rcx or a little below, and gives the new floor in rax."""
    return f"""
        cmp byte ptr [rip + @tripwire_enabled], 1
        jne @mark.store
        mov rax, qword ptr [rdx - {FLOOR}]
    mark.stride:                        ; far below, only the pages need touching, for the sake of a guard page
        lea rsi, [rax - {2 * tripwire.SPAN}]
        cmp rcx, rsi
        jae @mark.step
        sub rax, {tripwire.SPAN}
        mov qword ptr [rax - {tripwire.OFFSETS[-1]}], 0
        jmp @mark.stride
    mark.step:                          ; in steps, so that the words that stay below the floor stay where they are
        sub rax, {tripwire.SPACING}
        mov qword ptr [rax - {tripwire.OFFSETS[-1]}], {tripwire.PAINT}
        cmp rcx, rax
        jb @mark.step
    """


def sweep(settings: Settings) -> str:
    """`covered` is `mark` without the lowering. `sweep` wipes unless covered, and `sweep_now` in any case."""
    push, pop = saving("rax", "rdx")
    return f"""
    .align 64
    .routine covered
        .clobbers nothing
        {push}
        {_find_frame("covered")}
        cmp rax, qword ptr [rdx - {FLOOR}]
    covered.done:
        {pop}
        ret 8
        .cfa rsp, 24
    covered.none:
        stc
        jmp @covered.done

    .routine sweep
        .clobbers nothing
        {"jmp @sweep_now" if settings.distrusts_hints else ""}
        push qword ptr [rsp + 8]
        .cfa rsp, 16
        sub qword ptr [rsp], 16
        call @covered
        .cfa rsp, 8
        jb @sweep_now
        ret 8

    .routine sweep_now
        .clobbers nothing
        push rax
        .cfa rsp, 16
        lea rax, [rsp + 24]
        sub rax, qword ptr [rsp + 16]
        call @erase_with_margin
        pop rax
        .cfa rsp, 8
        ret 8

    {_erase(settings)}
    """


def _erase(settings: Settings) -> str:
    """Zeroes the stack from rsp down to rax.

    The registers may still hold secrets, so rsp stays where it is: a signal then lands where the enclosing call looks
    for one, and not below all that is wiped. Only Valgrind needs rsp lowered.
    """
    stores = "\n".join(f"mov qword ptr [rcx + {8 * word}], 0" for word in reversed(range(_WORDS_A_ROUND)))
    return f"""
    .routine erase_with_margin
        .clobbers rax
        .falls_into erase
        xchg r11, rax
        call @below_signals
        xchg r11, rax

    .routine erase
        .clobbers nothing
        {"" if "stack" in settings.clear else "ret"}
        push rbp
        .cfa rsp, 16
        .saved rbp, -16
        push rcx
        .cfa rsp, 24
        mov rbp, rsp
        .cfa rbp, 24
        mov rcx, rsp
        cmp byte ptr [rip + @tripwire_enabled], 1
        je @erase.round
        lea rsp, [rax - {8 * _WORDS_A_ROUND}]
    erase.round:
        sub rcx, {8 * _WORDS_A_ROUND}   ; from high to low, so that a guard page is met
        {stores}
        cmp rcx, rax
        ja @erase.round
        mov rsp, rbp
        pop rcx
        .cfa rsp, 16
        pop rbp
        .cfa rsp, 8
        .same rbp
        ret
    """


def raise_words(name: str, count: int) -> str:
    """Moves the `count` words at rsp up by rdx bytes, and rsp with them."""
    return f"""
        .scratch rax, rcx
        lea rcx, [rsp + {8 * count}]
    {name}.raise:
        sub rcx, 8
        mov rax, qword ptr [rcx]
        mov qword ptr [rcx + rdx], rax
        cmp rcx, rsp
        ja @{name}.raise
        .moves_stack
        add rsp, rdx
        .end_scratch
    """


def move_rsp(settings: Settings) -> str:
    """Called by a detour before a write to rsp, with the new rsp and then the reserve below it pushed.

    Lowering is a mark. Raising is the last chance to wipe what no enclosing call knows of: it moves the detour's own
    words to below the new rsp, wipes, and sets the carry flag to say that the instruction has been done.
    """
    old = f"rsp + {16 + DETOUR_BYTES}"  # after one push
    # A mark that found no frame has left no hint down here.
    if_covered = "" if settings.distrusts_hints else f"{with_size('covered', 0, 16)}\njae @move_rsp.done"
    return f"""
    .align 64
    .routine move_rsp
        .clobbers nothing
        push rax
        .cfa rsp, 16
        lea rax, [{old}]
        cmp rax, qword ptr [rsp + 24]
        jbe @move_rsp.raising
        mov rax, rsp
        sub rax, qword ptr [rsp + 24]
        add rax, qword ptr [rsp + 16]
        mov qword ptr [rsp + 24], rax
        {with_size("mark", "rax", 16)}
        jae @move_rsp.done
        {with_size("forget", "qword ptr [rsp + 24]", 16)}
        clc
    move_rsp.done:
        pop rax
        .cfa rsp, 8
        ret 16
        .cfa rsp, 16
    move_rsp.raising:
        {if_covered}
        lea rax, [{old}]
        sub qword ptr [rsp + 24], rax   ; now the distance to move
        sub rax, qword ptr [rsp + 16]
        mov qword ptr [rsp + 16], rax   ; and the lowest address to wipe
        .outermost
        push rcx
        push rdx
        mov rdx, qword ptr [rsp + 40]
        {raise_words("move_rsp", 8)}
        pop rdx
        pop rcx
        mov rax, qword ptr [rsp + 16]
        call @erase_with_margin
        stc
        jmp @move_rsp.done
    """
