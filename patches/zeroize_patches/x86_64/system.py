"""Linux system calls, and small pieces that several routines share."""

import errno

from .directives import scratch

WRITE, MMAP, MPROTECT, MUNMAP, MADVISE, GETPID, KILL, MLOCK2 = 1, 9, 10, 11, 28, 39, 62, 325
SIGPROCMASK, PKEY_MPROTECT, PKEY_ALLOC, PKEY_FREE = 14, 329, 330, 331
READ_WRITE = 3
PRIVATE_ANONYMOUS = 0x22


def system_call(number: int) -> str:
    return scratch("rax, rcx, r11", f"mov eax, {number}\nsyscall")


def test_readable() -> str:
    """Sets ZF if the word at rsi cannot be read. The kernel reads it as a signal set, then refuses the request."""
    return f"mov edi, -1\nxor edx, edx\nmov r10d, 8\n{system_call(SIGPROCMASK)}\ncmp eax, {-errno.EFAULT}"


def saving(*registers: str) -> tuple[str, str]:
    """Pushes at the start of a routine and the pops that undo them, with their unwind rules."""
    numbered = list(enumerate(registers))
    push = "\n".join(f"push {register}\n.cfa rsp, {16 + 8 * index}" for index, register in numbered)
    pop = "\n".join(f"pop {register}\n.cfa rsp, {8 + 8 * index}" for index, register in reversed(numbered))
    return push, pop


def die(name: str, reason: str) -> str:
    """A routine that ends the process. An `.embed` of a target that uses runtime/services must follow."""
    message = f"zeroize-rewrite: {reason}\n".encode()
    return f"""
    .routine {name}
        .outermost
        lea rdi, [rip + @{name}.message]
        mov esi, {len(message)}
        call @die
        ud2
    {name}.message:
        .constant {message.hex()}
    """
