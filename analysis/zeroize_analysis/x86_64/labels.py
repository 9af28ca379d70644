"""Where a jump through a pointer may lead within its function, as a computed goto or a switch that was missed."""

from collections.abc import Collection, Iterable, Iterator, Set
from itertools import takewhile

from zeroize_analysis.elf.unwind import FrameDescription

from .address_uses import AddressTracker
from .decode import RIP, operation
from .targets import Targets
from .values import TableEntry

_WORD = 8


class Labels:
    """The labels of one function, as far as it has been walked.

    A label is named by a pointer in data, an address that the function takes, or a table of offsets. It lies in the FDE
    of the function's entry or of one of its `jumps`, or in a cold part that one of those leads to.
    """

    def __init__(
        self, targets: Targets, entry: int, jumps: Collection[int], addresses: AddressTracker, trusts_rules: bool
    ) -> None:
        self._targets, self._frames, self._trusts_rules = targets, targets.frames, trusts_rules
        self._taken, self._read = set(addresses.loads.values()), set(addresses.pinned)
        self._extents: set[tuple[int, int]] = set()
        self._named: set[int] = set()
        self._entry, self._jumps = entry, jumps
        self._runs: list[list[int]] = []  # addresses that its code names, each alone or with the rest of its table
        pending = {targets.extent(address) for address in (*jumps, *filter(self._frames.at, [entry]))}
        while pending:
            self._extents |= pending
            parts = [frame for extent in pending for frame in self._search(*extent)]
            self._named.update(label for run in self._runs for label in self._labels_in(run))
            parts += filter(None, map(self._frames.at, self._named))
            pending = {(frame.start, frame.end) for frame in parts} - self._extents
        # The function adds something to these labels, so a jump may lead to any of its instructions.
        self.bases = set(filter(self._is_inside, self._taken & self._read))

    def of(self, jump: int) -> set[int]:
        """The labels that have the same frame as a jump."""
        targets, found = self._targets, set(self._named)
        tables = (table for table in self._taken if targets.image.is_constant(table) and not self._is_inside(table))
        for table in tables if self._frames.at(jump) else ():
            for base in (table, *self.bases):
                found |= targets.cases(TableEntry(table, base), jump) - targets.starts
        return {label for label in found if self._has_frame_of(label, jump)}

    def beside(self, jump: int) -> set[int]:
        """The labels in the jump's own FDE, whatever the unwind rules say of their frame."""
        start, end = self._targets.extent(jump)
        return {label for label in self._named if start < label < end}

    def instructions(self, jump: int, but: Set[int]) -> list[int]:
        """The function's instructions that have the same frame as a jump, in order."""
        others = (self._targets.instruction_starts(*extent) - but for extent in self._extents)
        return sorted(address for addresses in others for address in addresses if self._has_frame_of(address, jump))

    def one_for_each_depth(self, jumps: Iterable[int]) -> list[int]:
        """One jump for each depth of frame, since jumps at the same depth have the same `instructions`."""
        firsts: dict[object, int] = {}
        for jump in jumps:
            frame = self._frames.at(jump)
            firsts.setdefault(frame and (frame.row(jump).depth,), jump)
        return [*firsts.values()]

    def _search(self, start: int, end: int) -> Iterator[FrameDescription]:
        """Notes the labels in one FDE and the addresses that its code names. Gives the cold parts that it jumps to."""
        self._named.update(filter(self._is_label, self._targets.pointers_between(start, end)))
        addresses, tables, jumped_to = self._operands(start, end)
        self._runs += [*([address] for address in addresses - self._read), *map(self._table, tables)]
        return filter(self._is_part, filter(None, map(self._frames.at, jumped_to)))

    def _labels_in(self, run: list[int]) -> list[int]:
        """The cold part of a leaf begins as a function does, and then only a later label shows that it is none."""
        found, certain = [], 0
        for address in run:
            frame = self._frames.at(address)
            if not self._is_inside(address) and (frame is None or not self._may_be_part(frame, address)):
                break  # the table has ended, and another object follows
            found.append(address)
            if frame is None or address != frame.start or self._is_part(frame):
                certain = len(found)
        return found[:certain]

    def _may_be_part(self, frame: FrameDescription, label: int) -> bool:
        return (
            not self._targets.cold_parts.is_apart(frame, self._starts)
            and (label == frame.start or self._is_label(label))
            and any(self._has_frame_of(label, jump) for jump in self._jumps)
        )

    @property
    def _starts(self) -> set[int]:
        return {start for start, _ in self._extents}

    def _operands(self, start: int, end: int) -> tuple[set[int], set[range], set[int]]:
        """The addresses that some code takes, the cells that it may load, and where it jumps."""
        targets, addresses, tables, jumped_to = self._targets, set[int](), set[range](), set[int]()
        is_fixed = targets.image.is_fixed  # nothing marks a pointer there, so any number may be one
        for each in filter(None, map(targets.decoder.at, targets.instruction_starts(start, end))):
            if not (is_fixed or each.mnemonic[0] == "j" or "rip" in each.text):
                continue
            op, after = operation(each.mnemonic, each.text), each.address + each.size
            last = op.operands[-1] if op.operands else None
            if isinstance(last, int) and op.name[0] == "j" and not start <= last < end:
                jumped_to.add(last)
            elif isinstance(last, int) and is_fixed and op.name in ("mov", "push"):
                addresses.add(last)
            elif op.memory and op.memory.base == RIP and op.name == "lea" and after in targets.address_loads:
                addresses.add(after + op.memory.displacement)
            elif op.memory and op.memory.base == RIP:
                cell = after + op.memory.displacement
                tables.add(range(cell, cell + op.memory.size, _WORD))
            elif op.memory and is_fixed and op.memory.indexed:
                addresses.add(op.memory.displacement)
        tables.update(range(at, targets.object_end(at), _WORD) for at in addresses if at in targets.pointers)
        return addresses, tables, jumped_to

    def _table(self, cells: range) -> list[int]:
        pointers = self._targets.pointers
        return [pointers[cell] for cell in takewhile(pointers.__contains__, cells)]

    def _is_part(self, frame: FrameDescription) -> bool:
        if frame.start in self._starts:
            return frame.start != self._entry
        return self._targets.cold_parts.belongs_to(frame, self._starts)

    def _has_frame_of(self, address: int, jump: int) -> bool:
        here, there = self._frames.at(jump), self._frames.at(address)
        if here is None or not self._trusts_rules:
            return True
        return there is not None and there.row(address).depth == here.row(jump).depth

    def _is_inside(self, address: int) -> bool:
        return any(start < address < end for start, end in self._extents) and self._is_label(address)

    def _is_label(self, address: int) -> bool:
        targets = self._targets
        if targets.is_function(address):
            return False
        # Without an FDE, data may lie among the code and put the decoder out of step.
        is_checked = targets.image.is_fixed or self._frames.at(address)
        return not is_checked or address in targets.instruction_starts(*targets.extent(address))
