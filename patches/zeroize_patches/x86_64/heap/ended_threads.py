"""Wipes a thread's stack as the thread ends, for glibc keeps the stack to use it again.

Each new thread sets a key, whose destructor runs however the thread ends. The destructor asks to be run again until
the last round, so that it comes after the program's own. In the first round the key's value is the thread's record.
After that it is the stack's lowest address, with the number of rounds so far in its two low bits.
"""

from zeroize_patches.x86_64.system import keeping

from .interrupted_calls import SIGSETXID

# The registers in which each takes its attributes, the thread's function and that function's argument.
CREATORS = {"pthread_create": ("rsi", "rdx", "rcx"), "thrd_create": (None, "rsi", "rdx")}
_CALLED = "key_create getspecific setspecific self getattr_np attr_init attr_destroy attr_getstack attr_getstacksize"
IMPORTS = tuple(f"pthread_{name}" for name in _CALLED.split())
VARIABLES = {"thread_key": 8, "main_stack": 8}  # the key plus one, and an rsp of the first thread

_FUNCTION, _ARGUMENT, _STACK_BYTES, _TOP, _RECORD_BYTES = 0, 8, 16, 24, 32
_ROUNDS = 3  # a mask, and the count before the last of POSIX's four rounds
_ATTRIBUTES_BYTES = 64
# The thread's function starts this far down, so that its frame lies below those that run the destructor.
_GAP = 520
# Linux maps nothing else within 128 MiB below the top of the first thread's stack.
_MAIN_BELOW, _MAIN_ABOVE = 64 << 20, 64 << 10


def label(name: str) -> str:
    return f"watching_{name}"


def routines() -> str:
    return "".join(_create(name, *registers) for name, registers in CREATORS.items()) + _record() + _start_and_end()


def _create(name: str, attributes: str | None, function: str, argument: str) -> str:
    here = label(name)
    enter, leave = keeping("rbx", room=32)
    arguments = list(enumerate(("rdi", "rsi", "rdx", "rcx")))
    store = "\n".join(f"mov qword ptr [rsp + {8 * index}], {register}" for index, register in arguments)
    load = "\n".join(f"mov {register}, qword ptr [rsp + {8 * index}]" for index, register in arguments)
    return f"""
    .routine {here}
        {enter}
        {store}
        {f"mov rdi, {attributes}" if attributes else "xor edi, edi"}
        call @new_thread_record
        mov rbx, rax
        {load}
        test rbx, rbx
        je @{here}.create               ; a thread that is not wiped is better than none
        mov qword ptr [rbx + {_FUNCTION}], {function}
        mov qword ptr [rbx + {_ARGUMENT}], {argument}
        lea {function}, [rip + @start_thread]
        mov {argument}, rbx
    {here}.create:
        call qword ptr [rip + @slot.{name}]
        test eax, eax
        je @{here}.created
        mov rdi, rbx
        mov ebx, eax
        call qword ptr [rip + @first.free]
        mov eax, ebx
        jmp @{here}.done
    {here}.created:
        mov edi, {SIGSETXID}            ; glibc installs that handler with the first thread
        call @adopt_handler
        xor eax, eax
    {here}.done:
        {leave}
        ret
    """


def _record() -> str:
    enter, leave = keeping("rbx", "rbp", room=_ATTRIBUTES_BYTES)
    return f"""
    .routine new_thread_record          ; for a thread with the attributes at rdi, or the usual ones; 0 if there is none
        {enter}
        mov rbp, rdi
        xor ebx, ebx
        cmp dword ptr [rip + @thread_key], 0
        jne @new_thread_record.allocate
        mov rdi, rsp                    ; made only now, so that a program with one thread has every key
        lea rsi, [rip + @end_thread]
        call qword ptr [rip + @slot.pthread_key_create]
        test eax, eax
        jne @new_thread_record.done
        mov ecx, dword ptr [rsp]
        inc ecx
        lock cmpxchg dword ptr [rip + @thread_key], ecx
    new_thread_record.allocate:
        mov edi, {_RECORD_BYTES}
        call qword ptr [rip + @first.malloc]
        mov rbx, rax
        test rax, rax
        je @new_thread_record.done
        test rbp, rbp
        jne @new_thread_record.measure
        mov rbp, rsp
        mov rdi, rsp
        call qword ptr [rip + @slot.pthread_attr_init]
    new_thread_record.measure:
        mov rdi, rbp
        lea rsi, [rbx + {_STACK_BYTES}]
        call qword ptr [rip + @slot.pthread_attr_getstacksize]
    new_thread_record.done:
        mov rax, rbx
        {leave}
        ret
    """


def _start_and_end() -> str:
    start, started = keeping("rbx", room=_GAP)
    enter, leave = keeping("rbx", room=_ATTRIBUTES_BYTES + 16)
    key = "mov edi, dword ptr [rip + @thread_key]\ndec edi"
    return f"""
    .routine start_thread
        endbr64
        {start}
        mov rbx, rdi
        mov qword ptr [rbx + {_TOP}], rsp
        {key}
        mov rsi, rbx
        call qword ptr [rip + @slot.pthread_setspecific]
        mov rdi, qword ptr [rbx + {_ARGUMENT}]
        call qword ptr [rbx + {_FUNCTION}]
        {started}
        ret

    .routine end_thread
        endbr64
        mov eax, edi
        and eax, {_ROUNDS}
        je @find_stack
        cmp eax, {_ROUNDS}
        je @end_thread.wipe
        lea rsi, [rdi + 1]
        {key}
        jmp qword ptr [rip + @slot.pthread_setspecific]
    end_thread.wipe:
        sub rdi, rax
        lea rsi, [rsp - 8]
        jmp @zero_stack

    .routine find_stack                 ; in the first round, while the allocator still serves this thread
        {enter}
        call qword ptr [rip + @first.free]
        call qword ptr [rip + @slot.pthread_self]
        mov rdi, rax
        lea rsi, [rsp + 16]
        call qword ptr [rip + @slot.pthread_getattr_np]
        test eax, eax
        jne @find_stack.done
        lea rdi, [rsp + 16]
        mov rsi, rsp
        lea rdx, [rsp + 8]
        call qword ptr [rip + @slot.pthread_attr_getstack]
        lea rdi, [rsp + 16]
        call qword ptr [rip + @slot.pthread_attr_destroy]
        mov rsi, qword ptr [rsp]
        mov rax, rsp
        sub rax, rsi
        cmp rax, qword ptr [rsp + 8]
        jae @find_stack.done            ; with musl, a thread can end on a fibre's stack
        add rsi, {_ROUNDS}
        and rsi, {~_ROUNDS}
        inc rsi
        {key}
        call qword ptr [rip + @slot.pthread_setspecific]
    find_stack.done:
        {leave}
        ret

    .routine is_on_own_stack            ; CF if rdi is known to be on this thread's stack, and so not on a fibre's
        mov rax, rdi
        sub rax, qword ptr [rip + @main_stack]
        add rax, {_MAIN_BELOW}
        cmp rax, {_MAIN_BELOW + _MAIN_ABOVE}
        jb @is_on_own_stack.done
        mov eax, dword ptr [rip + @thread_key]
        test eax, eax
        je @is_on_own_stack.done
        push rdi
        .cfa rsp, 16
        lea edi, [rax - 1]
        call qword ptr [rip + @slot.pthread_getspecific]
        pop rdi
        .cfa rsp, 8
        test rax, rax
        je @is_on_own_stack.done
        test al, {_ROUNDS}
        jne @is_on_own_stack.done
        mov rcx, qword ptr [rax + {_TOP}]
        sub rcx, rdi
        cmp rcx, qword ptr [rax + {_STACK_BYTES}]
    is_on_own_stack.done:
        ret
    """
