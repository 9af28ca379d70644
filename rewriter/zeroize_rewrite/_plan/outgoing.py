"""How many bytes of stack arguments a call passes, judged from the code that makes it.

A callee owns its stack arguments, so they are written anew after the previous call, from rsp upwards. A local variable
that lies there and is written in the same way is counted too.
"""

from collections import defaultdict
from collections.abc import Collection
from functools import cache, cached_property

from zeroize_analysis.elf.image import align_up
from zeroize_analysis.facts import RETURN_ADDRESS, CallSite, Function, Instruction
from zeroize_analysis.x86_64.decode import RSP, Decoder, Register, operation

from .analysed import AnalysedLibrary
from .layouts import Layouts

_WORD = 8
_WIDEST_GAP = 32  # padding before an aligned argument
# Stands for a string instruction, with which a compiler copies a large struct into place.
_ANY_WORD = -(1 << 40)
# gcc copies a struct above this size by calling memcpy, which hides the copy.
_COPIED_INLINE = 8192

Written = frozenset[int]  # offsets of words from rsp


class Outgoing:
    def __init__(self, library: AnalysedLibrary) -> None:
        self._library, self._decoder, self._layouts = library, Decoder(library.image), Layouts(library)
        self._written = cache(self._walk)

    def at_call(self, function: Function, call: CallSite) -> int | None:
        """None where that cannot be told."""
        frame, written = call.depth.total - RETURN_ADDRESS, self._written(function.address).get(call.address)
        copies = any(name.endswith("memcpy") for each in function.calls for name in each.imports)
        if written is None or (copies and frame > _COPIED_INLINE):
            return None
        layout = self._layouts.at(call.address)
        limit = frame + RETURN_ADDRESS + min((at for _, at in layout.saved), default=-_WORD) if layout else frame
        if _ANY_WORD in written:
            return limit if limit <= _COPIED_INLINE else None
        end = 0
        for offset in sorted(written):
            if 0 <= offset < limit and offset - end < (_WIDEST_GAP if end else 2 * _WORD):
                end = offset + _WORD
        return end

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
        before: dict[int, Written] = {}
        pending: list[tuple[int, Written]] = [(start, frozenset())]
        # A jump table's cases and the landing pads are not followed, and start with nothing written.
        frames = {self._library.frames.at(call.address) for call in function.calls}
        places = (at for frame in frames if frame for at in range(frame.start, frame.end))
        pending += [(at, frozenset()) for at in places if at in program.joins]
        while pending:
            address, written = pending.pop()
            while address in program.instructions and (found := self._decoder.at(address)):
                if address in before and written <= before[address]:
                    break
                before[address] = written = written | before.get(address, frozenset())
                op, written = operation(found.mnemonic, found.text), _after(found, written)
                if address in ends:
                    if op.name in ("jmp", "call"):
                        break
                elif op.name[0] == "j" and isinstance(op.operands[0], int):
                    pending.append((op.operands[0], written))
                if op.name in ("jmp", "ret", "ud2"):
                    break
                address += found.size
        return before


def _after(instruction: Instruction, written: Written) -> Written:
    op = operation(instruction.mnemonic, instruction.text)

    def moved(distance: int) -> Written:
        kept = (at if at == _ANY_WORD else at + distance for at in written)
        return frozenset(at for at in kept if at == _ANY_WORD or 0 <= at <= _COPIED_INLINE)

    if op.name == "call":
        return frozenset()
    if op.name == "push":
        return moved(_WORD) | {0}
    if op.name == "pop":
        return moved(-_WORD)
    if op.name in ("sub", "add") and op.operands[0] == Register(RSP, 8) and isinstance(step := op.operands[1], int):
        step = step - (1 << 64) if step >> 63 == 1 else step
        return moved(step if op.name == "sub" else -step)
    if RSP in op.writes:
        return frozenset()
    if instruction.mnemonic.startswith("rep") and op.name.startswith("movs"):
        return written | {_ANY_WORD}
    if op.stores and op.memory and op.memory.base == RSP and not op.memory.indexed:
        first, end = op.memory.displacement, op.memory.displacement + op.memory.size
        return written.union(range(first - first % _WORD, align_up(end, _WORD), _WORD))
    return written
