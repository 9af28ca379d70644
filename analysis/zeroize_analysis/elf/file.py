"""Reads any 64-bit ELF file on demand, so that a large file, a core or a page of memory costs little."""

import os
import struct
from functools import cached_property
from typing import Any

from zeroize_analysis.errors import CorruptError

from .structures import (
    DT,
    DYNAMIC,
    ELF_MAGIC,
    ET_EXEC,
    HEADER,
    PT,
    RELA,
    SECTION,
    SEGMENT,
    SHT,
    Note,
    Section,
    Segment,
    align_up,
    decode_name,
    string_at,
)

_MANY_SEGMENTS = 0xFFFF  # PN_XNUM: the first section header holds the count
_LARGEST_TABLE = 256 << 20
_DF_BIND_NOW, _DF_1_NOW, _DF_1_PIE = 8, 1, 0x8000000
_NOTE_HEADER = struct.Struct("<III")


class FileBytes:
    """An open file that is sliced as bytes are. A mapping would crash the process if the file shrank."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._size = descriptor, os.fstat(descriptor).st_size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, part: slice) -> bytes:
        start, stop, _ = part.indices(self._size)
        content = os.pread(self._descriptor, stop - start, start)
        if len(content) < stop - start:
            raise CorruptError("the file shrank while it was read")
        return content


class ElfFile:
    def __init__(self, data: bytes | FileBytes) -> None:
        self.data = data
        (header,) = self._rows(HEADER, 0, 1, "its header")
        if not header[0].startswith(ELF_MAGIC + b"\2\1"):
            raise CorruptError("it has no header of a 64-bit, little-endian file")
        _, kind, _, _, entry, table, section_table, _, _, entry_size, count, _, section_count, names_index = header
        self.is_fixed: bool = kind == ET_EXEC  # it is loaded at its own addresses
        self.entry: int = entry
        self.segment_table: int = table
        self.section_table: int = section_table
        self.names_index: int = names_index
        self._section_count: int = section_count if section_table else 0
        if count and entry_size != SEGMENT.size:
            raise CorruptError("program headers of the wrong size")
        if count == _MANY_SEGMENTS:
            count = Section(*self._rows(SECTION, section_table, 1, "the section headers")[0]).info
        self.segments = [Segment(*row) for row in self._rows(SEGMENT, table, count, "the program headers")]
        self.loads = [segment for segment in self.segments if segment.type == PT.LOAD]

    def segment(self, kind: int) -> Segment | None:
        return next((segment for segment in self.segments if segment.type == kind), None)

    def load_at(self, address: int) -> Segment | None:
        for segment in self.loads:
            if 0 <= address - segment.address < segment.size:
                return segment
        return None

    def offset(self, address: int, size: int = 1) -> int:
        segment = self.load_at(address)
        if segment is None or address + size > segment.address + segment.file_size:
            raise CorruptError(f"{size} bytes at {address:#x} are not in the file")
        return segment.offset + address - segment.address

    def read(self, address: int, size: int) -> bytes:
        start = self.offset(address, size) if size else 0
        return self.data[start : start + size]

    def rest(self, address: int, limit: int) -> bytes:
        """Up to `limit` bytes, stopping where the segment does."""
        segment = self.load_at(address)
        return self.read(address, max(0, min(limit, segment.address + segment.file_size - address))) if segment else b""

    def unpack(self, layout: str, address: int) -> tuple[Any, ...]:
        return struct.unpack(layout, self.read(address, struct.calcsize(layout)))

    def segment_bytes(self, segment: Segment) -> bytes:
        return self._bytes_at(segment.offset, segment.file_size, "a segment")

    @cached_property
    def notes(self) -> list[Note]:
        notes = []
        for segment in (each for each in self.segments if each.type == PT.NOTE):
            area, at, alignment = self.segment_bytes(segment), 0, 8 if segment.align == 8 else 4
            while (name_at := at + _NOTE_HEADER.size) <= len(area):
                name_size, size, kind = _NOTE_HEADER.unpack_from(area, at)
                start = align_up(name_at + name_size, alignment)
                notes.append(Note(area[name_at : name_at + name_size].rstrip(b"\0"), kind, area[start : start + size]))
                at = align_up(start + size, alignment)
        return notes

    @cached_property
    def sections(self) -> list[Section]:
        rows = self._rows(SECTION, self.section_table, self._section_count, "the section headers")
        sections = [Section(*row) for row in rows]
        if sections and self.names_index >= len(sections):
            raise CorruptError("the section names are missing")
        for index in (index for index, section in enumerate(sections) if section.link >= len(sections)):
            raise CorruptError(f"section {index} is malformed")
        return sections

    @cached_property
    def file_end(self) -> int:
        """The offset past all that the headers describe."""
        ends = [segment.offset + segment.file_size for segment in self.segments]
        ends += [section.offset + section.size for section in self.sections if section.type != SHT.NOBITS]
        ends.append(self.segment_table + len(self.segments) * SEGMENT.size)
        ends.append(self.section_table + len(self.sections) * SECTION.size if self.sections else 0)
        return max(ends)

    def section(self, name: str) -> Section | None:
        return self.sections[self.section_names.index(name)] if name in self.section_names else None

    def section_bytes(self, section: Section) -> bytes:
        return b"" if section.type == SHT.NOBITS else self._bytes_at(section.offset, section.size, "a section")

    @cached_property
    def section_names(self) -> list[str]:
        names = self.section_bytes(self.sections[self.names_index]) if self.sections else b""
        return [decode_name(string_at(names, section.name_offset)) for section in self.sections]

    @cached_property
    def dynamic(self) -> list[tuple[int, int]]:
        segment = self.segment(PT.DYNAMIC)
        if segment is None or not segment.file_size:
            return []
        count = segment.file_size // DYNAMIC.size
        rows = self._rows(DYNAMIC, self.offset(segment.address), count, "the dynamic section")
        tags = [tag for tag, _ in rows]
        if 0 not in tags:
            raise CorruptError("the dynamic section has no end")
        return [(tag, value) for tag, value in rows[: tags.index(0)]]

    @cached_property
    def tags(self) -> dict[int, int]:
        return dict(self.dynamic)

    @cached_property
    def strings(self) -> bytes:
        return self.read(self.tags.get(DT.STRTAB, 0), self.tags.get(DT.STRSZ, 0)) if self.dynamic else b"\0"

    def tag_strings(self, *tags: int) -> list[str]:
        """These are decoded as the file system's names are, since the loader opens files by them."""
        return [os.fsdecode(string_at(self.strings, value)) for tag, value in self.dynamic if tag in tags]

    @property
    def soname(self) -> str | None:
        return next(iter(self.tag_strings(DT.SONAME)), None)

    @cached_property
    def is_program(self) -> bool:
        # libc and libcap have an interpreter too, and a SONAME; older linkers do not set the PIE flag.
        is_started = self.segment(PT.INTERP) is not None and DT.SONAME not in self.tags
        return self.is_fixed or is_started or bool(self.tags.get(DT.FLAGS_1, 0) & _DF_1_PIE)

    @cached_property
    def binds_lazily(self) -> bool:
        flags, more = self.tags.get(DT.FLAGS, 0), self.tags.get(DT.FLAGS_1, 0)
        return not (DT.BIND_NOW in self.tags or flags & _DF_BIND_NOW or more & _DF_1_NOW)

    def symbol_count(self) -> int:
        """The dynamic section does not give the count, so it is worked out from a hash table."""
        if DT.HASH in self.tags:
            return int(self.unpack("<II", self.tags[DT.HASH])[1])
        if DT.GNU_HASH not in self.tags:
            return 0
        bucket_count, first, bloom_words, _ = self.unpack("<IIII", self.tags[DT.GNU_HASH])
        buckets = self.tags[DT.GNU_HASH] + 16 + 8 * bloom_words
        last = max(self.unpack(f"<{bucket_count}I", buckets), default=0)
        if last < first:  # nothing is exported, so only the relocations tell how many imports there are
            tables = (self.read(start, size - size % RELA.size) for start, size in self.relocation_tables())
            return int(max(first, 1, *(symbol + 1 for each in tables for _, _, symbol, _ in RELA.iter_unpack(each))))
        while not self.unpack("<I", buckets + 4 * (bucket_count + last - first))[0] & 1:
            last += 1
        return int(last) + 1

    def relocation_tables(self) -> list[tuple[int, int]]:
        """The address and the size of each."""
        tags = (DT.RELA, DT.RELASZ), (DT.JMPREL, DT.PLTRELSZ)
        return [(self.tags.get(start, 0), self.tags.get(size, 0)) for start, size in tags]

    def _rows(self, layout: struct.Struct, offset: int, count: int, what: str) -> list[tuple[Any, ...]]:
        return list(layout.iter_unpack(self._bytes_at(offset, count * layout.size, what)))

    def _bytes_at(self, offset: int, size: int, what: str) -> bytes:
        if size and (size > _LARGEST_TABLE or offset + size > len(self.data)):
            raise CorruptError(f"the file ends before the end of {what}")
        return self.data[offset : offset + size]
