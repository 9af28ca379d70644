"""Works out from machine code which general registers it changes, so that the assembler can check declarations.

It follows every path of a routine, and keeps track of the values that the caller left in the registers as they are
pushed, popped and moved. It does not follow flags or vector registers, and takes a store through any pointer that was
not derived from rsp to miss the saved registers.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from iced_x86 import (
    Decoder,
    FlowControl,
    Instruction,
    InstructionInfoFactory,
    Mnemonic,
    OpAccess,
    OpKind,
    Register,
    RegisterExt,
)

from zeroize_patches.errors import EncodingError

from .abi import CALLEE_SAVED, SCRATCH

_GENERAL = frozenset(SCRATCH + CALLEE_SAVED)
_GROUPS = {"nothing": (), "caller_saved": SCRATCH}
_NAMES: dict[int, str] = {getattr(Register, name.upper()): name for name in (*_GENERAL, "rsp")}
_WRITES = (OpAccess.WRITE, OpAccess.COND_WRITE, OpAccess.READ_WRITE, OpAccess.READ_COND_WRITE)
_CALLS = (FlowControl.CALL, FlowControl.INDIRECT_CALL)
_JUMPS = (FlowControl.UNCONDITIONAL_BRANCH, FlowControl.INDIRECT_BRANCH)
_TRAPS = (FlowControl.EXCEPTION, FlowControl.INTERRUPT)
_LONGEST_INSTRUCTION = 15
_RETURN_ADDRESS = "rip"

# A place is a register, or a word of the stack by its offset from rsp at the routine's start.
_Place = str | int
# A value is what the named register held at the start, or the address at that offset. An unknown one is left out.
_State = dict[_Place, str | int]


class _Effect(NamedTuple):
    clobbers: frozenset[str]
    popped: int  # bytes of arguments, by `ret N`


_OF_THE_ABI = _Effect(frozenset(SCRATCH), 0)


@lru_cache(maxsize=256)
def registers_named(words: tuple[str, ...]) -> frozenset[str]:
    names = frozenset(name for word in words for name in _GROUPS.get(word, (word,)))
    if unknown := names - _GENERAL:
        raise EncodingError(f"{min(unknown)} is not a general register")
    return names


@lru_cache(maxsize=1024)
def falls_through(code: bytes) -> bool:
    """Whether the processor may go on behind the last instruction of `code`."""
    flows = [each.flow_control for each in Decoder(64, code)]
    return bool(flows) and flows[-1] not in (*_JUMPS, *_TRAPS, FlowControl.RETURN)


@lru_cache(maxsize=1024)
def written_by(code: bytes) -> frozenset[str]:
    """The registers that these instructions write themselves, apart from what the routines that they call do."""
    return _GENERAL.intersection(name for each in Decoder(64, code) for name in _written_registers(each))


def _written_registers(instruction: Instruction) -> Iterator[str]:
    if instruction.mnemonic == Mnemonic.SYSCALL:
        yield "rax"  # by the kernel
    for used in InstructionInfoFactory().info(instruction).used_registers():
        if used.access in _WRITES and (name := _NAMES.get(RegisterExt.full_register(used.register))):
            yield name


@dataclass
class ClobberFinder:
    code: bytes
    targets: Mapping[int, int]  # by the end of a direct branch; one that leaves this code is missing
    declared: Mapping[int, frozenset[str]]  # by the start of a routine
    stack_moves: Collection[int]  # writes to rsp after which the words in use lie where they did, seen from rsp

    def __post_init__(self) -> None:
        self._effects: dict[int, _Effect] = {}

    def clobbers(self, start: int) -> frozenset[str]:
        """The registers that the routine's caller may find changed."""
        return self._effect(start).clobbers

    def _effect(self, start: int) -> _Effect:
        if start not in self._effects:
            returns = [*self._returns(start)]
            clobbers = frozenset(name for state, _ in returns for name in _GENERAL if state.get(name) != name)
            self._effects[start] = _Effect(clobbers, max((popped for _, popped in returns), default=0))
        return self._effects[start]

    def _returns(self, start: int) -> Iterator[tuple[_State, int]]:
        """The state wherever the routine returns or jumps out of this code, and the bytes that it then pops."""
        first: _State = {name: name for name in _GENERAL}
        first |= {"rsp": 0, 0: _RETURN_ADDRESS}
        seen, pending = dict[int, _State](), [(start, first)]
        while pending:
            at, state = pending.pop()
            if at in seen:  # where paths join, only what they agree on is known
                state = dict(seen[at].items() & state.items())
                if state == seen[at]:
                    continue
            seen[at] = state
            instruction = Decoder(64, self.code[at : at + _LONGEST_INSTRUCTION], ip=at).decode()
            if instruction.is_invalid:
                raise EncodingError(f"the instruction at offset {at:#x} cannot be decoded")
            flow, end = instruction.flow_control, instruction.next_ip
            if flow == FlowControl.RETURN:
                yield state, instruction.stack_pointer_increment - 8
            elif flow in _CALLS and instruction.mnemonic != Mnemonic.SYSCALL:
                pending.append((end, _after_call(state, self._callee(end))))
            elif flow in (*_JUMPS, FlowControl.CONDITIONAL_BRANCH):
                if end in self.targets:
                    pending.append((self.targets[end], state))
                elif _value(instruction, 0, state) == _RETURN_ADDRESS:
                    yield state, 0
                else:
                    yield _after_call(state, _OF_THE_ABI), 0
                if flow == FlowControl.CONDITIONAL_BRANCH:
                    pending.append((end, state))
            elif flow not in _TRAPS:
                pending.append((end, state if at in self.stack_moves else _after(instruction, state)))

    def _callee(self, call_end: int) -> _Effect:
        """A caller may rely on no more than what its callee declares."""
        if call_end not in self.targets:
            return _OF_THE_ABI
        start = self.targets[call_end]
        effect = self._effect(start)
        return effect._replace(clobbers=self.declared.get(start, effect.clobbers))


def _after_call(state: _State, effect: _Effect) -> _State:
    after = {place: value for place, value in state.items() if place not in effect.clobbers}
    if isinstance(rsp := state.get("rsp"), int):
        after = {place: value for place, value in after.items() if isinstance(place, str) or place >= rsp}
        after["rsp"] = rsp + effect.popped
    return after


def _after(instruction: Instruction, state: _State) -> _State:
    changes: dict[_Place | None, str | int | None] = dict.fromkeys(_written_registers(instruction))
    for used in InstructionInfoFactory().info(instruction).used_memory():
        if used.access in _WRITES and (at := _address(used.base, used.index, used.displacement, state)) is not None:
            changes[at - at % 8] = None
    changes |= _copies(instruction, state)
    after = {place: value for place, value in state.items() if place not in changes}
    return after | {place: value for place, value in changes.items() if place is not None and value is not None}


def _copies(instruction: Instruction, state: _State) -> dict[_Place | None, str | int | None]:
    """The places that get a value which may be known."""

    def value(operand: int) -> str | int | None:
        return _value(instruction, operand, state)

    def place(operand: int) -> _Place | None:
        return _place(instruction, operand, state)

    def load(address: str | int | None) -> str | int | None:
        return state.get(address) if isinstance(address, int) else None

    rsp = _plus(state.get("rsp"), instruction.stack_pointer_increment)
    match instruction.mnemonic:
        case Mnemonic.PUSH:
            return {"rsp": rsp, rsp: value(0)}
        case Mnemonic.POP:
            return {"rsp": rsp, place(0): load(state.get("rsp"))}
        case Mnemonic.LEAVE:
            return {"rsp": _plus(state.get("rbp"), 8), "rbp": load(state.get("rbp"))}
        case Mnemonic.MOV:
            return {place(0): value(1)}
        case Mnemonic.XCHG:
            return {place(0): value(1), place(1): value(0)}
        case Mnemonic.LEA:
            return {place(0): place(1)}
        case Mnemonic.ADD | Mnemonic.SUB if instruction.op1_kind not in (OpKind.REGISTER, OpKind.MEMORY):
            step = _signed(instruction.immediate(1))
            return {place(0): _plus(value(0), step if instruction.mnemonic == Mnemonic.ADD else -step)}
    return {}


def _place(instruction: Instruction, operand: int, state: _State) -> _Place | None:
    if instruction.op_kind(operand) == OpKind.REGISTER:
        return _NAMES.get(instruction.op_register(operand))
    if instruction.op_kind(operand) == OpKind.MEMORY:
        return _address(instruction.memory_base, instruction.memory_index, instruction.memory_displacement, state)
    return None


def _value(instruction: Instruction, operand: int, state: _State) -> str | int | None:
    place = _place(instruction, operand, state)
    return None if place is None else state.get(place)


def _address(base: int, index: int, displacement: int, state: _State) -> int | None:
    return _plus(state.get(_NAMES.get(base, "")), _signed(displacement)) if not index else None


def _plus(address: str | int | None, step: int) -> int | None:
    return address + step if isinstance(address, int) else None


def _signed(word: int) -> int:
    return word - (1 << 64) if word >> 63 else word
