"""A processor of a given level that runs the added code, with a trap in place of each byte of the library's own."""

import struct
from collections.abc import Callable
from typing import Any

import unicorn
from unicorn import x86_const as x86
from zeroize_analysis.elf.image import Image, align_up
from zeroize_analysis.elf.unwind import UnwindTables
from zeroize_analysis.facts import Instruction
from zeroize_analysis.x86_64.decode import NAMES, RSP, Decoder, Operation, operation
from zeroize_patches.x86_64.abi import PAGE
from zeroize_patches.x86_64.processor import AVX, AVX512, SSE2

from . import vector_model
from .kernel import KEY, KEY_BITS, Kernel
from .vector_model import BreachError, Registers, Stores

BASE = 0x7F00_0000_0000
CALLER = 0x5500_0000_0000  # the return address
STACK_TOP = 0x7FFF_0000_0000
GENERAL = tuple(getattr(x86, f"UC_X86_REG_{name.upper()}") for name in NAMES)
RIP, FLAGS = x86.UC_X86_REG_RIP, x86.UC_X86_REG_EFLAGS
REGISTER_AREA = {SSE2: 512, AVX: 2440, AVX512: 2696}  # of a signal frame; the middle one is AMD's, with its hole
_ENABLED_STATE = {SSE2: 0x3, AVX: 0x7, AVX512: 0xE7}
_STACK_SIZE = 1 << 26
_ABOVE = 32 * PAGE  # for the most stack arguments that a policy can declare
_TRANSLATION_CACHE = 64 << 20  # instead of 1 GiB, which `ulimit -v` may refuse
_THREAD = 0x6600_0000_0000
_TRAP, _BREAKPOINT = b"\xcc", 3
_SYSTEM = ("cpuid", "xgetbv", "rdpkru", "wrpkru")
_MAX_INSTRUCTIONS = 20_000_000
_TIMEOUT_TRAPS = 2_000_000


def added_code(image: Image, start: int) -> dict[int, Instruction]:
    """Every instruction of the added code, found through its unwind records."""
    decoder, found = Decoder(image), {}
    for frame in (frame for frame in UnwindTables(image).all if frame.start >= start):
        address = frame.start
        while address < frame.end and (instruction := decoder.at(address)):
            found[address] = instruction
            address += instruction.size
    return found


class TrampolineEmulator:
    def __init__(self, image: Image, start: int, code: dict[int, Instruction], level: int) -> None:
        self.level, self.registers = level, Registers.filled(0, level)
        self.on_arrival: Callable[[int], None] = lambda address: None  # in the library's own code
        self.on_first_store: Callable[[], None] | None = None
        self._start, self._code = start, code
        self._runs: dict[int, tuple[list[Operation | Stores], int]] = {}
        self._traps = 0
        self.cpu: Any = unicorn.Uc(unicorn.UC_ARCH_X86, unicorn.UC_MODE_64)
        self.cpu.ctl_set_tcg_buffer_size(_TRANSLATION_CACHE)
        self.cpu.mem_map(BASE + image.start, align_up(image.end - image.start, PAGE))
        for load in image.loads:
            content = image.read(load.address, load.file_size)
            self.cpu.mem_write(BASE + load.address, content if load.address >= start else _TRAP * len(content))
        for address, found in code.items():
            if found.mnemonic in _SYSTEM or vector_model.is_modelled(operation(found.mnemonic, found.text)):
                self.cpu.mem_write(BASE + address, _TRAP)
        self.cpu.mem_map(STACK_TOP - _STACK_SIZE, _STACK_SIZE + _ABOVE)
        for page in (CALLER, _THREAD):
            self.cpu.mem_map(page, PAGE)
        self.cpu.mem_write(CALLER, _TRAP)
        self.cpu.mem_write(_THREAD, struct.pack("<Q", _THREAD))
        self.cpu.reg_write(x86.UC_X86_REG_FS_BASE, _THREAD)
        self.cpu.hook_add(unicorn.UC_HOOK_INTR, self._trap)
        self.kernel, self.has_key = Kernel(), False
        self.cpu.hook_add(unicorn.UC_HOOK_INSN, self.kernel.call, None, 1, 0, x86.UC_X86_INS_SYSCALL)
        self._returned = False

    def give_key(self, variables: dict[str, int]) -> None:
        """As the library's constructor does where the processor has protection keys."""
        for name, value in (("protection_key", KEY), ("key_bits", KEY_BITS)):
            self.cpu.mem_write(BASE + variables[name], struct.pack("<I", value))
        self.has_key = True

    def general(self) -> tuple[int, ...]:
        return tuple(self.cpu.reg_read_batch(GENERAL))

    def set_general(self, values: dict[int, int]) -> None:
        self.cpu.reg_write_batch([(GENERAL[number], value) for number, value in values.items()])

    def run(self, address: int) -> None:
        self._returned, self._traps = False, 0
        try:
            self.cpu.emu_start(BASE + address, 0, count=_MAX_INSTRUCTIONS)
        except unicorn.UcError as error:
            raise BreachError(f"it faults at {self.cpu.reg_read(RIP) - BASE:#x}: {error}") from None
        if not self._returned:
            raise BreachError("it does not return")

    def _trap(self, cpu: Any, number: int, _: object) -> None:
        address = cpu.reg_read(RIP) - 1
        self._traps += 1
        if number != _BREAKPOINT or self._traps > _TIMEOUT_TRAPS:
            raise BreachError(f"it faults or loops at {address + 1 - BASE:#x}")
        if address == CALLER:
            self._returned = True
            cpu.emu_stop()
        elif address - BASE < self._start:
            self.on_arrival(address - BASE)
        else:
            steps, end = self._runs.get(address) or self._runs.setdefault(address, self._read_run(address - BASE))
            for step in steps:
                self._perform(step)
            cpu.reg_write(RIP, BASE + end)

    def _read_run(self, address: int) -> tuple[list[Operation | Stores], int]:
        steps: list[Operation | Stores] = []
        while found := self._code.get(address):
            op = operation(found.mnemonic, found.text)
            if op.name not in _SYSTEM and not vector_model.is_modelled(op):
                break
            if vector_model.level_needed(op) > self.level:
                raise BreachError(f"`{found.mnemonic} {found.text}` at {address:#x} does not exist on this processor")
            store, address = vector_model.as_store(op), address + found.size
            if store and steps and isinstance(steps[-1], Stores) and (both := vector_model.merged(steps[-1], store)):
                steps[-1] = both
            else:
                steps.append(store or op)
        if not steps:
            raise BreachError(f"it runs into {address:#x}, where no instruction starts")
        return steps, address

    def _perform(self, step: Operation | Stores) -> None:
        if isinstance(step, Stores):
            self._store(step)
        elif step.name == "xgetbv":
            self.set_general({0: _ENABLED_STATE[self.level], 2: 0})
        elif step.name == "rdpkru":
            self.set_general({0: self.kernel.pkru, 2: 0})
        elif step.name == "wrpkru":
            self.kernel.pkru, ecx, edx = (value & 0xFFFF_FFFF for value in self.general()[:3])
            if ecx or edx:
                raise BreachError("`wrpkru` faults")
        elif step.name == "cpuid":
            features = 0 if self.level == SSE2 else 1 << 27 | 1 << 28
            is_state = self.cpu.reg_read(GENERAL[0]) == 13
            self.set_general({0: 0, 1: features * (not is_state), 2: 0, 3: REGISTER_AREA[self.level] * is_state})
        else:
            vector_model.perform(step, self.registers)

    def _store(self, stores: Stores) -> None:
        base, rsp = self.cpu.reg_read_batch((GENERAL[stores.base], GENERAL[RSP]))
        if check := self.on_first_store:
            self.on_first_store = None
            check()
        lowest = base + stores.lowest
        if stores.aligned and lowest % stores.width:
            raise BreachError(f"a store of {stores.width} bytes is misaligned")
        if lowest < rsp - 128:
            raise BreachError("it stores below the red zone")
        value = self.registers.vectors[stores.source][: stores.width]
        self.cpu.mem_write(lowest, value * (stores.size // stores.width))
