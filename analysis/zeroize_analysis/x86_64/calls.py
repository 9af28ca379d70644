"""What a call or a tail jump does to the state of the function that makes it."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import takewhile

from msgspec.structs import replace

from zeroize_analysis import libc
from zeroize_analysis.elf.image import Image
from zeroize_analysis.facts import Instruction, RegisterEffects

from .decode import ARGUMENTS, IN_MMX, IN_RAX, IN_X87, R10, R11, RAX, RIP, WATCHED, Operation
from .effects import Effects
from .formats import fits_registers, floats_in, format_position, may_go_deep
from .state import LostError, PathState
from .summary import ANY_EFFECTS, ANY_WRITES, SCRATCH, UNKNOWN_CALLEE, Callee, Transfer
from .targets import Destination, Targets
from .values import Address, Incoming, Loaded, Pointer, TableEntry, cell_of

_AFTER_PLAIN_IMPORT = RegisterEffects(IN_X87 | IN_MMX, IN_RAX, WATCHED & ~(IN_RAX | IN_X87 | IN_MMX))
_TLS_DESCRIPTOR = Callee(True, RegisterEffects(WATCHED & ~IN_RAX, IN_RAX, 0), frozenset(SCRATCH) - {RAX})


class Calls:
    def __init__(self, targets: Targets, effects: Effects, callees: Mapping[int, Callee]) -> None:
        self.targets, self.effects, self.callees = targets, effects, callees
        self.transfers: dict[int, Transfer] = {}
        self.asked: set[int] = set()  # the functions that were looked up in `callees`
        self.returning_callees: set[int] = set()

    def destination(
        self, state: PathState, at: Instruction, op: Operation
    ) -> tuple[Destination | Pointer | None, bool]:
        """Where a call or a jump leads, and whether the instruction itself names that place."""
        if isinstance(op.operands[0], int):
            return self.targets.direct(op.operands[0]), True
        value = self.effects.read(state, at, op.operands[0])
        if isinstance(value, Address | Loaded):
            self.effects.addresses.follow(value)
        if (cell := cell_of(value)) is not None:
            in_place = op.memory is not None and op.memory.base == RIP
            if found := self.targets.through(cell):
                return found, in_place
        if isinstance(value, TableEntry) and value.base is not None and value.width == 4:
            functions = frozenset(takewhile(self.targets.starts.__contains__, self.targets.entries(value)))
            if functions:
                self.effects.addresses.called_tables.add(value.table)
                value = Address(functions)
        if isinstance(value, Address | Loaded):
            return value, False
        self.effects.addresses.leak(value)
        return None, False

    def apply(
        self, state: PathState, at: Instruction, to: Destination | Pointer | None, in_place: bool, is_tail: bool
    ) -> bool:
        """Records a call or a tail jump, applies its effects, and tells whether it can return."""
        callee = self._callee(to)
        for number in callee.inputs:
            self.effects.addresses.leak(state.registers[number])
        if callee.rewrites_return and not is_tail:
            raise LostError("a call that returns to another place")
        passed = self.effects.arguments.call(state, at, callee, is_named=isinstance(to, Destination))
        depth, name = state.rsp.depth.plus(-8) if is_tail else state.rsp.depth, getattr(to, "imported", None)
        transfer = Transfer(at.size, is_tail, depth, in_place, callee.returns, passed=passed)
        self._record(at, to, _with_format(transfer, self.targets.image, state, name) if name else transfer)
        if callee.returns:
            self._note_writes(to, callee)
        self.effects.saves_xmm6_to_15 |= is_tail and callee.saves_xmm6_to_15
        registers = state.registers
        for number in ARGUMENTS:
            self.effects.use(registers[number], at)
        for number in SCRATCH:
            if number not in callee.preserved:
                registers[number] = None
        for number in callee.unrestored & self.effects.saved:
            if state.registers[number] == Incoming(number):  # what is read from it later is no argument
                state.registers[number] = None
        state.register_effects = state.register_effects.then(callee.register_effects)
        state.passed |= self.effects.stack.bit(at.address)
        return callee.returns

    def _note_writes(self, to: Destination | Pointer | None, callee: Callee) -> None:
        if isinstance(to, Destination) and to.function is not None:
            self.returning_callees.add(to.function)
            self.effects.writes.update((R10, R11) if to.slot else ())
        else:
            self.effects.writes |= ANY_WRITES - callee.preserved

    def _callee(self, to: Destination | Pointer | None) -> Callee:
        if not isinstance(to, Destination):
            return UNKNOWN_CALLEE
        if to.function is None:
            return _imported(to.imported or "")
        self.asked.add(to.function)
        callee = self.callees.get(to.function, UNKNOWN_CALLEE)
        # The loader's resolver may run on the way through a slot.
        if to.slot and not callee.preserved.isdisjoint((R10, R11)):
            return replace(callee, preserved=callee.preserved - {R10, R11})
        return callee

    def _record(self, at: Instruction, to: Destination | Pointer | None, new: Transfer) -> None:
        old = self.transfers.get(at.address, new)
        self.transfers[at.address] = Transfer(
            at.size,
            old.is_tail,
            old.depth.deepest(new.depth),
            old.in_place,
            old.returns or new.returns,
            destinations=old.destinations | {to} if isinstance(to, Destination) else old.destinations,
            pointers=old.pointers if isinstance(to, Destination) else old.pointers | {to},
            floats=max(old.floats, new.floats),
            fits_registers=old.fits_registers and new.fits_registers,
            format_may_go_deep=old.format_may_go_deep or new.format_may_go_deep,
            passed=old.passed | new.passed,
        )


@lru_cache(maxsize=1 << 12)
def _imported(name: str) -> Callee:
    if name == libc.TLS_DESCRIPTOR:
        return _TLS_DESCRIPTOR
    facts = libc.describe(name)
    return Callee(facts.returns, _AFTER_PLAIN_IMPORT if facts.is_plain else ANY_EFFECTS)


def _with_format(transfer: Transfer, image: Image, state: PathState, name: str) -> Transfer:
    """Adds what the format shows, for a call to `printf`, `scanf` or their kin."""
    if (position := format_position(name)) is None:
        return transfer
    value = state.registers[ARGUMENTS[position]]
    formats = [value] if isinstance(value, int) else value.choices if isinstance(value, Address) else ()
    if not formats:
        return replace(transfer, format_may_go_deep=True)
    return replace(
        transfer,
        floats=max(floats_in(image, address) for address in formats),
        fits_registers=all(fits_registers(image, address, position) for address in formats),
        format_may_go_deep=any(may_go_deep(image, address, name) for address in formats),
    )
