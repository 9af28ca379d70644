"""Runs the stubs and detours that the library's own code is led through, from inside a call that keeps a record."""

import struct

from zeroize_analysis.facts import MARK_STACK, Instruction
from zeroize_analysis.x86_64.decode import NAMES, R11, RSP, MemoryOperand, Register, operation
from zeroize_patches.specs import Detour, Stub
from zeroize_patches.x86_64.abi import RED_ZONE

from .stand_in import Trial
from .trampoline_emulator import BASE, RIP
from .vector_model import BreachError

GROWTH = 0x400  # by which a computed write lowers rsp here
_INTERPOSER = 8  # an address in the library's header, which traps like its code


def through_stub(trial: Trial, address: int, stub: Stub, trampoline: int | None, interposed: bool = False) -> None:
    """`trampoline` is where the stub's slot leads when nothing is interposed."""
    emulator, before = trial.emulator, list[int]()
    is_short = stub.slot is None or (trampoline is not None and not interposed)
    expected = stub.target if is_short else stub.fallback or _INTERPOSER

    def call() -> None:
        if stub.slot is not None:
            held = trampoline if is_short and trampoline is not None else _INTERPOSER
            emulator.cpu.mem_write(BASE + stub.slot, struct.pack("<Q", BASE + held))
        emulator.set_general({RSP: trial.deepest + MARK_STACK - 8})
        before.extend(emulator.general())
        emulator.on_arrival = arrive
        emulator.cpu.reg_write(RIP, BASE + address)

    def arrive(at: int) -> None:
        if at != expected:
            raise BreachError(f"it goes to {at:#x} instead of {expected:#x}")
        _same(before, emulator.general(), R11 if stub.slot else -1)
        if stub.reserve:
            trial.dirty(before[RSP] + 8 - stub.reserve, before[RSP])
        trial.leave_body()

    trial.inside = call


def through_detour(trial: Trial, address: int, detour: Detour, code: dict[int, Instruction]) -> None:
    """The other moved instructions are copies, which would fault on made-up operands; they are skipped."""
    emulator, before = trial.emulator, list[int]()
    marked = [moved for moved in detour.instructions if moved.reserve is not None]
    at = address
    for moved in detour.instructions:
        while (found := code.get(at)) and (found.mnemonic, found.text) != (moved.mnemonic, moved.operands):
            at += found.size
        if found is None or (not moved.mnemonic.startswith("j") and found.size != len(moved.code)):
            raise BreachError(f"the moved `{moved.mnemonic} {moved.operands}` is missing")
        if moved.reserve is None:
            emulator.cpu.mem_write(BASE + at, b"\x90" * found.size)
        at += found.size

    def jump() -> None:
        rsp = trial.deepest + RED_ZONE + MARK_STACK
        values = {RSP: rsp}
        for moved in marked:
            for operand in operation(moved.mnemonic, moved.operands).operands:
                values = _lowering(moved.mnemonic, operand, rsp, trial) | values
        emulator.set_general(values)
        before.extend(emulator.general())
        emulator.on_arrival = arrive
        emulator.cpu.reg_write(RIP, BASE + address)

    def arrive(at: int) -> None:
        after = emulator.general()
        if at != detour.end:
            raise BreachError(f"it goes on at {at:#x} instead of {detour.end:#x}")
        if all(moved.mnemonic != "xchg" for moved in marked):
            _same(before, after, RSP)
        trial.dirty(after[RSP] - (marked[-1].reserve or 0), before[RSP])
        trial.leave_body()

    trial.inside = jump


def _lowering(mnemonic: str, operand: object, rsp: int, trial: Trial) -> dict[int, int]:
    """Register values with which the instruction lowers rsp a little."""
    value = {"sub": GROWTH, "add": -GROWTH, "and": -GROWTH}.get(mnemonic, rsp - GROWTH) % (1 << 64)
    if isinstance(operand, Register):
        return {operand.number: value}
    if not isinstance(operand, MemoryOperand) or operand.base is None:
        return {}
    index = {} if operand.index_register is None else {operand.index_register: 0}
    if mnemonic == "lea":
        return index | {operand.base: value - operand.displacement}
    cell = rsp + operand.displacement if operand.base == RSP else rsp
    trial.emulator.cpu.mem_write(cell, struct.pack("<Q", value))
    return index | {operand.base: cell - operand.displacement}


def _same(before: list[int], after: tuple[int, ...], free: int) -> None:
    for number, (old, new) in enumerate(zip(before, after, strict=True)):
        if old != new and number != free:
            raise BreachError(f"it changes {NAMES[number]}")
