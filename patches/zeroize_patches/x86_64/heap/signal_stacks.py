"""Wipes an alternate signal stack once a handler has returned from it.

The handler's frames are zeroed as it returns. The kernel's frame above them holds the interrupted registers, and is
needed until the kernel has loaded them again. So the thread is made to resume in `resume_wiping`, as if the
interrupted code had called it from beyond its red zone:

    interrupted rsp ->  | red zone | rip | rdi | rcx | rax |  <- rsp in resume_wiping

Each handler is installed as a thunk that stands for it alone, for good. A program that gets hold of a thunk, by a raw
system call say, can then call or reinstall it as it would the handler.
"""

from zeroize_patches.x86_64.abi import RED_ZONE
from zeroize_patches.x86_64.system import keeping

RETURN_HANDLERS = ("signal", "__sysv_signal", "sysv_signal", "bsd_signal", "ssignal", "sigset")
# Some coroutine libraries call one of these in a handler, and later jump back into its frame.
SAVE_PLACES = ("setjmp", "_setjmp", "sigsetjmp", "__sigsetjmp")
WRAPPED = ("sigaction", *RETURN_HANDLERS, *SAVE_PLACES)

_THUNKS, _THUNK_BYTES = 128, 16
VARIABLES = {"handlers": 8 * _THUNKS, "running_handlers": 8, "saved_places": 8}

_ACTION_BYTES, _FLAGS, _SA_ONSTACK, _SIG_IGN = 152, 136, 0x08000000, 1  # struct sigaction, in glibc and musl
_STACK, _STACK_FLAGS, _STACK_BYTES, _SS_AUTODISARM = 16, 24, 32, 1 << 31  # ucontext_t
_RDI, _RAX, _RCX, _RSP, _RIP, _RFLAGS, _CS = (40 + 8 * index for index in (8, 13, 14, 15, 16, 17, 18))
_USER_64_BIT, _TRAP_FLAG, _DIRECTION_FLAG = 0x33, 1 << 8, 1 << 10
_BORROWED = (_RAX, _RCX, _RDI, _RIP)
_DEPTH = RED_ZONE + 8 * len(_BORROWED)


def label(name: str) -> str:
    return f"watching_{name}"


def routines() -> str:
    parts = [_sigaction(), _thunks(), _on_signal(), _after_handler(), _resume_wiping()]
    return "".join([*parts, *map(_return_handler, RETURN_HANDLERS), *map(_save_place, SAVE_PLACES)])


def _sigaction() -> str:
    here = label("sigaction")
    enter, leave = keeping("rbx", "rbp", room=_ACTION_BYTES)
    return f"""
    .routine {here}
        {enter}
        mov rbx, rdx
        mov ebp, edi
        test rsi, rsi
        je @{here}.install
        mov eax, dword ptr [rsi + {_FLAGS}]
        and eax, {_SA_ONSTACK}
        or eax, dword ptr [rip + @watched_bits] ; then any handler may interrupt an isolated call
        je @{here}.install
        cmp qword ptr [rsi], {_SIG_IGN}
        jbe @{here}.install
        mov rdi, rsp
        mov ecx, {_ACTION_BYTES}
        rep movsb byte ptr [rdi], byte ptr [rsi]
        mov rax, qword ptr [rsp]
        call @handler_of
        call @thunk_for
        mov qword ptr [rsp], rax
        mov rsi, rsp
    {here}.install:
        mov edi, ebp
        mov rdx, rbx
        call qword ptr [rip + @slot.sigaction]
        test eax, eax
        jne @{here}.done
        test rbx, rbx
        je @{here}.done
        mov rax, qword ptr [rbx]
        call @handler_of
        mov qword ptr [rbx], rax
        xor eax, eax
    {here}.done:
        {leave}
        ret

    .routine handler_of                 ; in rax, for a thunk or for anything else
        mov rcx, rax
        lea rdx, [rip + @thunks]
        sub rcx, rdx
        cmp rcx, {_THUNKS * _THUNK_BYTES}
        jae @handler_of.done
        shr ecx, 1
        lea rax, [rip + @handlers]
        mov rax, qword ptr [rax + rcx]
    handler_of.done:
        ret

    .routine thunk_for                  ; the handler in rax, which is left as it is once every thunk is taken
        mov rdx, rax
        lea rsi, [rip + @handlers]
        xor ecx, ecx
    thunk_for.next:
        xor eax, eax
        lock cmpxchg qword ptr [rsi + rcx], rdx
        je @thunk_for.found
        cmp rax, rdx
        je @thunk_for.found
        add ecx, 8
        cmp ecx, {8 * _THUNKS}
        jb @thunk_for.next
        mov rax, rdx
        jmp @stop_watching
    thunk_for.found:
        lea rax, [rip + @thunks]
        lea rax, [rax + rcx*2]
        ret
    """


def _return_handler(name: str) -> str:
    return f"""
    .routine {label(name)}
        push rax
        .cfa rsp, 16
        mov rax, rsi
        call @watched_handler
        mov rsi, rax
        call qword ptr [rip + @slot.{name}]
        pop rcx
        .cfa rsp, 8
        jmp @handler_of
    """


def _save_place(name: str) -> str:
    return f"""
    .routine {label(name)}
        cmp qword ptr [rip + @running_handlers], 0
        je @{label(name)}.save
        lock inc qword ptr [rip + @saved_places]
    {label(name)}.save:
        jmp qword ptr [rip + @slot.{name}]
    """


def _thunks() -> str:
    each = (f"endbr64\nmov r11d, {index}\njmp @on_signal\n.align {_THUNK_BYTES}" for index in range(_THUNKS))
    return "\n".join([f"\n.align {_THUNK_BYTES}", ".routine thunks", *each, ""])


def _is_on_signal_stack(address: str, context: str) -> str:
    """Sets CF if the address lies on the signal stack that the context names."""
    return f"""
        .scratch rax
        mov rax, {address}
        sub rax, qword ptr [{context} + {_STACK}]
        cmp rax, qword ptr [{context} + {_STACK_BYTES}]
        .end_scratch
    """


def _on_signal() -> str:
    put_back = "\n".join(
        f"mov rax, qword ptr [rcx + {8 * index}]\nmov qword ptr [rdx + {field}], rax\n"
        f"mov qword ptr [rcx + {8 * index}], 0"
        for index, field in enumerate(_BORROWED)
    )
    return f"""
    .routine on_signal                  ; the kernel passes the context in rdx, with or without SA_SIGINFO
        lea rax, [rip + @handlers]
        mov r11, qword ptr [rax + r11*8]
        lea rax, [rsp + 8]
        cmp rax, rdx
        jne @on_signal.plain            ; called by another handler
        cmp dword ptr [rip + @watched_bits], 0
        jne @interrupt_call
    on_signal.ordinary:
        {_is_on_signal_stack("rsp", "rdx")}
        jae @on_signal.plain
        {_is_on_signal_stack(f"qword ptr [rdx + {_RSP}]", "rdx")}
        jb @on_signal.plain             ; the handler that was interrupted will wipe
        test dword ptr [rdx + {_STACK_FLAGS}], {_SS_AUTODISARM}
        jne @on_signal.plain            ; the handler may leave the stack and come back to it later
        lea rax, [rip + @resume_wiping]
        cmp rax, qword ptr [rdx + {_RIP}]
        jne @on_signal.handle
        mov rcx, qword ptr [rdx + {_RSP}] ; a signal that was waiting: the handler must see the program's own state
        {put_back}
        add qword ptr [rdx + {_RSP}], {_DEPTH}
    on_signal.handle:
        push qword ptr [rip + @saved_places]
        .cfa rsp, 16
        lock inc qword ptr [rip + @running_handlers]
        xor eax, eax
        call r11
        lock dec qword ptr [rip + @running_handlers]
        pop rbp                         ; every register is free now, since the kernel is about to load them all
        .cfa rsp, 8
        jmp @after_handler
    on_signal.plain:
        xor eax, eax
        jmp r11
    """


def _after_handler() -> str:
    borrow = "\n".join(
        f"mov rax, qword ptr [rbx + {field}]\nmov qword ptr [r12 + {8 * index}], rax"
        for index, field in enumerate(_BORROWED)
    )
    return f"""
    .routine after_handler              ; rbp is `saved_places` from before the handler, which may have changed anything
        lea rbx, [rsp + 8]
        {_is_on_signal_stack("rsp", "rbx")}
        jae @after_handler.done
        mov r12, qword ptr [rbx + {_RSP}]
        {_is_on_signal_stack("r12", "rbx")}
        jb @after_handler.done
        xor r13d, r13d                  ; 1 if the kernel's frame can be wiped too
        cmp word ptr [rbx + {_CS}], {_USER_64_BIT}
        jne @after_handler.below
        test dword ptr [rbx + {_RFLAGS}], {_TRAP_FLAG | _DIRECTION_FLAG}
        jne @after_handler.below
        sub r12, {_DEPTH}
        {_is_on_signal_stack("r12", "rbx")}
        jb @after_handler.below
        push rax
        .cfa rsp, 16
        mov rdi, r12
        call @is_on_own_stack           ; a fibre or a goroutine may have no room left, and nothing to say so
        pop rax
        .cfa rsp, 8
        jae @after_handler.below
        mov rdi, r12
        call @is_writable
        jne @after_handler.below
        add rdi, {_DEPTH - RED_ZONE - 8}
        call @is_writable
        sete r13b
    after_handler.below:
        mov r14, rsp
        cmp rbp, qword ptr [rip + @saved_places]
        jne @after_handler.above
        sub r14, 16
        mov rdi, qword ptr [rbx + {_STACK}]
        mov rsi, r14
        call @zero_stack
    after_handler.above:
        test r13d, r13d
        je @after_handler.done
        {borrow}
        mov rcx, qword ptr [rbx + {_STACK}]
        add rcx, qword ptr [rbx + {_STACK_BYTES}]
        sub rcx, r14
        lea rax, [rip + @resume_wiping]
        mov qword ptr [rbx + {_RAX}], 0
        mov qword ptr [rbx + {_RCX}], rcx
        mov qword ptr [rbx + {_RDI}], r14
        mov qword ptr [rbx + {_RSP}], r12
        mov qword ptr [rbx + {_RIP}], rax
    after_handler.done:
        ret
    """


def _resume_wiping() -> str:
    restore = "\n".join(
        f"pop {register}\n.cfa rsp, {_DEPTH - 8 * count}\nmov qword ptr [rsp - 8], 0"
        for count, register in enumerate(("rax", "rcx", "rdi"), 1)
    )
    return f"""
    .routine resume_wiping              ; none of these changes the flags
        .cfa rsp, {_DEPTH}
        .saved rip, {-RED_ZONE - 8}
        rep stosb byte ptr [rdi], al
        {restore}
        ret {RED_ZONE}
    """
