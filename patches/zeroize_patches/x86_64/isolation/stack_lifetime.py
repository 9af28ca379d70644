"""Maps a private stack at a thread's first call, and unmaps it when the thread ends or the library is closed."""

from zeroize_patches.specs import Isolation
from zeroize_patches.x86_64.abi import PAGE
from zeroize_patches.x86_64.memory import BUCKET_BITS
from zeroize_patches.x86_64.processor import AVX
from zeroize_patches.x86_64.system import (
    MADVISE,
    MLOCK2,
    MMAP,
    MPROTECT,
    MUNMAP,
    PKEY_ALLOC,
    PKEY_FREE,
    PKEY_MPROTECT,
    PRIVATE_ANONYMOUS,
    READ_WRITE,
    SIGPROCMASK,
    SYSCALL_FAILED,
    die,
    saving,
)

from .private_stacks import BOTTOM, CALLER, CELL_AT, CHAIN, NEXT, OWNER, erase

IMPORTS = ("pthread_key_create", "pthread_key_delete", "pthread_setspecific")
GUARD = 16 * PAGE
# The limit on locked memory is small, and shared with the library's own use of it.
LOCKED = 16 * PAGE
_NO_RESERVE, _DONT_NEED, _DONT_DUMP, _ON_FAULT, _DISABLE_ACCESS = 0x4000, 4, 16, 1, 1
_BAD_ADDRESS = 14
_SAVED_STATE = 0xE7  # x87, SSE, AVX and AVX-512
_SYSCALL_REGISTERS = ("rsi", "rdi", "r8", "r9", "r10", "r11")


def provide(isolation: Isolation) -> str:
    """The first call on a thread. Each keeps every register but rax, rcx and rdx, and wipes what it pushes."""
    push, pop = saving(*_SYSCALL_REGISTERS)
    size = isolation.stack_size
    return f"""
    .routine find_abandoned             ; a cell of the thread in r11 whose caller's frame is gone: in rdx, that in rax
        {push}
        {CHAIN}
        mov r9, rax
        mov r8, rdx
    find_abandoned.next:
        mov r8, qword ptr [r8 + {NEXT}]
        test r8, r8
        je @find_abandoned.done
        cmp r9, qword ptr [r8 + {OWNER}]
        jne @find_abandoned.next
        mov rsi, qword ptr [r8 + {CALLER}]
        sub rsi, {CELL_AT}
        mov edi, -1                     ; the kernel reads the word, then refuses the request
        xor edx, edx
        mov r10d, 8
        mov eax, {SIGPROCMASK}
        syscall
        cmp eax, {-_BAD_ADDRESS}
        je @find_abandoned.done
        cmp r8, qword ptr [rsi]
        je @find_abandoned.next
    find_abandoned.done:
        mov rdx, r8
        lea rax, [rsi + {CELL_AT}]
        {pop}
        xor ecx, ecx
        {erase(5, "rcx")}
        ret

    .routine adopt_cell                 ; one that an ended thread left, or a new one, for the thread in r11; in rdx
        {CHAIN}
    adopt_cell.next:
        mov rcx, qword ptr [rdx + {NEXT}]
        test rcx, rcx
        je @adopt_cell.new
        mov rdx, rcx
        xor eax, eax
        lock cmpxchg qword ptr [rdx + {OWNER}], r11
        jne @adopt_cell.next
        ret
    adopt_cell.new:
        call @allocate
        mov rcx, rax
        mov qword ptr [rcx + {OWNER}], r11
    adopt_cell.link:
        xor eax, eax
        lock cmpxchg qword ptr [rdx + {NEXT}], rcx
        cmovne rdx, rax
        jne @adopt_cell.link
        mov rdx, rcx
        {erase(8, "rax")}
        ret

    .routine map_stack                  ; for the cell in rdx
        {push}
        push rdx
        push rbx
        .outermost
        mov rax, qword ptr fs:[0]       ; below every thread's stack: longjmp and pthread_cancel compare addresses
        shr rax, 1
        mov rdi, {-size - 2 * GUARD}
        lock xadd qword ptr [rip + @stack_cursor], rdi
        add rdi, rax
        and rdi, {-PAGE}
        mov esi, {size + 2 * GUARD}
        xor edx, edx
        mov r10d, {PRIVATE_ANONYMOUS | _NO_RESERVE}
        mov r8, -1
        xor r9d, r9d
        mov eax, {MMAP}
        syscall
        cmp rax, {SYSCALL_FAILED}
        jae @no_private_stack
        lea rbx, [rax + {GUARD}]
        {_on_stack(MPROTECT, READ_WRITE, size)}
        {_on_stack(MADVISE, _DONT_DUMP, size)}
        cmp dword ptr [rip + @thread_key], 0
        je @map_stack.protect
        {_ask_for_release(size)}
        {_on_stack(MADVISE, _DONT_NEED, size)}
    map_stack.protect:
        lea rdi, [rbx + {size - LOCKED}]
        mov esi, {LOCKED}
        mov edx, {_ON_FAULT}
        mov eax, {MLOCK2}
        syscall                         ; may fail: the limit is the user's
        mov r10d, dword ptr [rip + @protection_key]
        test r10d, r10d
        je @map_stack.done
        {_on_stack(PKEY_MPROTECT, READ_WRITE, size)}
    map_stack.done:
        mov rax, rbx
        pop rbx
        pop rdx
        mov qword ptr [rdx + {BOTTOM}], rax
        {pop.replace(".cfa", ";")}
        xor eax, eax
        {erase(8, "rax")}
        ret
    {die("no_private_stack", "out of memory for a private stack")}
    """


def _on_stack(call: int, argument: int, size: int) -> str:
    return f"""
        mov rdi, rbx
        mov esi, {size}
        mov edx, {argument}
        mov eax, {call}
        syscall
        test rax, rax
        jne @no_private_stack
    """


def _ask_for_release(size: int) -> str:
    """pthread_setspecific may allocate, so it runs on the new stack with the vector arguments saved there."""
    return f"""
        mov qword ptr [rbx + {size - 8}], rsp
        lea rsp, [rbx + {size - 2 * PAGE}]
        cmp dword ptr [rip + @level], 0
        jne @map_stack.detected
        call @detect
    map_stack.detected:
        mov eax, {_SAVED_STATE}
        xor edx, edx
        fxsave64 [rsp]
        cmp dword ptr [rip + @level], {AVX}
        jb @map_stack.saved
        xsave64 [rsp]
    map_stack.saved:
        mov edi, dword ptr [rip + @thread_key]
        dec edi
        mov esi, 1
        call qword ptr [rip + @slot.pthread_setspecific]
        test eax, eax
        jne @no_private_stack
        mov eax, {_SAVED_STATE}
        xor edx, edx
        fxrstor64 [rsp]
        cmp dword ptr [rip + @level], {AVX}
        jb @map_stack.restored
        xrstor64 [rsp]
    map_stack.restored:
        mov rsp, qword ptr [rbx + {size - 8}]
    """


def lifetime(isolation: Isolation, endbr: str) -> str:
    """Ordinary functions, for the loader and the thread library to call."""
    no_keys = "no_protection_keys" if isolation.keys == "require" else "start_isolation.keyed"
    allocate_key = f"""
        xor edi, edi
        mov esi, {_DISABLE_ACCESS}
        mov eax, {PKEY_ALLOC}
        syscall
        test rax, rax
        jle @{no_keys}
        mov dword ptr [rip + @protection_key], eax
        lea ecx, [rax + rax]
        mov eax, 3
        shl eax, cl
        mov dword ptr [rip + @key_bits], eax
    """
    return f"""
    .routine start_isolation
        push rax
        .cfa rsp, 16
        {"" if isolation.keys == "off" else allocate_key}
    start_isolation.keyed:
        mov rax, qword ptr [rip + @slot.pthread_key_create]
        test rax, rax
        je @start_isolation.done        ; an old glibc without libpthread: there are no threads to end
        mov rdi, rsp
        lea rsi, [rip + @end_thread]
        call rax
        test eax, eax
        jne @start_isolation.done
        mov eax, dword ptr [rsp]
        inc eax
        mov dword ptr [rip + @thread_key], eax
    start_isolation.done:
        pop rax
        .cfa rsp, 8
        ret
    {die("no_protection_keys", "this library was hardened to require a memory protection key, and none is available")}

    .routine end_thread
        {endbr}
        {CHAIN}
        mov r9, rax
        mov r8, rdx
        jmp @release_stacks

    .routine end_isolation              ; at dlclose, or at exit, when other threads may still be making calls
        push rbx
        .cfa rsp, 16
        .saved rbx, -16
        xor edi, edi
        xchg dword ptr [rip + @thread_key], edi
        dec edi
        js @end_isolation.stacks
        call qword ptr [rip + @slot.pthread_key_delete]
    end_isolation.stacks:
        mov ebx, {1 << BUCKET_BITS}
    end_isolation.bucket:
        lea r8, [rip + @stack_buckets]
        lea r8, [r8 + rbx*8 - {8 + NEXT}]
        xor r9d, r9d
        call @release_stacks
        dec ebx
        jne @end_isolation.bucket
        xor edi, edi
        xchg dword ptr [rip + @protection_key], edi
        test edi, edi
        je @end_isolation.done
        mov eax, {PKEY_FREE}
        syscall
    end_isolation.done:
        pop rbx
        .cfa rsp, 8
        .same rbx
        ret

    .routine release_stacks             ; the idle ones in the chain after r8: those of the thread in r9, or all for 0
        mov r8, qword ptr [r8 + {NEXT}]
        test r8, r8
        je @release_stacks.done
        test r9, r9
        je @release_stacks.claim
        cmp r9, qword ptr [r8 + {OWNER}]
        jne @release_stacks
    release_stacks.claim:
        xor eax, eax
        lock cmpxchg qword ptr [r8 + {CALLER}], rsp
        jne @release_stacks
        xchg qword ptr [r8 + {BOTTOM}], rax
        test rax, rax
        je @release_stacks.unmapped
        lea rdi, [rax - {GUARD}]
        mov esi, {isolation.stack_size + 2 * GUARD}
        mov eax, {MUNMAP}
        syscall
    release_stacks.unmapped:
        mov qword ptr [r8 + {CALLER}], 0
        test r9, r9
        je @release_stacks
        mov qword ptr [r8 + {OWNER}], 0
        jmp @release_stacks
    release_stacks.done:
        ret
    """
