"""Runs each entry point's real code in the stock library and in the hardened one, and compares the two."""

import struct
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import zip_longest

from zeroize_analysis.decode import RAX, RDI, RDX, RSI
from zeroize_analysis.elf import align_up
from zeroize_patches.abi import PAGE

from zeroize_rewrite._emulate.calls import GENERATED_BUDGET, Aftermath, Call, Run
from zeroize_rewrite._emulate.endings import StoppedError, UnmodelledError
from zeroize_rewrite._emulate.machine import DISTURBED, Library, Machine
from zeroize_rewrite._manifest import Manifest
from zeroize_rewrite._report import Body

from .residue import ARITHMETIC_FLAGS, MICROSOFT_VECTORS, ZERO_AND_PARITY, residue, unrestored
from .subjects import Subject
from .vector_model import BreachError

_DIRECTION_FLAG = 0x400
# A wipe may go this far below a call, and the emulated stack must have room for it.
_HEADROOM = 16 * PAGE
# Each mark in a hardened library takes a dozen blocks, and may stand in a loop of one.
_HARDENED_BUDGET = 30

Place = tuple[str, int]  # a register or an area of memory, and a byte offset


class Bodies:
    def __init__(self, stock: Machine, hardened: Library, manifest: Manifest) -> None:
        self.stock, self.hardened, self._manifest = stock, Machine(hardened), manifest
        self._stands_for = {manifest.code + at: stub.target for at, stub in manifest.stubs if stub.slot is None}
        self._stands_for |= {trampoline: real for real, trampoline in hardened.trampolines.items()}
        stop = self.hardened.unconstructed
        if stop and not stock.unconstructed and not isinstance(stop, UnmodelledError):
            raise BreachError(f"a constructor {stop}, while the stock one returns")

    @cached_property
    def _disturbed(self) -> Machine:
        return Machine(self.stock.library, DISTURBED)

    def check(self, subject: Subject) -> Body:
        calls = subject.given or subject.generate(self.stock)
        depths, leaks, reasons = [], False, []
        for call in () if isinstance(calls, StoppedError) else calls:
            try:
                stock = self._check_call(subject, call)
            except StoppedError as stop:
                reasons.append(str(stop))
            except BreachError as breach:
                raise BreachError(f"{subject.name}: {breach}, when called with {call}") from None
            else:
                depths.append(stock.depth)
                leaks = leaks or any(residue(stock, subject.entry.clearing))
        return Body(
            name=subject.name,
            kind=subject.kind,
            given=bool(subject.given),
            calls=len(depths),
            depth=max(depths, default=None),
            stock_left_residue=leaks,
            not_checked=str(calls) if isinstance(calls, StoppedError) else next(iter(reasons), None),
        )

    def _check_call(self, subject: Subject, call: Call) -> Aftermath:
        entry, settings = subject.entry, self._manifest.settings
        stock_run = self.stock.run(entry.real, call)
        if stock_run.stop:
            raise stock_run.stop
        stock = self.stock.aftermath()
        if stock.depth > len(self.stock.stack.pages) - _HEADROOM:
            raise StoppedError("goes deeper than the emulated stack allows")
        run = self.hardened.run(entry.real, with_room_for_marks(call))
        if isinstance(run.stop, UnmodelledError):
            raise run.stop
        if run.stop:
            self._unstable(subject, call, stock_run, stock)
            raise BreachError(f"it {run.stop}, while the stock one returns")
        hardened = self.hardened.aftermath()
        if different := _differences(self._visible(subject, stock), self._visible(subject, hardened), self._same):
            different -= self._unstable(subject, call, stock_run, stock)
        if different:
            name, offset = min(different)
            raise BreachError(f"{name} differs from the stock one's{f' at byte {offset}' * bool(offset)}")
        if lost := unrestored(hardened) - unrestored(stock):
            raise BreachError(f"{', '.join(sorted(lost))} is not restored")
        if "stack" in settings.clear and stock.depth > entry.reserve and not self._passed_a_mark(run):
            raise BreachError(f"it uses {stock.depth} bytes of stack, more than its bound of {entry.reserve}")
        if left := [*residue(hardened, entry.clearing, settings.clear), *self._private_residue(stock.depth)]:
            raise BreachError(f"it leaves {', '.join(left)}")
        if "flags" in settings.clear and hardened.after.flags & ARITHMETIC_FLAGS != ZERO_AND_PARITY:
            raise BreachError("the flags are not constant")
        return stock

    def _visible(self, subject: Subject, call: Aftermath) -> dict[str, bytes]:
        """All that point 3 of the contract says is as with the stock library."""
        after, results = call.after, subject.results
        values = {
            "the result in rax": (after.general[RAX], results.rax),
            "the result in rdx": (after.general[RDX], results.rdx),
            "the result in xmm0": (after.vectors[0], results.xmm0),
            "the result in xmm1": (after.vectors[1], results.xmm1),
            "the direction flag": (after.flags & _DIRECTION_FLAG, 8),
        }
        values |= {f"the result in st{n}": (after.x87[n][1] << 64 | after.x87[n][0], 16) for n in range(results.x87)}
        if subject.entry.clearing.microsoft:
            values |= {"rsi": (after.general[RSI], 8), "rdi": (after.general[RDI], 8)}
            values |= {f"xmm{number}": (after.vectors[number], 16) for number in MICROSOFT_VECTORS}
        registers = {name: value.to_bytes(16, "little")[:width] for name, (value, width) in values.items()}
        return call.memory | registers | {"the floating-point mode": struct.pack("<3Q", *after.modes)}

    def _same(self, stock: int, hardened: int) -> bool:
        return self._stands_for.get(hardened - self.hardened.base) == stock - self.stock.base

    def _unstable(self, subject: Subject, call: Call, run: Run, stock: Aftermath) -> set[Place]:
        """Where the stock library's own output changes with its address, or with what was on the stack before."""
        machine, shift = self._disturbed, self._disturbed.base - self.stock.base
        other = machine.run(subject.entry.real, call)
        if other.stop or any(a != b and a + shift != b for a, b in zip_longest(run.trace, other.trace, fillvalue=0)):
            raise StoppedError("branches on addresses or on uninitialised memory, so two runs cannot be compared")
        visible = self._visible(subject, stock), self._visible(subject, machine.aftermath())
        return _differences(*visible, lambda first, second: first + shift == second)

    def _passed_a_mark(self, run: Run) -> bool:
        """Whether added code ran in the middle of the call, and so may have recorded more than the reserve."""
        base, start, end = self.hardened.base, self._manifest.code, self.hardened.library.image.end
        places = "".join("a" if start <= at - base < end else "l" if at >= base else "" for at in run.trace)
        return "a" in places.strip("a")

    def _private_residue(self, depth: int) -> Iterator[str]:
        """With --isolate the function ran on a stack that the added code mapped."""
        machine, rsp = self.hardened, self.hardened.entry_rsp
        if rsp is not None and rsp not in machine.stack and "stack" in self._manifest.settings.clear:
            size = min(depth + PAGE, rsp - machine.memory.find(rsp).start)
            if count := size - machine.memory.read(rsp - size, size).count(0):
                yield f"{count} bytes on its private stack"


def with_room_for_marks(call: Call) -> Call:
    return replace(call, budget=call.budget + _HARDENED_BUDGET * min(call.budget, GENERATED_BUDGET))


def _differences(first: dict[str, bytes], second: dict[str, bytes], same: Callable[[int, int], bool]) -> set[Place]:
    """By aligned words. `same` tells whether two different words point to the same thing."""
    places = set()
    for name, content in first.items():
        if content != second[name]:
            size = align_up(max(len(content), len(second[name])), 8)
            old, new = (memoryview(each.ljust(size, b"\0")).cast("Q") for each in (content, second[name]))
            places |= {
                (name, 8 * n) for n, (a, b) in enumerate(zip(old, new, strict=True)) if a != b and not same(a, b)
            }
    return places
