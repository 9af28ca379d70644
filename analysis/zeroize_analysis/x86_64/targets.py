"""Where a branch leads: function starts, PLT entries, GOT slots and jump tables."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from zeroize_analysis import libc
from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import FUNC, IFUNC, SLOT_TYPES, R
from zeroize_analysis.elf.unwind import UnwindTables
from zeroize_analysis.facts import RETURN_ADDRESS, Instruction

from .cold_parts import ColdParts
from .decode import Decoder
from .iced import LONGEST_INSTRUCTION, plt_slot
from .scan import LEA_SIZE, own_addresses, scan_address_loads, scan_fixed_pointers, scan_fixed_tables, scan_vector_loads
from .values import TableEntry

_RANGES_KEPT = 64
# Under SafeStack a thread-local pointer leads to a second stack. In a stripped program its run-time has this message.
_UNSAFE_STACK_POINTER, _UNSAFE_STACK_MESSAGE = "__safestack_unsafe_stack_ptr", b"safestack CHECK failed"


class Destination(NamedTuple):
    """A function in this file or an import, and the GOT slot on the way there."""

    function: int | None = None
    imported: str | None = None
    slot: int | None = None
    is_lazy: bool = False


class Targets:
    def __init__(self, image: Image, frames: UnwindTables, decoder: Decoder, as_imports: Mapping[int, str]) -> None:
        self.image, self.frames, self.decoder = image, frames, decoder
        self.single_decoder = Decoder(image, LONGEST_INSTRUCTION)  # it does not read ahead
        self.exported = {symbol.value for _, symbol in image.exports}
        local = {s.value for s in image.local_symbols if s.type in (FUNC, IFUNC) and s.defined}
        described = {frame.start for frame in frames.all if image.is_code(frame.start)}
        # A `.cold` part has an FDE and a symbol too, but begins inside its parent's frame.
        self.parts = {frame.start for frame in frames.all if frame.row(frame.start).depth != RETURN_ADDRESS}
        self.starts = (described | self.exported | set(filter(image.is_code, local))) - self.parts
        self.boundaries = described | self.starts | {frame.end for frame in frames.all}
        self._sorted_boundaries = sorted(self.boundaries | {end for _, end in image.code_ranges})
        self.extra_cases: dict[int, set[int]] = {}  # by jump, from angr
        self.instruction_starts = lru_cache(_RANGES_KEPT)(self._decode_range)
        self._as_imports = as_imports
        self._plt_entries: dict[int, Destination | None] = {at: Destination(None, to) for at, to in as_imports.items()}
        cells = (cell for cell in image.relocations if not image.is_listing(cell))
        self.pointers = {cell: target for cell in cells if (target := image.pointer_at(cell)) is not None}
        self.pointers |= scan_fixed_pointers(image)
        self._pointed_to = sorted(set(self.pointers.values()))
        loads = scan_address_loads(image)
        self.own_addresses = own_addresses(image, loads)
        self.address_loads = {end: target for end, target in loads.items() if end - LEA_SIZE not in self.own_addresses}
        starts = [section.address for section in image.sections] + [segment.address for segment in image.segments]
        starts += scan_vector_loads(image) & self.pointers.keys()
        self._loaded = sorted({*self.address_loads.values(), *scan_fixed_tables(image), *starts})
        self.cold_parts = ColdParts(image, frames, self.parts, self.exported, self.is_function)
        is_named = any(symbol.name == _UNSAFE_STACK_POINTER for symbol in (*image.symbols, *image.local_symbols))
        self.has_unsafe_stack = is_named or (image.is_program and _UNSAFE_STACK_MESSAGE in image.data)

    def direct(self, address: int) -> Destination:
        if address not in self._plt_entries:
            slot = None if address in self.exported else plt_slot(self.image, address)
            self._plt_entries[address] = None if slot is None else self.through(slot)
        return self._plt_entries[address] or Destination(address)

    def is_function(self, address: int) -> bool:
        return address in self.starts or self.direct(address).slot is not None

    def is_filler(self, address: int) -> bool:
        """Whether the bytes here are a linker's: a PLT, zeros between its inputs, or a trap where no path leads."""
        found = self.decoder.at(address)
        if not any(self.image.rest(address, 2)) or (found and found.mnemonic in ("ud2", "hlt")):
            return True
        return (
            self.image.section_name_at(address).startswith((".plt", ".iplt")) or self.direct(address).slot is not None
        )

    def through(self, cell: int) -> Destination | None:
        """Where a pointer that only the loader writes leads."""
        relocation = self.image.relocations.get(cell)
        if relocation and relocation.type == R.TLSDESC:
            return Destination(None, libc.TLS_DESCRIPTOR, cell, self.image.binds_lazily)
        if relocation is None or not (relocation.type in SLOT_TYPES or self.image.is_constant(cell)):
            return None
        is_lazy = relocation.type == R.JUMP_SLOT and self.image.binds_lazily
        symbol, target = self.image.symbols[relocation.symbol], self.image.pointer_at(cell)
        if target is not None and target in self._as_imports:
            return Destination(None, self._as_imports[target], cell, is_lazy)
        if target is not None:
            return Destination(target, None, cell, is_lazy) if self.image.is_code(target) else None
        if relocation.symbol and not symbol.defined:
            return Destination(None, symbol.name, cell, is_lazy)
        return None

    def extent(self, address: int) -> tuple[int, int]:
        """The FDE around an address, or else the space between the known functions on either side."""
        if frame := self.frames.at(address):
            return frame.start, frame.end
        index = bisect_right(self._sorted_boundaries, address)
        return self._sorted_boundaries[index - 1] if index else 0, self._sorted_boundaries[index]

    def object_end(self, address: int) -> int:
        """A guess at where an object ends, which is the next address that the code takes."""
        index = bisect_right(self._loaded, address)
        return self._loaded[index] if index < len(self._loaded) else self.image.end

    def pointers_between(self, low: int, high: int) -> list[int]:
        """Where pointers in data lead, strictly between two addresses."""
        return self._pointed_to[bisect_right(self._pointed_to, low) : bisect_left(self._pointed_to, high)]

    def entries(self, case: TableEntry) -> Iterator[int]:
        """Where a table of offsets leads, read up to the next address that the code takes."""
        assert case.base is not None
        for cell in range(case.table, self.object_end(case.table) - case.width + 1, case.width):
            if len(word := self.image.rest(cell, case.width)) < case.width:
                return
            yield case.base + int.from_bytes(word, "little", signed=True)

    def cases(self, case: TableEntry, jump: int) -> set[int]:
        """A jump table's targets, up to the first entry that cannot be a case, and those that angr found."""
        start, end = self.extent(jump)
        boundaries = self.instruction_starts(start, end) if self.frames.at(jump) else range(start, end)
        found = set(self.extra_cases.get(jump, ()))
        for target in self.entries(case):
            if target in boundaries or target in found or self._is_cold_case(target, jump, start):
                found.add(target)
            elif target != end and target not in self.boundaries:  # there a case that cannot happen points to no code
                break
        is_of_functions = case.width == 8 and not any(start < target < end for target in found)
        return set() if is_of_functions else found

    def _decode_range(self, start: int, end: int) -> frozenset[int]:
        found = set()
        while start < end and (instruction := self.decoder.at(start)):
            found.add(start)
            start += instruction.size
        return frozenset(found)

    def frames_differ(self, source: int, target: int) -> bool:
        """Whether the unwind rules show that a jump between two FDEs cannot be taken."""
        here, there = self.frames.at(source), self.frames.at(target)
        if here is None or there is None or here is there:
            return False
        return here.row(source).depth != there.row(target).depth

    def impossible_target(self, source: Instruction, target: int, has_no_frame: bool) -> int | None:
        """A compiler gives a path that cannot happen no code, so its label lies where another function's begins.

        Gives that other code, if the unwind rules show that it runs in another frame than the instruction before.
        """
        if target not in self.boundaries or (here := self.frames.at(source.address)) is None:
            return None
        other = self.single_decoder.past_padding(target, self.starts)
        if target == here.end and not self.image.is_code(other):
            return other
        if has_no_frame and other in self.starts:  # a tail call, whatever the rules say
            return None
        may_be_empty = other in self.starts or target == here.end or source.mnemonic == "ja"
        return other if may_be_empty and self.frames_differ(source.address, other) else None

    def _is_cold_case(self, target: int, jump: int, parent: int) -> bool:
        frame = self.frames.at(target)
        if frame is None or frame.start == parent or self.frames_differ(jump, target):
            return False
        function = self.cold_parts.function_of(parent)
        if frame.start in function:  # from a cold part back into its function
            is_plausible = target != frame.start
        else:
            is_cold = frame.start in self.parts or frame.start == target or frame.start < parent
            is_plausible = is_cold and not self.cold_parts.is_apart(frame, function)
        return is_plausible and target in self.instruction_starts(frame.start, frame.end)
