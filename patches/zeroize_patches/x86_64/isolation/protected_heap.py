"""The heap under a domain's key.

    chunk | padding for alignment | capacity | distance and size class | the block ...

A free chunk is all zeros but for its first word, which leads to the next of its size class. Every change to the lists
takes effect by one store, so a child of `fork` finds them whole, and it finds the locks open.
"""

import errno

from zeroize_patches.x86_64.abi import PAGE
from zeroize_patches.x86_64.domains import (
    FIRST_CELL,
    FREE_LISTS,
    GRANULE,
    GUARD_PAGES,
    HAS_HEAP,
    HEAP,
    HEAP_LOCKS,
    KEY_BITS,
    LOW,
    PROTECTS_HEAP,
    UNUSED_HEAP,
    cell_of,
    domain,
    open_key,
    unless_within,
)
from zeroize_patches.x86_64.system import SCHED_YIELD, die, frame_rule, keeping, system_call

ARENA, LARGEST_CHUNK = 1 << 20, 128 << 10  # a larger one has a region of its own
_HEADER, _CAPACITY, _DISTANCE, _CLASS = 16, 16, 8, 4  # the last three lie that far below the block
_OWN_REGION = 255  # as a size class. Class 0 is never used, so its lock is that of the arena.
_TOO_LARGE = 1 << 46


def routines() -> str:
    return _tests() + _locking() + _allocate() + _free() + _reallocate()


def _tests() -> str:
    return f"""
    .align 16
    .routine is_protected               ; CF if the block at rdi is
        .clobbers rax, r11
        {domain("rax")}
        {cell_of("r11", "rdi", "rax")}
        mov rax, rdi
        {unless_within("rax", "r11", HEAP, "is_protected.no")}
        stc
        ret
    is_protected.no:
        clc
        ret

    .routine stays_protected            ; the same for a block to resize, which may be none
        .clobbers rax, r11
        .falls_into is_protecting
        test rdi, rdi
        jne @is_protected

    .routine is_protecting              ; CF in a call whose blocks are to be protected
        .clobbers r11
        call @find_own_stack
        je @is_protected.no
        cmp byte ptr [r11 + {PROTECTS_HEAP}], 0
        je @is_protected.no
        {domain("r11")}
        cmp dword ptr [r11 + {HAS_HEAP}], 1
        cmc
        ret
    """


def _locking() -> str:
    return f"""
    .routine lock_class                 ; the size class in rdx
        .clobbers rax, rcx, r11
        mov eax, 1
        xchg dword ptr [r15 + rdx*4 + {HEAP_LOCKS}], eax
        test eax, eax
        jne @lock_class.wait
        ret
    lock_class.wait:
        {system_call(SCHED_YIELD)}
        jmp @lock_class
    """


def _unlock(size_class: str) -> str:
    return f"mov dword ptr [r15 + {size_class}*4 + {HEAP_LOCKS}], 0"


def _allocate() -> str:
    enter, leave = keeping("rbx", "rbp", "r12", "r13", "r14", "r15")
    return f"""
    .routine allocate_protected         ; rdi bytes of zeros, aligned to rsi, a power of two; or 0. The key is open.
        .clobbers caller_saved
        {enter}
        {domain("r15")}
        mov r12d, {_HEADER}
        cmp rsi, r12
        cmova r12, rsi
        mov rax, rdi
        or rax, r12
        shr rax, {_TOO_LARGE.bit_length() - 1}
        jne @allocate_protected.failed
        cmp rdi, 1
        adc rdi, r12                    ; with the header and the padding, and never empty
        cmp rdi, {LARGEST_CHUNK}
        ja @allocate_protected.large
        dec edi                         ; four sizes to each doubling, and steps of 16 bytes at first
        mov eax, edi
        or eax, 64
        bsr ecx, eax
        sub ecx, 2
        shr edi, cl
        inc edi
        lea r14d, [rdi + rcx*4 - 16]    ; the class
        shl edi, cl
        mov r13d, edi                   ; and its size
        mov edx, r14d
        call @lock_class
        mov rbp, qword ptr [r15 + r14*8 + {FREE_LISTS}]
        test rbp, rbp
        je @allocate_protected.unused
        mov rax, qword ptr [rbp]
        mov qword ptr [r15 + r14*8 + {FREE_LISTS}], rax
        {_unlock("r14")}
        mov qword ptr [rbp], 0
    allocate_protected.chunk:           ; at rbp
        lea rax, [rbp + r12 + {_HEADER - 1}]
        neg r12
        and rax, r12
        mov rcx, rax
        sub rcx, rbp
        sub r13, rcx
        mov qword ptr [rax - {_CAPACITY}], r13
        mov dword ptr [rax - {_DISTANCE}], ecx
        mov dword ptr [rax - {_CLASS}], r14d
    allocate_protected.done:
        {leave}
        ret
        {frame_rule(enter)}
    allocate_protected.unused:
        {_unlock("r14")}
        xor edx, edx
        call @lock_class
        mov rbp, qword ptr [r15 + {UNUSED_HEAP}]
        test rbp, rbp
        je @allocate_protected.arena
        mov eax, ebp
        and eax, {GRANULE - 1}
        add eax, r13d
        cmp eax, {GUARD_PAGES + ARENA}
        jbe @allocate_protected.cut
    allocate_protected.arena:
        mov edi, {HEAP}
        mov esi, {ARENA}
        call @map_region
        xor ebp, ebp
        test rbx, rbx
        je @allocate_protected.unlock
        mov rbp, qword ptr [rbx + {LOW}]
    allocate_protected.cut:
        lea rax, [rbp + r13]
        mov qword ptr [r15 + {UNUSED_HEAP}], rax
    allocate_protected.unlock:
        mov dword ptr [r15 + {HEAP_LOCKS}], 0
        test rbp, rbp
        jne @allocate_protected.chunk
    allocate_protected.failed:
        xor eax, eax
        jmp @allocate_protected.done
    allocate_protected.large:
        lea r13, [rdi + {PAGE - 1}]
        and r13, {-PAGE}
        mov edi, {HEAP}
        mov rsi, r13
        call @map_region
        test rbx, rbx
        je @allocate_protected.failed
        mov rbp, qword ptr [rbx + {LOW}]
        mov r14d, {_OWN_REGION}
        jmp @allocate_protected.chunk
    """


def _with_key_open(name: str, body: str) -> str:
    """A routine that any code may call. `body` gets its first two arguments in rbx and rbp, and a live block."""
    enter, leave = keeping("rbx", "rbp", "r12", "r13", "r14", "r15")
    return f"""
    .routine {name}
        .clobbers caller_saved
        {enter}
        mov rbx, rdi
        mov rbp, rsi
        {domain("r15")}
        cmp dword ptr [r15 + {KEY_BITS}], 0
        je @{name}.open
        xor ecx, ecx
        rdpkru
        mov r14d, eax
        test dword ptr [r15 + {KEY_BITS}], eax
        je @{name}.open
        {open_key(f"dword ptr [r15 + {KEY_BITS}]")}
        jmp @{name}.opened
    {name}.open:
        xor r14d, r14d
    {name}.opened:
        cmp dword ptr [rbx - {_CLASS}], 0
        je @freed_twice
        {body}
    {name}.done:
        test r14d, r14d
        je @{name}.left
        xchg r14, rax
        xor ecx, ecx
        xor edx, edx
        wrpkru
        mov rax, r14
    {name}.left:
        {leave}
        ret
    """


def _free() -> str:
    body = f"""
        mov r12d, dword ptr [rbx - {_CLASS}]
        mov eax, dword ptr [rbx - {_DISTANCE}]
        mov r13, rbx
        sub r13, rax
        lea rdi, [rbx - {_HEADER}]
        mov rcx, qword ptr [rbx - {_CAPACITY}]
        add rcx, {_HEADER}
        call @zero_block
        cmp r12d, {_OWN_REGION}
        je @free_protected.large
        mov edx, r12d
        call @lock_class
        mov rax, qword ptr [r15 + r12*8 + {FREE_LISTS}]
        mov qword ptr [r13], rax
        mov qword ptr [r15 + r12*8 + {FREE_LISTS}], r13
        {_unlock("r12")}
        jmp @free_protected.done
    free_protected.large:
        {cell_of("rax", "rbx", "r15")}
        mov rbx, qword ptr [rax + {FIRST_CELL}]
        call @unmap_region
    """
    return (
        _with_key_open("free_protected", body)
        + _with_key_open("measure_protected", f"mov rax, qword ptr [rbx - {_CAPACITY}]")
        + die("freed_twice", "a block of the protected heap was freed twice")
        + die("cannot_protect", "a new mapping cannot be put under the protection key")
    )


def _reallocate() -> str:
    body = f"""
        xor r13d, r13d
        test rbp, rbp
        je @resize_protected.free
        mov r12, qword ptr [rbx - {_CAPACITY}]
        mov rdi, rbp
        cmp rbp, r12
        ja @resize_protected.grow
        mov rax, rbx
        lea rcx, [rbp + rbp + 64]
        cmp rcx, r12
        jae @resize_protected.done
        mov r12, rbp
        jmp @resize_protected.move
    resize_protected.grow:              ; the size classes grow by steps of their own
        cmp r12, {LARGEST_CHUNK}
        jb @resize_protected.move
        mov rax, r12
        shr rax, 1
        add rax, r12
        cmp rdi, rax
        cmovb rdi, rax
    resize_protected.move:
        xor esi, esi
        call @allocate_protected
        test rax, rax
        je @resize_protected.failed
        mov r13, rax
        mov rdi, rax
        mov rsi, rbx
        mov rcx, r12
        call @copy_block
    resize_protected.free:
        mov rdi, rbx
        call @free_protected
        mov rax, r13
        jmp @resize_protected.done
    resize_protected.failed:
        call @no_memory
    """
    return f"""
    {_with_key_open("resize_protected", body)}

    .routine no_memory
        .clobbers caller_saved
        push rax
        .cfa rsp, 16
        call qword ptr [rip + @slot.__errno_location]
        mov dword ptr [rax], {errno.ENOMEM}
        xor eax, eax
        pop rcx
        .cfa rsp, 8
        ret

    .routine resize_array_protected
        .falls_into reallocate_protected
        mov rax, rsi
        mul rdx
        jo @no_memory
        mov rsi, rax

    .routine reallocate_protected       ; as realloc
        .clobbers caller_saved
        .falls_into allocate_or_fail
        test rdi, rdi
        jne @resize_protected
        mov rdi, rsi

    .routine allocate_or_fail           ; as malloc
        .clobbers caller_saved
        xor esi, esi
        push rax
        .cfa rsp, 16
        call @allocate_protected
        pop rcx
        .cfa rsp, 8
        test rax, rax
        je @no_memory
        ret
    """
