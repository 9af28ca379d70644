"""A quick guess at what a function calls, so that its callees can be walked before it."""

import iced_x86
from iced_x86 import FlowControl

from .iced import NEAR_JUMP_SIZE
from .targets import Destination, Targets

_ENDINGS = (FlowControl.RETURN, FlowControl.UNCONDITIONAL_BRANCH, FlowControl.INDIRECT_BRANCH, FlowControl.EXCEPTION)


class LikelyCallees:
    """A wrong guess costs time and nothing else: the walk reports any callee that was missed."""

    def __init__(self, targets: Targets) -> None:
        self._targets = targets
        self._decoder = iced_x86.Decoder(64, targets.image.data)

    def of(self, entry: int) -> set[int]:
        targets, found, seen, pending = self._targets, set[Destination | None](), set[int](), [entry]
        while pending:
            for branch in self._branches(pending.pop(), seen):
                target = branch.near_branch_target
                if branch.is_ip_rel_memory_operand:
                    found.add(targets.through(branch.ip_rel_memory_address))
                elif not targets.image.is_code(target):
                    continue
                elif branch.is_call_near:
                    # A call into the middle of a function is more likely data that happens to decode.
                    if targets.is_function(target) or not targets.frames.at(target):
                        found.add(targets.direct(target))
                elif target not in seen and branch.len >= NEAR_JUMP_SIZE and targets.is_function(target):
                    found.add(targets.direct(target))
                else:
                    pending.append(target)
        return {to.function for to in found if to and to.function is not None}

    def _branches(self, start: int, seen: set[int]) -> list[iced_x86.Instruction]:
        """The branches up to the end of the FDE, so with switch cases and landing pads, or else of the basic block."""
        image, decoder, branches = self._targets.image, self._decoder, list[iced_x86.Instruction]()
        if start in seen or not image.is_code(start):
            return branches
        is_described, end = self._targets.frames.at(start) is not None, self._targets.extent(start)[1]
        decoder.position, decoder.ip = image.offset(start), start
        for instruction in decoder:
            address, flow = instruction.ip, instruction.flow_control
            if address >= end or address in seen:
                break
            seen.add(address)
            if flow != FlowControl.NEXT:
                branches.append(instruction)
                if instruction.is_invalid or (flow in _ENDINGS and not is_described):
                    break
        return branches
