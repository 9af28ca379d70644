"""A compiler moves a function's rare paths to a *cold part* with an FDE of its own, which may look like a function."""

from collections.abc import Callable, Collection
from functools import cache

from iced_x86 import FlowControl

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.unwind import FrameDescription, UnwindTables

from .iced import ARITHMETIC_FLAGS, decode_range

_JUMPS = (FlowControl.CONDITIONAL_BRANCH, FlowControl.UNCONDITIONAL_BRANCH)


class ColdParts:
    def __init__(
        self,
        image: Image,
        frames: UnwindTables,
        in_frame: Collection[int],
        exported: Collection[int],
        is_function: Callable[[int], bool],
    ) -> None:
        """`in_frame` are the FDEs that begin with a frame in place, as no function does."""
        self._image, self._frames, self._exported, self._is_function = image, frames, exported, is_function
        self.declared = {*in_frame, *(symbol.value for symbol in image.local_symbols if ".cold" in symbol.name)}
        self._joined_by = cache(self._find_joined)

    def is_part(self, start: int) -> bool:
        """Whether the code here goes on with the work of whatever jumps to it, and so keeps to no convention."""
        frame = self._frames.at(start)
        if frame is None or frame.start != start or start in self._exported:
            return False
        jumps_back = not self._joined_by(start) <= self.declared
        return start in self.declared or jumps_back or self._reads_flags(frame)

    def function_of(self, start: int) -> frozenset[int]:
        """The start of an FDE, with those of the FDEs that it shares code with."""
        return self._joined_by(start) | {start}

    def is_apart(self, other: FrameDescription, function: Collection[int]) -> bool:
        """Whether an FDE cannot be part of a function, given the starts of the FDEs that are known to be."""
        joined = self._joined_by(other.start)
        return other.start in self._exported or (bool(joined) and joined.isdisjoint(function))

    def belongs_to(self, other: FrameDescription, function: Collection[int]) -> bool:
        """Whether an FDE that the function's code refers to is one of its cold parts."""
        is_cold = other.start in self.declared or bool(self._joined_by(other.start))
        return is_cold and not self.is_apart(other, function)

    def _find_joined(self, start: int) -> frozenset[int]:
        """The other FDEs into whose middle the code of this one jumps."""
        frame = self._frames.at(start)
        if frame is None:  # an empty one
            return frozenset()
        code = decode_range(self._image, frame.start, frame.end)
        targets = (each.near_branch_target for each in code if each.flow_control in _JUMPS)
        others = ((target, self._frames.at(target)) for target in targets if not frame.start <= target < frame.end)
        return frozenset(
            other.start for at, other in others if other and at != other.start and not self._is_function(at)
        )

    def _reads_flags(self, frame: FrameDescription) -> bool:
        for each in decode_range(self._image, frame.start, frame.end):
            if each.rflags_read & ARITHMETIC_FLAGS and not each.is_stack_instruction:
                return True
            if each.rflags_modified & ARITHMETIC_FLAGS or each.flow_control != FlowControl.NEXT:
                break
        return False
