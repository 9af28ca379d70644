"""Whose frame lies, or lay, at an address of a stack.

A live stack is unwound from the thread's registers. On a dead one, the return addresses that calls have left mark out
the frames. A frame is named only if its size in the unwind tables leads from one such address to another.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from zeroize_patches.x86_64.search.layout import FrameBase

from zeroize_rewrite._reports.search import Caller
from zeroize_rewrite._system.registers import ThreadState

from .loaded import LoadedModule
from .modules import FrameRule, ModuleCache
from .snapshot import Snapshot

_WORD, _RED_ZONE = 8, 128
_REACH = 64 << 10  # the largest dead frame that is looked for
_MOST_CALLERS, _MOST_FRAMES = 8, 4096
_LONGEST_CALL = 7
_DIRECT_CALL = re.compile(rb"\xe8(....)\Z", re.DOTALL)
# call r/m64, by the length that its ModRM byte gives it
_INDIRECT_CALL = re.compile(
    rb"\xff(?:[\x10-\x13\x16\x17\xd0-\xd7]|[\x14\x50-\x53\x55-\x57].|\x54..|[\x15\x90-\x93\x95-\x97].{4}|[\x14\x94].{5})\Z",
    re.DOTALL,
)
_PLT_ENTRY = re.compile(rb"(?:\xf3\x0f\x1e\xfa)?\xf2?\xff\x25(....)", re.DOTALL)  # endbr64; bnd jmp [rip+slot]
_LONGEST_PLT_JUMP = 11


class _Function(NamedTuple):
    """What is known at one address of code."""

    caller: Caller
    start: int
    depth: int  # the most that its rsp lies below its caller's
    rule: FrameRule


class _Frame(NamedTuple):
    function: _Function
    end: int  # the caller's rsp


class StackFrames:
    def __init__(self, snapshot: Snapshot, loaded: list[LoadedModule], modules: ModuleCache) -> None:
        self._snapshot = snapshot
        self._code = sorted(((code, each) for each in loaded for code in each.code), key=lambda pair: pair[0].start)
        self._files = cache(
            lambda each: (modules.symbols(path := snapshot.code_file_of(each.first)), modules.frames(path))
        )
        self._function_at, self._returns_to = cache(self._read_function), cache(self._read_return)
        self._unwound = cache(self._unwind)

    def live(self, thread: ThreadState, address: int) -> list[Caller]:
        frames = self._unwound(thread)
        return [frame.function.caller for frame in frames if frame.end > address][:_MOST_CALLERS]

    def dead(self, address: int, stack: range) -> list[Caller]:
        slots = self._return_slots(max(stack.start, address - _REACH), min(stack.stop, address + _REACH))
        below = bisect_right(slots, address - _WORD)
        for slot in reversed(slots[:below]):
            function = self._returns_to(self._snapshot.word(slot))
            if function and function.rule.base == FrameBase.RSP:
                end = slot + _WORD + function.rule.end
                if address < end - _WORD and end - _WORD in slots:
                    return self._with_callers(_Frame(function, end))
        # A function that calls nothing leaves only the address to which it returned.
        if below < len(slots) and (callee := self._callee(self._snapshot.word(slots[below]))):
            function, end = self._function_at(callee), slots[below] + _WORD
            if function and function.start == callee and end - address <= function.depth + _RED_ZONE:
                return self._with_callers(_Frame(function, end))
        return []

    def _unwind(self, thread: ThreadState) -> list[_Frame]:
        frames: list[_Frame] = []
        function, rsp, rbp = self._function_at(thread.value("rip")), thread.value("rsp"), thread.value("rbp")
        while function and function.rule.base != FrameBase.UNKNOWN and len(frames) < _MOST_FRAMES:
            end = (rsp if function.rule.base == FrameBase.RSP else rbp) + function.rule.end
            if end <= rsp:
                break
            frames.append(_Frame(function, end))
            if function.rule.saved_rbp:
                rbp = self._snapshot.word(end + function.rule.saved_rbp)
            function, rsp = self._returns_to(self._snapshot.word(end - _WORD)), end
        return frames

    def _with_callers(self, frame: _Frame) -> list[Caller]:
        return [frame.function.caller, *islice(self._callers(frame), _MOST_CALLERS - 1)]

    def _callers(self, frame: _Frame) -> Iterator[Caller]:
        """Ends where a later call has put its own return address in the place of this one's."""
        while caller := self._returns_to(back := self._snapshot.word(frame.end - _WORD)):
            if self._callee(back) != frame.function.start:
                return
            yield caller.caller
            if caller.rule.base != FrameBase.RSP:
                return
            frame = _Frame(caller, frame.end + caller.rule.end)

    def _return_slots(self, start: int, end: int) -> list[int]:
        start += -start % _WORD
        words = np.frombuffer(self._snapshot.read(start, max(0, end - start) & -_WORD), "<u8")
        bounds = np.array([at % (1 << 64) for code, _ in self._code for at in (code.start, code.stop)], np.uint64)
        in_code = np.flatnonzero(np.searchsorted(bounds, words, "right") % 2).tolist()
        return [start + _WORD * index for index in in_code if self._returns_to(int(words[index]))]

    def _module_at(self, address: int) -> LoadedModule | None:
        index = bisect_right(self._code, address, key=lambda pair: pair[0].start) - 1
        return self._code[index][1] if index >= 0 and address in self._code[index][0] else None

    def _read_code(self, address: int, size: int) -> bytes:
        """From the file, since a core leaves code out."""
        module = self._module_at(address)
        frames = self._files(module)[1] if module else None
        return frames.read(address - module.bias, size) if module and frames else b""

    def _read_function(self, address: int) -> _Function | None:
        if (module := self._module_at(address)) is None:
            return None
        (symbols, frames), at = self._files(module), address - module.bias
        if symbols is None or frames is None or (extent := frames.function_at(at)) is None:
            return None
        caller = Caller(symbols.name_at(at), module.first.name, at)
        return _Function(caller, extent[0] + module.bias, extent[1], frames.rule_at(at))

    def _read_return(self, address: int) -> _Function | None:
        """None unless a call comes just before the address."""
        code = self._read_code(address - _LONGEST_CALL, _LONGEST_CALL)
        if not (_DIRECT_CALL.search(code) or _INDIRECT_CALL.search(code)):
            return None
        function = self._function_at(address - 1)  # a call may be its function's last instruction
        return function and function._replace(caller=replace(function.caller, address=function.caller.address + 1))

    def _callee(self, back: int) -> int | None:
        """Where the call before this return address leads, if it is direct or goes through the PLT."""
        if (call := _DIRECT_CALL.search(self._read_code(back - _LONGEST_CALL, _LONGEST_CALL))) is None:
            return None
        target = back + int.from_bytes(call[1], "little", signed=True)
        if jump := _PLT_ENTRY.match(self._read_code(target, _LONGEST_PLT_JUMP)):
            return self._snapshot.word(target + jump.end() + int.from_bytes(jump[1], "little", signed=True))
        return target
