"""One call through a trampoline, around a body that dirties all that it may, checked against the contract."""

from collections.abc import Callable

from zeroize_analysis.x86_64.decode import NAMES, R10, R11, RAX, RBP, RBX, RSP
from zeroize_patches.specs import Settings, Trampoline
from zeroize_patches.x86_64.abi import ARGUMENT_ALIGNMENT, RED_ZONE, SCRATCH
from zeroize_patches.x86_64.processor import AVX, SIGNAL_CONTEXT

from zeroize_rewrite._contract import ARITHMETIC_FLAGS, CONSTANT_FLAGS, returned_bytes, stack_residue, surviving_bytes
from zeroize_rewrite._core.emulate.cpu import FLAGS, REGISTER_AREA
from zeroize_rewrite._core.plan.budget import extra_stack

from .breach import BreachError
from .trampoline_emulator import BASE, CALLER, STACK_TOP, TrampolineEmulator
from .vector_model import WIDTH, VectorState

SECRET, PAINT, _INCOMING = 0xEE, 0xA5, 0x11
SECRET_WORD = int.from_bytes(bytes([SECRET]) * 8, "little")
BEFORE = {number: 0x1111_0000_0000_0101 * (number + 1) % (1 << 64) for number in range(16)}
SCRATCH_NUMBERS = tuple(NAMES.index(name) for name in SCRATCH)
CALLERS_FRAME = bytes(range(1, 256)) * 2
_SAVED = tuple(number for number in range(16) if number not in SCRATCH_NUMBERS)
# How far below the deepest write that is allowed the stack is painted.
WATCHED_BELOW = 8192
_AMD_HOLE = (832, 2432)
_INTERRUPTS_ON = 0x202


class Trial:
    """`inside` runs in the middle of the body. It may send the processor on, and then takes over `on_arrival`."""

    def __init__(self, emulator: TrampolineEmulator, settings: Settings, entry: Trampoline, skew: int = 0) -> None:
        self.emulator, self.settings, self.entry = emulator, settings, entry
        self.top = STACK_TOP - 512 - skew  # the caller's rsp
        self.deepest = self.top
        self.before, self.frame = dict(BEFORE), CALLERS_FRAME
        self.forwarded = len(self.frame) if entry.is_frameless else min(entry.copied, len(self.frame))
        self.inside: Callable[[], None] = self.leave_body
        self.exit_detour: int | None = None  # the code that replaces the `ret` of a frameless function
        self.body_rsp = 0
        self.is_exact = True  # nothing but the trampoline decides how deep the wipe goes
        self._saved: dict[int, int] = {}
        self._has_returned = False

    def run(self, address: int, extra_depth: int = 0) -> None:
        emulator, memory = self.emulator, self.emulator.memory
        signal = REGISTER_AREA[emulator.level] + SIGNAL_CONTEXT + self.settings.handler_allowance
        span = self.entry.reserve + self.entry.copied + extra_depth + signal + WATCHED_BELOW
        memory.write(self.top - span, bytes([PAINT]) * (span - 8) + CALLER.to_bytes(8, "little") + self.frame)
        emulator.set_general(self.before | {RSP: self.top - 8})
        emulator.registers = VectorState.filled(_INCOMING, emulator.level)
        emulator.on_arrival, emulator.on_first_store = self._enter_body, self._check_before_wipe
        system_calls = emulator.system.state.system_calls
        emulator.run(address)
        if emulator.system.state.system_calls != system_calls and not self.entry.isolated:
            raise BreachError("it makes a system call")
        if not self._has_returned:  # it handed over, and the code that it jumped to has only the stack to show for it
            if (
                SECRET_WORD.to_bytes(8, "little") in memory.read(self.top - span, span)
                and "stack" in self.settings.clear
            ):
                raise BreachError("the stack is left dirty before a jump out of the library")
            return
        self._check_general()
        self._check_vectors()
        if memory.read(self.top, len(self.frame)) != self.frame:
            raise BreachError("the caller's frame is changed")
        self.check_stack(span, signal)

    def dirty(self, low: int, high: int) -> None:
        self.deepest = min(self.deepest, low)
        self.emulator.memory.fill(low, SECRET, max(high - low, 0))

    def signal(self, rsp: int) -> None:
        """Leave what the kernel and a handler would, for a signal that came at this rsp."""
        deepest, size = self.deepest, REGISTER_AREA[self.emulator.level]
        area = (rsp - RED_ZONE - size - 4) & -64
        for start, end in ((0, 416), (464, _AMD_HOLE[0] if self.emulator.level == AVX else size), (size - 8, size)):
            self.dirty(area + start, area + end)
        self.dirty(area - 448, area - 448 + 232)
        self.dirty(area - 448 - self.settings.handler_allowance, area - 448 - self.settings.handler_allowance + 8)
        self.deepest, self.is_exact = deepest, False

    def continue_body(self, reserve: int) -> None:
        """The function has jumped to another, which returns in its place."""
        general = self.emulator.general()
        self.body_rsp, self._saved = general[RSP], {number: general[number] for number in _SAVED}
        self.dirty(self.body_rsp + 8 - reserve, self.body_rsp)

    def restore_body(self) -> None:
        """As the function does just before it returns or jumps on."""
        self.emulator.set_general(self._saved)

    def leave_body(self) -> None:
        emulator, clearing = self.emulator, self.entry.clearing
        emulator.registers = VectorState.filled(SECRET, emulator.level, clearing.results.x87)
        if not clearing.x87:
            emulator.registers.x87 = [_INCOMING] * 8
        emulator.set_general(dict.fromkeys(SCRATCH_NUMBERS, SECRET_WORD) | self._saved)
        emulator.unicorn.reg_write(FLAGS, _INTERRUPTS_ON | ARITHMETIC_FLAGS & ~CONSTANT_FLAGS)
        emulator.on_arrival = self._return
        if self.exit_detour is None:
            emulator.set_general({RSP: self.body_rsp + 8})
            emulator.go(emulator.memory.word(self.body_rsp))
        else:
            emulator.go(BASE + self.exit_detour)

    def _return(self, address: int) -> None:
        expect(address, CALLER)
        self._has_returned = True
        self.emulator.finish()

    def _enter_body(self, address: int) -> None:
        if address == CALLER:
            raise BreachError("it returns without calling the function")
        expect(address, BASE + self.entry.real)
        general = self.emulator.general()
        rsp = general[RSP]
        self.check_arguments(list(general), bytearray(self.emulator.memory.read(rsp + 8, self.forwarded)), rsp)
        self.continue_body(self.entry.reserve)
        self.dirty(rsp + 8, rsp + 8 + self.entry.copied)
        self.inside()

    def check_arguments(self, general: list[int], frame: bytearray, rsp: int) -> None:
        # Only isolation has a use for rbx, and it keeps the caller's on the caller's stack.
        free: tuple[int, ...] = (RSP, RBP, R11, RBX) if self.entry.isolated else (RSP, RBP, R11)
        free += (R10,) if self.entry.frees_r10 else ()
        for number in range(16):
            if number not in free and general[number] != self.before[number]:
                raise BreachError(f"the argument or saved register {NAMES[number]} is lost")
        if self.emulator.registers != VectorState.filled(_INCOMING, self.emulator.level):
            raise BreachError("a vector argument is lost")
        if frame != self.frame[: self.forwarded]:
            raise BreachError("a stack argument is lost")
        if (rsp + 8 - self.top) % (ARGUMENT_ALIGNMENT if self.forwarded else 16):
            raise BreachError("rsp is not aligned as the caller had it")
        if self.emulator.memory.word(self.top - 8) != CALLER:
            raise BreachError("the return address has left its place")

    def _check_before_wipe(self) -> None:
        """A signal during the wipe would spill them again."""
        self._check_vectors()
        returned, general = returned_bytes(self.entry.clearing), self.emulator.general()
        for number in SCRATCH_NUMBERS if "general" in self.settings.clear else ():
            if general[number] == SECRET_WORD and NAMES[number] not in returned:
                raise BreachError(f"{NAMES[number]} is not cleared before the stack is")

    def _check_general(self) -> None:
        general, clearing = self.emulator.general(), self.entry.clearing
        for number in _SAVED:
            if general[number] != (self.top if number == RSP else BEFORE[number]):
                raise BreachError(f"{NAMES[number]} is not restored")
        returned, surviving = returned_bytes(clearing), surviving_bytes(clearing)
        for number in SCRATCH_NUMBERS:
            mask, wider = ((1 << 8 * widths.get(NAMES[number], 0)) - 1 for widths in (returned, surviving))
            if (general[number] ^ SECRET_WORD) & mask:
                raise BreachError(f"the result in {NAMES[number]} is clobbered")
            extension = wider & ~mask if number == RAX else 0  # the secret is negative
            if general[number] & ~mask != extension and ("general" in self.settings.clear or number >= R10):
                raise BreachError(f"{NAMES[number]} is not cleared")
        if self.emulator.unicorn.reg_read(FLAGS) & ARITHMETIC_FLAGS != CONSTANT_FLAGS:
            raise BreachError("the flags are not constant")

    def _check_vectors(self) -> None:
        registers, clearing, clears = self.emulator.registers, self.entry.clearing, "vector" in self.settings.clear
        returned, full, x87 = returned_bytes(clearing), WIDTH[self.emulator.level], clearing.results.x87
        for number, value in enumerate(registers.vectors):
            width = min(returned.get(f"xmm{number}", 0), full)
            if value.count(SECRET, 0, width) != width:
                raise BreachError(f"the result in xmm{number} is clobbered")
            if clears and value.count(0, width) != full - width:
                raise BreachError(f"vector register {number} is not cleared before the stack is")
        if registers.x87_used != x87 or (clearing.x87 and registers.x87[:x87] != [SECRET] * x87):
            raise BreachError("the result in st0 is clobbered")
        if clears and (any(registers.masks) or SECRET in registers.x87[x87:]):
            raise BreachError("a mask or x87 register is not cleared")

    def check_stack(self, span: int, signal: int) -> None:
        lowest = self.top - 8 - len(self.check_wiped(self.top - span, self.top - 8).lstrip(bytes([PAINT])))
        promised = extra_stack(self.entry, 0, False, self.settings)
        if self.is_exact and lowest < self.top - self.entry.reserve - promised:
            raise BreachError("it touches more stack than the report says")
        if lowest < self.deepest - signal - WATCHED_BELOW // 2:
            raise BreachError("it writes far below the stack that the call used")

    def check_wiped(self, low: int, high: int) -> bytes:
        return check_wiped(self.emulator, self.settings, low, high)


def check_wiped(emulator: TrampolineEmulator, settings: Settings, low: int, high: int) -> bytes:
    stack = emulator.memory.read(low, high - low)
    count, depth = stack_residue(stack, PAINT)
    if count and "stack" in settings.clear:
        raise BreachError(f"the stack is left dirty {depth + 8} bytes down")
    return stack


def expect(address: int, expected: int) -> None:
    if address != expected:
        raise BreachError(f"it goes to {_place(address)} instead of {_place(expected)}")


def _place(address: int) -> str:
    return f"{address - BASE:#x}" if address >= BASE else "code outside the library"
