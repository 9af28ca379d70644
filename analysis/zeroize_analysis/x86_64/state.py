"""What the walk knows at one point of one path."""

from msgspec import Struct

from zeroize_analysis.facts import RETURN_ADDRESS, RegisterEffects

from .decode import RSP, WATCHED
from .values import AT_ENTRY, ENTRY_BASE, Incoming, Stack, Value

_AT_ENTRY = tuple(AT_ENTRY if number == RSP else Incoming(number) for number in range(16))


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

    def meeting(self, other: "PathState", registers: list[Value]) -> "PathState":
        """What holds where two paths meet, given what their registers then hold."""
        slots = self.slots
        if slots is not other.slots:
            slots = {slot: value for slot, value in slots.items() if other.slots.get(slot) == value}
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
