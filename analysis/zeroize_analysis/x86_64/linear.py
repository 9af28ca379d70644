"""Linear disassembly, which notes each branch and each address. It follows no path, so it is quick."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import iced_x86
from iced_x86 import Code, FlowControl, Mnemonic

from zeroize_analysis.elf.image import Image

from .iced import MNEMONICS, NEAR_JUMP_SIZE, decode_range

_WITH_ADDRESS = {Code.MOV_R32_IMM32: 1, Code.MOV_RM32_IMM32: 1, Code.MOV_RM64_IMM32: 1, Code.MOV_R64_IMM64: 1}
_WITH_ADDRESS[Code.PUSHQ_IMM32] = 0  # by opcode: which operand may be an address in a program that cannot move


class Branch(NamedTuple):
    site: int
    size: int
    target: int  # or the cell that holds it
    is_call: bool
    is_conditional: bool = False
    is_through_cell: bool = False


@dataclass
class Disassembly:
    """Each list is in the order of the code."""

    branches: list[Branch] = field(default_factory=list)  # all calls, and the jumps that leave their range
    mentions: list[tuple[int, int]] = field(default_factory=list)  # site, and the address that it reads or takes
    returns: list[int] = field(default_factory=list)
    loops: list[int] = field(default_factory=list)  # jumps back
    pointer_calls: list[int] = field(default_factory=list)
    pointer_jumps: list[int] = field(default_factory=list)
    system_calls: list[int] = field(default_factory=list)


def disassemble(image: Image, ranges: Iterable[tuple[int, int]]) -> Disassembly:
    """Decoding starts afresh at each range, so data among the code misleads it only for a while."""
    found, straight = Disassembly(), FlowControl.NEXT
    mentions, low, high, is_fixed = found.mentions, image.start, image.end, image.is_fixed
    for start, end in ranges:
        for instruction in decode_range(image, start, end):
            if instruction.flow_control != straight:
                _note_branch(found, instruction, start, end)
            elif instruction.is_ip_rel_memory_operand:
                mentions.append((instruction.ip, instruction.ip_rel_memory_address))
            elif is_fixed and low <= instruction.memory_displacement < high:
                mentions.append((instruction.ip, instruction.memory_displacement))
            operand = _WITH_ADDRESS.get(instruction.code) if is_fixed else None
            if operand is not None and low <= (value := instruction.immediate(operand)) < high:
                mentions.append((instruction.ip, value))
    return found


def _note_branch(found: Disassembly, instruction: iced_x86.Instruction, start: int, end: int) -> None:
    flow, site, target = instruction.flow_control, instruction.ip, instruction.near_branch_target
    is_call = flow in (FlowControl.CALL, FlowControl.INDIRECT_CALL)
    if target:
        if is_call or not start <= target < end:
            is_conditional = flow == FlowControl.CONDITIONAL_BRANCH
            found.branches.append(Branch(site, instruction.len, target, is_call, is_conditional))
        elif target <= site:
            found.loops.append(site)
    elif flow == FlowControl.RETURN:
        found.returns.append(site)
    elif instruction.mnemonic == Mnemonic.SYSCALL:
        found.system_calls.append(site)
    elif flow in (FlowControl.INDIRECT_CALL, FlowControl.INDIRECT_BRANCH):
        if instruction.is_ip_rel_memory_operand:
            cell = instruction.ip_rel_memory_address
            found.branches.append(Branch(site, instruction.len, cell, is_call, is_through_cell=True))
            return
        (found.pointer_calls if is_call else found.pointer_jumps).append(site)
        if instruction.memory_base == iced_x86.Register.NONE and instruction.memory_displacement:
            found.mentions.append((site, instruction.memory_displacement))


def count_mnemonics(image: Image, start: int, end: int) -> Counter[str]:
    """An instruction whose last two operands are the same register only sets a constant, and counts as a `mov`."""
    counts = Counter[str]()
    for each in decode_range(image, start, end):
        last = each.op_count - 1
        is_constant = last > 0 and each.op_register(last) == each.op_register(last - 1) != iced_x86.Register.NONE
        counts["mov" if is_constant else MNEMONICS[each.mnemonic]] += 1
    return counts


def last_mnemonic(image: Image, start: int, end: int) -> str:
    """The mnemonic of the last instruction that is not padding."""
    names = (MNEMONICS[each.mnemonic] for each in decode_range(image, start, end))
    return ["", *(name for name in names if name not in ("nop", "int3"))][-1]


def jumps_at_once(image: Image, address: int) -> bool:
    """Whether a near jump starts within the first five bytes, past `endbr64`, and the stack is not touched before."""
    end = address + NEAR_JUMP_SIZE
    for each in decode_range(image, address, address + 16):
        if each.mnemonic == Mnemonic.ENDBR64:
            end += each.len
        elif each.ip >= end or each.is_stack_instruction or each.op0_kind == iced_x86.OpKind.MEMORY:
            return each.ip < end and each.is_jmp_near_indirect and each.is_ip_rel_memory_operand
        elif each.flow_control != FlowControl.NEXT:
            return each.is_jmp_near
    return False
