"""The stacks that isolated calls run on: one for each thread, and one more for each call that it has suspended.

A signal handler starts with every protection key shut, so it cannot run on such a stack. While a key is in use,
signals that can wait are blocked until the call returns.
"""

from zeroize_patches.specs import Isolation
from zeroize_patches.x86_64.memory import BUCKET_BITS
from zeroize_patches.x86_64.system import SIGPROCMASK, saving

# A cell describes one stack. CALLER is the frame of the call that is on it, or 0.
OWNER, NEXT, CALLER, BOTTOM, SIGNAL_MASK = 0, 8, 16, 24, 32
# Below the trampoline's saved rbp, on the caller's stack: the cell, then what `take_stack` pushes.
CELL_AT, SCRATCH = 8, 64
_BLOCK, _SET_MASK = 0, 2
# SIGILL, SIGTRAP, SIGBUS, SIGFPE, SIGSEGV and SIGSYS cannot wait.
_DEFERRED = ~sum(1 << number - 1 for number in (4, 5, 7, 8, 11, 31))
_GOLDEN_RATIO = -0x61C88647
THREAD_HASH = f"mov rax, qword ptr fs:[0]\nimul eax, eax, {_GOLDEN_RATIO}\nshr eax, {32 - BUCKET_BITS}"
CHAIN = f"{THREAD_HASH}\nlea rdx, [rip + @stack_buckets]\nlea rdx, [rdx + rax*8 - {NEXT}]\nmov rax, qword ptr fs:[0]"


def erase(count: int, zero: str) -> str:
    """What was just popped, and the return address of a call made below it."""
    return "\n".join(f"mov qword ptr [rsp - {8 * (n + 1)}], {zero}" for n in range(count + 1))


def take(isolation: Isolation) -> str:
    """Called in a frame on rbp. Gives the rsp to run on in r11, and preserves every other register."""
    push, pop = saving("rax", "rcx", "rdx")
    save, restore = (text.replace(".cfa", ";") for text in saving("rsi", "rdi", "r10", "r11"))
    return f"""
    .align 16
    .routine take_stack
        {push}
        {CHAIN}
        mov r11, rax
    take_stack.next:
        mov rcx, qword ptr [rdx + {NEXT}]
        test rcx, rcx
        je @take_stack.none
        mov rdx, rcx
        cmp r11, qword ptr [rdx + {OWNER}]
        jne @take_stack.next
        mov rax, qword ptr [rdx + {CALLER}]
        test rax, rax
        jne @take_stack.busy
    take_stack.claim:
        mov qword ptr [rbp - {CELL_AT}], rdx ; first: a frame that does not name its cell counts as gone
        lock cmpxchg qword ptr [rdx + {CALLER}], rbp
        jne @take_stack.next
        mov r11, qword ptr [rdx + {BOTTOM}]
        test r11, r11
        je @take_stack.map
    take_stack.mapped:
        add r11, {isolation.stack_size}
        cmp dword ptr [rip + @key_bits], 0
        jne @take_stack.open
    take_stack.done:
        {pop}
        ret
        .cfa rsp, 32

    take_stack.busy:
        cmp rax, rbp                    ; the same frame again: that call was left by longjmp
        je @take_stack.claim
        mov rcx, rsp
        sub rcx, qword ptr [rdx + {BOTTOM}]
        cmp rcx, {isolation.stack_size}
        jae @take_stack.next
        lea r11, [rbp - {SCRATCH}]      ; a callback has come back in, and is on a private stack already
        and r11, -64
        mov qword ptr [rbp - {CELL_AT}], 0
        jmp @take_stack.done
    take_stack.none:
        call @find_abandoned
        test rdx, rdx
        jne @take_stack.claim
        call @adopt_cell
        xor eax, eax
        jmp @take_stack.claim
    take_stack.map:
        call @map_stack
        mov r11, qword ptr [rdx + {BOTTOM}]
        xor eax, eax
        jmp @take_stack.mapped

    take_stack.open:
        .outermost
        {save}
        push {_DEFERRED}
        mov rsi, rsp
        add rdx, {SIGNAL_MASK}
        xor edi, edi
        test rax, rax
        cmovne rdx, rdi                 ; after a longjmp the mask to go back to is the one saved then
        mov edi, {_BLOCK}
        mov r10d, 8
        mov eax, {SIGPROCMASK}
        syscall
        pop rsi
        xor ecx, ecx
        rdpkru
        or eax, dword ptr [rip + @key_bits]
        xor eax, dword ptr [rip + @key_bits]
        wrpkru
        {restore}
        {erase(4, "rcx")}
        jmp @take_stack.done
    """


def give_back(name: str, then: str) -> str:
    """Entered in the frame on rbp with only results in the registers. Leaves that frame, then does `then`."""
    scratch = "\n".join(f"mov qword ptr [rsp - {offset}], rcx" for offset in range(8, SCRATCH + 1, 8))
    return f"""
    .align 16
    .routine {name}
        .cfa rbp, 16
        .saved rbp, -16
        mov r8, qword ptr [rbp - {CELL_AT}]
        mov rsp, rbp
        test r8, r8
        je @{name}.nested
        cmp dword ptr [rip + @key_bits], 0
        jne @{name}.shut
        mov qword ptr [r8 + {CALLER}], 0
    {name}.nested:
        xor r8d, r8d
        sub ecx, ecx
        pop rbp
        .cfa rsp, 8
        .same rbp
        {scratch}
        {then}
        .cfa rbp, 16
        .saved rbp, -16
    {name}.shut:
        call @shut_key
        jmp @{name}.nested
    """


def shut_key() -> str:
    """Frees the cell in r8. The key stays open while the thread has another call suspended, on a fibre."""
    push, pop = saving("rax", "rdx", "rsi", "rdi")
    return f"""
    .routine shut_key
        {push}
        push qword ptr [r8 + {SIGNAL_MASK}]
        .cfa rsp, 48
        mov qword ptr [r8 + {CALLER}], 0
        {CHAIN}
    shut_key.next:
        mov rdx, qword ptr [rdx + {NEXT}]
        test rdx, rdx
        je @shut_key.last
        cmp rax, qword ptr [rdx + {OWNER}]
        jne @shut_key.next
        cmp qword ptr [rdx + {CALLER}], 0
        je @shut_key.next
        jmp @shut_key.unblock
    shut_key.last:
        xor ecx, ecx
        rdpkru
        or eax, dword ptr [rip + @key_bits]
        wrpkru
    shut_key.unblock:
        mov edi, {_SET_MASK}
        mov rsi, rsp
        xor edx, edx
        mov r10d, 8
        mov eax, {SIGPROCMASK}
        syscall
        xor r10d, r10d
        xor r11d, r11d
        pop rsi
        .cfa rsp, 40
        {pop}
        ret
    """
