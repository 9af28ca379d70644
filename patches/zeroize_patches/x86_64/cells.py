"""Small blocks of zeroed memory for what a thread keeps under an audit."""

from .abi import PAGE
from .system import die, map_zeros, saving

CELL = 64
POOL_BYTES = 16384 * CELL  # past this, each cell takes a page from the kernel


def allocate() -> str:
    """A zeroed cell in rax."""
    push, pop = saving("rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11")
    return f"""
    .routine allocate
        .clobbers rax
        mov eax, {CELL}
        lock xadd qword ptr [rip + @pool_used], rax
        cmp rax, {POOL_BYTES}
        jae @allocate.map
        push rcx
        .cfa rsp, 16
        lea rcx, [rip + @pool]
        add rax, rcx
        pop rcx
        .cfa rsp, 8
        ret
    allocate.map:
        {push}
        {map_zeros(PAGE)}
        {pop}
        ret
    {die("out_of_memory", "out of memory")}
    """
