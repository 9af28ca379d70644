"""The ways from a trampoline into runtime/isolation/stack_pool.c, and back out of it into the loader.

They run on the caller's stack, in the middle of a call. So each keeps every register, and wipes the frames of the C.
"""

from zeroize_patches.x86_64.abi import SCRATCH
from zeroize_patches.x86_64.domains import AWAY, HASH, THREAD
from zeroize_patches.x86_64.embedded import stack_taken
from zeroize_patches.x86_64.wiping.frames import FRAME

TARGET = "isolation"
_LOADER_DEPTH = 1024  # of dl_iterate_phdr and our callback
_ENTER = f"push rbp\n.cfa rsp, 16\nmov rbp, rsp\n{FRAME}"
_LEAVE = "leave\n.cfa rsp, 8\n.same rbp"
# Each routine, how it passes the arguments to `pool_NAME`, and whether it gives a cell in rbx.
_WAYS_IN = (
    ("find_stack", "mov rdi, qword ptr [rbp]", True),  # for the outer frame on rbp
    ("find_suspended", "", True),
    ("grow_again", "mov rdi, rbx\nmov rsi, r13", False),  # the stack in rbx, whose rsp was that in r13
    ("yield_processor", "", False),
)


def routines() -> str:
    return "".join(_way_in(*way) for way in _WAYS_IN) + _wipe_frames() + _END_ABSENCE + _look_for_stack_copier()


def _way_in(name: str, arguments: str, gives_cell: bool) -> str:
    push = "\n".join(f"push {register}" for register in SCRATCH)
    pop = "\n".join(f"pop {register}" for register in reversed(SCRATCH))
    return f"""
    .routine {name}
        .clobbers {"rbx" if gives_cell else "nothing"}
        {_ENTER}
        {push}
        and rsp, -16
        {arguments}
        call @pool_{name}
        {"mov rbx, rax" if gives_cell else ""}
        lea rsp, [rbp - {8 * len(SCRATCH)}]
        {pop}
        {_LEAVE}
        jmp @wipe_pool_frames
    """


def _wipe_frames() -> str:
    saved = 2 + len(SCRATCH)  # with rbp, and a word of alignment
    deepest = max(stack_taken(TARGET, f"pool_{name}") for name, *_ in _WAYS_IN) // 8
    words = saved + deepest + 2 + 8  # what the assembly below the C pushes; `detect` takes the most
    zeros = "\n".join(f"push 0\n.cfa rsp, {16 + 8 * n}" for n in range(words))
    return f"""
    .routine wipe_pool_frames
        .clobbers nothing
        {zeros}
        add rsp, {8 * words}
        .cfa rsp, 8
        ret
    """


# Every callback ends with this, so it does not go into the C, which has it as `end_absence_of`.
_END_ABSENCE = f"""
    .routine end_absence                ; of the call in rbx, if the domain in r15 still counts it for the thread in rax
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


def _look_for_stack_copier() -> str:
    vectors = list(enumerate(f"xmm{n}" for n in range(16)))
    save = "\n".join(f"movups xmmword ptr [rsp + {16 * n}], {name}" for n, name in vectors)
    restore = "\n".join(f"movups {name}, xmmword ptr [rsp + {16 * n}]" for n, name in vectors)
    return f"""
    .routine look_for_stack_copier
        .clobbers caller_saved
        {_ENTER}
        sub rsp, {16 * len(vectors)}
        {save}
        call @has_stack_copier
        {restore}
        mov edx, eax
        sub rsp, {_LOADER_DEPTH}
        mov rdi, rsp
        mov ecx, {16 * len(vectors) + _LOADER_DEPTH}
        xor eax, eax
        rep stosb byte ptr [rdi], al
        mov eax, edx
        {_LEAVE}
        ret
    """
