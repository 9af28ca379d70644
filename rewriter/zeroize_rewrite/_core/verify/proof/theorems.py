"""What is proved of each kind of added code. docs/proof.md states the same in words."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from zeroize_patches.specs import Clearing, Exit, InsideCall, Mark, Trampoline

from zeroize_rewrite._core.verify.breach import BreachError
from zeroize_rewrite._core.verify.contracts import FLOOR

from .claims import ANY_BYTE, check_arguments, check_clean, check_cleared, check_kept, check_returns, check_writes
from .code import Decoded
from .semantics import MUST_SWEEP
from .state import (
    BASE,
    GENERAL,
    HIGHEST_ADDRESS,
    R10,
    R11,
    RBP,
    RED_ZONE,
    RSP,
    ProcessorKind,
    SymbolicState,
    Write,
    secret_registers,
)
from .terms import TRUE, WORD, ZERO, Statement, Sum, at_least, either, equal, every, negation, unknown, within
from .world import LINKAGE, PROCESSORS, UNDER_RUN, Returned, World

# What the code between two of the library's instructions may leave below their rsp. The library reserves it there.
OWN_WORDS = 96
_TRIPWIRE = 3072 + 384  # its words, and the step in which a mark moves them
DETOUR_WORDS = RED_ZONE + 128  # what a detour may use below an rsp that it moves
_BELOW_RSP = unknown("the word below rsp, where a call leaves its return address")
_NEW_RSP = unknown("the new rsp", 0, 4 * HIGHEST_ADDRESS)
_WIDEST_STORES = 5  # a wipe aligns itself to one store, and rounds its length up to four
_BETWEEN_RUNGS = 1024  # a ladder that is entered by direct branches rounds a length up to its next rung
# Code that uses no vector register can tell the others apart only by the size of a signal frame.
_WITHOUT_VECTORS = tuple(each for each in PROCESSORS if each.name in ("AVX", "Valgrind"))


class Destination(NamedTuple):
    """Where a stub may lead: to its target, unless there is a slot that does not hold the trampoline."""

    target: int
    slot: int | None = None
    plt: int | None = None
    trampoline: int | None = None
    keeps_r11: bool = True
    has_own_frame: bool = False  # that of a trampoline, which is proved on its own


@contextmanager
def _on(where: str) -> Iterator[None]:
    try:
        yield
    except BreachError as breach:
        raise BreachError(breach if str(breach).startswith("on ") else f"on {where}: {breach}") from None


def _owes_nothing(state: SymbolicState) -> bool:
    """Every mark so far has reached a floor, a trail that will be followed, or a frame."""
    return not state.has_set_must_sweep and state.proves(equal(MUST_SWEEP, 0))


def _check_asks_for_sweep(state: SymbolicState) -> None:
    if not state.has_set_must_sweep:
        state.require(equal(MUST_SWEEP, 1), "it believes no hint, and does not ask for a sweep")


class Theorems:
    def __init__(self, world: World) -> None:
        self._world, self._explorer, self._settings = world, world.explorer, world.settings
        settings = world.settings
        self._rounding = _WIDEST_STORES * max(settings.step, 16)
        if settings.speculative and settings.strategy == "unrolled" and settings.most_below is None:
            self._rounding += _BETWEEN_RUNGS
        under_run = (UNDER_RUN,) if settings.may_rely_on_run else ()
        self._processors, self._without_vectors = (*PROCESSORS, *under_run), (*_WITHOUT_VECTORS, *under_run)
        # What the added code's variables can hold: zeros, then whatever a proved path leaves there.
        self._variables: dict[ProcessorKind, list[tuple[tuple[int, int, Sum], ...]]] = {
            p: [()] for p in self._processors
        }
        self._proved: set[Hashable] = set()

    def trampoline(self, start: int, entry: Trampoline, length: Sum, ending: Hashable) -> int:
        """Gives how far it lowers rsp for the function. `ending` tells its code after the call from others'."""
        top, depths = self._world.top, set()
        for entered, returned in self._entries(start, entry, length):
            depths.add((top - entered.general[RSP]).constant - 8)
            if not entry.is_frameless:
                returned.state.place = entered.read(entered.general[RSP], 8)
                returned.state.general[RSP] += 8
                self._once((ending, entry.clearing), returned, entry.clearing)
        return max(depths)

    def frameless_exit(
        self, entry_start: int, entry: Trampoline, length: Sum, start: int, clearing: Clearing, shape: Hashable
    ) -> None:
        """A frameless function returns to a caller outside the library."""
        for _, returned in self._entries(entry_start, entry, length):
            returned.state.place = BASE + start
            returned.state.assume(self._world.is_from_outside, negation(self._world.is_from_member))
            self._once((shape, clearing), returned, clearing)

    def call_path(
        self, start: int, destination: Destination, mark: Mark | None, reserve: Sum, caller: Statement = TRUE
    ) -> None:
        """A call inside the library reaches its destination. With a mark, the stack that it needs will be wiped."""
        world, copied = self._world, mark.copied or 0 if mark else 0
        for state in self._starts(self._without_vectors, start, copied):
            state.assume(caller, world.is_not_from_a_frame)
            with _on(state.processor.name):
                world.expect(state.processor, has_signals=False)
                for end in self._run(state):
                    self._check_destination(end, destination)
                    free = (R10, R11) if mark and mark.may_clobber_r10_r11 else () if destination.keeps_r11 else (R11,)
                    if mark and mark.copied is not None and end.general[RSP] != world.top - 8:
                        self._inner_frame(end, mark, reserve, free, destination)
                        continue
                    check_kept(end, state.general, state.others, free)
                    self._check_marked(end, reserve, mark)

    def sweeping_return(self, start: int, reserve: Sum, exit: Exit, caller: Statement) -> None:
        """A frameless function returns into the library, and wipes unless an enclosing call will."""
        world, top = self._world, self._world.top
        for state in self._starts(self._without_vectors, start, 0):
            state.assume(caller)
            state.stack += (Write(top - reserve, top - 8, None, True),)
            with _on(state.processor.name):
                world.expect(state.processor, has_signals=True)
                for end in self._run(state):
                    check_returns(end, top)
                    check_kept(end, state.general, state.others, (RSP,))
                    check_writes(end, within(ANY_BYTE, world.lowest_of_all(end.processor) - self._rounding, top - 8))
                    is_spared = not exit.sweeps or (exit.is_marked and _owes_nothing(end))
                    if not is_spared and not self._is_covered(end, top - reserve):
                        check_clean(end, ZERO, top - OWN_WORDS, self._settings)

    def sweep_after_call(self, start: int, return_address: int, reserve: Sum, following: int) -> None:
        """A call that had no frame has returned here, or another path has joined."""
        world, rsp = self._world, self._world.top - 8
        for state in self._starts(self._without_vectors, start, 0):
            state.stack += (Write(rsp - reserve, rsp, None, True), Write(rsp - 8, rsp, _BELOW_RSP))
            with _on(state.processor.name):
                world.expect(state.processor, has_signals=True)
                for end in self._run(state):
                    if end.place != BASE + following:
                        raise BreachError("it does not reach its destination")
                    check_kept(end, state.general, state.others, ())
                    check_writes(end, within(ANY_BYTE, world.lowest_of_all(end.processor) - self._rounding, rsp))
                    has_joined = end.proves(negation(equal(_BELOW_RSP, BASE + return_address)))
                    if not has_joined and not _owes_nothing(end) and not self._is_covered(end, rsp - reserve):
                        check_clean(end, ZERO, rsp - OWN_WORDS, self._settings)

    def rsp_write(self, start: int, moved: Decoded, reserve: Sum, following: int, is_release: bool) -> None:
        """The detour does what the instruction did. Lowering rsp is a mark, and raising it wipes unless covered."""
        world, old = self._world, self._world.top - 8
        for state in self._starts(self._without_vectors, start, 0):
            # The library's own rsp depends on these, so the detour may branch on them.
            state.general = [old if number == RSP else unknown(name) for number, name in enumerate(GENERAL)]
            semantics, expected, new = self._explorer.semantics, state.fork(), _NEW_RSP
            semantics.names = {}
            semantics.perform(expected, moved)
            # Under one name, whatever instruction computes it, so that all such detours raise the same questions.
            # A short step keeps its value, since the detour's own rsp may come to have that too.
            step = expected.general[RSP] - old
            if not step.terms and -DETOUR_WORDS <= step.constant <= 0:
                new = expected.general[RSP]
            semantics.names = {expected.general[RSP]: new}
            for each in (state, expected):
                each.general = [semantics.names.get(value, value) for value in each.general]
            state.assume(at_least(new, world.deepest + reserve + DETOUR_WORDS))
            for is_raising in (False, True) if new is _NEW_RSP else (new == old,):
                case = state.fork()
                case.assume(at_least(new, old) if is_raising else at_least(old - 1, new))
                with _on(state.processor.name):
                    self._rsp_moves(case, expected, new, reserve, following, is_raising, is_release)

    def _rsp_moves(
        self,
        state: SymbolicState,
        expected: SymbolicState,
        new: Sum,
        reserve: Sum,
        following: int,
        is_raising: bool,
        is_release: bool,
    ) -> None:
        world, old = self._world, state.general[RSP]
        if is_raising:
            state.stack += (Write(old - reserve, new - RED_ZONE, None, True),)
        world.expect(state.processor, has_signals=True)
        for end in self._run(state):
            if end.place != BASE + following:
                raise BreachError("it does not reach its destination")
            check_kept(end, expected.general, expected.others, ())
            if is_release and _owes_nothing(end):
                if end.stack != state.stack:
                    raise BreachError("it may write outside the stated range")
                continue
            if not is_raising:
                own = within(ANY_BYTE, old - DETOUR_WORDS, old - RED_ZONE)
                check_writes(end, own, *self._lowering(end, new - reserve - DETOUR_WORDS))
                if not end.has_laid_trail and not self._is_covered(end, new - reserve):
                    raise BreachError("it goes on although no enclosing call may wipe that deep")
                if end.has_laid_trail:
                    _check_asks_for_sweep(end)
                continue
            check_writes(end, within(ANY_BYTE, world.lowest_of_all(end.processor) - self._rounding, new - RED_ZONE))
            if not self._is_covered(end, old - RED_ZONE):
                check_clean(end, ZERO, new - DETOUR_WORDS, self._settings)

    def _starts(self, processors: Sequence[ProcessorKind], start: int, copied: int) -> Iterator[SymbolicState]:
        for processor in processors:
            for variables in self._variables[processor]:  # which grows meanwhile
                state = self._world.called(processor, start, copied)
                state.variables = variables
                yield state

    def _run(self, state: SymbolicState) -> list[SymbolicState]:
        ends, known = self._explorer.run(state), self._variables[state.processor]
        for end in ends:
            if end.variables not in known:
                if len(known) > 1:
                    raise BreachError("its variables change after the first call")
                known.append(end.variables)
        return ends

    def _entries(self, start: int, entry: Trampoline, length: Sum) -> Iterator[tuple[SymbolicState, Returned]]:
        """Proves the path from the caller to the function."""
        world, top = self._world, self._world.top
        floor, is_frameless = top - LINKAGE - length, entry.is_frameless
        copied = 0 if is_frameless else entry.copied
        for state in self._starts(self._processors, start, copied):
            if entry.inside_call is not InsideCall.WIPE:
                state.assume(world.is_from_outside, negation(world.is_from_member))
            with _on(state.processor.name):
                world.expect(state.processor, has_signals=False)
                results = []
                for end in self._run(state):
                    if end.place != BASE + entry.real:
                        raise BreachError("it does not reach its function")
                    free = (R10, R11) if entry.frees_r10 else (R11,)
                    lower = check_arguments(end, top, copied, free if is_frameless else (*free, RBP))
                    if is_frameless and lower:
                        raise BreachError("it changes rsp")
                    frame = self._frame(end, floor) if entry.strategy.has_tracked_frame else None
                    arguments_end = top - 8 if is_frameless else top - lower + copied
                    results.append((end, world.after_function(end, floor, arguments_end, frame)))
            yield from results

    def _frame(self, state: SymbolicState, floor: Sum) -> Sum:
        frame = state.general[RBP]
        is_stored = (equal(stored, floor) for stored in (state.read(frame - FLOOR, 8), *state.floors))
        state.require(every(equal(frame, self._world.top - LINKAGE), *is_stored), "it does not store its floor")
        return frame

    def _once(self, code: Hashable, returned: Returned, clearing: Clearing | None, copied_back: int = 0) -> None:
        """Proves the path from the function back to the caller.

        Without a clearing it keeps every register, and may copy stack arguments back, since they can hold results.
        """
        left, top = returned.state, self._world.top
        key = (
            code,
            left.processor._replace(name="", has_avx=True),
            left.variables,
            *left.general,
            left.stack,
            left.facts,
            returned.wires,
        )
        if key in self._proved:
            return
        for name, state, lowest, clean_from in self._world.circumstances(returned):
            with _on(left.processor.name + name):
                for end in self._run(state):
                    check_returns(end, top)
                    if clearing:
                        check_cleared(end, left, clearing, self._settings)
                    else:
                        check_kept(
                            end,
                            [*left.general[:RBP], secret_registers("caller")[0][RBP], *left.general[RBP + 1 :]],
                            left.others,
                            (RSP,),
                        )
                    check_clean(end, clean_from, top - (8 if clearing else OWN_WORDS), self._settings)
                    check_writes(
                        end,
                        within(ANY_BYTE, lowest - self._rounding, top - 8),
                        within(ANY_BYTE, top, top + copied_back),
                    )
        self._proved.add(key)

    def _inner_frame(
        self, entered: SymbolicState, mark: Mark, reserve: Sum, free: Sequence[int], destination: Destination
    ) -> None:
        world, top, copied = self._world, self._world.top, mark.copied or 0
        lower = check_arguments(entered, top, copied, (RBP, *free))
        back = entered.read(entered.general[RSP], 8)
        if destination.has_own_frame:
            if (back - BASE).terms or (back - BASE).constant not in self._explorer.instance:
                raise BreachError("its function does not return to its trampoline")
            return
        floor = entered.read(entered.general[RBP] - FLOOR, 8)
        # The enclosing call wipes its own tripwire, which the mark may have moved before it gave up.
        entered.floors = tuple(each for each in entered.floors if each == floor)
        entered.stack = tuple(each for each in entered.stack if not self._moves_tripwire(each))
        frame = self._frame(entered, floor)
        entered.require(at_least(top - lower - reserve, floor), "its frame reserves too little")
        returned = world.after_function(entered, floor, top - lower + copied, frame)
        returned.state.place = back
        returned.state.general[RSP] += 8
        self._once((back, copied), returned, None, copied if mark.is_counted else 0)

    @staticmethod
    def _moves_tripwire(write: Write) -> bool:
        """Only that write goes to an address that was read from the hints."""
        return not write.is_secret and any(variable.serial for variable in write.low.variables)

    def _check_destination(self, state: SymbolicState, destination: Destination) -> None:
        slot = None if destination.slot is None else self._explorer.semantics.load(state, BASE + destination.slot, 8)
        if slot is None:
            is_right = state.place == BASE + destination.target
        elif destination.trampoline is not None and state.place == BASE + destination.target:
            is_right = state.proves(equal(slot, BASE + destination.trampoline))
        else:
            is_right = state.place == (slot if destination.plt is None else BASE + destination.plt)
        if not is_right:
            raise BreachError("it does not reach its destination")

    def _is_covered(self, state: SymbolicState, lowest: Sum) -> bool:
        """The running call has a floor as low as this, as a signed number."""
        return any(state.proves(either(at_least(lowest, floor), at_least(floor, WORD // 2))) for floor in state.floors)

    def _check_marked(self, state: SymbolicState, reserve: Sum, mark: Mark | None) -> None:
        top = self._world.top
        if mark and not self._is_covered(state, top - reserve):
            if mark.copied is not None or not state.has_laid_trail:
                raise BreachError("it goes on although no enclosing call may wipe that deep")
            _check_asks_for_sweep(state)
        check_writes(state, within(ANY_BYTE, top - OWN_WORDS, top - 8), *self._lowering(state, top - 8 - reserve))

    def _lowering(self, state: SymbolicState, wanted: Sum) -> list[Statement]:
        """Where a mark may have written, to move the tripwire."""
        return [within(ANY_BYTE, wanted - _TRIPWIRE, floor) for floor in state.floors]
