"""Joins a process to the tally, and learns where each of its threads has its stack."""

from zeroize_patches.x86_64.system import MMAP, READ_WRITE, SYSCALL_FAILED, WRITE, map_zeros

from .layout import Tally, Thread
from .snapshot import FILL

_NEEDED = ("pthread_self", "pthread_getattr_np", "pthread_attr_getstack", "pthread_attr_destroy", "__errno_location")
IMPORTS = (*_NEEDED, "makecontext")
TALLY_PATH = "attach.path"
_OPEN, _CLOSE, _GETTID = 2, 3, 186
_READ_WRITE_CLOSE_ON_EXEC, _SHARED, _STDERR = 0x80002, 1, 2
# A signal handler may run here too. Only the pages that are touched cost anything.
_OWN_STACK = 1 << 20
# Offsets in glibc's ucontext_t, and room for one with a small stack above it.
_STACK_START, _STACK_SIZE, _SAVED_RSP, _CONTEXT_ROOM = 16, 32, 160, 2048
_UNREACHABLE = b"zeroize-rewrite: this process cannot reach the audit, so its calls are not counted\n"


def attach(tally_path: bytes, tally_size: int) -> str:
    """The tally in rax, or zero. Threads may race here: each maps the same file."""
    return f"""
    .routine attach
        .outermost
        mov rax, qword ptr [rip + @tally]
        mov rcx, qword ptr [rip + @unattached]
        or rcx, rax
        jne @attach.done
        call @find_components
        lea rdi, [rip + @{TALLY_PATH}]
        mov esi, {_READ_WRITE_CLOSE_ON_EXEC}
        mov eax, {_OPEN}
        syscall
        mov r8, rax                     ; if that failed, so does this
        xor edi, edi
        mov esi, {tally_size}
        mov edx, {READ_WRITE}
        mov r10d, {_SHARED}
        xor r9d, r9d
        mov eax, {MMAP}
        syscall
        mov rdx, rax
        mov rdi, r8
        mov eax, {_CLOSE}
        syscall
        cmp rdx, {SYSCALL_FAILED}
        jae @attach.failed
        mov rax, qword ptr [rip + @enabled_state]
        lock or qword ptr [rdx + {Tally.ENABLED_STATE}], rax
        lock inc qword ptr [rdx + {Tally.LOADS}]
        mov qword ptr [rip + @tally], rdx
        call @announce
        mov rax, qword ptr [rip + @tally]
    attach.done:
        ret
    attach.failed:
        mov edi, {_STDERR}
        mov qword ptr [rip + @unattached], rdi
        lea rsi, [rip + @attach.message]
        mov edx, {len(_UNREACHABLE)}
        mov eax, {WRITE}
        syscall
        xor eax, eax
        ret
    {TALLY_PATH}:
        .constant {tally_path.hex()}00
    attach.message:
        .constant {_UNREACHABLE.hex()}
    """


def find_thread(saved_bytes: int) -> str:
    """This thread's state in r13. Its LOW and HIGH are zero where the C library does not tell them."""
    present = "\n".join(f"cmp qword ptr [rip + @slot.{name}], 0\nje @measure_stack.done" for name in _NEEDED)
    return f"""
    .routine find_thread
        .outermost
        mov rax, qword ptr fs:[0]
        mov rbp, rax
        lea r13, [rip + @threads]
    find_thread.next:
        mov r13, qword ptr [r13 + {Thread.NEXT}]
        test r13, r13
        je @find_thread.new
        cmp rbp, qword ptr [r13 + {Thread.POINTER}]
        jne @find_thread.next
    find_thread.found:                  ; a later thread may have the same pointer and a smaller stack
        mov eax, {_GETTID}
        syscall
        cmp rax, qword ptr [r13 + {Thread.ID}]
        jne @measure_stack
        ret
    find_thread.new:
        {map_zeros(_OWN_STACK + Thread.SIZE + saved_bytes)}
        lea r13, [rax + {_OWN_STACK}]
        mov qword ptr [r13 + {Thread.POINTER}], rbp
    find_thread.link:
        mov rax, qword ptr [rip + @threads]
        mov qword ptr [r13 + {Thread.NEXT}], rax
        lock cmpxchg qword ptr [rip + @threads], r13
        jne @find_thread.link
        jmp @find_thread.found

    .routine measure_stack
        .outermost
        mov qword ptr [r13 + {Thread.HIGH}], 0 ; first, so that a call made meanwhile passes through
        mov qword ptr [r13 + {Thread.ID}], rax
        {present}
        mov rbp, rsp
        lea rsp, [r13 - {_CONTEXT_ROOM}]
        call @save_state
        {_find_fibre_mark()}
        call qword ptr [rip + @slot.__errno_location]
        mov rbx, rax
        mov r14d, dword ptr [rbx]
        call qword ptr [rip + @slot.pthread_self]
        mov rdi, rax
        lea rsi, [rsp + 8]
        call qword ptr [rip + @slot.pthread_getattr_np]
        test eax, eax
        jne @measure_stack.restore
        lea rdi, [rsp + 8]
        lea rsi, [r13 + {Thread.LOW}]
        mov rdx, rsp
        call qword ptr [rip + @slot.pthread_attr_getstack]
        lea rdi, [rsp + 8]
        call qword ptr [rip + @slot.pthread_attr_destroy]
        mov rax, qword ptr [rsp]
        add rax, qword ptr [r13 + {Thread.LOW}]
        mov qword ptr [r13 + {Thread.HIGH}], rax
    measure_stack.restore:
        mov dword ptr [rbx], r14d
        call @restore_state
        mov rsp, rbp
    measure_stack.done:
        ret
    """


def _find_fibre_mark() -> str:
    """The return address that makecontext puts on top of a fibre's stack."""
    return f"""
        cmp qword ptr [rip + @slot.makecontext], 0
        je @measure_stack.marked
        mov rdi, rsp
        mov ecx, {_CONTEXT_ROOM}
        xor eax, eax
        {FILL}
        mov rdi, rsp
        mov qword ptr [rdi + {_STACK_START}], rdi
        mov qword ptr [rdi + {_STACK_SIZE}], {_CONTEXT_ROOM}
        xor esi, esi
        xor edx, edx
        call qword ptr [rip + @slot.makecontext]
        mov rax, qword ptr [rsp + {_SAVED_RSP}]
        mov rax, qword ptr [rax]
        mov qword ptr [rip + @fibre_mark], rax
    measure_stack.marked:
    """
