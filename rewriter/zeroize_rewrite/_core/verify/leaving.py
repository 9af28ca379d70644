"""Runs a stub that wipes before the library waits or leaves, as the last jump of an entry point's function.

The walk through the library's own frames is left to native tests: here those frames have neither code nor tables.
"""

from zeroize_analysis.x86_64.decode import NAMES, R11, RAX, RBP, RDI, RSI, RSP
from zeroize_patches.specs import UPPER_XMM0, Stub, ThroughSlot, ToFunction
from zeroize_patches.x86_64.abi import ARGUMENTS

from .breach import BreachError
from .trampoline_emulator import BASE, CALLER, FOREIGN, STACK_TOP
from .trial import BEFORE, SCRATCH_NUMBERS, SECRET, SECRET_WORD, Trial, expect
from .vector_model import VectorState

_ARGUMENT = STACK_TOP + 0x8000  # a jmp_buf that leads nowhere near, an empty stream, or a lock that is held
_SET_LOCK_AND_WAIT = 7
_SSE_REGISTERS = 16


def is_emulated(stub: Stub) -> bool:
    """The others go on to leave a frameless function or a private stack."""
    return type(stub.route) in (ThroughSlot, ToFunction) and not stub.jump and not stub.hands_over


def as_last_jump(trial: Trial, start: int, stub: Stub) -> None:
    emulator, spec, route = trial.emulator, stub.leaving, stub.route
    assert spec is not None and isinstance(route, ThroughSlot | ToFunction)
    arguments = {NAMES.index(name): _ARGUMENT + n for n, name in enumerate(ARGUMENTS[: spec.arguments])}
    arguments |= {RSI: _SET_LOCK_AND_WAIT} if spec.only_if == "command waits" else {}
    arguments |= {RAX: 8, R11: 0} if spec.is_early else {}
    arguments = {number: value for number, value in arguments.items() if NAMES[number] not in stub.clears}
    target = BASE + route.target if isinstance(route, ToFunction) else BASE + route.plt if route.plt else FOREIGN

    def jump() -> None:
        if isinstance(route, ThroughSlot):
            emulator.memory.set_word(BASE + route.slot, FOREIGN)
        emulator.memory.write(arguments.get(RDI, _ARGUMENT), (b"\xff" if spec.only_if else b"\0") * 64)
        emulator.set_general(dict.fromkeys(SCRATCH_NUMBERS, SECRET_WORD) | arguments)
        emulator.registers = VectorState.filled(SECRET, emulator.level)
        emulator.on_arrival = arrive
        emulator.go(BASE + start)

    def arrive(at: int) -> None:
        expect(at, target)
        general = emulator.general()
        _check_registers(trial, arguments, stub)
        low = trial.deepest
        below = emulator.memory.read(low, general[RSP] - low)  # the tripwire may still be there
        if bytes([SECRET]) * 4 in below and "stack" in trial.settings.clear:
            raise BreachError("the stack is left dirty before the import")
        trial.deepest = min(low, trial.body_rsp - (stub.mark.reserve if stub.mark else 0))
        if not spec.ends_frames:
            if general[RSP] != trial.body_rsp:
                raise BreachError("it changes rsp")
            trial.dirty(trial.deepest + 8, trial.body_rsp)
            return trial.leave_body()
        if (general[RSP], general[RBP], emulator.memory.word(general[RSP])) != (trial.top - 8, BEFORE[RBP], CALLER):
            raise BreachError("the caller's frame is not as it was")
        return emulator.finish()

    trial.inside, trial.is_exact = jump, False


def _check_registers(trial: Trial, arguments: dict[int, int], stub: Stub) -> None:
    general, clear = trial.emulator.general(), trial.settings.clear
    for number in SCRATCH_NUMBERS:
        if number in arguments and general[number] != arguments[number] and number != R11:
            raise BreachError(f"the argument {NAMES[number]} is lost")
        if general[number] == SECRET_WORD and "general" in clear:
            raise BreachError(f"{NAMES[number]} is not cleared")
    registers, is_early = trial.emulator.registers, stub.leaving is not None and stub.leaving.is_early
    if is_early or "vector" not in clear:
        for number, value in enumerate(registers.vectors[:_SSE_REGISTERS]):
            if number == 0 and UPPER_XMM0 in stub.clears:
                value = value[:8]
            if set(value) != {0 if f"xmm{number}" in stub.clears and "vector" in clear else SECRET}:
                raise BreachError(f"xmm{number} is lost, or is not cleared")
    elif registers != VectorState.filled(0, trial.emulator.level):
        raise BreachError("a vector, mask or x87 register is not cleared")
