"""Finds the calls to a few functions in a file of any size, by their bytes.

A call that is missed only keeps a register, and nothing returns to bytes that merely look like a call.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from iced_x86 import Mnemonic, OpKind, Register
from numpy.typing import NDArray

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import DT, FUNC, SLOT_TYPES, string_at
from zeroize_analysis.elf.unwind import LazyUnwindTables
from zeroize_analysis.x86_64.iced import decode_at, decode_range, plt_slot

_CALL, _JUMP, _SHORT_JUMP = 0xE8, 0xE9, 0xEB
_CALL_THROUGH, _JUMP_THROUGH, _LOAD = b"\xff\x15", b"\xff\x25", 0x8B
_BEFORE_PLT_JUMP = (0, 1, 4, 5, 10)  # bytes of `bnd`, `endbr64` and mold's index
_SHORT_REACH, _START_FILE_STEPS, _CHUNK = 128, 32, 1 << 22
_WITHOUT_MATHEMATICS = (b"libc.so.6", b"libpthread.so.0", b"libdl.so.2", b"librt.so.1")
_MOST_VERSIONS = 256  # files that one needs versions of, and versions of each


class Branches(NamedTuple):
    return_sites: set[int]
    jumps: set[int]
    loads: set[int]  # of the function's address, for a call through a register


class _Relative(NamedTuple):
    """Every place whose bytes are an instruction that ends in a displacement of 32 bits, in the order of targets."""

    targets: NDArray[np.int64]
    ends: NDArray[np.int64]

    def leading_to(self, targets: Iterable[int]) -> set[int]:
        wanted = np.fromiter(targets, np.int64)
        ranges = zip(*(self.targets.searchsorted(wanted, side).tolist() for side in ("left", "right")), strict=True)
        return {end for low, high in ranges for end in self.ends[low:high].tolist()}


class CallingFile:
    def __init__(self, image: Image) -> None:
        self.image, self._frames = image, LazyUnwindTables(image)
        old = {symbol.name for _, symbol in image.exports if symbol.version}  # a caller may mean any of its versions
        self.exports = {symbol.name: symbol for _, symbol in image.exports if symbol.name not in old}
        self.slot_of = cache(lambda address: plt_slot(image, address))

    @property
    def code_size(self) -> int:
        return sum(end - start for start, end in self.image.code_ranges)

    def branches_to(self, names: Collection[str], functions: Collection[int]) -> Branches:
        """`names` are imports, or exports that the file reaches through its own PLT."""
        calls, jumps, calls_through, jumps_through, loads = self._relative
        slots = [slot for name in names for slot in self._slots.get(name, ())]
        through = {end - 6: end for end in jumps_through.leading_to(slots)}
        entries = {at - before for at in through for before in _BEFORE_PLT_JUMP if self.slot_of(at - before) in slots}
        targets = {*entries, *functions}
        jump_sites = {end - 1 for end in jumps.leading_to(targets)} | {*self._short_jumps_to(functions)}
        jump_sites |= {at for at in through if not self.image.section_name_at(at).startswith(".plt")}
        return_sites = calls.leading_to(targets) | calls_through.leading_to(slots)
        return Branches(return_sites, jump_sites, {end - 1 for end in loads.leading_to(slots)})

    def pointer_branches(self, extents: Iterable[tuple[int, int]]) -> Branches:
        """The calls and jumps in these ranges that do not go through a slot."""
        found = Branches(set(), set(), set())
        for each in (each for start, end in extents for each in decode_range(self.image, start, end)):
            if not each.is_call_near_indirect and not each.is_jmp_near_indirect:
                continue
            if each.is_ip_rel_memory_operand and self.image.is_slot(each.ip_rel_memory_address):
                continue
            if each.is_call_near_indirect:
                found.return_sites.add(each.next_ip)
            elif (frame := self._frames.at(each.ip)) and frame.row(each.ip).depth == 8:  # or else it is a `switch`
                found.jumps.add(each.ip)
        return found

    def function_at(self, address: int) -> tuple[int, int] | None:
        if frame := self._frames.at(address):
            return frame.start, frame.end
        starts, ends = self._symbols
        index = int(starts.searchsorted(address, "right")) - 1
        return (int(starts[index]), int(ends[index])) if index >= 0 and address < ends[index] else None

    @cached_property
    def names(self) -> dict[int, list[str]]:
        found = defaultdict[int, list[str]](list)
        for _, symbol in self.image.exports:
            found[symbol.value].append(symbol.name)
        return dict(found)

    def name_in(self, slot: int) -> str | None:
        """The symbol whose address the loader puts there, and nothing else can."""
        relocation = self.image.relocations.get(slot)
        return self.image.symbols[relocation.symbol].name if relocation and relocation.type in SLOT_TYPES else None

    @cached_property
    def main(self) -> tuple[int, int] | None:
        """The function that a program's start hands to the C library, which takes its result for an `int`."""
        image, address, in_rdi = self.image, self.image.entry, None
        for _ in range(_START_FILE_STEPS if image.is_program else 0):
            each = decode_at(image, address)
            cell = each.ip_rel_memory_address if each.is_ip_rel_memory_operand else None
            if each.op0_kind == OpKind.REGISTER and each.op0_register in (Register.RDI, Register.EDI):
                is_number = each.op1_kind in (OpKind.IMMEDIATE32, OpKind.IMMEDIATE32TO64)
                in_rdi = cell if each.mnemonic == Mnemonic.LEA else image.pointer_at(cell) if cell else None
                in_rdi = each.immediate(1) if is_number and each.mnemonic == Mnemonic.MOV else in_rdi
            if each.mnemonic not in (Mnemonic.CALL, Mnemonic.JMP):
                address = each.next_ip
            elif (slot := cell or self.slot_of(each.near_branch_target)) is None:
                address = each.near_branch_target
            elif in_rdi and self.name_in(slot) == "__libc_start_main":
                return extent if (extent := self.function_at(in_rdi)) and extent[0] == in_rdi else None
            else:
                break
        return None

    @cached_property
    def dso_handle(self) -> int | None:
        """The address with which a library calls `__cxa_finalize` as it is unloaded."""
        image, first = self.image, self.image.tags.get(DT.FINI_ARRAY, 0)
        for cell in range(first, first + image.tags.get(DT.FINI_ARRAYSZ, 0), 8)[:_START_FILE_STEPS]:
            address, handle = image.pointer_at(cell) or 0, None
            for _ in range(_START_FILE_STEPS):
                each = decode_at(image, address)
                address = each.next_ip
                operand = each.ip_rel_memory_address if each.is_ip_rel_memory_operand else None
                if each.mnemonic == Mnemonic.MOV and each.op0_register == Register.RDI:
                    handle = operand and image.pointer_at(operand)
                elif each.mnemonic == Mnemonic.CALL and handle:
                    if self.name_in(operand or self.slot_of(each.near_branch_target) or 0) == "__cxa_finalize":
                        return handle
                    break
        return None

    @cached_property
    def glibc_imports(self) -> set[str]:
        """The imports whose version belongs to glibc, but not to its libm."""
        image, versions, at = self.image, set[int](), self.image.tags.get(DT.VERNEED)
        if at is None or DT.VERSYM not in image.tags:
            return set()
        for _ in range(_MOST_VERSIONS):
            _, count, file, entry, step = image.unpack("<HHIII", at)
            entry += at
            for _ in range(min(count, _MOST_VERSIONS) if string_at(image.strings, file) in _WITHOUT_MATHEMATICS else 0):
                _, _, index, _, to_next = image.unpack("<IHHII", entry)
                versions.add(index)
                entry += to_next
            if not step:
                break
            at += step
        indexes = image.unpack(f"<{len(image.symbols)}H", image.tags[DT.VERSYM])
        return {symbol.name for symbol, index in zip(image.symbols, indexes, strict=True) if index in versions}

    def _short_jumps_to(self, functions: Iterable[int]) -> Iterator[int]:
        for function in functions:
            start = max(function - _SHORT_REACH - 1, 0)
            near = self.image.rest(start, 2 * _SHORT_REACH + 2) if self.image.is_code(start) else b""
            at = near.find(_SHORT_JUMP)
            while 0 <= at < len(near) - 1:
                if start + at + 2 + int.from_bytes(near[at + 1 : at + 2], signed=True) == function:
                    yield start + at
                at = near.find(_SHORT_JUMP, at + 1)

    @cached_property
    def _slots(self) -> dict[str, list[int]]:
        found = defaultdict[str, list[int]](list)
        for cell, relocation in self.image.relocations.items():
            if relocation.symbol:
                found[self.image.symbols[relocation.symbol].name].append(cell)
        return found

    @cached_property
    def _symbols(self) -> NDArray[np.uint64]:
        every = (*self.image.symbols, *self.image.local_symbols)
        sized = sorted(
            {(s.value, s.value + s.size) for s in every if s.defined and s.type == FUNC and s.size < 1 << 32}
        )
        return np.array([each for each in sized if self.image.is_code(each[0])], np.uint64).reshape(-1, 2).T

    @cached_property
    def _relative(self) -> list[_Relative]:
        """Calls, jumps, calls and jumps through a cell, and loads from one."""
        found: list[list[tuple[NDArray[np.int64], NDArray[np.int64]]]] = [[] for _ in range(5)]
        for start, end in self.image.code_ranges:
            for first in range(start, end, _CHUNK):
                data = b"\0" + self.image.rest(first, min(end - first, _CHUNK + 4))
                data = (self.image.rest(first - 1, 1) + data[1:]) if first > start else data
                code = np.frombuffer(data, np.uint8)
                fields = np.ndarray((max(len(code) - 3, 0),), "<i4", data, 0, (1,))
                before, last = code[:-5], code[1:-4]
                kinds = (
                    last == _CALL,
                    (last == _JUMP) | ((before == 0x0F) & (last >> 4 == 8)),
                    (before == _CALL_THROUGH[0]) & (last == _CALL_THROUGH[1]),
                    (before == _JUMP_THROUGH[0]) & (last == _JUMP_THROUGH[1]),
                    (before == _LOAD) & (last & 0xC7 == 5),  # its operand is relative to rip
                )
                for places, kind in zip(found, kinds, strict=True):
                    offsets = np.flatnonzero(kind)
                    ends = first + offsets + 5
                    places.append((ends + fields[offsets + 2], ends))
        return [_by_target(places) for places in found]


def _by_target(places: list[tuple[NDArray[np.int64], NDArray[np.int64]]]) -> _Relative:
    empty = np.zeros(0, np.int64)
    targets, ends = (np.concatenate([empty, *(each[column] for each in places)]) for column in (0, 1))
    order = targets.argsort()
    return _Relative(targets[order], ends[order])
