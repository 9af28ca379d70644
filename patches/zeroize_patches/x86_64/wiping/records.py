"""The run-time record of how deep a call has gone.

Records hang in buckets chosen by the thread pointer, which needs no TLS: nothing to allocate inside a signal handler,
and nothing that musl's dlopen refuses. A record belongs to whatever stack its range holds, not to a thread.
"""

from zeroize_patches.specs import Settings
from zeroize_patches.x86_64.abi import PAGE
from zeroize_patches.x86_64.memory import (
    BUCKET_BITS,
    CELL,
    CLAIMED,
    HEAD,
    LOW,
    NEXT,
    NEXT_OF_ALL,
    OTHERS,
    POOL_BYTES,
    RECORD,
    RETIRED_SLOTS,
    RETURN_ADDRESS,
    SAVED_RBX,
    SLOT,
    TOP,
)
from zeroize_patches.x86_64.system import die, map_zeros, saving

from . import tripwire

# While the callee runs on the caller's own frame, rbx leads to what the stack would have held. The frame address is
# shifted because libgcc tells frames apart by it, and this frame is empty.
IN_RECORD = f".cfa rsp, 8\n.shifted\n.at rip, rbx, {RETURN_ADDRESS}\n.at rbx, rbx, {SAVED_RBX}"
_GOLDEN_RATIO = -0x61C88647
THREAD_HASH = f"mov rax, qword ptr fs:[0]\nimul eax, eax, {_GOLDEN_RATIO}\nshr eax, {32 - BUCKET_BITS}"
_BUCKET = f"{THREAD_HASH}\nshl eax, {CELL.bit_length() - 1}\nlea rdx, [rip + @buckets]\nadd rdx, rax"


def enter() -> str:
    """Called with the reserve in r11. Moves the caller's return address and rbx to a slot, and points rbx at that."""
    push, pop = saving("rax", "rcx", "rdx", "rsi")
    return f"""
    .align 16
    .routine enter
        {push}
        lea rsi, [rsp + 48]             ; the caller's rsp
        neg r11
        add r11, rsi
        {_BUCKET}
    enter.look:
        mov rax, qword ptr [rdx + {TOP}]
        test rax, rax
        jne @enter.in_use
    enter.claim:
        mov ecx, {CLAIMED}
        lock cmpxchg qword ptr [rdx + {TOP}], rcx
        jne @enter.look
        test rax, rax
        jne @enter.retire
        mov rax, qword ptr [rdx + {HEAD}]
        test rax, rax
        jne @enter.count
    enter.counted:
        mov rax, qword ptr [rdx + {SLOT}]
        test rax, rax
        je @enter.first_use
    enter.fill:
        mov rcx, qword ptr [rsi - 8]
        mov qword ptr [rax + {RETURN_ADDRESS}], rcx
        mov qword ptr [rax + {SAVED_RBX}], rbx
        mov qword ptr [rax + {TOP}], rsi
        mov qword ptr [rdx + {LOW}], r11
        mov qword ptr [rdx + {TOP}], rsi ; last: from here on a mark may find it
        mov rbx, rax
        .at rbx, rbx, {SAVED_RBX}
        {pop}
        ret
        .cfa rsp, 40
        .same rbx

    enter.count:
        lock inc qword ptr [rax + {OTHERS}]
        jmp @enter.counted
    enter.in_use:                       ; a call whose frame we are about to overwrite was left by longjmp
        cmp rax, rsi
        ja @enter.next
        cmp rax, r11
        jae @enter.claim
    enter.next:
        mov rcx, qword ptr [rdx + {NEXT}]
        test rcx, rcx
        je @enter.append
        mov rdx, rcx
        jmp @enter.look
    enter.append:
        call @allocate
        mov rcx, qword ptr [rdx + {HEAD}]
        test rcx, rcx
        cmove rcx, rdx
        mov qword ptr [rax + {HEAD}], rcx
        mov rcx, rax
    enter.link:
        xor eax, eax
        lock cmpxchg qword ptr [rdx + {NEXT}], rcx
        cmovne rdx, rax
        jne @enter.link
        mov rdx, rcx
        jmp @enter.look

    enter.retire:                       ; or its stack was copied away, as greenlet does: keep its way back for long
        mov rax, qword ptr [rdx + {SLOT}]
        mov rcx, qword ptr [rdx + {LOW}]
        mov qword ptr [rax + {LOW}], rcx
        mov qword ptr [rax + {RECORD}], rax
        mov ecx, 1
        lock xadd dword ptr [rip + @retired_count], ecx
        and ecx, {RETIRED_SLOTS - 1}
        push rdx
        .cfa rsp, 48
        lea rdx, [rip + @retired]
        xchg qword ptr [rdx + rcx*8], rax
        pop rdx
        .cfa rsp, 40
        test rax, rax
        je @enter.new_slot
        jmp @enter.pair
    enter.first_use:
        mov rax, qword ptr [rip + @all_records]
        mov qword ptr [rdx + {NEXT_OF_ALL}], rax
        lock cmpxchg qword ptr [rip + @all_records], rdx
        jne @enter.first_use
    enter.new_slot:
        call @allocate
    enter.pair:
        mov qword ptr [rdx + {SLOT}], rax
        mov qword ptr [rax + {RECORD}], rdx
        jmp @enter.fill
    """


def leave(name: str) -> str:
    """Ends the record, and builds the frame that a trampoline without one has. Leaves the length to wipe in rcx."""
    return f"""
    .align 16
    .routine {name}
        {IN_RECORD}
        cmp rsp, qword ptr [rbx + {TOP}]
        jne @slot_reused
        push qword ptr [rbx + {RETURN_ADDRESS}]
        .cfa rsp, 16
        push rbp
        .cfa rsp, 24
        mov rbp, rsp
        .saved rbp, -24
        mov r8, qword ptr [rbx + {RECORD}]
        mov rbx, qword ptr [rbx + {SAVED_RBX}]
        .same rbx
        .saved rip, -16
        mov rcx, rbp
        sub rcx, qword ptr [r8 + {LOW}]
        mov qword ptr [r8 + {TOP}], 0   ; last: another thread may take it now
        mov r8, qword ptr [r8 + {HEAD}]
        test r8, r8
        je @{name}.first
        lock dec qword ptr [r8 + {OTHERS}]
    {name}.first:
    """


def allocate() -> str:
    """A zeroed cell in rax. Preserves every other register."""
    push, pop = saving("rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11")
    return f"""
    .routine allocate
        mov eax, {CELL}
        lock xadd qword ptr [rip + @pool_used], rax
        cmp rax, {POOL_BYTES}
        jae @allocate.map
        push rcx
        .cfa rsp, 16
        lea rcx, [rip + @pool]
        add rax, rcx
        pop rcx
        .cfa rsp, 8
        ret
    allocate.map:
        {push}
        {map_zeros(PAGE)}
        {pop}
        ret
    {die("out_of_memory", "out of memory")}
    {die("slot_reused", "a call returned long after another call had taken over its stack")}
    """


def mark(settings: Settings) -> str:
    """`push N; call mark` reserves N bytes below where rsp was before the push. Preserves every register."""
    push, pop = saving("rax", "rcx", "rdx")
    wire = f"""
        cmp byte ptr [rip + @wired], 1
        jne @lower.store
    lower.stride:                       ; a long way down only the pages need touching, for the sake of a guard page
        lea rsi, [rax - {2 * tripwire.SPAN}]
        cmp rcx, rsi
        mov esi, 1
        jae @lower.step
        sub rax, {tripwire.SPAN}
        mov qword ptr [rax - {tripwire.OFFSETS[-1]}], rsi
        jmp @lower.stride
    lower.step:                         ; in steps, so that the words that stay below the mark stay where they are
        sub rax, {tripwire.SPACING}
        mov qword ptr [rax - {tripwire.OFFSETS[-1]}], {tripwire.PAINT}
        cmp rcx, rax
        jb @lower.step
        mov qword ptr [rdx + {LOW}], rax
        ret
    """
    return f"""
    .align 16
    .routine mark
        {push}
        lea rcx, [rsp + 40]
        sub rcx, qword ptr [rsp + 32]
        {_BUCKET}
        cmp rsp, qword ptr [rdx + {TOP}]
        jae @mark.search
        cmp rcx, qword ptr [rdx + {LOW}]
        jb @mark.search
        cmp qword ptr [rdx + {OTHERS}], 0
        jne @mark.search
        {pop}
        ret 8
        .cfa rsp, 32
    mark.search:
        push rsi
        .cfa rsp, 40
        xor esi, esi
    mark.mine:                          ; every record that holds rsp: the inner ones may have been left by longjmp
        call @lower
        mov rdx, qword ptr [rdx + {NEXT}]
        test rdx, rdx
        jne @mark.mine
        test esi, esi
        jne @mark.done
        mov rdx, qword ptr [rip + @all_records]
    mark.anyones:                       ; a fibre that began the call on another thread
        test rdx, rdx
        je @mark.done
        call @lower
        mov rdx, qword ptr [rdx + {NEXT_OF_ALL}]
        jmp @mark.anyones
    mark.done:
        pop rsi
        .cfa rsp, 32
        {pop}
        ret 8

    .routine lower                      ; the record in rdx to the address in rcx; sets esi on a match
        cmp rsp, qword ptr [rdx + {TOP}]
        jae @lower.done
        mov rax, qword ptr [rdx + {LOW}]
        cmp rsp, rax
        jb @lower.done
        mov esi, 1
        cmp rcx, rax
        jae @lower.done
        {wire if settings.uses_tripwire else ""}
    lower.store:
        mov qword ptr [rdx + {LOW}], rcx
    lower.done:
        ret
    """
