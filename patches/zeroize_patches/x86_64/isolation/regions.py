"""Maps, locks and unmaps the regions of the domain in r15. These make system calls, and use no vector register."""

import errno

from zeroize_patches.x86_64.abi import PAGE
from zeroize_patches.x86_64.domains import (
    CELL_BYTES,
    CELL_COUNT,
    CELLS,
    CURSOR,
    FIRST_CELL,
    GRANULE,
    GRANULE_BITS,
    GUARD_PAGES,
    IS_LOCKED,
    KEY,
    KIND,
    LOW,
    SIZE,
    STACK,
    cell_of,
)
from zeroize_patches.x86_64.system import (
    MADVISE,
    MLOCK2,
    MMAP,
    MPROTECT,
    MREMAP,
    MUNLOCK,
    MUNMAP,
    PKEY_MPROTECT,
    PRIVATE_ANONYMOUS,
    READ_WRITE,
    SYSCALL_FAILED,
    frame_rule,
    keeping,
    saving,
    system_call,
)

# Of a stack. The limit on locked memory is small, and shared with the library's own use of it.
LOCKED = 16 * PAGE
DONT_DUMP = 16
_NO_RESERVE, _DONT_NEED, _ON_FAULT = 0x4000, 4, 1
_MOST_REFUSALS = 64
_MAP_NOTHING = (
    f"xor edx, edx\nmov r10d, {PRIVATE_ANONYMOUS | _NO_RESERVE}\nmov r8, -1\nxor r9d, r9d\n{system_call(MMAP)}"
)


def routines() -> str:
    return _reserve() + _furnish() + _map_region() + _cells() + _locking()


def _reserve() -> str:
    push, pop = saving("rsi", "rdi")
    return f"""
    .routine reserve_at                 ; rsi bytes of address space at rdi, and nowhere else. ZF if it has
        .clobbers rax, rcx, rdx, r8, r9, r10, r11
        {push}
        {_MAP_NOTHING}
        cmp rax, {-errno.EAGAIN}        ; after mlockall a new mapping counts as locked, and this one is past the limit
        jne @reserve_at.mapped
        mov esi, {PAGE}
        {_MAP_NOTHING}
        cmp rax, rdi
        jne @reserve_at.mapped
        {system_call(MUNLOCK)}
        mov rdx, qword ptr [rsp + 8]
        xor r10d, r10d
        {system_call(MREMAP)}
        cmp rax, rdi
        cmovne rax, rdi
        jne @reserve_at.elsewhere
    reserve_at.mapped:
        cmp rax, rdi
        je @reserve_at.done
        cmp rax, {SYSCALL_FAILED}
        jae @reserve_at.failed
    reserve_at.elsewhere:
        mov rdi, rax
        {system_call(MUNMAP)}
    reserve_at.failed:
        or eax, 1
    reserve_at.done:
        {pop}
        ret
    """


def _furnish() -> str:
    return f"""
    .routine furnish                    ; makes rsi reserved bytes at rdi usable. ZF if it has
        .clobbers rax, rcx, rdx, r10, r11
        .falls_into protect
        mov edx, {_DONT_NEED}
        {system_call(MADVISE)}
        test eax, eax
        je @furnish.protect
        mov edx, {_ON_FAULT}            ; mlockall has locked it, and would fill every page
        {system_call(MLOCK2)}
    furnish.protect:
        mov edx, {READ_WRITE}

    .routine protect                    ; the same with the access in edx
        .clobbers rax, rcx, rdx, r10, r11
        mov r10d, dword ptr [r15 + {KEY}]
        mov eax, {PKEY_MPROTECT}
        mov ecx, {MPROTECT}
        test r10d, r10d
        cmove eax, ecx
        syscall
        test eax, eax
        jne @protect.done
        mov edx, {DONT_DUMP}
        {system_call(MADVISE)}
        test eax, eax
    protect.done:
        ret
    """


def _map_region() -> str:
    """A stack should lie below every thread's own, since a checked longjmp refuses to go down."""
    enter, leave = keeping("rbp", "r12", "r13", "r14", room=16)
    push, pop = saving("rdi", "rsi")
    return f"""
    .routine map_region                 ; of rsi bytes, a multiple of a page, and the kind in edi: its cell in rbx, or 0
        .clobbers caller_saved, rbx
        {enter}
        mov dword ptr [rsp], edi
        mov dword ptr [rsp + 4], {_MOST_REFUSALS}
        mov r12, rsi
        lea r13, [rsi + {GUARD_PAGES + GRANULE - 1}]
        shr r13, {GRANULE_BITS}
        mov r14d, {2 * CELL_COUNT}
        cmp r13, {CELL_COUNT}
        jae @map_region.failed
    map_region.next:
        dec r14d
        je @map_region.failed
        mov rbp, r13
        lock xadd qword ptr [r15 + {CURSOR}], rbp
        and ebp, {CELL_COUNT - 1}
        shl rbp, {GRANULE_BITS}
        mov rax, qword ptr fs:[0]
        shr rax, 1
        add rbp, rax
        shr rax, 8                      ; each domain has a stretch of its own
        mov rcx, r15
        shr rcx, 20
        and ecx, 63
        imul rax, rcx
        add rbp, rax
    map_region.try:
        and rbp, {-GRANULE}
        call @claim_cells
        jne @map_region.next
        mov rdi, rbp
        lea rsi, [r12 + {GUARD_PAGES}]
        call @reserve_at
        je @map_region.reserved
        call @free_cells
        dec dword ptr [rsp + 4]
        je @map_region.failed
        cmp dword ptr [rsp + 4], {_MOST_REFUSALS // 2}
        ja @map_region.next
        xor edi, edi                    ; a sanitizer or an emulator may own that stretch, so ask where there is room
        lea rsi, [r12 + {GUARD_PAGES + GRANULE}]
        {_MAP_NOTHING}
        cmp rax, {SYSCALL_FAILED}
        jae @map_region.failed
        mov rdi, rax
        lea rbp, [rax + {GRANULE - 1}]
        {system_call(MUNMAP)}
        jmp @map_region.try
    map_region.reserved:
        lea rdi, [rbp + {GUARD_PAGES}]
        mov rsi, r12
        call @furnish
        jne @map_region.unusable
        mov rsi, rbp
        mov edx, dword ptr [rsp]
    map_region.describe:
        {cell_of("rcx", "rsi", "r15")}
        mov qword ptr [rcx + {LOW}], rdi
        mov byte ptr [rcx + {KIND}], dl
        mov qword ptr [rcx + {SIZE}], r12
        add rsi, {GRANULE}
        dec r13
        jne @map_region.describe
        call @lock_region
    map_region.done:
        {leave}
        ret
        {frame_rule(enter)}
    map_region.unusable:
        mov rdi, rbp
        lea rsi, [r12 + {GUARD_PAGES}]
        {system_call(MUNMAP)}
        call @free_cells
    map_region.failed:
        xor ebx, ebx
        jmp @map_region.done

    .routine unmap_region               ; of the cell in rbx
        .clobbers rax, rcx, rdx, rsi, rdi, r11
        mov rdi, qword ptr [rbx + {LOW}]
        mov rsi, qword ptr [rbx + {SIZE}]
        sub rdi, {GUARD_PAGES}
        add rsi, {GUARD_PAGES}
        {push}
        call @free_cells                ; first, or another thread's new mapping there would be taken for ours
        {pop}
        {system_call(MUNMAP)}
        ret
    """


def _cells() -> str:
    return f"""
    .routine claim_cells                ; r13 of them, from the address in rbp: the first in rbx. ZF if all were free.
        .clobbers rax, rcx, rdx, rsi, rbx
        {cell_of("rbx", "rbp", "r15")}
        lea rdx, [r15 + {CELLS + CELL_COUNT * CELL_BYTES}]
        mov rcx, rbx
        mov rsi, r13
    claim_cells.next:
        cmp rcx, rdx
        jae @claim_cells.taken
        xor eax, eax
        lock cmpxchg qword ptr [rcx + {FIRST_CELL}], rbx
        jne @claim_cells.taken
        add rcx, {CELL_BYTES}
        dec rsi
        jne @claim_cells.next
        ret
    claim_cells.taken:
        cmp rcx, rbx
        je @claim_cells.none
        call @free_cells
    claim_cells.none:
        or eax, 1
        ret

    .routine free_cells                 ; those whose first cell is rbx, that one last
        .clobbers rcx, rdx
        lea rdx, [r15 + {CELLS + CELL_COUNT * CELL_BYTES}]
        mov rcx, rbx
    free_cells.count:
        add rcx, {CELL_BYTES}
        cmp rcx, rdx
        jae @free_cells.next
        cmp rbx, qword ptr [rcx + {FIRST_CELL}]
        je @free_cells.count
    free_cells.next:
        sub rcx, {CELL_BYTES}
        mov qword ptr [rcx + {SIZE}], 0
        mov qword ptr [rcx + {FIRST_CELL}], 0
        cmp rcx, rbx
        jne @free_cells.next
        ret
    """


def _locking() -> str:
    return f"""
    .routine lock_region                ; of the cell in rbx. It may fail: the limit is the user's.
        .clobbers rax, rcx, rdx, rsi, rdi, r11
        cmp dword ptr [rip + @level], 0
        jne @lock_region.detected
        call @detect
    lock_region.detected:
        cmp byte ptr [rip + @tripwire_enabled], 1  ; Valgrind complains of the system call
        jne @lock_region.done
        mov rdi, qword ptr [rbx + {LOW}]
        mov rsi, qword ptr [rbx + {SIZE}]
        cmp byte ptr [rbx + {KIND}], {STACK}
        jne @lock_region.lock
        lea rdi, [rdi + rsi - {LOCKED}]
        mov esi, {LOCKED}
    lock_region.lock:
        mov edx, {_ON_FAULT}
        {system_call(MLOCK2)}
    lock_region.done:
        ret

    .routine lock_again                 ; a child inherits no lock
        .clobbers rax, rcx, rdx, rsi, rdi, r11, rbx
        cmp dword ptr [r15 + {IS_LOCKED}], 0
        jne @lock_again.done
        mov dword ptr [r15 + {IS_LOCKED}], 1
        cmp qword ptr [r15 + {CURSOR}], 0
        je @lock_again.done
        lea rbx, [r15 + {CELLS + CELL_COUNT * CELL_BYTES}]
    lock_again.next:
        sub rbx, {CELL_BYTES}
        cmp rbx, qword ptr [rbx + {FIRST_CELL}]
        jne @lock_again.passed
        call @lock_region
    lock_again.passed:
        lea rax, [r15 + {CELLS}]
        cmp rbx, rax
        jne @lock_again.next
    lock_again.done:
        ret
    """
