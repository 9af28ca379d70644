"""Runs the code that only a partial boundary has: the test of a return address, and the savers."""

import struct
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import unicorn
from unicorn import x86_const as x86
from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import align_up
from zeroize_analysis.x86_64.decode import NAMES, R11, RSP, Decoder, MemoryOperand, operation
from zeroize_patches.specs import ScratchRegisterSaver, Trampoline
from zeroize_patches.x86_64 import memory
from zeroize_patches.x86_64.abi import ARGUMENT_ALIGNMENT, PAGE
from zeroize_patches.x86_64.processor import AVX, SSE2

from zeroize_rewrite._contract import ARITHMETIC_FLAGS, CONSTANT_FLAGS, stack_residue
from zeroize_rewrite._core.emulate.cpu import FLAGS, GENERAL, RIP, new_unicorn
from zeroize_rewrite._core.manifest import Manifest
from zeroize_rewrite._core.manifest.model import EntryPatchPlace

from .breach import BreachError
from .trampoline_emulator import BASE, CALLER, STACK_TOP
from .trial import BEFORE, CALLERS_FRAME, PAINT, SCRATCH_NUMBERS, SECRET, SECRET_WORD

_STACK, _TOP, _MOST_STEPS, _CARRY = 4 * PAGE, STACK_TOP - PAGE - 8, 4000, 1
_FRAME = (CALLERS_FRAME * 8)[:3072]
_HALF = 16  # of a ymm register


def partial_runs(hardened: Image, manifest: Manifest) -> Iterator[tuple[str, Callable[[], None]]]:
    if manifest.partial is None:
        return
    runner = cache(partial(_Runner, hardened, manifest))
    entries = {entry.real: (manifest.code + offset, entry) for offset, entry in manifest.entries}

    def saver(place: EntryPatchPlace, level: int) -> None:
        runner().saver(place, *entries[place.patch.real], level)

    yield "the test of a return address", lambda: runner().inside_test()
    for place in (place for place in manifest.entry_patches if place.patch.saver):
        yield from ((f"the saver of {place.patch.real:#x}", partial(saver, place, level)) for level in (SSE2, AVX))


class _Runner:
    def __init__(self, hardened: Image, manifest: Manifest) -> None:
        assert manifest.partial
        self._manifest, self._partial, self._decoder = manifest, manifest.partial, Decoder(hardened)
        self._end, self._level = manifest.code + (manifest.outside_code or manifest.added.code_size), SSE2
        self._upper = [bytes(_HALF)] * 16  # Unicorn has no AVX
        self._cpu = cpu = new_unicorn()
        cpu.mem_map(BASE + hardened.start, align_up(hardened.end, PAGE) - hardened.start)
        cpu.mem_write(BASE + manifest.code, hardened.read(manifest.code, manifest.added.code_size))
        cpu.mem_map(STACK_TOP - _STACK, _STACK)
        cpu.mem_map(CALLER, PAGE)
        savers = BASE + manifest.code, BASE + manifest.code + self._partial.test - 1
        if self._partial.test:
            cpu.hook_add(unicorn.UC_HOOK_CODE, self._perform_wide_move, None, *savers)

    def inside_test(self) -> None:
        """The routine only compares with constants, so both sides of each that it or the manifest names show all."""
        test, borders = self._manifest.code + self._partial.test, set[int]()
        ranges = [*self._partial.inside, (test, self._end)]
        address, returns = test, 0
        while returns < 2 and (found := self._decoder.at(address)):
            address, op = address + found.size, operation(found.mnemonic, found.text)
            returns += op.name == "ret"
            if op.name == "lea" and op.memory:
                borders.add(address + op.memory.displacement)
        for border in sorted(borders.union(*ranges)):
            for place in (border, border + 1):
                self._start(BASE + place)
                self._cpu.mem_write(_TOP - 8, struct.pack("<Q", CALLER))
                self._cpu.reg_write(GENERAL[RSP], _TOP - 8)
                self._run(BASE + test, CALLER)
                if bool(self._cpu.reg_read(FLAGS) & _CARRY) != any(low < place <= high for low, high in ranges):
                    raise BreachError(f"it is wrong about {place:#x}")
                self._expect(BEFORE | {RSP: _TOP})

    def saver(self, place: EntryPatchPlace, trampoline: int, entry: Trampoline, level: int) -> None:
        cpu, start, self._level = self._cpu, BASE + self._manifest.code + place.destination, level
        cpu.mem_write(BASE + memory.addresses(self._manifest.data)["level"], struct.pack("<I", level))
        spec = place.patch.saver
        assert spec is not None
        if spec.copied < entry.copied or (entry.is_frameless and not spec.callers):
            raise BreachError("it may lose a stack argument")
        for other in (BASE + self._partial.inside[-1][1], *([CALLER] if spec.callers else [])):
            self._start(other)
            self._run(start, BASE + trampoline)
            self._expect(BEFORE | {RSP: _TOP})
        for caller in [BASE + at for at in spec.callers] or [CALLER]:
            self._call(start, trampoline, spec, caller)

    def _call(self, start: int, trampoline: int, spec: ScratchRegisterSaver, caller: int) -> None:
        cpu, level = self._cpu, self._level
        self._start(caller)
        vectors = self._vectors()
        self._run(start, BASE + trampoline)
        rsp = cpu.reg_read(GENERAL[RSP])
        self._expect({number: value for number, value in BEFORE.items() if number not in (RSP, R11)})
        (back,) = struct.unpack("<Q", cpu.mem_read(rsp, 8))
        if (rsp - _TOP) % ARGUMENT_ALIGNMENT or not start < back <= BASE + self._manifest.code + self._partial.test:
            raise BreachError("it does not call the trampoline as a caller outside the boundary would")
        if self._vectors() != vectors or cpu.mem_read(rsp + 8, spec.copied) != _FRAME[: spec.copied]:
            raise BreachError("an argument is lost")

        cpu.mem_write(STACK_TOP - _STACK, bytes(rsp - STACK_TOP + _STACK))  # as the trampoline does
        cpu.mem_write(rsp + 8, bytes([SECRET]) * spec.copied)
        left = BEFORE | dict.fromkeys(SCRATCH_NUMBERS, SECRET_WORD) | {RSP: rsp + 8}
        self._set(left, [bytes([SECRET]) * 2 * _HALF] * 16)
        cpu.reg_write(FLAGS, CONSTANT_FLAGS)
        self._run(back, caller)
        keeps = spec.registers
        self._expect(left | {n: BEFORE[n] for n in SCRATCH_NUMBERS if NAMES[n] in keeps} | {RSP: _TOP + 8})
        for number, (old, new) in enumerate(zip(vectors, self._vectors(), strict=True)):
            is_wide = f"ymm{number}" in keeps
            width = 2 * _HALF if is_wide and level == AVX else _HALF if is_wide or f"xmm{number}" in keeps else 0
            if new != old[:width].ljust(2 * _HALF, bytes([SECRET])):
                raise BreachError(f"vector register {number} is not as it should be")
        if stack_residue(bytes(cpu.mem_read(STACK_TOP - _STACK, _TOP - STACK_TOP + _STACK)), PAINT)[0]:
            raise BreachError("the stack is left dirty")
        if cpu.mem_read(_TOP + 8, len(_FRAME)) != _FRAME:
            raise BreachError("the caller's frame is changed")
        if cpu.reg_read(FLAGS) & ARITHMETIC_FLAGS != CONSTANT_FLAGS:
            raise BreachError("the flags are not constant")

    def _start(self, return_address: int) -> None:
        stack = bytes([PAINT]) * (_TOP - STACK_TOP + _STACK) + struct.pack("<Q", return_address) + _FRAME
        self._cpu.mem_write(STACK_TOP - _STACK, stack)
        self._set(BEFORE | {RSP: _TOP}, [bytes(range(n, n + 2 * _HALF)) for n in range(16)])

    def _set(self, general: dict[int, int], vectors: list[bytes]) -> None:
        self._cpu.reg_write_batch([(GENERAL[number], value) for number, value in general.items()])
        for number, value in enumerate(vectors):
            self._set_vector(number, value)

    def _set_vector(self, number: int, value: bytes) -> None:
        self._cpu.reg_write(x86.UC_X86_REG_XMM0 + number, int.from_bytes(value[:_HALF], "little"))
        self._upper[number] = value[_HALF:]

    def _vectors(self) -> list[bytes]:
        lower = (self._cpu.reg_read(x86.UC_X86_REG_XMM0 + number) for number in range(16))
        return [low.to_bytes(_HALF, "little") + high for low, high in zip(lower, self._upper, strict=True)]

    def _expect(self, general: dict[int, int]) -> None:
        for number, value in general.items():
            if self._cpu.reg_read(GENERAL[number]) != value:
                raise BreachError(f"{NAMES[number]} is not as it should be")

    def _run(self, start: int, end: int) -> None:
        """Unicorn stops at an instruction that it lacks, and is sent on behind it."""
        cpu, self._resume = self._cpu, start
        while self._resume:
            address, self._resume = self._resume, 0
            cpu.ctl_remove_cache(end, end + 1)
            try:
                cpu.emu_start(address, end, count=_MOST_STEPS)
            except unicorn.UcError as error:
                raise BreachError(f"it stops at {cpu.reg_read(RIP) - BASE:#x}: {error}") from None
        if cpu.reg_read(RIP) != end:
            raise BreachError("it does not reach its destination")

    def _perform_wide_move(self, cpu: Any, address: int, size: int, _: object) -> None:
        found = self._decoder.at(address - BASE)
        if found is None or found.mnemonic != "vmovups":
            return
        if self._level < AVX:
            raise BreachError(f"`vmovups` at {found.address:#x} does not exist on this processor")
        target, source = operation(found.mnemonic, found.text).operands
        place, register = (target, source) if isinstance(target, MemoryOperand) else (source, target)
        if not isinstance(place, MemoryOperand) or place.base != RSP or not str(register).startswith("ymm"):
            raise BreachError(f"`vmovups {found.text}` does not save or restore a register")
        at, number = cpu.reg_read(GENERAL[RSP]) + place.displacement, int(str(register)[3:])
        if place is target:
            cpu.mem_write(at, self._vectors()[number])
        else:
            self._set_vector(number, bytes(cpu.mem_read(at, 2 * _HALF)))
        self._resume = address + found.size
        cpu.emu_stop()
