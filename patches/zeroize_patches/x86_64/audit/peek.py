"""Makes a call and copies out the dead stack below it, as a stray read or a core dump would."""

from zeroize_patches.x86_64.assembler import Assembly

from .snapshot import COPY, FILL


def assemble(size: int) -> Assembly:
    """peek(a, b, c, d, e, function, copy) calls function(a, b, c, d, e) on a zeroed stack, and fills `copy`."""
    assembly = Assembly()
    assembly.add(f"""
    .routine peek
        endbr64
        push rax
        mov r10, rdi
        mov r11, rcx
        lea rdi, [rsp - {size + 8}]
        mov ecx, {size}
        xor eax, eax
        {FILL}
        mov rdi, r10
        mov rcx, r11
        call r9
        mov rdi, qword ptr [rsp + 16]
        lea rsi, [rsp - {size + 8}]
        mov ecx, {size}                 ; all but our own return address
        {COPY}
        pop rcx
        ret
    """)
    return assembly
