"""Follows the address of a function's frame into its callees, which may read its stack arguments for it."""

from typing import NamedTuple

from iced_x86 import FlowControl

from .code import RecoveredCode
from .stack import CALLEE_SAVED, RSP, WORD, StackRegisters, falls_through, read_above, step

_FRAME_POINTER = 2 * WORD  # its depth; what lies deeper is taken for a variable


class ArgumentRead(NamedTuple):
    size: int = 0  # bytes of stack arguments, up to the end of what is read
    site: int = 0


def read_by_callee(code: RecoveredCode, callee: int, registers: StackRegisters) -> ArgumentRead:
    """Each block is seen once, so a loop does not carry an address along."""
    furthest, seen = ArgumentRead(), set[int]()
    pending = [(callee, {name: at for name, at in registers.items() if name != RSP and at <= _FRAME_POINTER})]
    while pending:
        start, held = pending.pop()
        if not held or start in seen or (block := code.flow.blocks.get(start)) is None:
            continue
        seen.add(start)
        held = dict(held)
        for last in code.run(start, block.end):
            furthest = max(furthest, ArgumentRead(read_above(last, held), last.ip))
            if not falls_through(last):
                break
            step(last, held)
        if last.flow_control in (FlowControl.CALL, FlowControl.INDIRECT_CALL):
            pending.append((last.next_ip, {name: at for name, at in held.items() if name in CALLEE_SAVED}))
        if last.flow_control != FlowControl.RETURN:
            pending += ((target, held) for target in ([last.next_ip] if falls_through(last) else block.targets))
    return furthest
