"""Finds a loop's invariant by guessing and checking, and gives the states in which the loop can end.

The invariant says, of the state after n rounds: which registers are unchanged; which have moved by n strides, and
what bounds those; how far any other may have gone; and which range of the stack is zero or was written. Whatever one
round from the invariant does not bear out is dropped, until a round proves it all again for n + 1.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from zeroize_rewrite._core.verify.breach import BreachError

from .state import Flags, SymbolicState, Write
from .terms import WORD, ZERO, Statement, Sum, at_least, either, equal, every

# From a state at the loop's header: the states that come back to it, and those that leave the loop.
Round = Callable[[SymbolicState], tuple[list[SymbolicState], list[SymbolicState]]]
_MOST_GUESSES = 12
_SMALL = 1 << 32
_MOST_ROUNDS = 1 << 64  # more than any processor lives to run


class _Limit(NamedTuple):
    register: int
    value: Sum
    is_lower: bool

    def holds(self, value: Sum) -> Statement:
        return at_least(value, self.value) if self.is_lower else at_least(self.value, value)


class _Stores(NamedTuple):
    """What the first round writes. Each later one writes as much, a stride further on."""

    low: Sum
    size: int
    stride: int
    is_zero: bool  # in every round, and with no gap between rounds
    is_secret: bool

    def after(self, rounds: Sum) -> Write:
        last = self.low + (rounds - 1) * self.stride
        low, high = (last, self.low + self.size) if self.stride < 0 else (self.low, last + self.size)
        return Write(low, high, ZERO if self.is_zero else None, self.is_secret)


@dataclass
class _Invariant:
    strides: dict[int, int] = field(default_factory=dict)
    loose: dict[int, bool] = field(default_factory=dict)  # other registers that change, and whether to a secret
    small: dict[int, int] = field(default_factory=dict)  # the most that some of those hold, such as an index
    limits: list[_Limit] = field(default_factory=list)  # these hold from the second round on
    stores: list[_Stores] = field(default_factory=list)


def summarise(
    start: SymbolicState, go_round: Round, first: list[SymbolicState], landmarks: Sequence[Sum]
) -> list[SymbolicState]:
    """`first` are the states after one round. `landmarks` are lower bounds that the caller has reason to try."""
    invariant = _guess(start, first, landmarks)
    for _ in range(_MOST_GUESSES):
        header, rounds = _assuming(start, invariant)
        again, ends = go_round(header.fork())
        borne_out = _check(start, invariant, header, rounds, again)
        if borne_out == invariant:
            if not any(limit.register in invariant.strides for limit in invariant.limits):
                raise BreachError("a loop may not end")
            return _joined(start, header, ends, landmarks)
        invariant = borne_out
    raise BreachError("no invariant is found for a loop")


def _made_since(value: Sum, serial: int) -> bool:
    return any(variable.serial >= serial for variable in value.variables)


def _ranges(start: SymbolicState, register: int, landmarks: Sequence[Sum]) -> list[_Limit]:
    if start.general[register].is_secret:
        return []
    first = start.unsigned(start.general[register])
    return [_Limit(register, first, False), *(_Limit(register, low, True) for low in (first, *landmarks))]


def _guess(start: SymbolicState, first: list[SymbolicState], landmarks: Sequence[Sum]) -> _Invariant:
    invariant = _Invariant()
    compared = [value for state in first for value in state.compared[len(start.compared) :]]
    compared = [value for value in compared if not _made_since(value, start.unknowns + 1)]
    for register, old in enumerate(start.general):
        step, *others = {state.general[register] - old for state in first}
        if others or step.terms or (old.is_secret and step != ZERO):
            invariant.loose[register] = old.is_secret
            invariant.limits += _ranges(start, register, landmarks)
            if old.bounds[0] >= 0 and old.bounds[1] < _SMALL:
                invariant.small[register] = max(state.general[register].bounds[1] for state in (start, *first))
        elif stride := step.constant:
            invariant.strides[register] = stride
            values = [
                each
                for value in compared
                if value != old + stride
                for each in (value, value + (1 if stride < 0 else -1))
            ]
            invariant.limits += [
                _Limit(register, each, stride < 0) for each in dict.fromkeys([*values, *landmarks[-1:]])
            ]
    invariant.limits = [
        limit for limit in invariant.limits if first[0].proves(_holds(first[0], limit, invariant.strides))
    ]
    return invariant


def _holds(state: SymbolicState, limit: _Limit, strides: Collection[int]) -> Statement:
    value = state.general[limit.register]
    return limit.holds(value if limit.register in strides else state.unsigned(value))


def _kept(states: Sequence[SymbolicState], limits: list[_Limit], strides: Collection[int]) -> list[_Limit]:
    for state in states:
        if not state.proves(every(*(_holds(state, limit, strides) for limit in limits))):
            limits = [limit for limit in limits if state.proves(_holds(state, limit, strides))]
    return limits


def _assuming(start: SymbolicState, invariant: _Invariant) -> tuple[SymbolicState, Sum]:
    header = start.fork()
    rounds = header.fresh(False, _MOST_ROUNDS)
    header.flags = Flags("unknown")
    for register, stride in invariant.strides.items():
        header.general[register] += rounds * stride
    for register, is_secret in invariant.loose.items():
        header.general[register] = header.fresh(is_secret, invariant.small.get(register, WORD - 1))
        if any(limit.register == register for limit in invariant.limits):
            header.assume(
                either(at_least(rounds, 1), equal(header.general[register], start.unsigned(start.general[register])))
            )
    header.assume(
        *(either(at_least(ZERO, rounds), limit.holds(header.general[limit.register])) for limit in invariant.limits)
    )
    for stores in sorted(invariant.stores, key=lambda each: abs(each.stride)):
        if not stores.stride:  # a word that the loop may not have written yet
            is_secret = stores.is_secret or header.read(stores.low, stores.size).is_secret
            header.write(stores.low, stores.size, header.fresh(is_secret))
        else:
            header.stack += (stores.after(rounds),)
    return header, rounds


def _check(
    start: SymbolicState, invariant: _Invariant, header: SymbolicState, rounds: Sum, again: list[SymbolicState]
) -> _Invariant:
    """As much of the invariant as holds again after one more round."""
    result = _Invariant(loose=dict(invariant.loose))
    if any((state.others, state.variables) != (start.others, start.variables) for state in again):
        raise BreachError("a loop changes more than general registers and the stack")
    for register, old in enumerate(header.general):
        stride, values = invariant.strides.get(register, 0), [state.general[register] for state in again]
        if register in invariant.loose or any(value != old + stride for value in values):
            result.loose[register] = old.is_secret or any(value.is_secret for value in values)
        elif stride:
            result.strides[register] = stride
    for register, most in invariant.small.items():
        if all(0 <= bound <= most for state in again for bound in state.general[register].bounds):
            result.small[register] = most
    demoted = invariant.strides.keys() - result.strides.keys()
    result.limits = _kept(again, [limit for limit in invariant.limits if limit.register not in demoted], result.strides)
    each_path = [_stores(header, rounds, state) for state in again]
    for stores in dict.fromkeys(stores for path in each_path for stores in path):
        # Where one round's stores may be undone by another kind of store, or left out, nothing is known to be zero.
        is_zero = stores.is_zero and all(path == [stores] for path in each_path)
        result.stores.append(stores._replace(is_zero=is_zero))
    return result


def _stores(header: SymbolicState, rounds: Sum, state: SymbolicState) -> list[_Stores]:
    (counter,) = rounds.terms
    writes: list[Write] = []
    for write in (write for write in state.stack[len(header.stack) :] if not write.is_reading):
        if writes and write.value == writes[-1].value == ZERO and write.high == writes[-1].low:
            write = write._replace(high=writes.pop().high)
        elif writes and write.value == writes[-1].value == ZERO and write.low == writes[-1].high:
            write = write._replace(low=writes.pop().low)
        writes.append(write)
    found = []
    for write in writes:
        stride, size = write.low.terms.get(counter, 0), write.high - write.low
        low = write.low - rounds * stride
        if size.terms or 0 < abs(stride) < size.constant or _made_since(low, counter.serial):
            raise BreachError("the proof cannot say where a loop writes")
        found.append(
            _Stores(low, size.constant, stride, write.value == ZERO and abs(stride) == size.constant, write.is_secret)
        )
    return found


def _joined(
    start: SymbolicState, header: SymbolicState, ends: list[SymbolicState], landmarks: Sequence[Sum]
) -> list[SymbolicState]:
    """One state for all the paths through the last round, where they end at one place and wrote the same."""
    written = {tuple(write for write in end.stack[len(header.stack) :] if not write.is_reading) for end in ends}
    if len(ends) < 2 or len(written) > 1 or len({(end.place, end.others, end.variables) for end in ends}) > 1:
        return ends
    joined = ends[0].fork()
    joined.facts, joined.floors, joined.flags = header.facts, header.floors, Flags("unknown")
    joined.stack, joined.unknowns = header.stack + written.pop(), max(end.unknowns for end in ends)
    for register in range(len(joined.general)):
        values = {end.general[register] for end in ends}
        if len(values) > 1:
            joined.general[register] = joined.fresh(any(value.is_secret for value in values))
            limits = _kept(ends, _ranges(start, register, landmarks), ())
            joined.assume(*(limit.holds(joined.general[register]) for limit in limits))
    return [joined]
