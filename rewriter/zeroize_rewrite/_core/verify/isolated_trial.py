"""A trial of an entry point that runs on a private stack."""

from zeroize_analysis.x86_64.decode import NAMES, RAX
from zeroize_patches.specs import Settings, Trampoline
from zeroize_patches.x86_64 import domains
from zeroize_patches.x86_64.abi import ARGUMENTS, PAGE
from zeroize_patches.x86_64.wiping.trampolines import LINKAGE

from .breach import BreachError
from .trampoline_emulator import KEY_BITS, STACK_TOP, TrampolineEmulator
from .trial import SECRET, Trial

_LENGTH = 40  # of an output whose length is an argument
_BUFFERS = STACK_TOP - (1 << 25)


class IsolatedTrial(Trial):
    def __init__(self, emulator: TrampolineEmulator, settings: Settings, entry: Trampoline, skew: int = 0) -> None:
        super().__init__(emulator, settings, entry, skew)
        assert entry.isolated
        self.forwarded = min(entry.isolated.stack_arguments, len(self.frame))
        self._buffers: dict[int, range] = {}
        at = _BUFFERS
        for output in entry.isolated.outputs:
            self._buffers[output.argument] = buffer = range(at, at + (output.length or _LENGTH))
            emulator.memory.write(at, bytes(len(buffer) + 1))
            self._pass(output.argument, at)
            if output.length_argument:
                self._pass(output.length_argument, _LENGTH)
            at = buffer.stop + 1

    def _pass(self, position: int, value: int) -> None:
        if position <= len(ARGUMENTS):
            self.before[NAMES.index(ARGUMENTS[position - 1])] = value
        else:
            at = 8 * (position - 7)
            self.frame = self.frame[:at] + value.to_bytes(8, "little") + self.frame[at + 8 :]

    def _cell(self) -> int:
        return self.emulator.memory.word(self.top - LINKAGE - domains.CELL_AT)

    def check_arguments(self, general: list[int], frame: bytearray, rsp: int) -> None:
        kernel = self.emulator.system.state
        if rsp not in kernel.last_mapping:
            raise BreachError("the function does not run on a private stack")
        must_block = self.settings.isolation is not None and self.settings.isolation.blocks_signals
        if self.emulator.has_key and (kernel.pkru & KEY_BITS or (must_block and not kernel.blocked_signals)):
            raise BreachError("the private stack is shut, or a signal could come to it")
        if (
            self.inside != self.leave_body
        ):  # a stub or a detour is on trial, and native tests run the calls on the caller's stack
            self.emulator.memory.write(self._cell() + domains.KEEPS_CALLBACKS, b"\1")
        self.deepest = rsp
        for position, buffer in self._buffers.items():  # check each pointer, then put the caller's back
            if position <= len(ARGUMENTS):
                number = NAMES.index(ARGUMENTS[position - 1])
                pointer, general[number] = general[number], buffer.start
            else:
                place = slice(8 * (position - 7), 8 * (position - 6))
                pointer, frame[place] = int.from_bytes(frame[place], "little"), self.frame[place]
            if pointer not in kernel.last_mapping:
                raise BreachError("a secret output is not computed on the private stack")
            self.dirty(pointer, pointer + len(buffer))
        super().check_arguments(general, frame, self.top - 8 + (rsp + 8) % 64 if self.forwarded else self.top - 8)
        self.dirty(rsp + 8, rsp + 8 + self.forwarded)

    def check_stack(self, span: int, signal: int) -> None:
        memory, kernel = self.emulator.memory, self.emulator.system.state
        self.check_wiped(self.top - span, self.top - 8)
        self.check_wiped(self.deepest - signal - PAGE, kernel.last_mapping.stop)
        if not kernel.pkru & KEY_BITS or kernel.blocked_signals:
            raise BreachError("the protection key or the signal mask is not restored")
        for buffer in self._buffers.values():
            if memory.read(buffer.start, len(buffer) + 1) != bytes([SECRET]) * len(buffer) + b"\0":
                raise BreachError("a secret output is not copied out exactly")


class StayingTrial(IsolatedTrial):
    """The entry point only opens the key, and its function runs on the caller's stack as a callback does."""

    def check_arguments(self, general: list[int], frame: bytearray, rsp: int) -> None:
        kernel = self.emulator.system.state
        if rsp in kernel.last_mapping or kernel.blocked_signals or (self.emulator.has_key and kernel.pkru & KEY_BITS):
            raise BreachError("the function does not run on its caller's stack, with the key and the signals open")
        for name in ("r12", "r13", "r14", "r15"):  # the routine that changes stacks has saved them
            general[NAMES.index(name)] = self.before[NAMES.index(name)]
        if general[RAX] == self.before[RAX] & 0xFF:
            general[RAX] = self.before[RAX]
        Trial.check_arguments(self, general, frame, self.top - 8 + (rsp + 8) % 64 if self.forwarded else self.top - 8)

    def check_stack(self, span: int, signal: int) -> None:
        self.deepest = self.emulator.system.state.last_mapping.stop - 2 * PAGE - self.entry.copied
        super().check_stack(span, signal)


def trial_of(emulator: TrampolineEmulator, settings: Settings, entry: Trampoline, skew: int = 0) -> Trial:
    if entry.isolated is None:
        return Trial(emulator, settings, entry, skew)
    return (StayingTrial if entry.isolated.caller_stack_call else IsolatedTrial)(emulator, settings, entry, skew)
