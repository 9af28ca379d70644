"""Reads from the library's unwind rules where a function's return address and saved registers are."""

from functools import cache, partial

from zeroize_analysis.elf.frame_rules import read_frame_rules
from zeroize_patches.specs import FrameLayout

from .analysed import AnalysedLibrary


class Layouts:
    def __init__(self, library: AnalysedLibrary) -> None:
        self._frames = library.frames
        self.rules = cache(partial(read_frame_rules, library.image))

    def at(self, address: int) -> FrameLayout | None:
        frame = self._frames.at(address)
        rules = self.rules(frame) if frame else None
        place = rules.caller_at(address) if rules else None
        return FrameLayout(*place) if place else None
