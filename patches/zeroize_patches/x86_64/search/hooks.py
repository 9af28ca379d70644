"""Makes a function of a running process go through the recorder first, or on past a breakpoint."""

from typing import NamedTuple

import iced_x86

from zeroize_patches.x86_64.assembler import branch

from .recorder import thunk

LONGEST_DETOUR = 128  # the thunk, and five bytes' worth of instructions at their longest
LONGEST_DISPLACED = 64  # an instruction, and two far jumps with their targets
_JUMP_SIZE = 5


class AllocatorHook(NamedTuple):
    jump: bytes  # for the start of the function
    detour: bytes


def hook(code: bytes, function: int, detour: int, entry: int) -> AllocatorHook | None:
    """`code` is the whole function. None if its first instructions cannot be moved."""
    instructions = list(iced_x86.Decoder(64, code, ip=function))
    moved = [instruction for instruction in instructions if instruction.ip < function + _JUMP_SIZE]
    if len(code) < _JUMP_SIZE or any(instruction.is_invalid or instruction.is_call_near for instruction in moved):
        return None
    # A jump back to the very start is no better: the recorder would overwrite rcx and r11 in mid-function.
    if any(function <= instruction.near_branch_target < moved[-1].next_ip for instruction in instructions):
        return None
    encoder = iced_x86.BlockEncoder(64)
    encoder.add_many([*moved, iced_x86.Instruction.create_branch(iced_x86.Code.JMP_REL32_64, moved[-1].next_ip)])
    prologue = thunk(entry)
    return AllocatorHook(branch("jmp", function, detour), prologue + encoder.encode(detour + len(prologue)))


def displaced(code: bytes, function: int, place: int) -> bytes | None:
    """Code for `place`, at any distance, that runs a function's first instruction and goes on with its second."""
    first = iced_x86.Decoder(64, code, ip=function).decode()
    if first.is_invalid:
        return None
    instructions = [first, iced_x86.Instruction.create_branch(iced_x86.Code.JMP_REL32_64, first.next_ip)]
    if first.is_ip_rel_memory_operand:  # r11 holds nothing at a function's start (psABI)
        scratch = iced_x86.Register.R11
        instructions.insert(
            0, iced_x86.Instruction.create_reg_u64(iced_x86.Code.MOV_R64_IMM64, scratch, first.ip_rel_memory_address)
        )
        first.memory_base, first.memory_displacement, first.memory_displ_size = scratch, 0, 0
    encoder = iced_x86.BlockEncoder(64)
    encoder.add_many(instructions)
    try:
        return encoder.encode(place)
    except ValueError:
        return None
