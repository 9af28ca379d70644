"""The tracked frame, which counts its call among the hints and knows how deep that call may have gone.

    rbp + 8    return address
    rbp        the caller's rbp
    rbp - 8    FLOOR      the call will wipe down to here, or to the floor in its hints if that is lower
    rbp - 16   STAMP      the trail's clock at the start. A guest sets the top bit too.
    rbp - 24   SUSPENDS   rbp inverted, once a coroutine of the call may live below; else whatever was there
    rbp - 48   FORWARDS   for a forwarding frame, one more than the bytes of arguments that it copied; else zero

Only code that runs in the frame's own call writes to it.
"""

from zeroize_patches.specs import Settings
from zeroize_patches.x86_64.memory import CLOCK_AT, IS_FULL_AT, START_BITS, STARTS_AT
from zeroize_patches.x86_64.system import saving

from .hints import GRANULE, count, index, table

FRAME = ".cfa rbp, 16\n.saved rbp, -16"
FLOOR, STAMP, SUSPENDS, FORWARDS = 8, 16, 24, 48
SIZE = 48  # with the return address and rbp, a multiple of what an argument may need for its alignment
GUEST_BIT, _NEVER_BIT = 63, 62  # with the second, no trail is newer than the call
_SPREAD = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio


def _lay_trail(depth: int) -> str:
    return f"push 0\n.cfa rsp, {depth + 8}\ncall @lay_frame_trail\n.cfa rsp, {depth}"


def claim(settings: Settings) -> str:
    """Fills the frame on rbp for the floor in r11, counts its call, and arms the tripwire.

    Where each mark makes an inner frame, those leave the trail to the entry point. Or else each level of a recursion
    would wipe all the levels below it again.
    """
    push, pop = saving("rax", "rdx", "rsi")
    usual = f"""
        mov rax, rbp
        xor rax, r11
        cmp rax, {GRANULE}
        jae @claim.rare
        mov rax, rbp
        shr rax, 32
        shl rax, 32                     ; what the last call on this stack left
        lock cmpxchg qword ptr [rdx + rsi*8], r11
        jne @claim.rare
    """
    as_owner = f"""
        call @settle
        mov rcx, rbp
        and rcx, {-GRANULE}
        cmp rcx, r11
        cmovb rcx, r11
        call @take
        jb @count_call.guest
        call @extend
        jae @count_call.counted
        {_lay_trail(16)}
        jmp @count_call.counted
    count_call.guest:
    """
    return f"""
    .routine claim_inner
        .clobbers nothing
        call @claim
        push rdx
        .cfa rsp, 16
        {table("rdx", settings)}
        cmp dword ptr [rdx - {-IS_FULL_AT}], 0
        pop rdx
        .cfa rsp, 8
        {"" if settings.distrusts_hints else "je @claim_inner.done"}
        bts qword ptr [rbp - {STAMP}], {_NEVER_BIT}
    claim_inner.done:
        ret

    .routine count_call                 ; with the table in rdx and the granule of rbp in esi
        .clobbers rax, rsi
        push rcx
        .cfa rsp, 16
        {"" if settings.distrusts_hints else as_owner}
        {count("add", "rdx + rsi*8", "count_call.added")}
        {_lay_trail(16)}
        mov rax, qword ptr [rdx - {-CLOCK_AT}] ; again, so that it does not follow its own trail
        bts rax, {GUEST_BIT}
        mov qword ptr [rbp - {STAMP}], rax
    count_call.counted:
        pop rcx
        .cfa rsp, 8
        ret

    .routine claim.rare
        .cfa rsp, 32
        call @count_call
        jmp @claim.done

    .align 64
    .routine claim
        .clobbers nothing
        .falls_into arm
        {push}
        mov qword ptr [rbp - {FLOOR}], r11
        mov qword ptr [rbp - {FORWARDS}], 0
        {table("rdx", settings)}
        mov rax, qword ptr [rdx - {-CLOCK_AT}]
        mov qword ptr [rbp - {STAMP}], rax
        {index("esi", "ebp")}
        {"jmp @claim.rare" if settings.distrusts_hints else usual}
    claim.done:
        {pop}
    """


def quick_release(name: str, settings: Settings) -> tuple[str, str]:
    """`release` for an owner of one granule while no trail was laid. The second part is to be placed out of line."""
    usual = f"""
        .scratch rcx, r8, r9, r10
        {table("r8", settings)}
        mov rcx, qword ptr [rbp - {STAMP}]
        cmp rcx, qword ptr [r8 - {-CLOCK_AT}]
        jne @{name}.rare
        {index("r9d", "ebp")}
        mov rcx, rbp
        sub ecx, dword ptr [r8 + r9*8]
        mov r10d, ebp
        and r10d, {GRANULE - 1}
        cmp ecx, r10d
        ja @{name}.rare
        mov dword ptr [r8 + r9*8], 0
        .end_scratch
    {name}.released:
    """
    return usual, f"{name}.rare:\ncall @release\njmp @{name}.released"


def release(settings: Settings) -> str:
    """Counts the call of the frame on rbp out. Gives the floor in r11, and the length to wipe in rcx."""
    return f"""
    .routine release
        .clobbers rcx, r8, r9, r10, r11
        mov r11, qword ptr [rbp - {FLOOR}]
        {table("r8", settings)}
        {index("r9d", "ebp")}
        cmp qword ptr [rbp - {STAMP}], 0
        jl @release.guest
        mov r10, rbp
    release.granule:
        mov ecx, r10d
        sub ecx, dword ptr [r8 + r9*8]  ; how far below r10 the floor lies
        cmp ecx, r10d
        je @release.counted             ; no owner: the call has returned before, as a continuation may
        test ecx, ecx
        js @release.counted
        mov dword ptr [r8 + r9*8], 0
        neg rcx
        add rcx, r10
        cmp rcx, r11
        cmovb r11, rcx
        and r10, {-GRANULE}
        cmp r10, rcx
        jbe @release.counted
        sub r10, 1
        {index("r9d", "r10d")}
        jmp @release.granule
    release.guest:
        {count("sub", "r8 + r9*8", "release.counted")}
        mov r10, qword ptr [rbp - {STAMP}]
        btr r10, {GUEST_BIT}
        call @follow_trail
        mov rcx, rbp
        sub rcx, r11
        ret
    """


def without_frame(settings: Settings) -> str:
    """A frameless entry point is a guest from `count_in` to `count_out`. Each takes its reserve, pushed.

    Its marks make inner frames, which follow the trail. For a longjmp past those, it keeps the time of its own start in
    a table, added to a hash of its rsp. Another call's word there shows no recent time.
    """
    names = ("rax", "rcx", "r8", "r9", "r10", "r11")
    push, pop = saving(*names)
    size, depth = f"qword ptr [rsp + {8 + 8 * len(names)}]", 8 + 8 * len(names)
    find = f"movabs rcx, {_SPREAD}\nimul rcx, r11\nmov r9, rcx\nshr r9, {64 - START_BITS}"
    stamp = f"qword ptr [r8 + r9*8 + {STARTS_AT}]"
    start, granule = f"{push}\nlea r11, [rsp + {depth + 8}]", f"{table('r8', settings)}\n{index('r9d', 'r11d')}"
    return f"""
    .routine count_in
        .clobbers nothing
        {start}
        {granule}
        {count("add", "r8 + r9*8", "count_in.counted")}
        push rbp
        .cfa rsp, {depth + 8}
        .saved rbp, {-depth - 8}
        mov rbp, r11
        sub r11, qword ptr [rsp + {depth + 8}]
        {_lay_trail(depth + 8)}
        mov r11, rbp
        pop rbp
        .cfa rsp, {depth}
        .same rbp
        {find}
        add rcx, qword ptr [r8 - {-CLOCK_AT}]
        mov {stamp}, rcx
        {pop}
        ret 8

    .routine release_frameless          ; the call whose return address is at r11. It gives rax or a lower floor there.
        .clobbers rcx, r8, r9, r10, r11
        {granule}
        {count("sub", "r8 + r9*8", "release_frameless.counted")}
        {find}
        mov r10, {stamp}
        sub r10, rcx
        mov r11, rax
        jmp @follow_trail

    .routine count_out
        .clobbers nothing
        {start}
        mov rax, r11
        sub rax, {size}
        call @release_frameless
        cmp rax, r11
        je @count_out.done
        mov rax, r11
        call @erase_with_margin
    count_out.done:
        {pop}
        ret 8
    """
