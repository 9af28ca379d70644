"""The system calls that the added code makes for a private stack, and the thread state that they change."""

import struct
from typing import Any

from unicorn import x86_const as x86
from zeroize_patches.x86_64 import system
from zeroize_patches.x86_64.abi import PAGE

from .vector_model import BreachError

KEY = 3
KEY_BITS = 3 << 2 * KEY
_MAPPINGS = 0x3300_0000_0000
_ARGUMENTS = (x86.UC_X86_REG_RAX, x86.UC_X86_REG_RDI, x86.UC_X86_REG_RSI, x86.UC_X86_REG_RDX)
_HARMLESS = (system.MPROTECT, system.MADVISE, system.MLOCK2, system.PKEY_MPROTECT)


class Kernel:
    def __init__(self) -> None:
        self.pkru, self.blocked = KEY_BITS, 0
        self.mapping = range(0)  # the latest

    def call(self, cpu: Any, _: object) -> None:
        number, first, second, third = cpu.reg_read_batch(_ARGUMENTS)
        result = 0
        if number == system.MMAP:
            result = max(self.mapping.stop + PAGE, _MAPPINGS)
            self.mapping = range(result, result + second)
            cpu.mem_map(result, second)
        elif number == system.SIGPROCMASK:
            if third:
                cpu.mem_write(third, struct.pack("<Q", self.blocked))
            self.blocked = struct.unpack("<Q", cpu.mem_read(second, 8))[0] | self.blocked * (first == 0)
        elif number not in _HARMLESS:
            raise BreachError(f"it makes system call {number}")
        cpu.reg_write_batch([(x86.UC_X86_REG_RAX, result), (x86.UC_X86_REG_RCX, 1), (x86.UC_X86_REG_R11, 1)])
