"""One call through a trampoline, around a body that dirties all that it may, checked against the contract."""

import struct
from collections.abc import Callable

from zeroize_analysis.x86_64.decode import NAMES, R10, R11, RAX, RBP, RBX, RDI, RDX, RSI, RSP
from zeroize_patches.specs import Settings, Trampoline
from zeroize_patches.x86_64.abi import ARGUMENT_ALIGNMENT, RED_ZONE, SCRATCH
from zeroize_patches.x86_64.processor import AVX, SIGNAL_CONTEXT

from .trampoline_emulator import CALLER, FLAGS, REGISTER_AREA, RIP, STACK_TOP, TrampolineEmulator
from .vector_model import WIDTH, BreachError, Registers

SECRET, _PAINT, _INCOMING = 0xEE, 0xA5, 0x11
_SECRET_WORD = int.from_bytes(bytes([SECRET]) * 8, "little")
_BEFORE = {number: 0x1111_0000_0000_0101 * (number + 1) % (1 << 64) for number in range(16)}
_SCRATCH = tuple(NAMES.index(name) for name in SCRATCH)
_SAVED = tuple(number for number in range(16) if number not in _SCRATCH)
_ARITHMETIC_FLAGS, _ZERO_AND_PARITY = 0x8D5, 0x44
_CALLERS_FRAME = bytes(range(1, 256)) * 2
# The most that hardening may touch below what the call reserved, besides a signal's frame and its handler.
_BELOW = 4096
_AMD_HOLE = (832, 2432)


class Trial:
    """`inside` runs in the middle of the body. It may send the processor on, and then takes over `on_arrival`."""

    def __init__(self, emulator: TrampolineEmulator, settings: Settings, entry: Trampoline, skew: int = 0) -> None:
        self.emulator, self.settings, self.entry = emulator, settings, entry
        self.top = STACK_TOP - 512 - skew  # the caller's rsp
        self.deepest = self.top
        self.before, self.frame = dict(_BEFORE), _CALLERS_FRAME
        self.forwarded = len(self.frame) if entry.copied is None else entry.copied
        self.inside: Callable[[], None] = self.leave_body
        self.body_rsp = 0
        self._saved: dict[int, int] = {}

    def run(self, address: int, extra_depth: int = 0) -> None:
        emulator, cpu = self.emulator, self.emulator.cpu
        signal = REGISTER_AREA[emulator.level] + SIGNAL_CONTEXT + self.settings.handler_allowance
        span = self.entry.reserve + extra_depth + signal + 2 * _BELOW
        cpu.mem_write(self.top - span, bytes([_PAINT]) * (span - 8) + struct.pack("<Q", CALLER) + self.frame)
        emulator.set_general(self.before | {RSP: self.top - 8})
        emulator.registers = Registers.filled(_INCOMING, emulator.level)
        emulator.on_arrival, emulator.on_first_store = self._enter_body, self._check_before_wipe
        emulator.run(address)
        if not self.body_rsp:
            raise BreachError("it returns without calling the function")
        self._check_general()
        self._check_vectors()
        if cpu.mem_read(self.top, len(self.frame)) != self.frame:
            raise BreachError("the caller's frame is changed")
        self.check_stack(span, signal)

    def dirty(self, low: int, high: int) -> None:
        self.deepest = min(self.deepest, low)
        self.emulator.cpu.mem_write(low, bytes([SECRET]) * max(high - low, 0))

    def signal(self, rsp: int) -> None:
        """Leave what the kernel and a handler would, for a signal that came at this rsp."""
        deepest, size = self.deepest, REGISTER_AREA[self.emulator.level]
        area = (rsp - RED_ZONE - size - 4) & -64
        for start, end in ((0, 416), (464, _AMD_HOLE[0] if self.emulator.level == AVX else size), (size - 8, size)):
            self.dirty(area + start, area + end)
        self.dirty(area - 448, area - 448 + 232)
        self.dirty(area - 448 - self.settings.handler_allowance, area - 448 - self.settings.handler_allowance + 8)
        self.deepest = deepest

    def leave_body(self) -> None:
        emulator, clearing = self.emulator, self.entry.clearing
        emulator.registers = Registers.filled(SECRET, emulator.level, clearing.results.x87)
        if not clearing.x87:
            emulator.registers.x87 = [_INCOMING] * 8
        emulator.set_general(dict.fromkeys(_SCRATCH, _SECRET_WORD) | self._saved | {RSP: self.body_rsp + 8})
        (back,) = struct.unpack("<Q", emulator.cpu.mem_read(self.body_rsp, 8))
        emulator.cpu.reg_write_batch([(FLAGS, 0x202 | _ARITHMETIC_FLAGS & ~_ZERO_AND_PARITY), (RIP, back)])
        emulator.on_arrival = _stray

    def _enter_body(self, address: int) -> None:
        if address != self.entry.real:
            _stray(address)
        emulator = self.emulator
        general = emulator.general()
        rsp = self.body_rsp = general[RSP]
        self._saved = {number: general[number] for number in _SAVED}
        self.check_arguments(
            list(general), emulator.cpu.mem_read(rsp + 8, self.forwarded) if self.forwarded else bytearray(), rsp
        )
        self.dirty(rsp + 8 - self.entry.reserve, rsp)
        self.dirty(rsp + 8, rsp + 8 + (self.entry.copied or 0))
        self.inside()

    def check_arguments(self, general: list[int], frame: bytearray, rsp: int) -> None:
        for number in range(16):
            if number not in (RSP, RBX, RBP, R11) and general[number] != self.before[number]:
                raise BreachError(f"the argument or saved register {NAMES[number]} is lost")
        if self.emulator.registers != Registers.filled(_INCOMING, self.emulator.level):
            raise BreachError("a vector argument is lost")
        if frame != self.frame[: self.forwarded]:
            raise BreachError("a stack argument is lost")
        if (rsp + 8 - self.top) % (ARGUMENT_ALIGNMENT if self.forwarded else 16):
            raise BreachError("rsp is not aligned as the caller had it")

    def _check_before_wipe(self) -> None:
        """A signal during the wipe would spill them again."""
        self._check_vectors()
        clearing, general = self.entry.clearing, self.emulator.general()
        kept = {RAX: clearing.results.rax, RDX: clearing.results.rdx, RSI: clearing.microsoft, RDI: clearing.microsoft}
        for number in _SCRATCH if "general" in self.settings.clear else ():
            if general[number] == _SECRET_WORD and not kept.get(number):
                raise BreachError(f"{NAMES[number]} is not cleared before the stack is")

    def _check_general(self) -> None:
        general, clearing = self.emulator.general(), self.entry.clearing
        results = clearing.results
        for number in _SAVED:
            if general[number] != (self.top if number == RSP else _BEFORE[number]):
                raise BreachError(f"{NAMES[number]} is not restored")
        widths = {RAX: results.rax, RDX: results.rdx} | dict.fromkeys((RSI, RDI), 8 * clearing.microsoft)
        for number in _SCRATCH:
            width = widths.get(number, 0)
            mask = (1 << 8 * width) - 1
            if (general[number] ^ _SECRET_WORD) & mask:
                raise BreachError(f"the result in {NAMES[number]} is clobbered")
            extension = 0xFFFF_FFFF & ~mask if number == RAX and results.signed and 0 < width < 4 else 0
            if general[number] & ~mask != extension and ("general" in self.settings.clear or number >= R10):
                raise BreachError(f"{NAMES[number]} is not cleared")
        if self.emulator.cpu.reg_read(FLAGS) & _ARITHMETIC_FLAGS != _ZERO_AND_PARITY:
            raise BreachError("the flags are not constant")

    def _check_vectors(self) -> None:
        registers, clearing, clears = self.emulator.registers, self.entry.clearing, "vector" in self.settings.clear
        results, full = clearing.results, WIDTH[self.emulator.level]
        widths = {0: results.xmm0, 1: results.xmm1} | dict.fromkeys(range(6, 16), 16 * clearing.microsoft)
        for number, value in enumerate(registers.vectors):
            width = min(widths.get(number, 0), full)
            if value.count(SECRET, 0, width) != width:
                raise BreachError(f"the result in xmm{number} is clobbered")
            if clears and value.count(0, width) != full - width:
                raise BreachError(f"vector register {number} is not cleared before the stack is")
        if registers.x87_used != results.x87 or (
            clearing.x87 and registers.x87[: results.x87] != [SECRET] * results.x87
        ):
            raise BreachError("the result in st0 is clobbered")
        if clears and (any(registers.masks) or SECRET in registers.x87[results.x87 :]):
            raise BreachError("a mask or x87 register is not cleared")

    def check_stack(self, span: int, signal: int) -> None:
        below = self.check_wiped(self.top - span, self.top - 8)
        if self.top - len(below.lstrip(bytes([_PAINT]))) < self.deepest - signal - _BELOW:
            raise BreachError("it writes far below the stack that the call used")

    def check_wiped(self, low: int, high: int) -> bytes:
        stack = bytes(self.emulator.cpu.mem_read(low, high - low))
        if "stack" in self.settings.clear and stack.translate(None, bytes([0, _PAINT])):
            raise BreachError(f"the stack is left dirty {len(stack.lstrip(bytes([0, _PAINT]))) + 8} bytes down")
        return stack


def _stray(address: int) -> None:
    raise BreachError(f"it goes to {address:#x} instead of the function")
