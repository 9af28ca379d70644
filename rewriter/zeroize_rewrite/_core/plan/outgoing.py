"""Counts the bytes of stack arguments that the library's own calls pass."""

from collections import defaultdict
from collections.abc import Collection
from functools import cache, cached_property

from zeroize_analysis.facts import RETURN_ADDRESS, CallSite, Function
from zeroize_analysis.x86_64.decode import Decoder
from zeroize_analysis.x86_64.outgoing import COPIED_INLINE, Written, written_before

from .analysed import AnalysedLibrary
from .layouts import Layouts


class Outgoing:
    def __init__(self, library: AnalysedLibrary) -> None:
        self._library, self._decoder, self._layouts = library, Decoder(library.image), Layouts(library)
        self._written = cache(self._walk)

    def at_call(self, function: Function, call: CallSite) -> int | None:
        """The bytes of stack arguments that the call passes, or None where that cannot be told."""
        frame, written = call.depth.total - RETURN_ADDRESS, self._written(function.address).get(call.address)
        copies = any(name.endswith("memcpy") for each in function.calls for name in each.imports)
        if written is None or (copies and frame > COPIED_INLINE):
            return None
        layout = self._layouts.at(call.address)
        lowest_saved = min((at for _, at in layout.saved), default=-RETURN_ADDRESS) if layout else -RETURN_ADDRESS
        return written.arguments(frame + RETURN_ADDRESS + lowest_saved)

    def into(self, address: int, from_outside: Collection[int] = ()) -> int | None:
        """The most that this file's own calls pass to a function, directly or through functions that jump to it.

        None if one of those is in `from_outside`.
        """
        most, seen, pending = 0, set(), [address]
        while pending:
            callee = pending.pop()
            if callee in seen:
                continue
            if callee in from_outside:
                return None
            seen.add(callee)
            pending += self.jumpers(callee)
            sizes = [self.at_call(function, call) for function, call in self._callers[callee] if not call.is_tail]
            if callee in self._library.program.escaping:
                sizes.append(self._through_open_pointers)
            if None in sizes:
                return None
            most = max([most, *filter(None, sizes)])
        return most

    def jumpers(self, address: int) -> list[int]:
        return [function.address for function, call in self._callers[address] if call.is_tail]

    @cached_property
    def _callers(self) -> defaultdict[int, list[tuple[Function, CallSite]]]:
        found = defaultdict[int, list[tuple[Function, CallSite]]](list)
        for function in self._library.program.functions.values():
            for call in function.calls:
                for callee in call.functions:
                    found[callee].append((function, call))
        return found

    @cached_property
    def _through_open_pointers(self) -> int:
        functions = self._library.program.functions.values()
        calls = ((each, call) for each in functions for call in each.calls if call.is_open and not call.is_tail)
        return max((self.at_call(*pair) or 0 for pair in calls), default=0)

    def _walk(self, start: int) -> dict[int, Written]:
        """What has been written before each instruction, on any path."""
        function, program = self._library.program.functions[start], self._library.program
        ends = {call.address for call in function.calls if call.is_tail or not call.returns}
        # A jump table's cases and the landing pads start with nothing written.
        frames = {self._library.frames.at(call.address) for call in function.calls}
        joins = (at for frame in frames if frame for at in range(frame.start, frame.end) if at in program.joins)
        return written_before(self._decoder, [start, *joins], program.instructions, ends)
