"""All the symbol tables of a file, for naming addresses. No symbol is decoded until it is asked for."""

import lzma
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from zeroize_analysis.errors import CorruptError

from .file import ElfFile
from .structures import (
    SHT,
    SYMBOL,
    Symbol,
    encode_name,
    read_symbol,
)

_LARGEST_UNPACKED = 64 << 20


class SymbolTable(NamedTuple):
    rows: bytes
    strings: bytes

    def may_have(self, name: str) -> bool:
        return encode_name(name) + b"\0" in self.strings

    def symbols(self) -> Iterator[Symbol]:
        for row in SYMBOL.iter_unpack(self.rows[: len(self.rows) - len(self.rows) % SYMBOL.size]):
            if self.strings.find(b"\0", row[0]) >= 0:  # one damaged name does not spoil the others
                yield read_symbol(self.strings, row)


def symbol_tables(elf: ElfFile) -> list[SymbolTable]:
    """A stripped file may keep a table in a compressed ELF file of its own, as a hardened one does."""
    tables = [*_tables(elf, SHT.DYNSYM), *_tables(elf, SHT.SYMTAB)]
    with suppress(lzma.LZMAError, CorruptError):  # the other tables are still of use
        if packed := elf.section(".gnu_debugdata"):
            unpacker = lzma.LZMADecompressor(memlimit=_LARGEST_UNPACKED)
            tables += _tables(ElfFile(unpacker.decompress(elf.section_bytes(packed), _LARGEST_UNPACKED)), SHT.SYMTAB)
    return tables


def _tables(elf: ElfFile, kind: SHT) -> Iterator[SymbolTable]:
    for section in elf.sections:
        if section.type == kind:
            yield SymbolTable(elf.section_bytes(section), elf.section_bytes(elf.sections[section.link]))
