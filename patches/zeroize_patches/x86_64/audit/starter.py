"""`start FILE NAME ARGUMENT...` executes FILE with NAME as its argv[0], which a POSIX shell cannot do.

Python finds its virtual environment by that name, and a multi-call program what it is to be.
"""

from zeroize_patches.x86_64.assembler import Assembly
from zeroize_patches.x86_64.linkage import text

_WRITE, _EXECVE, _EXIT, _CANNOT_EXECUTE = 1, 59, 60, 126
_MESSAGE = b"zeroize-rewrite: the hardened copy of the program cannot be executed\n"


def assemble() -> Assembly:
    assembly = Assembly()
    assembly.add(f"""
    .routine start                      ; rsp points at argc, then argv, a zero, and the environment
        mov rcx, qword ptr [rsp]
        mov rdi, qword ptr [rsp + 16]
        lea rsi, [rsp + 24]
        lea rdx, [rsp + rcx*8 + 16]
        mov eax, {_EXECVE}
        syscall
        mov edi, 2
        lea rsi, [rip + @message]
        mov edx, {len(_MESSAGE)}
        mov eax, {_WRITE}
        syscall
        mov edi, {_CANNOT_EXECUTE}
        mov eax, {_EXIT}
        syscall
        {text("message", _MESSAGE)}
    """)
    return assembly
