"""Marks, which tell the enclosing call how deep the library goes, and sweeps, which wipe where no call is believed.

A routine takes a size that is pushed before the call, and counted from where rsp was before that push.
"""

from zeroize_patches.specs import Settings
from zeroize_patches.x86_64.abi import RED_ZONE
from zeroize_patches.x86_64.directives import scratch
from zeroize_patches.x86_64.memory import IS_FULL_AT
from zeroize_patches.x86_64.system import saving

from . import callers, tripwire
from .frames import FLOOR
from .hints import FURTHEST, index, table

_WORDS_A_ROUND = 8
# What a detour has put on the stack when it calls `move_rsp`: the red zone, the flags, one register and two arguments.
DETOUR_BYTES = RED_ZONE + 32
_SAVED = ("rax", "rcx", "rdx", "rsi", "r11")
_DEPTH = 8 + 8 * len(_SAVED)  # from rsp to the pushed size, once those are saved
# That, and what `move_rsp` and the routines that it calls put below it.
LEAST_BELOW_RSP = DETOUR_BYTES + 96
# A hint further below than this may be one that nobody owns, so `mark` must look at it.
_QUICK_REACH = 1 << 24


def with_size(routine: str, size: int | str, depth: int = 8) -> str:
    """Calls one of these routines, from `depth` bytes below the caller's rsp."""
    return f"push {size}\n.cfa rsp, {depth + 8}\ncall @{routine}\n.cfa rsp, {depth}"


def _compare_floor(pushed: int) -> str:
    """Clears the carry flag if the hint in r10 is a floor for the size in r11."""
    return f"lea r10, [r10 + r11 - {pushed + 1}]\nsub r10, rsp\ncmp r10, {-_QUICK_REACH}"


def look_at_floor(size: int, settings: Settings) -> str:
    """The start of `mark_quickly`, without its call and return. If it sets the carry flag, `mark_slowly` is next."""
    hint = f"{index('r11d', 'esp')}\n{table('r10', settings)}\nmov r10, qword ptr [r10 + r11*8]"
    return scratch("r10, r11", f"{hint}\nmov r11d, {size}\n{_compare_floor(pushed=0)}")


def sweeping(name: str, reserve: int, is_marked: bool) -> str:
    """At a frameless function's exit. What a mark has covered needs no sweep."""
    unless_owed = f"cmp byte ptr [rip + @must_sweep], 0\nje @{name}.swept" if is_marked else ""
    return f"{unless_owed}\n{with_size('sweep', reserve)}\n{name}.swept:"


def mark(settings: Settings) -> str:
    """Each clears the carry flag if the running call will wipe that much, and sets it if the caller must see to that.

    `mark_quickly` takes the size in r11, and needs r10. `mark_if_inside` first tests the caller of the trampoline
    that calls it, and for one that is outside it sets the carry flag and clears r11.
    """
    caller = "qword ptr [rsp + 8]"
    return f"""
    .routine mark_if_member
        {callers.if_member("r10", caller, "mark_quickly", settings)}
        xor r11d, r11d
        stc
        ret

    .align 64
    .routine mark_if_inside
        .clobbers r10, r11
        .falls_into mark_quickly
        {callers.in_this_file("r10", caller)}
        jae @mark_if_member

    .routine mark_quickly
        .clobbers r10
        push rax
        .cfa rsp, 16
        {index("eax", "esp")}
        {table("r10", settings)}
        mov r10, qword ptr [r10 + rax*8]
        pop rax
        .cfa rsp, 8
        {_compare_floor(pushed=8)}
        jb @mark_slowly
        ret

    {_mark("mark_slowly", "qword ptr [rsp]", 0, settings)}
    {_mark("mark", f"qword ptr [rsp + {_DEPTH}]", 8, settings)}
    {_find_floor(settings)}
    {_lower_floor(settings)}
    """


def _mark(name: str, size: str, pushed: int, settings: Settings) -> str:
    """A trail will do if a call is counted here, unless that call has no frame in which to keep its time.

    A function has restored rbp before a tail jump. So if a tracked frame called it, that frame is known without a hint,
    and a loop of such jumps makes no further frames.
    """
    push, pop = saving(*_SAVED)
    top, leave = f"[rsp + {_DEPTH + pushed}]", f"ret {pushed or ''}"
    wanted = f"lea r11, {top}\nsub r11, {size}"
    lay_trail = f"{pop}\n" + ("jmp @lay_trail" if pushed else f"{with_size('lay_trail', 'r11')}\nret")
    by_trail = f"""
        {table("rdx", settings)}
        cmp dword ptr [rdx - {-IS_FULL_AT}], 0
        jne @{name}.framed
        lea rax, [rsp + {_DEPTH - 8}]
        {index("eax", "eax")}
        mov rax, qword ptr [rdx + rax*8]
        mov ecx, eax
        shr rax, 48
        or rax, rcx
        je @{name}.framed
        mov rcx, qword ptr {top}
        call @is_in_frameless
        jb @{name}.framed
        {lay_trail}
        .cfa rsp, {_DEPTH}
    """
    return f"""
    .routine {name}
        .clobbers nothing
        {_return_if_covered(name, 16, pushed, settings) if pushed else ""}
        {push}
        {wanted}
        call @find_floor
        jb @{name}.unbelieved
        call @lower_floor
        jb @{name}.unbelieved
    {name}.done:
        {pop}
        {leave}
        .cfa rsp, {_DEPTH}
    {name}.unbelieved:
        {"" if settings.distrusts_hints else by_trail}
    {name}.framed:
        lea rax, [rip + @tracked_frames]
        cmp qword ptr {top}, rax
        jb @{name}.done
        lea rax, [rip + @frameless_code]
        cmp rax, qword ptr {top}
        jb @{name}.done
        {wanted}
        cmp r11, qword ptr [rbp - {FLOOR}]
        jae @{name}.done
        mov qword ptr [rbp - {FLOOR}], r11
        {pop}
        {with_size("lay_trail", "qword ptr [rsp + 8]" if pushed else "r11")}
        clc
        {leave}
    """


def _find_floor(settings: Settings) -> str:
    """Gives the table in rdx and the believed call's floor in rcx, or sets the carry flag. It follows _SAVED.

    If that floor is above r11, it is the call's present one, and esi is its granule.
    """
    return f"""
    .routine find_floor
        .clobbers rax, rcx, rdx, rsi
        {table("rdx", settings)}
        lea rcx, [rsp + {_DEPTH}]
        {index("esi", "ecx")}
        call @settle
        mov rax, qword ptr [rdx + rsi*8]
        test eax, eax
        je @find_floor.none
        sub rcx, rax                    ; this fails too if there is a guest, or the granule is crossed
        cmp rcx, {FURTHEST}
        jae @find_floor.none
        mov rcx, rax
        cmp r11, rcx
        jae @find_floor.done
    find_floor.granule:
        {index("eax", "ecx")}
        cmp eax, esi
        je @find_floor.last
        sub esi, 1
        jbe @find_floor.none
        mov eax, ecx
        sub rcx, rax
        mov eax, dword ptr [rdx + rsi*8]
        add rcx, rax
        test eax, eax
        jne @find_floor.granule
    find_floor.none:
        stc
        ret
    find_floor.last:
        lea rax, [rsp + {_DEPTH}]
        {index("eax", "eax")}
        mov dword ptr [rdx + rax*8], ecx ; so that the next mark here need not look further
        clc
    find_floor.done:
        ret
    """


def _lower_floor(settings: Settings) -> str:
    """From what `find_floor` gave to r11 or a little below. It sets the carry flag if it cannot."""
    return f"""
    .routine lower_floor
        .clobbers rax, rcx, rsi, r11
        cmp r11, rcx
        jae @lower_floor.done
        lea rax, [r11 + {FURTHEST}]
        cmp rax, rcx
        jl @lower_floor.refused
        {_move_tripwire(settings) if settings.uses_tripwire else ""}
        jmp @extend
    lower_floor.refused:
        stc
    lower_floor.done:
        ret
    """


def _step_without_tripwire() -> str:
    return f"""
        {tripwire.unless_run_wipes("rax", "lower_floor.wired")}
        sub r11, {tripwire.SPACING // 2}
        jmp @extend
    lower_floor.wired:
    """


def _move_tripwire(settings: Settings) -> str:
    """Moves the tripwire from the floor in rcx to that in r11 or a little below, and gives the new floor in r11."""
    return f"""
        cmp byte ptr [rip + @tripwire_enabled], 1
        jne @extend
        {_step_without_tripwire() if settings.may_rely_on_run else ""}
        lea rax, [rcx - {2 * tripwire.SPAN}]
        cmp r11, rax
        jae @lower_floor.near
    lower_floor.stride:                 ; far below, only the pages need touching, for the sake of a guard page
        mov qword ptr [rax + {tripwire.SPAN - tripwire.OFFSETS[-1]}], 0
        sub rax, {tripwire.SPAN}
        cmp r11, rax
        jb @lower_floor.stride
    lower_floor.near:
        add rax, {2 * tripwire.SPAN}
    lower_floor.step:                   ; in steps, so that the words that stay below the floor stay where they are
        sub rax, {tripwire.SPACING}
        mov qword ptr [rax - {tripwire.OFFSETS[-1]}], {tripwire.PAINT}
        cmp r11, rax
        jb @lower_floor.step
        mov r11, rax
    """


def _return_if_covered(name: str, highest: int, pushed: int, settings: Settings) -> str:
    """The usual case, with few registers to save. The first pushed word is a size, and any second one a new rsp.

    It returns with the carry flag clear if the running call will wipe that much below it, and below rsp + `highest`.
    """
    push, pop = saving("rax", "rcx")
    below_new_rsp = f"cmp qword ptr [rsp + 32], rcx\njb @{name}.unsure"
    return f"""
        {push}
        lea eax, [rsp + 24]
        {index("eax", "eax")}
        {table("rcx", settings)}
        mov rcx, qword ptr [rcx + rax*8]
        test ecx, ecx
        je @{name}.unsure
        add rcx, qword ptr [rsp + 24]
        lea rax, [rsp + {16 + highest}]
        sub rax, rcx
        cmp rax, {_QUICK_REACH}
        jae @{name}.unsure
        {below_new_rsp if pushed > 8 else "clc"}
        {pop}
        ret {pushed}
        .cfa rsp, 24
    {name}.unsure:
        {pop}
    """


def sweep(settings: Settings) -> str:
    """`sweep` wipes unless the running call will, and `sweep_now` in any case."""
    push, pop = saving(*_SAVED)
    return f"""
    .routine owe_sweep                  ; for a mark that has reached no floor, and can make no frame
        .clobbers nothing
        cmp byte ptr [rip + @must_sweep], 0 ; other threads keep reading this cache line
        jne @lay_trail
        mov byte ptr [rip + @must_sweep], 1
        jmp @lay_trail

    .routine sweep
        .clobbers nothing
        {_return_if_covered("sweep", 16, 8, settings)}
        {push}
        lea r11, [rsp + {_DEPTH + 8}]
        sub r11, qword ptr [rsp + {_DEPTH}]
        call @find_floor
        jb @sweep.judged
        cmp r11, rcx
    sweep.judged:
        {pop}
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


def _past_margin_under_run() -> str:
    push, pop = saving("rcx")
    test = tripwire.unless_run_wipes("rcx", "erase_with_margin.needed")
    return f"{push}\n{test}\n{pop}\njmp @erase\n.cfa rsp, 16\nerase_with_margin.needed:\n{pop}"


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
        {_past_margin_under_run() if settings.may_rely_on_run else ""}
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
    words to below the new rsp, wipes, and sets the carry flag to say that the instruction has been done. Until
    `must_sweep` is set, each lowering has reached a floor, and so a release need not come here.
    """
    push, pop = saving(*_SAVED)
    reserve, new = f"qword ptr [rsp + {_DEPTH}]", f"qword ptr [rsp + {_DEPTH + 8}]"
    old = f"[rsp + {_DEPTH + DETOUR_BYTES}]"
    return f"""
    .align 64
    .routine move_rsp
        .clobbers nothing
        {_return_if_covered("move_rsp", 8 + DETOUR_BYTES, 16, settings)}
        {push}
        lea r11, {old}
        cmp r11, {new}
        jbe @move_rsp.raising
        mov r11, {new}
        sub r11, {reserve}
        call @find_floor
        jb @move_rsp.unbelieved
        call @lower_floor
        jb @move_rsp.unbelieved
    move_rsp.done:
        {pop}
        ret 16
        .cfa rsp, {_DEPTH}
    move_rsp.unbelieved:
        lea rax, [rsp + {_DEPTH - 8}]
        sub rax, r11
        mov {reserve}, rax
        {pop}
        {with_size("owe_sweep", "qword ptr [rsp + 8]")}
        clc
        ret 16
        .cfa rsp, {_DEPTH}
    move_rsp.raising:
        sub {new}, r11                  ; now the distance to move
        sub r11, {reserve}
        call @find_floor
        jb @move_rsp.wipe
        cmp r11, rcx
        jae @move_rsp.done
    move_rsp.wipe:
        .outermost
        mov rdx, {new}
        {raise_words("move_rsp", len(_SAVED) + 5)}
        mov rax, r11
        call @erase_with_margin
        stc
        jmp @move_rsp.done
    """
