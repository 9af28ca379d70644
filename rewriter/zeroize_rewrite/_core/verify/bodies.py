"""Runs each entry point's real code in the stock library and in the hardened one, and compares the two."""

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, pairwise, zip_longest

from iced_x86 import FlowControl
from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import PT, WRITE, align_up
from zeroize_analysis.elf.unwind import UnwindTables
from zeroize_analysis.x86_64.iced import decode_at
from zeroize_analysis.x86_64.usage import BITS, usage_of
from zeroize_patches.specs import UPPER_XMM0, Clearing, InsideCall, Trampoline, WrapStrategy
from zeroize_patches.x86_64.abi import PAGE

from zeroize_rewrite._contract import ARITHMETIC_FLAGS, CONSTANT_FLAGS, returned_bytes
from zeroize_rewrite._core.emulate.calls import FIRST_BUDGET, GENERATED_BUDGET, Aftermath, ArgumentUse, Run, TrialCall
from zeroize_rewrite._core.emulate.endings import StoppedError, TooLongError, UnmodelledError
from zeroize_rewrite._core.emulate.machine import DISTURBED, LEFT_BY_IMPORT, Library, Machine, Setting
from zeroize_rewrite._core.emulate.memory import READ
from zeroize_rewrite._core.manifest import Manifest
from zeroize_rewrite._reports.model import Body

from .breach import BreachError
from .entry_points import WrappedEntry
from .residue import residue, unrestored

OUT_OF_TIME = "was not run in full within the time limit"
_DIRECTION_FLAG = 0x400
# A wipe may go this far below a call, and the emulated stack must have room for it.
_HEADROOM = 16 * PAGE
# Each mark in a hardened library takes a dozen blocks, and may stand in a loop of one.
_HARDENED_BUDGET = 30
# Under these a function may read more stack arguments than were counted, and may jump out of the file.
_UNCOUNTED = (WrapStrategy.FORWARDING_FRAME, WrapStrategy.PATCH_EXITS)

Place = tuple[str, int]  # a register or an area of memory, and a byte offset


class Bodies:
    def __init__(self, stock: Machine, hardened: Library, manifest: Manifest) -> None:
        self.stock, self.hardened, self._manifest = stock, Machine(hardened), manifest
        self._wrapped_functions = manifest.wrapped_functions
        self._functions = {
            *self._wrapped_functions.values(),
            *(symbol.value for _, symbol in stock.library.image.exports),
        }
        self._disturbed: list[Machine] = []
        # A call that passes one of these may go deeper than its reserve.
        marks = [at for at, stub in manifest.stubs if stub.mark or stub.jump]
        marks += [at for at, _ in (*manifest.detours, *manifest.doors)]
        marks += [at for at, entry in manifest.entries if entry.inside_call is not InsideCall.JUMP]
        marks += [place.destination for place in manifest.entry_patches]  # a nested call that wipes for itself
        self._marks = {self.hardened.base + manifest.code + at for at in marks}
        stop = self.hardened.unconstructed
        if stop and not stock.unconstructed and not isinstance(stop, UnmodelledError):
            raise BreachError(f"a constructor {stop}, while the stock one returns")

    @property
    def work(self) -> int:
        return sum(machine.work for machine in (self.stock, self.hardened, *self._disturbed))

    def schedule(self, entry_points: Sequence[WrappedEntry]) -> Iterator[WrappedEntry]:
        """Each with a small budget, then again those that ran out of it: endless loops must not starve the rest."""
        again = []
        for wrapped in entry_points:
            timeouts = self.stock.timeouts
            yield replace(wrapped, budget=FIRST_BUDGET)
            if self.stock.timeouts > timeouts and not wrapped.given:
                again.append(wrapped)
        yield from again

    def check(self, wrapped: WrappedEntry) -> Body:
        self.stock.arguments_used = ArgumentUse()
        calls = wrapped.given or wrapped.generate(self.stock)
        if not wrapped.given and self._passes_callers_bound(wrapped.entry):
            self.stock.arguments_used = ArgumentUse()
            calls = wrapped.generate(self.stock, largest=1)
        self._check_arguments(wrapped)
        if isinstance(calls, TooLongError) and wrapped.budget == FIRST_BUDGET:
            calls = StoppedError(OUT_OF_TIME)  # stands unless its second turn comes
        depths, leaks, reasons = [], False, []
        for call in () if isinstance(calls, StoppedError) else calls:
            try:
                stock = self._check_call(wrapped, call)
            except StoppedError as stop:
                reasons.append(str(stop))
            except BreachError as breach:
                if self._goes_astray(self.stock.run(wrapped.entry.real, call).trace):
                    reasons.append("jumps past the end of a table")
                    continue
                raise BreachError(f"{wrapped.name}: {breach}, when called with {call}") from None
            else:
                depths.append(stock.depth)
                leaks = leaks or any(residue(stock, wrapped.entry.clearing))
        return Body(
            name=wrapped.name,
            kind=wrapped.kind,
            given=bool(wrapped.given),
            calls=len(depths),
            depth=max(depths, default=None),
            stock_left_residue=leaks,
            not_checked=str(calls) if isinstance(calls, StoppedError) else next(iter(reasons), None),
        )

    def _passes_callers_bound(self, entry: Trampoline) -> bool:
        """A made-up number may tell a variadic function of more arguments than any real caller passes."""
        is_bound = entry.isolated is not None and entry.isolated.copy_size_is_upper_bound
        return is_bound and self.stock.arguments_used.size > entry.copied

    def _check_arguments(self, wrapped: WrappedEntry) -> None:
        """This needs no call that returns."""
        (size, trace), entry = self.stock.arguments_used, wrapped.entry
        if entry.strategy not in _UNCOUNTED and size > entry.copied and not self._goes_astray(trace):
            where = f"the code at {trace[-1] - self.stock.base:#x}"
            raise BreachError(f"{wrapped.name}: {where} uses {size} bytes of stack arguments, not {entry.copied}")

    def _goes_astray(self, trace: Sequence[int]) -> bool:
        """Whether a made-up index led a jump past its table, and into the middle of a function that was not called."""
        machine, entered = self.stock, set[int]()
        for source, target in pairwise(trace):
            entered.add(source - machine.base)
            last = machine.lines.get(source)
            if last and last.mnemonic.endswith("jmp") and not last.text.startswith("0x"):
                frame = self._frames.at(address := target - machine.base)
                if frame and frame.start != address and frame.start in self._functions - entered:
                    return True
        return False

    @cached_property
    def _frames(self) -> UnwindTables:
        return UnwindTables(self.stock.library.image)

    def _check_call(self, wrapped: WrappedEntry, call: TrialCall) -> Aftermath:
        entry, settings = wrapped.entry, self._manifest.settings
        stock_run = self.stock.run(entry.real, call)
        if stock_run.stop:
            raise stock_run.stop
        stock = self.stock.aftermath()
        if stock.depth > len(self.stock.stack.pages) - _HEADROOM:
            raise StoppedError("goes deeper than the emulated stack allows")
        run = self.hardened.run(entry.real, with_room_for_marks(call))
        if isinstance(run.stop, UnmodelledError):
            raise run.stop
        if isinstance(run.stop, TooLongError):  # wiping a large block takes a step for each byte
            raise StoppedError("runs too long in the hardened library")
        if run.stop:
            self._unstable(wrapped, call, stock_run, stock)
            raise BreachError(f"it {run.stop}, while the stock one returns")
        hardened = self.hardened.aftermath()
        if different := _differences(self._visible(wrapped, stock), self._visible(wrapped, hardened), self._same):
            different -= self._unstable(wrapped, call, stock_run, stock) | self._cleared_leftovers(run)
        if different:
            name, offset = min(different)
            raise BreachError(f"{name} differs from the stock one's{f' at byte {offset}' if offset else ''}")
        if lost := unrestored(hardened) - unrestored(stock):
            raise BreachError(f"{', '.join(sorted(lost))} is not restored")
        is_past_allowance = stock.depth > entry.reserve and self._calls_uncovered(stock_run)
        if (
            "stack" in settings.clear
            and stock.depth > entry.reserve
            and self._marks.isdisjoint(self._past_entry(entry, run))
            and not is_past_allowance
        ):
            raise BreachError(f"it uses {stock.depth} bytes of stack, more than its bound of {entry.reserve}")
        if is_past_allowance or self._hands_over(entry, stock_run, run):
            return stock
        if left := [
            *residue(hardened, self._last_clearing(entry, run), settings.clear),
            *self._private_residue(stock.depth),
        ]:
            raise BreachError(f"it leaves {', '.join(left)}")
        if "flags" in settings.clear and hardened.after.flags & ARITHMETIC_FLAGS != CONSTANT_FLAGS:
            raise BreachError("the flags are not constant")
        return stock

    def _cleared_leftovers(self, run: Run) -> set[Place]:
        """What a stub has cleared on the way to a callback that then did not come, and that nothing has written since.

        No caller can keep a value there across such a call, so the stock function only returns with it by chance.
        """
        base, manifest, places = self.hardened.base, self._manifest, set[Place]()
        stubs, written = {manifest.code + at: stub for at, stub in manifest.stubs}, 0
        for block in dict.fromkeys(at - base for at in reversed(run.trace)):
            if self.stock.library.image.is_code(block):
                written |= _written_in_block(self.stock.library.image, block)
            for cleared in stubs[block].clears if block in stubs else ():
                name, offsets = ("xmm0", [8]) if cleared == UPPER_XMM0 else (cleared, [0, 8])
                places |= {(f"the result in {name}", at) for at in offsets if not written & BITS[name]}
        return places

    def _calls_uncovered(self, stock: Run) -> bool:
        """Whether a pointer led to a function that can have no mark. The report names that function as a gap."""
        bare = {self.stock.base + at for at, to, obstacle in self._manifest.unwrapped if at == to and obstacle}
        branches = (self.stock.lines.get(source) for source, target in pairwise(stock.trace) if target in bare)
        return any(last and not last.text.startswith("0x") for last in branches)

    def _last_clearing(self, entry: Trampoline, hardened: Run) -> Clearing:
        """A call that hands over to an entry point that may be `ms_abi` leaves it the arguments in rsi and rdi."""
        manifest, code = self._manifest, self.hardened.base + self._manifest.code
        if entry.strategy not in _UNCOUNTED or code + (manifest.hand_over or 0) not in hardened.trace:
            return entry.clearing
        targets = {code + at for at, each in manifest.entries if each.clearing.microsoft and each.reads_stack_arguments}
        return entry.clearing if targets.isdisjoint(hardened.trace) else replace(entry.clearing, microsoft=True)

    def _past_entry(self, entry: Trampoline, run: Run) -> Sequence[int]:
        """The blocks that ran after the trampoline reached the function, or its moved first instructions."""
        body = next((self.hardened.base + at for at, real in self._manifest.bodies.items() if real == entry.real), 0)
        return run.trace[run.trace.index(body) + 1 :] if body in run.trace else run.trace[1:]

    def _hands_over(self, entry: Trampoline, stock: Run, hardened: Run) -> bool:
        """Whether the call jumped, without a frame of ours, outside the file or to a function with no trampoline."""
        if entry.strategy not in _UNCOUNTED:
            return False
        base, manifest = self.hardened.base, self._manifest
        # In a partial boundary no door stands before a function, so any jump through a pointer hands over.
        has_asked = manifest.hand_over is not None and base + manifest.code + manifest.hand_over in hardened.trace
        if manifest.partial and has_asked and hardened.trace[-2] - base < manifest.code:
            return True
        steps = ((source - base, target - base) for source, target in pairwise(hardened.trace))
        return self.stock.ended_outside(stock) or any(
            source >= manifest.code and target in manifest.bare_targets for source, target in steps
        )

    def _visible(self, wrapped: WrappedEntry, call: Aftermath) -> dict[str, bytes]:
        """All that point 3 of the contract says is as with the stock library."""
        after = call.after
        values, widths = after.by_name(), returned_bytes(replace(wrapped.entry.clearing, results=wrapped.results))
        if wrapped.has_inferred_results:
            widths = {"rdx": 8, "xmm0": 16, "xmm1": 8} | widths
        registers = {
            f"the result in {name}": values[name].to_bytes(16, "little")[:size] for name, size in widths.items()
        }
        registers["the direction flag"] = struct.pack("<Q", after.flags & _DIRECTION_FLAG)
        return call.memory | registers | {"the floating-point mode": struct.pack("<3Q", *after.modes)}

    def _same(self, stock: int, hardened: int) -> bool:
        return (
            stock == LEFT_BY_IMPORT
            or self._wrapped_functions.get(hardened - self.hardened.base) == stock - self.stock.base
        )

    def _unstable(self, wrapped: WrappedEntry, call: TrialCall, run: Run, stock: Aftermath) -> set[Place]:
        """Where the stock library's own output changes with its address, or with what was on the stack before."""
        self._disturbed = self._disturbed or [*map(self._disturb, DISTURBED)]
        return set[Place]().union(*(self._changes(machine, wrapped, call, run, stock) for machine in self._disturbed))

    def _changes(
        self, machine: Machine, wrapped: WrappedEntry, call: TrialCall, run: Run, stock: Aftermath
    ) -> set[Place]:
        other, shift = machine.run(wrapped.entry.real, call), machine.base - self.stock.base
        blocks = zip_longest(run.trace[:-1], other.trace[:-1], fillvalue=0)  # the last one is the caller's
        if other.stop or any(b not in (a, a + shift) for a, b in blocks):
            raise StoppedError("branches on addresses or on uninitialised memory, so two runs cannot be compared")
        visible = self._visible(wrapped, stock), self._visible(wrapped, machine.aftermath())
        return _differences(*visible, lambda first, second: first + shift == second)

    def _disturb(self, setting: Setting) -> Machine:
        """It also has the copy's headers and loader's tables, which a call reads if an index of its goes astray."""
        machine, stock, hardened = Machine(self.stock.library, setting), self.stock.library.image, self.hardened
        for load in (load for load in stock.loads if not load.flags & WRITE):
            end = load.address + load.file_size
            code = sorted(each for each in stock.code_ranges if load.address <= each[0] < end)
            edges = [load.address, *chain(*code), end]
            for start, stop in zip(edges[::2], edges[1::2], strict=True):
                machine.memory.write(machine.base + start, hardened.library.image.rest(start, stop - start), READ)
        if dynamic := stock.segment(PT.DYNAMIC):
            tags = hardened.library.image.rest(dynamic.address, dynamic.file_size)
            machine.memory.write(machine.base + dynamic.address, tags, READ)
        return machine

    def _private_residue(self, depth: int) -> Iterator[str]:
        """With --isolate the function ran on a stack that the added code mapped."""
        machine, rsp = self.hardened, self.hardened.entry_rsp
        if rsp is not None and rsp not in machine.stack and "stack" in self._manifest.settings.clear:
            size = min(depth + PAGE, rsp - machine.memory.find(rsp).start)
            if count := size - machine.memory.read(rsp - size, size).count(0):
                yield f"{count} bytes on its private stack"


def _written_in_block(image: Image, start: int) -> int:
    written = 0
    while (instruction := decode_at(image, start)).flow_control == FlowControl.NEXT:
        written, start = written | usage_of(instruction).changes, instruction.next_ip
    return written


def with_room_for_marks(call: TrialCall) -> TrialCall:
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
