"""Follows rsp and rbp along a path, so as to tell where its `ret` finds the return address."""

from enum import Enum, auto
from typing import NamedTuple

import iced_x86
from iced_x86 import Code, Instruction, Mnemonic, OpAccess, OpKind, Register, RegisterExt

_WORD = 8
_ADDS = {Code.ADD_RM64_IMM8: 1, Code.ADD_RM64_IMM32: 1, Code.SUB_RM64_IMM8: -1, Code.SUB_RM64_IMM32: -1}
_ONLY_READS = (OpAccess.READ, OpAccess.COND_READ, OpAccess.NO_MEM_ACCESS, OpAccess.NONE)
_FACTORY = iced_x86.InstructionInfoFactory()


class Base(Enum):
    RSP = auto()  # as it was where the path began
    RBP = auto()
    CALLEE = auto()  # the place of the return address of a call that the path has entered


class Place(NamedTuple):
    base: Base
    offset: int

    def plus(self, size: int) -> "Place":
        return Place(self.base, self.offset + size)


class Popped(NamedTuple):
    """A value that was on the stack before the path began."""

    place: Place


class Frame(NamedTuple):
    rsp: Place | None
    rbp: Place | Popped | None
    pushed_rbp: tuple[Place, Place | Popped | None] | None = None
    has_new_top: bool = False  # a `ret` would be a jump to what the path has just stored


AT_RETURN_SITE = Frame(Place(Base.RSP, 0), Place(Base.RBP, 0))
IN_CALLEE = Frame(Place(Base.CALLEE, 0), None)


def touches_frame(instruction: Instruction) -> bool:
    """Whether `frame_after` may give another frame."""
    stores_to_top = instruction.op0_kind == OpKind.MEMORY and instruction.memory_base == Register.RSP
    return bool(_written(instruction)) or stores_to_top


def frame_after(instruction: Instruction, frame: Frame) -> Frame:
    rsp, rbp, pushed, _ = frame
    mnemonic, written = instruction.mnemonic, _written(instruction)
    first = instruction.op0_register if instruction.op0_kind == OpKind.REGISTER else Register.NONE
    if not written:
        return frame._replace(has_new_top=frame.has_new_top or instruction.memory_displacement == 0)
    if mnemonic == Mnemonic.LEAVE or (mnemonic == Mnemonic.POP and first == Register.RBP):
        top = rsp if mnemonic == Mnemonic.POP else rbp if isinstance(rbp, Place) else None
        rbp = pushed[1] if pushed and pushed[0] == top else top and Popped(top)
        return Frame(top and top.plus(_WORD), rbp)
    if mnemonic in (Mnemonic.PUSH, Mnemonic.POP) and first != Register.RSP:
        rsp = rsp and rsp.plus(instruction.stack_pointer_increment)
        pushed = (rsp, rbp) if rsp and first == Register.RBP else pushed
        return Frame(rsp, rbp, pushed, mnemonic == Mnemonic.PUSH)
    value = _new_value(instruction, frame) if written == {first} else None
    return Frame(value if Register.RSP in written else rsp, value if Register.RBP in written else rbp, pushed)


def _written(instruction: Instruction) -> set[int]:
    used = _FACTORY.info(instruction).used_registers()
    whole = {RegisterExt.full_register(each.register) for each in used if each.access not in _ONLY_READS}
    return {register for register in (Register.RSP, Register.RBP) if register in whole}


def _new_value(instruction: Instruction, frame: Frame) -> Place | None:
    if instruction.code in _ADDS:
        source, added = instruction.op0_register, _ADDS[instruction.code] * _signed(instruction.immediate(1))
    elif instruction.code == Code.LEA_R64_M and instruction.memory_index == Register.NONE:
        source, added = instruction.memory_base, _signed(instruction.memory_displacement)
    elif instruction.mnemonic == Mnemonic.MOV and instruction.op1_kind == OpKind.REGISTER:
        source, added = instruction.op1_register, 0
    else:
        return None
    value = frame.rsp if source == Register.RSP else frame.rbp if source == Register.RBP else None
    return value.plus(added) if isinstance(value, Place) else None


def _signed(value: int) -> int:
    return value - (1 << 64) if value >> 63 else value
