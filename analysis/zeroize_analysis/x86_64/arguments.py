"""Counts the stack arguments of one function, and notes each way in which it might read more.

A count is proved while every frame address stays in a register or a stack slot that the walk follows.
"""

from zeroize_analysis.facts import RETURN_ADDRESS, Instruction, Problem

from .decode import ARGUMENTS, R10, R11, RAX, RSP
from .state import PathState
from .summary import SCRATCH, Callee, PassedRegister
from .values import ENTRY_BASE, Incoming, Stack, Value

_WORD = 8
_FURTHEST = 1 << 16  # no helper reaches across a larger frame
_PASSED_ON = {(number, origin): PassedRegister(number, origin) for number in SCRATCH for origin in SCRATCH}


class StackArguments:
    def __init__(self) -> None:
        self.size = 0
        self.are_written = False
        self.hidden: Problem | None = None  # why the function may read more than `size`
        self.indexed: Problem | None = None  # the same, but only if it takes a struct by value
        self.reads_through: dict[int, int] = {}  # see `Summary`
        self._has_saved_frame_address = False

    def hide(self, reason: str, site: int) -> None:
        self.hidden = self.hidden or Problem(reason, site)

    def touch(self, offset: int, size: int, writes: bool) -> None:
        """Notes an access to the stack arguments. `offset` counts from the return address."""
        self.size = max(self.size, (offset + size - 1) // _WORD * _WORD)
        self.are_written |= writes
        self.read_through(RSP, offset - RETURN_ADDRESS, size)

    def index(self, site: int) -> None:
        self.indexed = Problem("it indexes its frame, and so perhaps a struct argument", site)

    def read_through(self, register: int, offset: int, size: int) -> None:
        if 0 <= offset < _FURTHEST:
            self.reads_through[register] = self.reads_through.get(register, 0) | (1 << size) - 1 << offset

    def lose(self, state: PathState, value: Value, site: int) -> None:
        """Notes that a value goes where the walk does not follow it."""
        if state.is_frame_address(value):
            self.hide("the address of its frame goes where it cannot be followed", site)

    def save(self, state: PathState, value: Value, site: int) -> None:
        """Notes a store to a stack slot. Only the rsp that the function began with is followed from there."""
        if type(value) is Stack and value.base == ENTRY_BASE and value.offset >= 0:
            self._has_saved_frame_address = True
        else:
            self.lose(state, value, site)

    def load_unknown(self, state: PathState, place: Stack, size: int, site: int) -> None:
        """The walk knows nothing of what is read here, so it must not be a saved frame address."""
        for base, offset in self._saved_frame_addresses(state):
            if base == place.base:
                may_overlap = -_WORD < offset - place.offset < size
            else:  # the distance between the two is not known
                may_overlap = place.base != ENTRY_BASE and place.offset >= 0
            if may_overlap:
                self.hide("it may reload the address of its frame", site)

    def call(self, state: PathState, at: Instruction, callee: Callee, is_named: bool) -> frozenset[PassedRegister]:
        """Gives the registers through which a callee may read the arguments. If it `is_named`, its inputs are known."""
        passed, saved = [], self._saved_frame_addresses(state)
        for number, value in enumerate(state.registers):
            if type(value) is Incoming:
                if passed_on := _PASSED_ON.get((number, value.register)):
                    passed.append(passed_on)
                continue
            if value is None:
                continue
            may_read = number in ARGUMENTS or number in callee.inputs or (not is_named and number in (RAX, R10, R11))
            if may_read and number != RSP and state.is_frame_address(value):
                self.hide("it passes on the address of its frame", at.address)
            if type(value) is Stack:
                above = [
                    offset - value.offset for base, offset in saved if base == value.base and offset >= value.offset
                ]
                if above:
                    passed.append(PassedRegister(number, distance=min(above), is_below_saved_rsp=True))
                if value.base == ENTRY_BASE and value.offset < RETURN_ADDRESS:
                    passed.append(PassedRegister(number, distance=RETURN_ADDRESS - value.offset))
        return frozenset(passed)

    def _saved_frame_addresses(self, state: PathState) -> list[tuple[int, int]]:
        if not self._has_saved_frame_address:
            return []
        return [slot for slot, value in state.slots.items() if state.is_frame_address(value)]
