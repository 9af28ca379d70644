"""Reads parts of an ELF file on demand: a core, a file that a process has mapped, or its first page in memory.

`Image` reads a whole file and refuses one that cannot be rewritten. This reader takes any 64-bit file.
"""

import lzma
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from zeroize_analysis.errors import CorruptError

from .image import (
    HEADER,
    PT,
    SECTION,
    SEGMENT,
    SHT,
    SYMBOL,
    Note,
    Section,
    Segment,
    Symbol,
    align_up,
    decode_name,
    encode_name,
)

MAGIC = b"\x7fELF"
_LITTLE_ENDIAN_64 = MAGIC + b"\2\1"
_CORE, _X86_64 = 4, 62
_MANY_SEGMENTS = 0xFFFF  # PN_XNUM: the first section header holds the count
_NOTE_HEADER = struct.Struct("<III")
_LARGEST_TABLE, _LARGEST_UNPACKED = 256 << 20, 64 << 20


class SymbolTable(NamedTuple):
    rows: bytes
    strings: bytes

    def may_have(self, name: str) -> bool:
        """Tests for a name without decoding any symbol."""
        return encode_name(name) + b"\0" in self.strings

    def symbols(self) -> Iterator[Symbol]:
        whole_rows = self.rows[: len(self.rows) - len(self.rows) % SYMBOL.size]
        for name, info, _, section, value, size in SYMBOL.iter_unpack(whole_rows):
            yield Symbol(_name(self.strings, name), value, size, info & 15, info >> 4 != 0, section)


class LazyElf:
    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        """`read` takes an offset and a size."""
        self._read, self._size = read, size
        header = HEADER.unpack(self._exactly(0, HEADER.size))
        identity, _, _, _, _, table, self._section_table, _, _, _, count, *rest = header
        _, self._section_count, self._names_index = rest
        if not identity.startswith(_LITTLE_ENDIAN_64):
            raise CorruptError("it has no header of a 64-bit, little-endian file")
        if count == _MANY_SEGMENTS:
            count = Section(*self._rows(SECTION, self._section_table, 1)[0]).info
        self.segment_table: int = table
        self.segments = [Segment(*row) for row in self._rows(SEGMENT, table, count)]
        self.loads = [segment for segment in self.segments if segment.type == PT.LOAD]

    @classmethod
    def of_file(cls, descriptor: int) -> "LazyElf":
        return cls(lambda offset, size: os.pread(descriptor, size, offset), os.fstat(descriptor).st_size)

    @classmethod
    def of_bytes(cls, data: bytes) -> "LazyElf":
        return cls(lambda offset, size: data[offset : offset + size], len(data))

    def notes(self) -> Iterator[Note]:
        for segment in (segment for segment in self.segments if segment.type == PT.NOTE):
            area, at = self._exactly(segment.offset, segment.file_size), 0
            alignment = 8 if segment.align == 8 else 4
            while (name_at := at + _NOTE_HEADER.size) <= len(area):
                name_size, size, kind = _NOTE_HEADER.unpack_from(area, at)
                start = align_up(name_at + name_size, alignment)
                yield Note(area[name_at : name_at + name_size].rstrip(b"\0"), kind, area[start : start + size])
                at = align_up(start + size, alignment)

    def symbol_tables(self) -> list[SymbolTable]:
        """A stripped file may keep a table in a compressed ELF file of its own, as a hardened one does."""
        tables = [*self._tables(SHT.DYNSYM), *self._tables(SHT.SYMTAB)]
        names = self._content(self._names_index) if self._sections else b""
        for index, section in enumerate(self._sections):
            if _name(names, section.name_offset) == ".gnu_debugdata":
                with suppress(lzma.LZMAError, CorruptError):  # the other tables are still of use
                    unpacker = lzma.LZMADecompressor(memlimit=_LARGEST_UNPACKED)
                    inner = LazyElf.of_bytes(unpacker.decompress(self._content(index), _LARGEST_UNPACKED))
                    tables += inner._tables(SHT.SYMTAB)
        return tables

    @cached_property
    def _sections(self) -> list[Section]:
        count = self._section_count if self._section_table else 0
        return [Section(*row) for row in self._rows(SECTION, self._section_table, count)]

    def _tables(self, kind: SHT) -> Iterator[SymbolTable]:
        for index, section in enumerate(self._sections):
            if section.type == kind:
                yield SymbolTable(self._content(index), self._content(section.link))

    def _content(self, index: int) -> bytes:
        if index >= len(self._sections):
            raise CorruptError(f"there is no section {index}")
        return self._exactly(self._sections[index].offset, self._sections[index].size)

    def _rows(self, layout: struct.Struct, offset: int, count: int) -> list[tuple[Any, ...]]:
        return list(layout.iter_unpack(self._exactly(offset, count * layout.size)))

    def _exactly(self, offset: int, size: int) -> bytes:
        if size > _LARGEST_TABLE or offset + size > self._size or len(content := self._read(offset, size)) < size:
            raise CorruptError(f"{size} bytes at offset {offset:#x} are not in the file")
        return content


def is_core(head: bytes) -> bool:
    """Whether a file that starts with these bytes is the core of an x86-64 process."""
    return head.startswith(_LITTLE_ENDIAN_64) and head[16:20] == struct.pack("<HH", _CORE, _X86_64)


def _name(strings: bytes, offset: int) -> str:
    return decode_name(strings[offset : strings.find(b"\0", offset)])
