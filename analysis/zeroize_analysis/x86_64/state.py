"""What the walk knows at one point of one path."""

from msgspec import Struct

from zeroize_analysis.facts import RETURN_ADDRESS, RegisterEffects

from .decode import CALLEE_SAVED, RSP, WATCHED
from .values import AT_ENTRY, ENTRY_BASE, Incoming, Perhaps, Stack, Value, is_on_stack, join

_AT_ENTRY = tuple(AT_ENTRY if number == RSP else Incoming(number) for number in range(16))


class LostError(Exception):
    """The path cannot be followed."""


class PathState(Struct):
    registers: list[Value]
    slots: dict[tuple[int, int], Value]  # saved registers and stack addresses; replaced, never changed
    register_effects: RegisterEffects
    passed: int = 0  # bits of the sites that every path here has run
    reached: int = RETURN_ADDRESS  # depth that every path here has reached
    lowered_at: int = 0  # the last `sub rsp` or the like

    @staticmethod
    def at_entry() -> "PathState":
        return PathState([*_AT_ENTRY], {}, RegisterEffects(WATCHED, 0, 0))

    def copy(self) -> "PathState":
        return PathState(
            self.registers.copy(), self.slots, self.register_effects, self.passed, self.reached, self.lowered_at
        )

    @property
    def rsp(self) -> Stack:
        value = self.registers[RSP]
        assert isinstance(value, Stack)
        return value

    @property
    def has_no_frame(self) -> bool:
        """Whether rsp is where it was when the function was called."""
        rsp = self.rsp
        return rsp.base == ENTRY_BASE and not rsp.offset

    def is_frame_address(self, value: Value) -> bool:
        """Whether a value may point above all local variables, at a saved register or the return address.

        A pointer to a variable stays within that variable, but from such an address code can find the arguments.
        """
        if type(value) is not Stack:
            return type(value) is Perhaps and value.is_frame_address
        if value.base != ENTRY_BASE:
            return False
        saved = self.slots.get((ENTRY_BASE, value.offset))
        return value.offset >= 0 or (type(saved) is Incoming and saved.register in CALLEE_SAVED)

    def joined(self, other: "PathState", registers: list[Value]) -> "PathState":
        """The state where two paths meet. The caller has already joined their `registers`."""
        slots = self.slots
        if slots is not other.slots:
            shared = ((slot, self._in_either(other, slot)) for slot in slots.keys() | other.slots.keys())
            slots = {slot: value for slot, value in shared if value is not None}
        # If a loop keeps growing, the write that made the deeper side is the one to mark.
        mine, theirs = self.rsp.depth, other.rsp.depth
        is_deeper = theirs.fixed > mine.fixed or theirs.floating > mine.floating
        return PathState(
            registers,
            slots,
            self.register_effects.either(other.register_effects),
            self.passed & other.passed,
            min(self.reached, other.reached),
            other.lowered_at if is_deeper else self.lowered_at,
        )

    def _in_either(self, other: "PathState", slot: tuple[int, int]) -> Value:
        mine, theirs = self.slots.get(slot), other.slots.get(slot)
        if mine == theirs:
            return mine
        if self.is_frame_address(mine) or other.is_frame_address(theirs):
            return Perhaps(frozenset(), is_frame_address=True)
        # Two arrays of variable length may each save rsp in the same slot.
        return join(mine, theirs) if is_on_stack(mine) and is_on_stack(theirs) else None
