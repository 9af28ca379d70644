"""Linux system calls, and small pieces that several routines share."""

import errno

from .directives import scratch

WRITE, MMAP, MPROTECT, MUNMAP, MADVISE, GETPID, KILL, MLOCK2 = 1, 9, 10, 11, 28, 39, 62, 325
OPEN, CLOSE, STAT, PREAD, ACCESS, EXECVE, READLINK = 2, 3, 4, 17, 21, 59, 89
SIGPROCMASK, PKEY_MPROTECT, PKEY_ALLOC, PKEY_FREE = 14, 329, 330, 331
SIGACTION, SCHED_YIELD, MREMAP, MSYNC, MUNLOCK, FUTEX = 13, 24, 25, 26, 150, 202
READ_WRITE = 3
O_CLOEXEC = 0x80000
PRIVATE_ANONYMOUS = 0x22
SYSCALL_FAILED = -4095  # as unsigned, this and above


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


def keeping(*registers: str, room: int = 0) -> tuple[str, str]:
    """The start and the end of a routine that uses these callee-saved registers and `room` bytes at rsp."""
    push, pop = saving(*registers)
    saved = "\n".join(f".saved {register}, {-16 - 8 * index}" for index, register in enumerate(registers))
    pushed = 8 + 8 * len(registers)
    room += -(pushed + room) % 16
    return f"{push}\n{saved}\nsub rsp, {room}\n.cfa rsp, {pushed + room}", f"add rsp, {room}\n.cfa rsp, {pushed}\n{pop}"
