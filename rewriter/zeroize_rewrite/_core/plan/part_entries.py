"""Decides which members of a partial boundary are entry points, and which calls enter their trampolines."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache

from msgspec import structs
from zeroize_analysis.elf.structures import align_up
from zeroize_analysis.facts import Problem
from zeroize_analysis.program.cross_references import IncomingBranch
from zeroize_analysis.program.liveness import Expected, Liveness
from zeroize_analysis.program.reach import find_reach
from zeroize_analysis.x86_64 import usage

from .analysed import AnalysedLibrary
from .entries import reason_not_to_wrap
from .part import BoundedCalls, Part
from .results import kept_for_callers
from .strategy import find_passing

_AVX512_WIDTH = 64
_LARGEST_OBJECT = 512 << 10  # of code that one source file in assembly gives
_MOST_COPIED = 3072  # of a caller's frame, which may hold arguments; less than a guard page


def settle_part_entries(library: AnalysedLibrary) -> AnalysedLibrary:
    return _PartEntries(library, library.part).settle() if library.part else library


class _PartEntries:
    def __init__(self, library: AnalysedLibrary, part: Part) -> None:
        self._library, self._part, self._xrefs = library, part, part.xrefs
        self._members, self._program = part.selection.members, library.program
        self._passing, self._reach = find_passing(library), find_reach(library.program, library.assumptions)
        self._liveness = Liveness(part.xrefs, library.program)
        self._reason = cache(lambda at: reason_not_to_wrap(library, self._passing[at], self._reach[at], at))
        self._unwrapped: set[int] = set()  # entered from outside with no trampoline, so what they call needs one

    def settle(self) -> AnalysedLibrary:
        xrefs, selection = self._xrefs, self._part.selection
        while True:
            branches = {at: [*self._branches_from_outside(at)] for at in self._members}
            needed = {at for at in self._members if branches[at] or xrefs.is_taken(at) or at in selection.named}
            expected = {
                at: self._liveness.of_callers(branches[at], self._asked(at)) for at in needed if not self._reason(at)
            }
            obstacles = {at: problem for at in expected if (problem := self._obstacle(at, expected[at], branches[at]))}
            unwrapped = {at for at in needed if self._reason(at) or at in obstacles}
            if unwrapped <= self._unwrapped:
                break
            self._unwrapped |= unwrapped
        wrapped, entries = needed - unwrapped, needed - (unwrapped - self._exposed(unwrapped, branches))
        no_gaps = (at for at in (unwrapped - entries) | (unwrapped & selection.callers) if not self._is_trivial(at))
        dropped = {at: self._reason(at) or str(obstacles[at]) for at in no_gaps}
        bounded = (at for at in wrapped if self._needs_bound(at, expected[at]))
        uncounted = (
            at for at in wrapped if branches[at] and not self._passing[at].is_counted and not xrefs.is_taken(at)
        )
        part = replace(
            self._part,
            entries=frozenset(entries - dropped.keys()),
            inside=self._ranges(selection.inside - unwrapped),
            expected={at: expected[at] for at in wrapped},
            changed={at: self._changed(at) for at in wrapped},
            bounded_calls={at: found for at in bounded if (found := self._bounded(at, branches[at]))},
            most_arguments={
                at: found.most_stack_arguments for at in uncounted if (found := self._bounded(at, branches[at]))
            },
            obstacles=obstacles,
            dropped=dropped,
        )
        # Code outside may be a callback, and its jump then arrives with a return address inside.
        jumped_to = frozenset(at for at in wrapped if not all(branch.is_call for branch in branches[at]))
        part = self._with_calls(replace(part, jumped_to=jumped_to), wrapped)
        program = structs.replace(self._program, taken=self._program.taken.union(part.entries or ()))
        return replace(self._library, part=part, program=program)

    def _branches_from_outside(self, function: int) -> Iterator[IncomingBranch]:
        """A jump from a wrapped member is not one: the function then returns to that member's trampoline or caller."""
        for branch in self._xrefs.incoming_branches.get(function, ()):
            covering = self._part.selection.inside if branch.is_call else self._members
            if branch.caller not in covering or branch.caller in self._unwrapped:
                yield branch

    def _exposed(self, unwrapped: set[int], branches: dict[int, list[IncomingBranch]]) -> set[int]:
        """The unwrapped members that can run with no wrapped one above them. Callers cover the others."""
        xrefs, named = self._xrefs, self._part.selection.named
        exposed = {at for at in unwrapped if xrefs.is_taken(at) or at in named}
        exposed |= {at for at in unwrapped if any(branch.caller not in self._members for branch in branches[at])}
        while more := {at for at in unwrapped - exposed if any(branch.caller in exposed for branch in branches[at])}:
            exposed |= more
        return exposed

    def _is_trivial(self, function: int) -> bool:
        never_returns = not (self._program.functions[function].returns or self._reach[function].lost)
        return never_returns or self._reach[function].is_constant or self._xrefs.is_thunk(function)

    def _changed(self, function: int) -> int:
        preserved = self._program.functions[function].preserved
        return self._liveness.changed_by(function) & ~usage.bits(*preserved)

    def _asked(self, function: int) -> int:
        """A function that a pointer may lead to has no other result registers than the psABI's."""
        return usage.EVERY & ~self._changed(function) | usage.RESULTS if self._xrefs.is_taken(function) else usage.EVERY

    def _obstacle(self, function: int, expected: Expected, branches: list[IncomingBranch]) -> Problem | None:
        """Only a function that some code calls directly can have a convention of its own."""
        changed = self._changed(function)
        # A vector register that holds nothing is often read. Only assembly returns in one, to a caller in its own
        # source file, and it has no stack protector.
        is_compiled = "__stack_chk_fail" in self._xrefs.imports[function]
        is_compiled |= any(abs(branch.site - function) > _LARGEST_OBJECT for branch in branches)
        if unusual := expected.needed & changed & ~usage.RESULTS & ~(usage.VECTORS if is_compiled else 0):
            return Problem(f"it leaves a result in {usage.names_of(unusual)[0]} for the call", expected.site)
        is_taken = self._xrefs.is_taken(function)
        if inputs := 0 if is_taken else self._liveness.of_entry(function, usage.bits("r11", "flags")):
            return Problem(f"it takes an argument in {usage.names_of(inputs)[0]}", function)
        # An argument of the next call is taken to be no wider than 256 bits.
        wide = (expected.needed | expected.possible & ~usage.ARGUMENTS) & (usage.VECTORS | usage.AVX512_ONLY)
        if expected.width == _AVX512_WIDTH and wide & ~changed:
            return Problem("a caller may keep an AVX-512 register across its call to the function", function)
        if self._needs_bound(function, expected) and self._bounded(function, branches) is None:
            return Problem(
                "a caller keeps registers across the call, whose stack arguments cannot be counted", function
            )
        return None

    def _needs_bound(self, function: int, expected: Expected) -> bool:
        return not self._passing[function].gets_frame and bool(kept_for_callers(expected, self._changed(function)))

    def _bounded(self, function: int, branches: list[IncomingBranch]) -> BoundedCalls | None:
        sizes = [size for branch in branches if (size := self._liveness.most_stack_arguments(branch)) is not None]
        if (
            len(sizes) < len(branches)
            or max(sizes) > _MOST_COPIED
            or self._program.functions[function].writes_arguments
        ):
            return None
        return BoundedCalls(tuple(sorted({branch.end for branch in branches})), align_up(max(sizes), 8))

    def _ranges(self, inside: Collection[int]) -> tuple[tuple[int, int], ...]:
        """The padding between two functions holds no call, so it joins them."""
        xrefs, ranges = self._xrefs, list[tuple[int, int]]()
        for start, end in sorted(stretch for function in inside for stretch in xrefs.stretches[function]):
            if ranges and not xrefs.has_call_between(ranges[-1][1], start):
                start = ranges.pop()[0]
            ranges.append((start, end))
        first = min(self._members or xrefs.functions)
        # The checks need some place inside. No call is one byte long, so none returns to this one.
        return tuple(ranges) or ((first, first + 1),)

    def _with_calls(self, part: Part, wrapped: set[int]) -> Part:
        entering_calls, jumped_to = set[int](), set(part.jumped_to)
        room = self._library.room
        for address, function in self._program.functions.items():
            is_covered = address in self._members and address not in self._unwrapped
            for call in function.calls:
                if call.route == "pointer" or wrapped.isdisjoint(call.functions) or room.moves_call(call.address):
                    continue
                if call.is_tail and not is_covered:
                    entering_calls.add(call.address)
                    jumped_to.update(call.functions)
                elif not call.is_tail and not part.is_inside(call.address + call.size):
                    entering_calls.add(call.address)
        return replace(part, entering_calls=frozenset(entering_calls), jumped_to=frozenset(jumped_to))
