"""Takes a private stack for a call, and gives it back. A stack belongs to a call, and not to a thread.

A signal handler starts with every protection key shut, so it cannot run on such a stack. Unless the user or `run` has
ruled that out, signals that can wait are blocked while a thread is on it.
"""

from zeroize_patches.specs import Isolation, Settings
from zeroize_patches.x86_64.abi import PAGE, RED_ZONE
from zeroize_patches.x86_64.domains import (
    AWAY,
    BLOCKS_SIGNALS,
    CALLER,
    CELL_AT,
    FIRST_CELL,
    HASH,
    IS_WATCHED,
    KEEPS_KEY,
    KEY_BITS,
    LAST_USED,
    LOW,
    MASK_AT,
    OUTER_FRAME,
    OWN_THREAD,
    PROTECTS_HEAP,
    SAVED_AT,
    SIZE,
    STACK,
    SUSPENDED,
    THREAD,
    cell_of,
    domain,
    open_key,
    shut_key,
    unless_within,
)
from zeroize_patches.x86_64.system import SIGPROCMASK, saving, system_call
from zeroize_patches.x86_64.wiping.frames import FRAME
from zeroize_patches.x86_64.wiping.inner_frames import LEAST_LENGTH
from zeroize_patches.x86_64.wiping.wipe import ZERO, wipe_label

_BLOCK, _SET_MASK = 0, 2
# SIGILL, SIGTRAP, SIGBUS, SIGFPE, SIGSEGV and SIGSYS cannot wait.
_DEFERRED = ~sum(1 << number - 1 for number in (4, 5, 7, 8, 11, 31))
# Unused at the top of a stack, for an oversized copy of stack arguments to read.
TOP_SPARE = PAGE
SAVED_RBX = f".saved rbx, {-16 - SAVED_AT['rbx']}"
# Valgrind must see a change of stacks apart from the next change of rsp. The word is an unused one.
SWITCHED = "mov qword ptr [rsp], 0"
_TAKE_PUSHES = ("rax", "rcx", "rdx", "rsi")


def erase(words: int) -> str:
    """What has been popped, or pushed by a call."""
    return "\n".join(f"mov qword ptr [rsp - {8 * n}], 0" for n in range(1, words + 1))


def routines(isolation: Isolation) -> str:
    return _find_own_stack() + _take(isolation) + _masking()


def _find_own_stack() -> str:
    push, pop = saving("rax")
    return f"""
    .align 16
    .routine find_own_stack             ; the cell of the private stack that rsp is on in r11, or 0; ZF for 0
        .clobbers r11
        {push}
        {domain("rax")}
        {cell_of("r11", "rsp", "rax")}
        mov rax, rsp
        {unless_within("rax", "r11", STACK, "find_own_stack.none")}
        mov r11, qword ptr [r11 + {FIRST_CELL}]
        test r11, r11
        {pop}
        ret
        .cfa rsp, 16
    find_own_stack.none:
        xor r11d, r11d
        {pop}
        ret
    """


def _take(isolation: Isolation) -> str:
    push, pop = saving(*_TAKE_PUSHES)
    keep = "\n".join(f"mov qword ptr [rbp - {at}], {name}" for name, at in SAVED_AT.items() if name != "rbx")
    block = f"""
        cmp dword ptr [rsi + {IS_WATCHED}], 0
        jne @take_stack.open
        mov byte ptr [rbx + {BLOCKS_SIGNALS}], 1
        lea r11, [rbp - {MASK_AT}]
        call @block_signals
    """
    # A std::thread has inherited the open key, and the C++ library reads protected blocks between its calls to ours.
    note_inherited = f"""
        mov eax, edx
        {HASH}
        mov r11d, dword ptr [rsi + rax*4 + {AWAY}]
        xor ecx, ecx
        rdpkru
        and eax, dword ptr [rsi + {KEY_BITS}]
        or eax, r11d
        sete byte ptr [rbx + {KEEPS_KEY}]
    """
    return f"""
    .align 16
    .routine take_stack                 ; for the outer frame on rbp: its cell in rbx, and the rsp to run on in r11
        .clobbers r11, rbx
        {push}
        {keep}
        {domain("rsi")}
        {OWN_THREAD}
        mov rdx, rax
        {HASH}
        mov rbx, qword ptr [rsi + rax*8 + {LAST_USED}]
        test rbx, rbx
        je @take_stack.other
        cmp qword ptr [rbx + {SIZE}], {isolation.stack_size}
        jb @take_stack.other
        mov qword ptr [rbp - {CELL_AT}], rbx ; first: a frame that does not name its cell counts as gone
        xor eax, eax
        lock cmpxchg qword ptr [rbx + {CALLER}], rbp
        jne @take_stack.other
    take_stack.taken:
        mov qword ptr [rbx + {THREAD}], rdx
        mov dword ptr [rbx + {PROTECTS_HEAP}], 0 ; and the flags after it
        cmp dword ptr [rsi + {KEY_BITS}], 0
        je @take_stack.done
        {block if isolation.blocks_signals else ""}
    take_stack.open:
        {note_inherited if isolation.has_heap else ""}
        {open_key(f"dword ptr [rsi + {KEY_BITS}]")}
    take_stack.done:
        mov r11, qword ptr [rbx + {LOW}]
        add r11, qword ptr [rbx + {SIZE}]
        sub r11, {TOP_SPARE}
        {pop}
        {erase(len(_TAKE_PUSHES))}
        ret
        .cfa rsp, {8 + 8 * len(_TAKE_PUSHES)}
    take_stack.other:
        call @find_stack
        mov qword ptr [rsp - 8], 0
        jmp @take_stack.taken
    """


def _masking() -> str:
    """Each takes the place of the caller's mask in r11."""
    names = ("rax", "rcx", "rdx", "rsi", "rdi", "r10")
    push, pop = saving(*names)
    call = f"mov r10d, 8\n{system_call(SIGPROCMASK)}\nxor r11d, r11d"
    return f"""
    .routine block_signals
        .clobbers r11
        {push}
        mov edi, {_BLOCK}
        lea rsi, [rip + @deferred_signals]
        mov rdx, r11
        {call}
        {pop}
        {erase(len(names))}
        mov qword ptr [rsp - 8], 0
        ret

    .routine restore_signals
        .clobbers r11
        {push}
        mov edi, {_SET_MASK}
        mov rsi, r11
        xor edx, edx
        {call}
        {pop}
        ret
    deferred_signals:
        .data {_DEFERRED.to_bytes(8, "little", signed=True).hex()}
    """


def _free_stack(name: str) -> tuple[str, str]:
    """Frees the stack and shuts the key, unless the thread is in another call's callback. Sets ZF if no signal waits.

    The second part is the rare path, to be placed out of line.
    """
    usual = f"""
        {FRAME}
        {SAVED_RBX}
        lea rsp, [rbp - {OUTER_FRAME}]
        mov rbx, qword ptr [rbp - {CELL_AT}]
        call @find_own_stack            ; the caller may be on a private stack itself
        movzx ecx, byte ptr [rbx + {KEEPS_KEY}]
        or rcx, r11
        movzx r11d, byte ptr [rbx + {BLOCKS_SIGNALS}]
        mov qword ptr [rbx + {SUSPENDED}], 0 ; a child of vfork, or another unwinder, may have left it set
        mov qword ptr [rbx + {THREAD}], 0
        mov qword ptr [rbx + {CALLER}], 0
        jne @{name}.keyless
        {domain("r8")}
        cmp dword ptr [r8 + {KEY_BITS}], 0
        je @{name}.keyless
        mov r9, rax
        mov r10, rdx
        {OWN_THREAD}
        {HASH}
        cmp dword ptr [r8 + rax*4 + {AWAY}], 0
        jne @{name}.away
    {name}.shut:
        {shut_key(f"dword ptr [r8 + {KEY_BITS}]")}
    {name}.open:
        mov rax, r9
        mov rdx, r10
    {name}.keyless:
        mov rbx, qword ptr [rbp - {SAVED_AT["rbx"]}]
        .same rbx
        test r11d, r11d
    """
    rare = f"""
        {FRAME}
        {SAVED_RBX}
    {name}.away:
        call @find_suspended
        test rbx, rbx
        je @{name}.shut
        jmp @{name}.open
    """
    return usual, rare


def _leave() -> str:
    """It wipes the red zone too, where a forwarding frame that jumped to this entry point has left that address."""
    stores = (f"movdqu xmmword ptr [rbp - {at}], xmm{ZERO}" for at in range(16, OUTER_FRAME + RED_ZONE + 1, 16))
    clear = "\n".join([*stores, *(f"xor r{number}d, r{number}d" for number in range(8, 12)), "sub ecx, ecx"])
    return f"{clear}\nleave\n.cfa rsp, 8\n.same rbp\n{erase(1)}"


def give_back(settings: Settings) -> str:
    """Entered in the outer frame, with only results in the registers. It returns to the caller."""
    usual, rare = _free_stack("give_back")
    return f"""
    .align 16
    .routine give_back
        {usual}
        jne @give_back.signals
        {_leave()}
        {"lfence" if settings.is_fenced else ""}
        ret
        {FRAME}
    give_back.signals:                  ; those that waited leave their frames here, so this ends as any call does
        lea r11, [rbp - {LEAST_LENGTH}]
        call @arm
        lea r11, [rbp - {MASK_AT}]
        call @restore_signals
        mov ecx, {LEAST_LENGTH}
        jmp @{wipe_label(min(settings.step, 16), has_avx=False)}
        {rare}
    """


def give_back_and_resume(resume: str) -> str:
    """The same as an exception leaves the call."""
    usual, rare = _free_stack("give_back_and_resume")
    return f"""
    .routine give_back_and_resume
        {usual}
        je @give_back_and_resume.leave
        lea r11, [rbp - {MASK_AT}]
        call @restore_signals
    give_back_and_resume.leave:
        xorps xmm{ZERO}, xmm{ZERO}
        {_leave()}
        {resume}
        {rare}
    """
