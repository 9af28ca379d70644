"""Lets a signal handler interrupt an isolated call, so that the call need not block signals.

The kernel's frame holds the call's registers. It stays on the private stack, or is moved there from an alternate one.
The handler runs with the key shut, on the stack that the call came from or on its alternate stack, and is given a
context that holds little more than the instruction pointer.
"""

from zeroize_patches.x86_64.abi import RED_ZONE
from zeroize_patches.x86_64.domains import (
    CALLER,
    FIRST_CELL,
    IS_WATCHED,
    KEY_BITS,
    OUTER_FRAME,
    STACK,
    WATCH,
    cell_of,
    open_key,
    unless_within,
)
from zeroize_patches.x86_64.processor import FXSAVE_AREA
from zeroize_patches.x86_64.system import SCHED_YIELD, SIGACTION, keeping, system_call

_KEYS = 16
VARIABLES = {"watched_domains": 8 * _KEYS, "watched_bits": 8, "has_run_out": 8, "has_cancelled": 8}
IMPORTS = ("pthread_detach",)
WRAPPED = ("pthread_cancel",)

_LAST_SIGNAL, _SIG_HOLD, _SIGNAL_SET_BYTES = 64, 2, 8
SIGCANCEL, SIGSETXID = 32, 33  # glibc's own, whose handlers it installs without `sigaction`
# ucontext_t. The kernel's ends with the mask, and the C library's is longer.
_STACK, _GENERAL, _RSP, _RIP, _RFLAGS, _CS, _REGISTER_AREA, _MASK = 16, 40, 160, 168, 176, 184, 224, 296
_CONTEXT_BYTES, _INFO_BYTES = 1024, 128
_VIEW_BYTES = _CONTEXT_BYTES + _INFO_BYTES + FXSAVE_AREA
_MAGIC, _MAGIC_AT, _AREA_BYTES_AT = 0x46505853, 464, 468
_TRAP_FLAG, _ALIGNMENT = 1 << 8, 64


def routines(only_in_glibc: str) -> str:
    return _watch(only_in_glibc) + _adopting() + _cancel() + _interrupt()


def _watch(only_in_glibc: str) -> str:
    """Only where every handler passes through our `sigaction`. musl's own signals come and go unseen."""
    enter, leave = keeping("rbx", "rbp", "r12")
    return f"""
    .routine {WATCH}                    ; the domain in rdi, or none, for the key in esi
        endbr64
        {enter}
        mov rbx, rdi
        mov ebp, esi
        cmp qword ptr [rip + @route.free], 0
        jne @watch.chosen
        call @choose_routes
    watch.chosen:
        cmp qword ptr [rip + @slot.{only_in_glibc}], 0
        je @watch.done
        lea rax, [rip + @sigaction]
        cmp rax, qword ptr [rip + @first.sigaction]
        jne @watch.done
        lea rax, [rip + @watched_domains]
        mov qword ptr [rax + rbp*8], rbx
        test rbx, rbx
        je @watch.done
        mov eax, dword ptr [rbx + {KEY_BITS}]
        lock or dword ptr [rip + @watched_bits], eax
        mov r12d, {_LAST_SIGNAL}
    watch.signal:
        mov edi, r12d
        call @adopt_handler
        dec r12d
        jne @watch.signal
        cmp dword ptr [rip + @has_run_out], 0
        sete byte ptr [rbx + {IS_WATCHED}]
    watch.done:
        {leave}
        ret

    .routine stop_watching              ; a handler has no thunk, so calls must block signals again
        mov dword ptr [rip + @has_run_out], 1
        mov ecx, {_KEYS}
    stop_watching.next:
        lea rsi, [rip + @watched_domains]
        mov rsi, qword ptr [rsi + rcx*8 - 8]
        test rsi, rsi
        je @stop_watching.passed
        mov dword ptr [rsi + {IS_WATCHED}], 0
    stop_watching.passed:
        dec ecx
        jne @stop_watching.next
        ret
    """


def _adopting() -> str:
    enter, leave = keeping("rbx", room=32)
    call = f"mov edi, ebx\nmov r10d, {_SIGNAL_SET_BYTES}\n{system_call(SIGACTION)}"
    return f"""
    .routine adopt_handler              ; of the signal in edi, which was installed with no thunk
        {enter}
        mov ebx, edi
        cmp dword ptr [rip + @watched_bits], 0
        je @adopt_handler.done
        xor esi, esi
        mov rdx, rsp
        {call}
        test eax, eax
        jne @adopt_handler.done
        mov rax, qword ptr [rsp]
        call @watched_handler
        cmp rax, qword ptr [rsp]
        je @adopt_handler.done
        mov qword ptr [rsp], rax
        mov rsi, rsp
        xor edx, edx
        {call}
    adopt_handler.done:
        {leave}
        ret

    .routine watched_handler            ; what to install for the handler in rax
        .clobbers rax, rcx, rdx, rsi
        cmp dword ptr [rip + @watched_bits], 0
        je @watched_handler.done
        cmp rax, {_SIG_HOLD}
        jle @watched_handler.done
        call @handler_of
        jmp @thunk_for
    watched_handler.done:
        ret
    """


def _cancel() -> str:
    """glibc installs that handler and sends the signal in one call. So a thread of ours first cancels itself."""
    enter, leave = keeping("rbx", room=16)
    return f"""
    .routine watching_pthread_cancel
        {enter}
        mov rbx, rdi
        cmp dword ptr [rip + @watched_bits], 0
        je @watching_pthread_cancel.cancel
        cmp dword ptr [rip + @has_cancelled], 0
        jne @watching_pthread_cancel.cancel
        mov rdi, rsp
        xor esi, esi
        lea rdx, [rip + @cancel_itself]
        call qword ptr [rip + @slot.pthread_create]
        test eax, eax
        jne @watching_pthread_cancel.cancel
    watching_pthread_cancel.wait:       ; not by joining, which would act on a request to cancel this thread
        {system_call(SCHED_YIELD)}
        cmp dword ptr [rip + @has_cancelled], 0
        je @watching_pthread_cancel.wait
        mov rdi, qword ptr [rsp]
        call qword ptr [rip + @slot.pthread_detach]
    watching_pthread_cancel.cancel:
        mov rdi, rbx
        {leave}
        jmp qword ptr [rip + @slot.pthread_cancel]

    .routine cancel_itself
        endbr64
        push rax
        .cfa rsp, 16
        call qword ptr [rip + @slot.pthread_self]
        mov rdi, rax
        call qword ptr [rip + @slot.pthread_cancel]
        mov edi, {SIGCANCEL}
        call @adopt_handler
        mov edi, {SIGSETXID}
        call @adopt_handler
        mov dword ptr [rip + @has_cancelled], 1
        pop rax
        .cfa rsp, 8
        ret
    """


def _find_stack(name: str, address: str, otherwise: str) -> str:
    """The cell of the private stack that holds the address, in r9. It uses no stack."""
    return f"""
        .scratch rax, rcx, r8, r9
        mov ecx, {_KEYS}
    {name}:
        sub ecx, 1
        jb @{otherwise}
        lea r8, [rip + @watched_domains]
        mov r8, qword ptr [r8 + rcx*8]
        test r8, r8
        je @{name}
        {cell_of("r9", address, "r8")}
        mov rax, {address}
        {unless_within("rax", "r9", STACK, name)}
        mov r9, qword ptr [r9 + {FIRST_CELL}]
        .end_scratch
    """


def _copy(source: str, target: str, size: int | str) -> str:
    return f"lea rsi, [{source}]\nlea rdi, [{target}]\nmov rcx, {size}\nrep movsb byte ptr [rdi], byte ptr [rsi]"


def _interrupt() -> str:
    """rbx is the kernel's context, r12 the handler's, r13 the signal, r14 the handler's rights, r15 the handler."""
    set_rights = "mov eax, r14d\nxor ecx, ecx\nxor edx, edx\nwrpkru"
    open_keys = open_key("dword ptr [rip + @watched_bits]")
    zero = "xor eax, eax\nrep stosb byte ptr [rdi], al"
    return f"""
    .routine interrupt_call             ; as the handler in r11 starts. The kernel will load every register again.
        .outermost
        mov rbx, rdx
        mov r13d, edi
        mov r15, r11
        xor ecx, ecx
        rdpkru
        mov r14d, eax
        {open_keys}
        mov r12, qword ptr [rbx + {_RSP}]
        {_find_stack("interrupt_call.whose", "r12", "interrupt_call.ordinary")}
        lea eax, [r13 - {SIGCANCEL}]
        cmp eax, {SIGSETXID - SIGCANCEL}
        jbe @interrupt_call.trusted     ; it may unwind the call
        mov rbp, r9
        mov r10, qword ptr [rbx + {_REGISTER_AREA}]
        mov eax, {FXSAVE_AREA}
        cmp dword ptr [r10 + {_MAGIC_AT}], {_MAGIC}
        cmove eax, dword ptr [r10 + {_AREA_BYTES_AT}]
        add r10, rax                    ; the end of the kernel's frame
        {_find_stack("interrupt_call.where", "rbx", "interrupt_call.alternate")}
    interrupt_call.caller:
        mov r10, qword ptr [r9 + {CALLER}]
        sub r10, {OUTER_FRAME + RED_ZONE}
        {_find_stack("interrupt_call.nested", "r10", "interrupt_call.view")}
        jmp @interrupt_call.caller
    interrupt_call.alternate:
        lea rdx, [r12 - {RED_ZONE}]
        sub rdx, r10
        and rdx, {-_ALIGNMENT}          ; how far the frame moves
        mov r8, rsp
        mov r9, r10
        sub r9, r8
        add rsp, rdx                    ; first, or another signal's frame would lie where the copy goes
        {_copy("r8", "rsp", "r9")}
        add rbx, rdx
        add qword ptr [rbx + {_REGISTER_AREA}], rdx
        mov rdi, r8
        mov rcx, r9
        {zero}
    interrupt_call.view:                ; below r10
        lea r12, [r10 - {_VIEW_BYTES}]
        and r12, {-_ALIGNMENT}
        mov rsp, r12
        mov rdi, r12
        mov ecx, {_VIEW_BYTES}
        {zero}
        {_copy(f"rbx + {_STACK}", f"r12 + {_STACK}", _GENERAL - _STACK)}
        {_copy(f"rbx + {_RIP}", f"r12 + {_RIP}", _REGISTER_AREA - _RIP)}
        {_copy(f"rbx + {_MASK}", f"r12 + {_MASK}", _SIGNAL_SET_BYTES)}
        {_copy(f"rbx + {_MASK + _SIGNAL_SET_BYTES}", f"r12 + {_CONTEXT_BYTES}", _INFO_BYTES)}
        and qword ptr [r12 + {_RFLAGS}], {_TRAP_FLAG}
        mov rax, qword ptr [rbp + {CALLER}]
        mov qword ptr [r12 + {_RSP}], rax
        lea rax, [r12 + {_CONTEXT_BYTES + _INFO_BYTES}]
        mov qword ptr [r12 + {_REGISTER_AREA}], rax
        {set_rights}
        mov edi, r13d
        lea rsi, [r12 + {_CONTEXT_BYTES}]
        mov rdx, r12
        xor ebp, ebp
        xor eax, eax
        call r15
        {open_keys}
        {_copy(f"r12 + {_MASK}", f"rbx + {_MASK}", _SIGNAL_SET_BYTES)}
        {_copy(f"r12 + {_RIP}", f"rbx + {_RIP}", 8)}
        mov rax, qword ptr [r12 + {_RFLAGS}]
        and eax, {_TRAP_FLAG}
        and qword ptr [rbx + {_RFLAGS}], {~_TRAP_FLAG}
        or qword ptr [rbx + {_RFLAGS}], rax
        lea rsp, [rbx - 8]
        ret
    interrupt_call.ordinary:
        {set_rights}
        lea r12, [rip + @on_signal.ordinary]
        jmp @interrupt_call.go
    interrupt_call.trusted:
        mov r12, r15
    interrupt_call.go:
        mov edi, r13d
        lea rsi, [rbx + {_MASK + _SIGNAL_SET_BYTES}]
        mov rdx, rbx
        mov r11, r15
        mov r9, r12
        notrack jmp r9
    """
