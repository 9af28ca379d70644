"""Section headers and the static symbol table, for the tools that go by them: strip, gdb, the linker."""

import struct
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import FUNC, SECTION, SHT, SYMBOL, Section, align_up, encode_name
from zeroize_analysis.errors import CorruptError

from . import packed_symbols

WRITABLE, ALLOCATED, EXECUTABLE = 1, 2, 4
_INFO_LINK, _COMPRESSED = 0x40, 0x800
_RESERVED = 0xFF00
_COMPRESSION = struct.Struct("<IIQQ")
_ZLIB = 1


class Name(NamedTuple):
    text: str
    address: int
    size: int


class Sections:
    def __init__(self, image: Image) -> None:
        self._image = image
        # Ours go before the unallocated ones: strip removes those, and does not renumber what .dynsym refers to.
        self._first_new = 1 + max((n for n, s in enumerate(image.sections) if s.flags & ALLOCATED), default=0)
        self.rows, self.names = list(image.sections), list(image.section_names)
        self._added = 0
        self._contents: dict[int, bytes] = {}

    def add(self, name: str, kind: int, flags: int, address: int, offset: int, size: int, align: int) -> int:
        index = self._first_new + self._added
        self.rows.insert(index, Section(0, kind, flags | ALLOCATED, address, offset, size, 0, 0, align, 0))
        self.names.insert(index, name)
        self._added += 1
        return index

    def move(self, address: int, size: int, new_address: int, new_offset: int, new_size: int) -> None:
        """Follow a table to its new place. A note segment holds several sections."""
        for index, old in enumerate(self._image.sections):
            distance = old.address - address
            if old.flags & ALLOCATED and old.size and 0 <= distance < size and old.type != SHT.NOBITS:
                grown = old.size + new_size - size
                row = old._replace(address=new_address + distance, offset=new_offset + distance, size=grown)
                self.rows[self._renumbered(index)] = row

    def write(
        self, data: bytearray, names: Sequence[Name], debug_frame: Callable[[int], bytes]
    ) -> tuple[int, int, int]:
        """Append what is not loaded, then the headers. Gives their offset, their count and the index of the names."""
        for index, row in enumerate(self.rows):
            info = self._renumbered(row.info) if row.type == SHT.RELA or row.flags & _INFO_LINK else row.info
            self.rows[index] = row._replace(link=self._renumbered(row.link), info=info)
        self._add_symbols(names)
        self._add_debug_frame(debug_frame)
        names_index = self._renumbered(self._image.names_index)
        strings = bytearray(self._content(names_index))
        for index, name in enumerate(self.names):
            if name and not self.rows[index].name_offset:
                self.rows[index] = self.rows[index]._replace(name_offset=len(strings))
                strings += encode_name(name) + b"\0"
        self._contents[names_index] = bytes(strings)
        for index, content in self._contents.items():
            data += bytes(-len(data) % max(min(self.rows[index].align, 8), 1))
            self.rows[index] = self.rows[index]._replace(offset=len(data), size=len(content))
            data += content
        data += bytes(align_up(len(data), 8) - len(data))
        offset = len(data)
        data += b"".join(SECTION.pack(*row) for row in self.rows)
        return offset, len(self.rows), names_index

    def _renumbered(self, index: int) -> int:
        return index + self._added if self._first_new <= index < _RESERVED else index

    def _content(self, index: int) -> bytes:
        return self._contents.get(index, self._image.section_bytes(self.rows[index]))

    def _append(self, name: str, row: Section, content: bytes) -> int:
        self.rows.append(row)
        self.names.append(name)
        self._contents[len(self.rows) - 1] = content
        return len(self.rows) - 1

    def _followed(self, name: int, info: int, other: int, section: int, value: int, size: int) -> tuple[int, ...]:
        """A symbol in a section that has moved goes with it."""
        index = self._renumbered(section)
        if section < len(self._image.sections):
            value += self.rows[index].address - self._image.sections[section].address
        return name, info, other, index, value % (1 << 64), size

    def _add_symbols(self, names: Sequence[Name]) -> None:
        index = next((n for n, row in enumerate(self.rows) if row.type == SHT.SYMTAB), None)
        if index is None and packed_symbols.SECTION_NAME not in self.names:  # a table would be a tenth of the file
            strings = bytearray(1)
            symbols = bytes(SYMBOL.size) + b"".join(SYMBOL.pack(*row) for row in self._symbols(names, strings))
            loaded = [*zip(self.names, self.rows, strict=True)][: self._first_new + self._added]
            packed = packed_symbols.pack_symbols(self._image.data, loaded, symbols, bytes(strings))
            self._append(packed_symbols.SECTION_NAME, Section(0, SHT.PROGBITS, 0, 0, 0, 0, 0, 0, 1, 0), packed)
            return
        if index is None:
            header = Section(0, SHT.SYMTAB, 0, 0, 0, 0, len(self.rows) + 1, 1, 8, SYMBOL.size)
            index = self._append(".symtab", header, bytes(SYMBOL.size))
            self._append(".strtab", Section(0, SHT.STRTAB, 0, 0, 0, 0, 0, 0, 1, 0), b"\0")
        table = self.rows[index]
        old = self._content(index)
        rows = [self._followed(*row) for row in SYMBOL.iter_unpack(old[: len(old) // 24 * 24])]
        strings, named = bytearray(self._content(table.link)), {row[4] for row in rows}
        # Relocations kept by --emit-relocs count on the order of the symbols.
        is_fixed = any(row.type == SHT.RELA and row.link == index for row in self.rows)
        new = [] if is_fixed else self._symbols([name for name in names if name.address not in named], strings)
        if not 0 < table.info <= len(rows):
            raise CorruptError("the symbol table miscounts its local symbols")
        rows[table.info : table.info] = new
        self.rows[index] = table._replace(info=table.info + len(new))
        self._contents |= {index: b"".join(SYMBOL.pack(*row) for row in rows), table.link: bytes(strings)}

    def _symbols(self, names: Sequence[Name], strings: bytearray) -> list[tuple[int, ...]]:
        """Rows of a symbol table. Their names are appended to `strings`."""
        code = [(n, row) for n, row in enumerate(self.rows) if row.flags & EXECUTABLE]
        rows, written = list[tuple[int, ...]](), {}
        for name in names:
            section = next((n for n, row in code if 0 <= name.address - row.address < row.size), None)
            if section is None:
                continue
            if name.text not in written:  # `f` shares the bytes of `zeroize.f`
                written[name.text] = len(strings)
                written[name.text.partition(".")[2]] = len(strings) + encode_name(name.text).find(b".") + 1
                strings += encode_name(name.text) + b"\0"
            rows.append((written[name.text], FUNC, 0, section, name.address, name.size))
        return rows

    def _add_debug_frame(self, debug_frame: Callable[[int], bytes]) -> None:
        if ".debug_frame" in self.names:
            index = self.names.index(".debug_frame")
            if not self.rows[index].flags & _COMPRESSED:
                self._contents[index] = self._content(index) + debug_frame(len(self._content(index)))
                return
        content = debug_frame(0)
        packed = _COMPRESSION.pack(_ZLIB, 0, len(content), 8) + zlib.compress(content, 9)
        self._append(".debug_frame", Section(0, SHT.PROGBITS, _COMPRESSED, 0, 0, 0, 0, 0, 8, 0), packed)
