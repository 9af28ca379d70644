"""The one Unicorn processor, with its memory and kernel, and the system instructions that it leaves to a model."""

import mmap
import struct
from collections.abc import Mapping
from typing import Any

import unicorn
from unicorn import x86_const as x86
from zeroize_analysis.facts import Instruction
from zeroize_analysis.x86_64.decode import NAMES, R8, R9, R10, R11, RAX, RBX, RCX, RDI, RDX, RSI
from zeroize_patches.x86_64.processor import AVX, AVX512, AVX512_AREA, FXSAVE_AREA, SSE2

from .endings import FaultError
from .memory import WORD_MASK, Memory
from .system import THREAD, System

GENERAL = tuple(getattr(x86, f"UC_X86_REG_{name.upper()}") for name in NAMES)
RIP, FLAGS = x86.UC_X86_REG_RIP, x86.UC_X86_REG_EFLAGS
TRAP, BREAKPOINT = b"\xcc", 3
MODELLED = frozenset({"cpuid", "xgetbv", "rdtsc", "rdpkru", "wrpkru", "syscall"})
# Of a signal frame. The middle one is AMD's, with its hole.
REGISTER_AREA = {SSE2: FXSAVE_AREA, AVX: 2440, AVX512: AVX512_AREA}

_TRANSLATIONS = 64 << 20  # instead of 1 GiB, which `ulimit -v` may refuse
_SAVES_SSE = 1 << 9  # without this bit of cr4, `fxsave` skips the xmm registers
_SYSTEM_ARGUMENTS = (RDI, RSI, RDX, R10, R8, R9)
_ENABLED_STATE = {SSE2: 0x3, AVX: 0x7, AVX512: 0xE7}
_OSXSAVE_AND_AVX, _STATE_LEAF, _DOUBLEWORD = 1 << 27 | 1 << 28, 13, 0xFFFF_FFFF
# SSE4.2, AES-NI and PCLMUL, without BMI, SHA or RDRAND; with protection keys, which are not enforced.
_CPUID = {
    0: (7, *struct.unpack("<III", b"GenuntelineI")),
    1: (0x206C1, 0x800, 0x0298_2203, 0x078B_FBFD),
    7: (0, 0, 0x18, 0),
    0x8000_0000: (0x8000_0001, 0, 0, 0),
    0x8000_0001: (0, 0, 1, 0x2010_0800),
}


def new_unicorn() -> Any:
    """Unicorn ends the process with exit code 1 if it cannot map its buffer, so the room is tested first."""
    engine: Any = unicorn.Uc(unicorn.UC_ARCH_X86, unicorn.UC_MODE_64)
    engine.ctl_set_tcg_buffer_size(_TRANSLATIONS)
    mmap.mmap(-1, 2 * _TRANSLATIONS, flags=mmap.MAP_PRIVATE).close()  # twice, for the tables that come with it
    engine.reg_read(RIP)  # the first use maps the buffer
    return engine


class Cpu:
    """Unicorn has no AVX. Above SSE2 the processor only says that it has, and the caller must model the rest."""

    def __init__(self, level: int = SSE2) -> None:
        self.level = level
        self.unicorn: Any = new_unicorn()
        self.memory = Memory(self.unicorn)
        self.system = System(self.memory)
        for register, value in (
            (x86.UC_X86_REG_FS_BASE, THREAD),
            (x86.UC_X86_REG_CR4, _SAVES_SSE),
            (x86.UC_X86_REG_FPCW, 0x37F),
            (x86.UC_X86_REG_FPTAG, 0xFFFF),
            (x86.UC_X86_REG_MXCSR, 0x1F80),
        ):
            self.unicorn.reg_write(register, value)

    def general(self) -> tuple[int, ...]:
        return tuple(self.unicorn.reg_read_batch(GENERAL))

    def set_general(self, values: Mapping[int, int]) -> None:
        self.unicorn.reg_write_batch([(GENERAL[number], value & WORD_MASK) for number, value in values.items()])

    def perform(self, found: Instruction) -> None:
        """One of the `MODELLED` instructions."""
        general, state = self.general(), self.system.state
        match found.mnemonic:
            case "syscall":
                result = self.system.call(general[RAX], *(general[number] for number in _SYSTEM_ARGUMENTS))
                self.set_general({RAX: result, RCX: found.address + found.size, R11: self.unicorn.reg_read(FLAGS)})
            case "cpuid":
                self.set_general(dict(zip((RAX, RBX, RCX, RDX), self._cpuid(general[RAX] & _DOUBLEWORD), strict=True)))
            case "xgetbv":
                self.set_general({RAX: _ENABLED_STATE[self.level], RDX: 0})
            case "rdtsc":
                state.ticks += 1000
                self.set_general({RAX: state.ticks, RDX: 0})
            case "rdpkru":
                self.set_general({RAX: state.pkru, RDX: 0})
            case _:
                if (general[RCX] | general[RDX]) & _DOUBLEWORD:
                    raise FaultError
                state.pkru = general[RAX] & _DOUBLEWORD

    def _cpuid(self, leaf: int) -> tuple[int, ...]:
        eax, ebx, ecx, edx = _CPUID.get(leaf, (0, 0, 0, 0))
        if self.level == SSE2:
            return eax, ebx, ecx, edx
        if leaf == _STATE_LEAF:
            return 0, REGISTER_AREA[self.level], 0, 0
        return eax, ebx, ecx | _OSXSAVE_AND_AVX if leaf == 1 else ecx, edx
