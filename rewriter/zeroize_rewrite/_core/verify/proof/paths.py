"""Follows every path through the added code, until it leaves that code."""

from collections.abc import Mapping, Sequence
from functools import cache

from zeroize_rewrite._core.verify.breach import BreachError
from zeroize_rewrite._core.verify.contracts import CONTRACTS

from . import bookkeeping
from .code import AddedCode, Cycle, Decoded, Mem, Number
from .loops import summarise
from .semantics import Semantics, is_plain_store
from .state import BASE, RSP, Flags, SymbolicState, in_library
from .terms import ZERO, Sum, choice, equal, every, negation, quotient, remainder, within

_MOST_STEPS = 200_000  # the longest path copies 128 KiB of arguments
_R11 = 11
_LEAST_LADDER = 12  # a shorter run of stores is taken one at a time


class Explorer:
    def __init__(self, code: AddedCode, semantics: Semantics) -> None:
        self.code, self.semantics = code, semantics
        self.instance: Mapping[int, Decoded] = {}  # its instructions, with parameters in place of its constants
        self.stop: int | None = None  # where a detour goes on with the library's own instructions
        self.landmarks: Sequence[Sum] = ()
        self._ladder = cache(self._find_ladder)
        self._contracts = {at: name for name, at in code.bookkeeping.items() if name in CONTRACTS}
        self._steps = 0

    def run(self, start: SymbolicState) -> list[SymbolicState]:
        self._steps = 0
        return self._follow(start.fork(), None)[1]

    def _follow(self, start: SymbolicState, cycle: Cycle | None) -> tuple[list[SymbolicState], list[SymbolicState]]:
        """Within a cycle, one round of it. Gives the states that are back at its header, and all others."""
        again, ends, calls = [], [], start.calls
        pending = self._step(start, cycle.header) if cycle else [start]
        while pending:
            state = pending.pop()
            offset = in_library(state.place)
            address = -1 if offset is None or offset.terms else offset.constant
            has_left = cycle is not None and state.calls <= calls and address not in cycle.body
            if address not in self.code or address == self.stop or has_left:
                ends.append(state)
            elif cycle and state.calls == calls and address == cycle.header:
                again.append(state)
            elif address not in self._contracts and (inner := self.code.cycle_at(address)):
                pending += self._loop(state, inner)
            else:
                pending += self._step(state, address)
        return again, ends

    def _loop(self, state: SymbolicState, cycle: Cycle) -> list[SymbolicState]:
        again, ends = self._follow(state.fork(), cycle)
        if not again or (
            len(again) == 1 and not ends and again[0].facts == state.facts and self._is_counted(again[0], state)
        ):
            return again + ends
        try:
            return summarise(state, lambda header: self._follow(header, cycle), again, self.landmarks)
        except BreachError as breach:
            raise BreachError(f"{breach}, in the loop at {cycle.header:#x}") from None

    @staticmethod
    def _is_counted(after: SymbolicState, before: SymbolicState) -> bool:
        """Whether constants alone decided the round, so that the next can be run like it."""
        compared = after.compared[len(before.compared) :]
        return all(not (left - right).terms for left, right in zip(compared[::2], compared[1::2], strict=True))

    def _step(self, state: SymbolicState, address: int) -> list[SymbolicState]:
        self._steps += 1
        try:
            if self._steps > _MOST_STEPS:
                raise BreachError("it may not return")
            if address == self.code.inside_test:
                return self._test_inside(state)
            if name := self._contracts.get(address):
                return bookkeeping.perform(state, name, BASE + self.code.bookkeeping["hints"], self.semantics.floors)
            return self._perform(state, address, self.instance.get(address) or self.code.at(address))
        except BreachError as breach:
            raise BreachError(f"{breach}: {self.code.text(address)}") from None

    def _test_inside(self, state: SymbolicState) -> list[SymbolicState]:
        """`is_inside` is checked on its own. Here the whole file stands for the places that it takes to be inside."""
        semantics, code = self.semantics, self.code
        caller = state.read(state.general[RSP] + 8, 8)
        semantics.push(state, state.general[_R11])
        state.general[RSP] += 8
        is_inside = within(caller, BASE + code.image.start + 1, BASE + code.end + 1)
        state.flags = Flags("carry", choice(is_inside, Sum(1), ZERO))
        state.place, state.calls = semantics.pop(state), state.calls - 1
        return [state]

    def _perform(self, state: SymbolicState, address: int, found: Decoded) -> list[SymbolicState]:
        semantics = self.semantics
        state.place = BASE + address + found.size
        state.is_fenced = found.name == "lfence" or (state.is_fenced and found.name in ("ret", "nop"))
        if found.name == "ret":
            state.place, state.calls = semantics.pop(state), state.calls - 1
            state.general[RSP] += semantics.value(state, found.operands[0]) if found.operands else 0
        elif found.name in ("call", "jmp"):
            target = semantics.value(state, found.operands[0])
            if found.name == "call":
                semantics.push(state, state.place)
                state.calls += 1
            state.place = target
        elif found.name.startswith("j"):
            return self._branch(state, found)
        elif address not in self.instance and self._ladder(address) >= _LEAST_LADDER:
            self._descend(state, address, ZERO)
        else:
            semantics.perform(state, found)
        if state.place.is_secret:
            raise BreachError("where it goes depends on the function's data")
        if (offset := in_library(state.place)) is not None and offset.terms:
            self._enter_ladder(state, address + found.size, offset)
        return [state]

    def _branch(self, state: SymbolicState, found: Decoded) -> list[SymbolicState]:
        condition = self.semantics.condition(state, found.name[1:])
        if state.flags.operation == "sub":
            state.compared += tuple(state.unsigned(each, state.flags.size) for each in state.flags[1:3])
        if condition.is_secret:
            raise BreachError("a branch depends on the function's data")
        target = self.semantics.value(state, found.operands[0])
        if state.proves(negation(condition)):
            return [state]
        if state.proves(condition):
            state.place = target
            return [state]
        taken = state.fork()
        taken.place = target
        taken.assume(condition)
        state.assume(negation(condition))
        if found.name in ("je", "jne"):
            _note_zero(taken if found.name == "je" else state)
        return [state, taken]

    def _find_ladder(self, address: int) -> int:
        """How many stores follow one another from here that differ only in each lying just below the last."""
        first, count = self.code.at(address), 0
        place = first.operands[0] if is_plain_store(first) else None
        if not isinstance(place, Mem) or not isinstance(place.displacement, Number):
            return 0
        while (at := address + count * first.size) in self.code:
            lower = place._replace(displacement=Number(place.displacement.value - count * place.size))
            if self.code.at(at) != first._replace(operands=(lower, first.operands[1])):
                break
            count += 1
        return count

    def _enter_ladder(self, state: SymbolicState, address: int, target: Sum) -> None:
        """A computed jump must lead to a rung of the ladder that follows it, or to its foot."""
        while address in self.code and self.code.at(address).name in ("nop", "int3"):
            address += self.code.at(address).size
        rungs, size, distance = self._ladder(address), self.code.at(address).size, target - address
        is_on_rung = every(within(distance, ZERO, Sum(rungs * size + 1)), equal(remainder(distance, size), 0))
        if not rungs or not state.proves(is_on_rung):
            raise BreachError("a computed jump may miss the ladder of stores")
        self._descend(state, address, quotient(distance, size))

    def _descend(self, state: SymbolicState, address: int, skipped: Sum) -> None:
        first, rungs = self.code.at(address), self._ladder(address)
        place = first.operands[0]
        assert isinstance(place, Mem)
        low = self.semantics.address(state, place) - (rungs - 1) * place.size
        self.semantics.store_zeros(state, first, low, (Sum(rungs) - skipped) * place.size)
        state.place = BASE + address + rungs * first.size


def _note_zero(state: SymbolicState) -> None:
    """ZF is set, so a register that still holds the result is zero."""
    operation, left, right, size = state.flags
    if size == 8 and operation in ("add", "sub", "logic"):
        result = left - right if operation == "sub" else left + right
        state.general = [ZERO if value == result else value for value in state.general]
