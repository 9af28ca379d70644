"""Makes a function of a running process go through the recorder first."""

from typing import NamedTuple

import iced_x86

from zeroize_patches.x86_64.assembler import branch

from .recorder import thunk

LONGEST_DETOUR = 128  # the thunk, and five bytes' worth of instructions at their longest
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
