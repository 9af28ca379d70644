"""Recognises the thunks that compilers emit against Spectre, which make an indirect jump or a return from a `call`."""

from typing import NamedTuple

from iced_x86 import Code, Instruction, Mnemonic, Register

from zeroize_analysis.elf.image import Image

from .iced import REGISTER_NAMES, decode_at


class Retpoline(NamedTuple):
    register: str  # that it jumps through
    end: int


def retpoline_called(image: Image, target: int) -> Retpoline | None:
    """A call to `mov [rsp], REGISTER; ret` is a jump through that register."""
    swap = decode_at(image, target)
    if swap.code != Code.MOV_RM64_R64 or not _addresses_stack(swap, 0):
        return None
    back = decode_at(image, swap.next_ip)
    return Retpoline(REGISTER_NAMES[swap.op1_register], back.next_ip) if back.mnemonic == Mnemonic.RET else None


def retpoline_at(image: Image, address: int) -> Retpoline | None:
    """A whole retpoline begins with such a call."""
    call = decode_at(image, address)
    return retpoline_called(image, call.near_branch_target) if call.is_call_near else None


def drops_return_address(image: Image, target: int) -> bool:
    """Whether a call to this address is a mere jump, as in the thunk that stands for `ret`."""
    first = decode_at(image, target)
    if first.op0_register != Register.RSP:
        return False
    if first.mnemonic == Mnemonic.LEA:
        return _addresses_stack(first, 8)
    return first.code in (Code.ADD_RM64_IMM8, Code.ADD_RM64_IMM32) and first.immediate(1) == 8


def is_return_thunk(image: Image, address: int) -> bool:
    call = decode_at(image, address)
    if not call.is_call_near or not drops_return_address(image, call.near_branch_target):
        return False
    return decode_at(image, decode_at(image, call.near_branch_target).next_ip).mnemonic == Mnemonic.RET


def _addresses_stack(instruction: Instruction, offset: int) -> bool:
    operand = instruction.memory_base, instruction.memory_index, instruction.memory_displacement
    return operand == (Register.RSP, Register.NONE, offset) and instruction.segment_prefix == Register.NONE
