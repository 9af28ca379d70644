"""The rare paths among a domain's stacks: finding or making one, and dealing with calls that do not come back.

A call that `longjmp` has left looks just like one that waits in a callback. So a suspended call always keeps its
frames, and only the unused part of its stack is unmapped. Its stack is taken away only when there are very many, it
is old, and its outer frame has been overwritten.
"""

import errno

from zeroize_patches.specs import Isolation
from zeroize_patches.x86_64.abi import PAGE, RED_ZONE
from zeroize_patches.x86_64.domains import (
    AGE,
    AWAY,
    BEING_CHANGED,
    CALLER,
    CELL_AT,
    COPIES_STACKS,
    FIRST_STACK,
    GUARD_PAGES,
    HASH,
    IS_SHRUNK,
    LAST_USED,
    LOW,
    NEXT,
    NEXT_SUSPECT,
    OWN_THREAD,
    SIZE,
    STACK,
    SUSPENDED,
    THREAD,
    TICKET,
    domain,
)
from zeroize_patches.x86_64.heap import next_symbol
from zeroize_patches.x86_64.linkage import gnu_hash, text
from zeroize_patches.x86_64.system import MSYNC, MUNMAP, SCHED_YIELD, die, saving, system_call, test_readable

IMPORTS = next_symbol.IMPORTS
KEPT_WHOLE, KEPT = 4, 256  # suspended stacks before any is shrunk, and stacks before any is taken away
_SUSPECTS = 32  # looked at before one more stack is made
_LEAST_AGE = 64  # a call is spared until this many later ones have found no idle stack
# greenlet copies a waiting stack away and back, so in its process an overwritten frame proves nothing.
_STACK_COPIER = "PyInit__greenlet"
_PRESERVED = ("rax", "rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15")
_DEEPEST_WORDS = 48
_LOADER_DEPTH = 1024  # of dl_iterate_phdr and our callback
_RETIRED = 1  # as a caller


def routines(isolation: Isolation) -> str:
    return "".join(
        [
            _find_stack(isolation.stack_size),
            _taking_away(isolation.stack_size),
            _resizing(),
            _find_suspended(),
            _is_gone(),
            _retire(),
            die("no_private_stack", "out of memory for a private stack"),
        ]
    )


def _preserving(name: str, gives_cell: bool = False) -> str:
    """Starts a routine whose body has the domain in r15 and many registers to use. It may give a cell in rbx."""
    push, pop = saving(*_PRESERVED)
    same = "\n".join(f".same r{n}" for n in range(12, 16))
    zeros = "\n".join(f"push 0\n.cfa rsp, {16 + 8 * n}" for n in range(_DEEPEST_WORDS))
    saved = "\n".join(f".saved r{n}, {-16 - 8 * _PRESERVED.index(f'r{n}')}" for n in range(12, 16))
    return f"""
    .routine {name}
        .clobbers {"rbx" if gives_cell else "nothing"}
        {push}
        {saved}
        {domain("r15")}
        call @{name}_body
        {pop}
        {same}
        {zeros}
        add rsp, {8 * _DEEPEST_WORDS}
        .cfa rsp, 8
        ret

    .routine {name}_body
        .clobbers caller_saved, {"rbx, " if gives_cell else ""}r12, r13, r14
    """


def _each_stack(name: str, done: str) -> str:
    """Starts a loop with each cell in rbx. A jump to `name` goes on to the next."""
    return f"""
        lea rbx, [r15 + {FIRST_STACK - NEXT}]
    {name}:
        mov rbx, qword ptr [rbx + {NEXT}]
        test rbx, rbx
        je @{done}
    """


def _hold_suspended(otherwise: str) -> str:
    """Keeps the call of the cell in rbx from resuming, until the rsp that this leaves in r14 is put back."""
    return f"""
        mov rax, qword ptr [rbx + {SUSPENDED}]
        cmp rax, {BEING_CHANGED}
        jbe @{otherwise}
        mov ecx, {BEING_CHANGED}
        lock cmpxchg qword ptr [rbx + {SUSPENDED}], rcx
        jne @{otherwise}
        mov r14, rax
    """


def _take_away(least_age: int) -> str:
    return f"push {least_age}\n.cfa rsp, 16\ncall @take_away\npop rax\n.cfa rsp, 8"


def _find_stack(size: int) -> str:
    return f"""
    {_preserving("find_stack", gives_cell=True)} ; for the outer frame on rbp
        call @lock_again
        {_each_stack("find_stack.idle", "find_stack.all_busy")}
        cmp qword ptr [rbx + {CALLER}], 0
        jne @find_stack.idle
        cmp qword ptr [rbx + {SIZE}], {size}
        jb @find_stack.idle
        mov qword ptr [rbp - {CELL_AT}], rbx
        xor eax, eax
        lock cmpxchg qword ptr [rbx + {CALLER}], rbp
        jne @find_stack.idle
    find_stack.found:
        {OWN_THREAD}
        {HASH}
        mov qword ptr [r15 + rax*8 + {LAST_USED}], rbx
        ret
    find_stack.all_busy:
        lock inc dword ptr [r15 + {AGE}]
        xor r12d, r12d                  ; stacks
        xor r13d, r13d                  ; those that are suspended and whole
        {_each_stack("find_stack.busy", "find_stack.counted")}
        inc r12d
        cmp qword ptr [rbx + {SUSPENDED}], 0
        je @find_stack.busy
        cmp byte ptr [rbx + {IS_SHRUNK}], 0
        jne @find_stack.busy
        inc r13d
        cmp r13d, {KEPT_WHOLE}
        jbe @find_stack.busy
        call @shrink
        jmp @find_stack.busy
    find_stack.counted:
        cmp r12d, {KEPT}
        jb @find_stack.new
        mov r13d, {_SUSPECTS}
        {_take_away(_LEAST_AGE)}
        je @find_stack.found
    find_stack.new:
        mov edi, {STACK}
        mov esi, {size}
        call @map_region
        test rbx, rbx
        jne @find_stack.link
        lea r13d, [r12 + 1]
        {_take_away(1)}
        je @find_stack.found
        jmp @no_private_stack
    find_stack.link:
        mov qword ptr [rbp - {CELL_AT}], rbx
        mov qword ptr [rbx + {CALLER}], rbp
        mov rax, qword ptr [r15 + {FIRST_STACK}]
    find_stack.again:
        mov qword ptr [rbx + {NEXT}], rax
        lock cmpxchg qword ptr [r15 + {FIRST_STACK}], rbx
        jne @find_stack.again
        jmp @find_stack.found
    """


def _taking_away(size: int) -> str:
    return f"""
    .routine take_away                  ; a stack from an abandoned call, among the next r13. ZF if it has, in rbx.
        .clobbers caller_saved, rbx, r12, r13, r14
        mov rbx, qword ptr [r15 + {NEXT_SUSPECT}]
        test rbx, rbx
        cmove rbx, qword ptr [r15 + {FIRST_STACK}]
        test rbx, rbx
        je @take_away.none
        mov rax, qword ptr [rbx + {NEXT}]
        mov qword ptr [r15 + {NEXT_SUSPECT}], rax
        cmp qword ptr [rbx + {SIZE}], {size}
        jb @take_away.next
        {_hold_suspended("take_away.running")}
        mov eax, dword ptr [r15 + {AGE}]
        sub ax, word ptr [rbx + {TICKET}]
        movzx eax, ax
        cmp eax, dword ptr [rsp + 8]
        jb @take_away.spared
        call @is_gone
        je @take_away.suspended
    take_away.spared:
        mov qword ptr [rbx + {SUSPENDED}], r14
    take_away.next:
        dec r13d
        jne @take_away
    take_away.none:
        or eax, 1
        ret
    take_away.running:                  ; a signal handler may have jumped out of it. Only its own thread can tell.
        {OWN_THREAD}
        cmp rax, qword ptr [rbx + {THREAD}]
        jne @take_away.next
        cmp qword ptr [rbx + {SUSPENDED}], 0
        jne @take_away.next
        call @is_gone
        jne @take_away.next
        jmp @take_away.renew
    take_away.suspended:
        mov rax, qword ptr [rbx + {THREAD}]
        call @end_absence
    take_away.renew:                    ; with new pages, so that what the abandoned call held is gone
        mov eax, dword ptr [r15 + {AGE}]
        mov word ptr [rbx + {TICKET}], ax
        mov qword ptr [rbp - {CELL_AT}], rbx
        mov qword ptr [rbx + {CALLER}], rbp
        mov rdi, qword ptr [rbx + {LOW}]
        sub rdi, {GUARD_PAGES}
        mov r12, qword ptr [rbx + {LOW}]
        add r12, qword ptr [rbx + {SIZE}]
        cmp byte ptr [rbx + {IS_SHRUNK}], 0
        je @take_away.unmap
        {_lowest_kept("rdi")}
    take_away.unmap:
        mov rsi, r12
        sub rsi, rdi
        {system_call(MUNMAP)}
        mov rsi, r12
        call @map_below
        mov qword ptr [rbx + {SUSPENDED}], 0
        xor eax, eax
        ret

    .routine end_absence                ; of the call in rbx, if it is still counted for the thread in rax
        .clobbers rax, rcx
        xor ecx, ecx
        test rax, rax
        je @end_absence.done
        lock cmpxchg qword ptr [rbx + {THREAD}], rcx
        jne @end_absence.done
        {HASH}
        lock dec dword ptr [r15 + rax*4 + {AWAY}]
    end_absence.done:
        ret
    """


def _lowest_kept(register: str) -> str:
    """Of a stack that is suspended with its rsp in r14."""
    return f"lea {register}, [r14 - {RED_ZONE}]\nand {register}, {-PAGE}"


def _resizing() -> str:
    return f"""
    .routine shrink                     ; the suspended stack in rbx
        .clobbers rax, rcx, rsi, rdi, r11, r14
        {_hold_suspended("shrink.done")}
        cmp byte ptr [rbx + {IS_SHRUNK}], 0
        jne @shrink.shrunk
        mov byte ptr [rbx + {IS_SHRUNK}], 1
        mov rdi, qword ptr [rbx + {LOW}]
        sub rdi, {GUARD_PAGES}
        {_lowest_kept("rsi")}
        sub rsi, rdi
        {system_call(MUNMAP)}
    shrink.shrunk:
        mov qword ptr [rbx + {SUSPENDED}], r14
    shrink.done:
        ret

    {_preserving("grow_again")}         ; the stack in rbx, which was suspended with its rsp in r13
        .falls_into map_below
        mov r14, r13
        {_lowest_kept("rsi")}

    .routine map_below                  ; the stack in rbx, up to rsi
        .clobbers caller_saved
        mov rdi, qword ptr [rbx + {LOW}]
        sub rdi, {GUARD_PAGES}
        sub rsi, rdi
        call @reserve_at
        jne @no_private_stack
        add rdi, {GUARD_PAGES}
        sub rsi, {GUARD_PAGES}
        call @furnish
        jne @no_private_stack
        mov byte ptr [rbx + {IS_SHRUNK}], 0
        jmp @lock_region

    {_preserving("yield_processor")}
        {system_call(SCHED_YIELD)}
        ret
    """


def _find_suspended() -> str:
    return f"""
    {_preserving("find_suspended", gives_cell=True)} ; a call that this thread has suspended and not abandoned, or 0
        {_each_stack("find_suspended.next", "find_suspended.done")}
        {OWN_THREAD}
        cmp rax, qword ptr [rbx + {THREAD}]
        jne @find_suspended.next
        cmp qword ptr [rbx + {SUSPENDED}], 0
        je @find_suspended.next
        call @is_gone
        jne @find_suspended.done
        {OWN_THREAD}
        call @end_absence
        jmp @find_suspended.next
    find_suspended.done:
        ret
    """


def _is_gone() -> str:
    vectors = list(enumerate(f"xmm{n}" for n in range(16)))
    save = "\n".join(f"movups xmmword ptr [rsp + {16 * n}], {name}" for n, name in vectors)
    restore = "\n".join(f"movups {name}, xmmword ptr [rsp + {16 * n}]" for n, name in vectors)
    return f"""
    .routine is_gone                    ; ZF if the outer frame of the call in rbx no longer names its cell
        .clobbers caller_saved
        mov rsi, qword ptr [rbx + {CALLER}]
        cmp rsi, {_RETIRED}
        jbe @is_gone.no
        cmp dword ptr [r15 + {COPIES_STACKS}], 0
        jne @is_gone.no
        sub rsi, {CELL_AT}
        mov rax, rsi
        xor rax, rsp
        cmp rax, {PAGE}
        jb @is_gone.read
        {test_readable()}
        jne @is_gone.read
        mov rdi, rsi                    ; it is unmapped, or else under some key
        and rdi, {-PAGE}
        mov esi, {PAGE}
        {system_call(MSYNC)}
        cmp eax, {-errno.ENOMEM}
        ret
    is_gone.read:
        cmp rbx, qword ptr [rsi]
        jne @is_gone.overwritten
    is_gone.no:
        or eax, 1
        ret
    is_gone.overwritten:
        push rbp
        .cfa rsp, 16
        .saved rbp, -16
        mov rbp, rsp
        .cfa rbp, 16
        sub rsp, {16 * len(vectors)}
        and rsp, -16
        {save}
        lea rdi, [rip + @stack_copier]
        mov esi, {gnu_hash(_STACK_COPIER)}
        call @find_anywhere
        {restore}
        test rax, rax
        setne byte ptr [r15 + {COPIES_STACKS}]
        sub rsp, {_LOADER_DEPTH}
        mov rdi, rsp
        mov rcx, rbp
        sub rcx, rdi
        xor eax, eax
        rep stosb byte ptr [rdi], al
        leave
        .cfa rsp, 8
        .same rbp
        cmp dword ptr [r15 + {COPIES_STACKS}], 0
        ret
        {text("stack_copier", _STACK_COPIER.encode())}
    {next_symbol.find_anywhere()}
    """


def _retire() -> str:
    return f"""
    .routine retire_stacks              ; unmaps the idle ones, for good
        .clobbers rax, rcx, rsi, rdi, r11, rbx
        {_each_stack("retire_stacks.next", "retire_stacks.done")}
        xor eax, eax
        mov ecx, {_RETIRED}
        lock cmpxchg qword ptr [rbx + {CALLER}], rcx
        jne @retire_stacks.next
        mov rdi, qword ptr [rbx + {LOW}]
        mov rsi, qword ptr [rbx + {SIZE}]
        mov qword ptr [rbx + {SIZE}], 0
        sub rdi, {GUARD_PAGES}
        add rsi, {GUARD_PAGES}
        {system_call(MUNMAP)}
        jmp @retire_stacks.next
    retire_stacks.done:
        ret
    """
