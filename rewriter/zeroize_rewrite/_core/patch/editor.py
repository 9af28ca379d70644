"""Adds code, data and unwind rules to a library, in three new segments behind the old ones.

The program header table grows where it is. The loader's tables behind it slide to make room, and those that no longer
fit go to the new read-only segment. Where code is in the way, the header table moves to the start of that segment,
which is the only other place where strip accepts it. The manifest and the tables that have to move take the place of
the old unwind index, as far as they fit.
"""

import hashlib
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import (
    DT,
    DYNAMIC,
    EXECUTE,
    PT,
    READ,
    SECTION,
    SEGMENT,
    SHT,
    SYMBOL,
    WRITE,
    Segment,
    align_up,
)
from zeroize_analysis.elf.unwind import UnwindTables
from zeroize_patches.x86_64 import cfi
from zeroize_patches.x86_64.abi import PAGE
from zeroize_patches.x86_64.assembler import Assembly

from zeroize_rewrite._core.manifest import changes_digest, encode_note
from zeroize_rewrite._core.manifest.model import AddedBytes, Change
from zeroize_rewrite._core.plan.loading import can_import

from .edits import Edits
from .relro import SECTION_TABLE_AT, make_relro_room
from .sections import ALLOCATED, EXECUTABLE, WRITABLE, Name, Sections
from .spare_room import SpareRoom
from .tables import Table, Tables

_CACHE_LINE, _TABLE_ALIGNMENT = 64, 8
_MOST_PADDING = 16 << 20
_SEGMENT_COUNT_AT, _SECTION_COUNT_AT, _SEGMENT_TABLE_AT = 56, 60, 32


class _HeaderRoom(NamedTuple):
    """The program headers, and the run of tables and padding behind them."""

    start: int
    end: int
    tables: list[Table]


class Editor:
    """Places `assembly` at once, so that its labels have addresses; `write` then gives the file."""

    def __init__(
        self, stock: Image, frames: UnwindTables, assembly: Assembly, data_size: int, imports: Sequence[str]
    ) -> None:
        self.notes: list[str] = []
        wanted = list(dict.fromkeys([*imports, *assembly.imports]))
        imports = wanted if can_import(stock) else []  # all are weak, so each then reads as missing
        self._relro_room = make_relro_room(stock, 8 * len(imports)) if imports else None
        image = self._relro_room.image if self._relro_room else stock
        if imports and not self._relro_room and image.segment(PT.RELRO):
            self.notes.append(
                f"its RELRO range has no room to grow, so {len(imports)} new function slots stay writable"
            )
        self.image, self._frames, self._assembly = image, frames, assembly
        self.edits = Edits()
        self.changes: list[Change] = []
        self._data = bytearray(image.data)
        table_at = struct.unpack_from("<Q", image.data, SECTION_TABLE_AT)[0]
        loaded_end = max(segment.offset + segment.file_size for segment in image.segments)
        if image.sections and loaded_end <= table_at == len(image.data) - len(image.sections) * SECTION.size:
            del self._data[_end_of_kept_sections(image, loaded_end, table_at) :]
        self._end = image.end
        self._code = self._new_segment(READ | EXECUTE, len(assembly.code), len(assembly.code))
        slots_size = _CACHE_LINE if self._relro_room else align_up(8 * len(imports) + 1, _CACHE_LINE)
        in_file = slots_size + align_up(assembly.variables_size, _CACHE_LINE)
        self._variables = self._new_segment(READ | WRITE, in_file, in_file + data_size)
        self._c_variables = self._variables.address + slots_size
        self._tables = Tables(image)
        # Three segments, the manifest's note, and an index of the unwind records.
        headers_size = (len(image.segments) + (4 if image.segment(PT.EH_FRAME) else 5)) * SEGMENT.size
        self._room = self._room_for_headers(headers_size)
        if self._room is None:
            old = slice(image.segment_table, image.segment_table + len(image.segments) * SEGMENT.size)
            self._data[old] = stock.data[old]  # they stay behind unused, so the room in RELRO is no change to them
            self._line_up()
        self._constants = self._new_segment(READ, 0, 0)
        if self._room is None:
            self._constant(bytes(headers_size), 8)
        self._first_constant = self._next_constant(1)
        self.code_address, self.data_address = self._code.address, self._variables.address + in_file
        first_slot = self._relro_room.address if self._relro_room else self._variables.address
        self._slots = {f"slot.{name}": first_slot + (8 * n if imports else 0) for n, name in enumerate(wanted)}
        self._imports, self._first_slot, self._data_size = tuple(imports), first_slot, data_size
        if imports:
            self._tables.add_imports(imports, first_slot)
        self._sections, self._spare_room = Sections(image), SpareRoom(image)
        self._exports: dict[int, tuple[int, int]] = {}
        self._replaced: list[cfi.Description] = []

    def address(self, label: str) -> int:
        return self._code.address + self._assembly.labels[label]

    def point_export(self, index: int, address: int, size: int) -> None:
        self._exports[index] = address, size

    def replace_unwind_record(self, description: cfi.Description) -> None:
        """For the run-time unwinders. Debuggers go on reading the library's own."""
        self._replaced.append(description)

    def write(
        self,
        variables: Mapping[str, int],
        manifest: Callable[[AddedBytes], bytes] | None,
        names: Sequence[Name],
        prefix: str,
    ) -> bytes:
        """`manifest` is told what was added, and gives the bytes to store. `prefix` starts the new sections' names."""
        code, sections = self._code, self._sections
        code_end = code.address + code.size
        text_index = sections.add(f"{prefix}.text", SHT.PROGBITS, EXECUTABLE, *_place(code), _CACHE_LINE)
        address, offset, size = _place(self._variables)
        if self._relro_room and self._relro_room.is_new:
            slots = self._relro_room.address, self.image.offset(self._relro_room.address), 8 * len(self._slots)
            sections.add(f"{prefix}.got", SHT.PROGBITS, WRITABLE, *slots, 8)
        sections.add(f"{prefix}.data", SHT.PROGBITS, WRITABLE, address, offset, size, 8)
        rest = self._variables.size - size
        sections.add(f"{prefix}.bss", SHT.NOBITS, WRITABLE, address + size, offset + size, rest, _CACHE_LINE)

        if "image_end" in self._assembly.labels:  # what lies past it counts as code outside the file
            code_end = self.address("image_end")
        # With a partial boundary, nothing holds of an address just because it lies in the stock file's code.
        own_start = code.address if "is_inside" in self._assembly.labels else self.image.start
        start = self._constant(struct.pack("<Q", code_end - own_start), 8)
        outside = {**variables, **self._slots, "image_end": code_end, "image_size": start}
        outside |= {"image_start": own_start, "file_start": self.image.start, "c_variables": self._c_variables}
        descriptions = self._assembly.descriptions(code.address)
        personality = code.address + self._assembly.labels.get("personality", 0)
        records, index = cfi.eh_frame([*descriptions, *self._replaced], self._next_constant(8), personality)
        own_section = self._constant(records, 8)
        sections.add(f"{prefix}.rodata", SHT.PROGBITS, 0, *self._since(start), 8)
        segments = self._with_search_table(index, own_section)
        outside["unwind_index"] = next(segment.address for segment in segments if segment.type == PT.EH_FRAME)
        self._data[code.offset : code.offset + code.size] = self._assembly.link(code.address, outside)
        exports = {
            symbol: (text_index if self.image.sections else self.image.symbols[symbol].section, *place)
            for symbol, place in self._exports.items()
        }
        self.changes += [Change("export", symbol, place) for symbol, place in exports.items()]
        if manifest is not None:
            packed = manifest(self._added(segments))
            stored = self._anywhere(packed, 1)
            sections.add(f"{prefix}.manifest", SHT.PROGBITS, 0, stored, self._offset(stored), len(packed), 1)
            address, offset, size = self._since(self._constant(encode_note(stored), 4))
            sections.add(f".note{prefix}", SHT.NOTE, 0, address, offset, size, 4)
            segments.append(Segment(PT.NOTE, READ, offset, address, address, size, size, 4))
        if self._room is None:  # eu-strip blanks what no section holds, and GNU strip overlooks only this type
            table = self._constants.address, self._constants.offset, self._first_constant - self._constants.address
            sections.add(f"{prefix}.headers", SHT.SHLIB, 0, *table, 8)
        self._write_headers(segments)

        for symbol, fields in exports.items():
            place = struct.pack("<HQQ", *fields)
            self.edits.put(self._tables.symbol_address(symbol) + SYMBOL.size - len(place), place, "export")
        if self.image.sections:
            table_at, count, names_index = sections.write(
                self._data, names, lambda at: cfi.debug_frame(descriptions, at)
            )
            struct.pack_into("<Q", self._data, SECTION_TABLE_AT, table_at)
            struct.pack_into("<HH", self._data, _SECTION_COUNT_AT, count, names_index)
        # A program finds its payload from the end of its file, behind its section headers, or where it always was.
        return self.edits.apply(self._data, self._tables.moved) + self.image.payload

    def _added(self, segments: Sequence[Segment]) -> AddedBytes:
        code, index = self._code, next(segment for segment in segments if segment.type == PT.EH_FRAME)
        return AddedBytes(
            code_size=code.size,
            code_sha256=hashlib.sha256(self._data[code.offset : code.offset + code.size]).hexdigest(),
            data_size=self._data_size,
            unwind_index=(index.address, index.size),
            constants_sha256=hashlib.sha256(self._data[self._offset(self._first_constant) :]).hexdigest(),
            imports=self._imports,
            first_slot=self._first_slot,
            changes_sha256=changes_digest(self.changes),
        )

    def _line_up(self) -> None:
        """Puts the next segment, where the program headers move, as far from the first in the file as in memory.

        Linux before 5.18 needs that to find them, and so does code that adds their offset to the file's base address.
        """
        # GNU strip puts the segment right behind the variables, and damages it unless its place in a page fits there.
        in_page = len(self._data) % PAGE
        start = align_up(max(len(self._data), self._end - self.image.start), PAGE)
        if start - len(self._data) > _MOST_PADDING:
            if self.image.is_program:
                self.notes.append("its program headers have moved, and it now needs Linux 5.18 or later")
            return
        self._data += bytes(start + in_page - len(self._data))
        self._end = self.image.start + start

    def _new_segment(self, flags: int, file_size: int, size: int) -> Segment:
        offset = align_up(len(self._data), _CACHE_LINE)
        address = align_up(self._end, PAGE) + offset % PAGE
        self._data += bytes(offset + file_size - len(self._data))
        self._end = address + size
        return Segment(PT.LOAD, flags, offset, address, address, file_size, size, PAGE)

    def _next_constant(self, align: int) -> int:
        self._data += bytes(-len(self._data) % align)
        return self._constants.address + len(self._data) - self._constants.offset

    def _constant(self, content: bytes, align: int) -> int:
        address = self._next_constant(align)
        self._data += content
        return address

    def _anywhere(self, content: bytes, align: int) -> int:
        if (address := self._spare_room.take(len(content), align)) is None:
            return self._constant(content, align)
        offset = self._offset(address)
        self._data[offset : offset + len(content)] = content
        return address

    def _since(self, address: int) -> tuple[int, int, int]:
        return address, self._offset(address), self._next_constant(1) - address

    def _offset(self, address: int) -> int:
        is_new = address >= self._constants.address
        return address - self._constants.address + self._constants.offset if is_new else self.image.offset(address)

    def _with_search_table(self, index: list[tuple[int, int]], own_section: int) -> list[Segment]:
        replaced = {description.start for description in self._replaced}
        index += [(frame.start, frame.record) for frame in self._frames.all if frame.start not in replaced]
        header = cfi.eh_frame_header(index, self._next_constant(4), self._frames.section or own_section)
        address, offset, size = self._since(self._constant(header, 4))
        if old := self.image.segment(PT.EH_FRAME):
            self._sections.move(old.address, old.size, address, offset, size)
        else:
            self._sections.add(".eh_frame_hdr", SHT.PROGBITS, 0, address, offset, size, 4)
        new = Segment(PT.EH_FRAME, READ, offset, address, address, size, size, 4)
        return [new if segment is old else segment for segment in self.image.segments] + ([] if old else [new])

    def _write_headers(self, segments: list[Segment]) -> None:
        image, size = self.image, (len(segments) + 3) * SEGMENT.size
        table_at = self._room.start if self._room else self._constants.address
        if self._room:
            self._slide_tables(self._room, size)
        for table in self._tables.all:
            if not table.new_address:
                stays = len(table.content) == table.size and not (self._room and table in self._room.tables)
                table.new_address = table.address if stays else self._anywhere(table.content, table.align)
            self._place_table(table, segments)
        offset, constants_size = self._offset(table_at), self._since(self._constants.address)[2]
        segments = [
            Segment(s.type, s.flags, offset, table_at, table_at, size, size, 8) if s.type == PT.PHDR else s
            for s in segments
        ]
        after = 1 + segments.index(image.loads[-1])
        constants = self._constants._replace(file_size=constants_size, size=constants_size)
        segments[after:after] = [self._code, self._variables, constants]
        self._data[offset : offset + size] = b"".join(SEGMENT.pack(*segment) for segment in segments)
        struct.pack_into("<Q", self._data, _SEGMENT_TABLE_AT, offset)
        struct.pack_into("<H", self._data, _SEGMENT_COUNT_AT, len(segments))

    def _room_for_headers(self, size: int) -> _HeaderRoom | None:
        image = self.image
        load = next((s for s in image.loads if 0 <= image.segment_table - s.offset < s.file_size), None)
        if load is None or not image.dynamic:  # a static program's code refers to the table behind its headers
            return None
        start = load.address + image.segment_table - load.offset
        behind, end = self._tables_behind(start + len(image.segments) * SEGMENT.size, load)
        return _HeaderRoom(start, end, behind) if start + size <= end else None

    def _slide_tables(self, room: _HeaderRoom, size: int) -> None:
        """Gives a new address to each table that still fits behind `size` bytes of program headers."""
        floor = room.start + size
        for note in (table for table in room.tables if not table.tag):  # they stay on the first page, for core files
            if align_up(floor, note.align) + note.size <= room.end:
                note.new_address = align_up(floor, note.align)
                floor = note.new_address + note.size
        # patchelf 0.14 moves what lies next to the program headers, and forgets to say where this one went.
        staying = [table for table in room.tables if table.tag not in (None, DT.VERDEF)]
        leaving = sorted(staying, key=lambda table: table.tag != DT.VERSYM)  # that one is small, and mostly enough
        while staying and _pack_down(staying, room.end) < floor and _pack_down(staying, room.end, True) < floor:
            leaving[0].new_address = 0
            staying.remove(leaving.pop(0))
        offset, length = self._offset(room.start), room.end - room.start
        self._data[offset : offset + length] = bytes(length)

    def _tables_behind(self, address: int, load: Segment) -> tuple[list[Table], int]:
        """The run of tables from `address` on, and the end of the space that they and their padding take."""
        tables, limit = self._tables.all, load.address + load.file_size
        for section in self.image.sections:
            movable = any(0 <= section.address - table.address < table.size for table in tables)
            if section.flags & ALLOCATED and section.size and section.address >= address and not movable:
                limit = min(limit, section.address)
        behind = []
        for table in (table for table in tables if address <= table.address < limit):
            if not self.image.sections and any(self.image.read(address, table.address - address)):
                break
            behind.append(table)
            address = table.address + table.size
        return behind, limit if self.image.sections else address

    def _place_table(self, table: Table, segments: list[Segment]) -> None:
        offset, size = self._offset(table.new_address), len(table.content)
        self._data[offset : offset + size] = table.content
        self._sections.move(table.address, table.size, table.new_address, offset, size)
        dynamic = self.image.segment(PT.DYNAMIC)
        for row, (tag, _) in enumerate(self.image.dynamic):
            if dynamic and tag in (table.tag, table.size_tag):
                value = table.new_address if tag == table.tag else size
                DYNAMIC.pack_into(self._data, self.image.offset(dynamic.address) + row * DYNAMIC.size, tag, value)
        for index, (segment, old) in enumerate(zip(segments, self.image.segments, strict=False)):
            distance = old.address - table.address
            if old.type in (PT.NOTE, PT.PROPERTY, PT.INTERP) and 0 <= distance < table.size:
                address = table.new_address + distance
                segments[index] = segment._replace(offset=offset + distance, address=address, physical=address)


def _end_of_kept_sections(image: Image, loaded_end: int, table_at: int) -> int:
    """The section headers are written anew, and so are the sections' names, which mostly lie just before them."""
    names = image.sections[image.names_index]
    others = (each for each in image.sections if each is not names and each.type != SHT.NOBITS)
    is_last = max([loaded_end, *(each.offset + each.size for each in others)]) <= names.offset
    return names.offset if is_last and 0 <= table_at - names.offset - names.size < _TABLE_ALIGNMENT else table_at


def _place(segment: Segment) -> tuple[int, int, int]:
    return segment.address, segment.offset, segment.file_size


def _pack_down(tables: list[Table], end: int, closes_gaps: bool = False) -> int:
    """Leave each table where it is, or as near as those after it allow. Gives the start of the first."""
    for table in reversed(tables):
        highest = (end - len(table.content)) // table.align * table.align
        end = table.new_address = highest if closes_gaps else min(table.address, highest)
    return end
