"""The symbols and unwind rules of a program or library that a process has mapped."""

import io
import lzma
import os
import struct
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from elftools.common.exceptions import DWARFError, ELFError
from elftools.dwarf.callframe import FDE, CallFrameInfo, RegisterRule
from elftools.dwarf.structs import DWARFStructs
from elftools.elf.elffile import ELFFile
from zeroize_analysis.elf.image import FUNC, OBJECT, SYMBOL
from zeroize_patches.x86_64.search.layout import FrameBase

from zeroize_rewrite._system.process import MappedRange

_DWARF_RBP, _DWARF_RSP, _DWARF_RETURN = 6, 7, 16
_SEARCH_TABLE = b"\x01\x1b\x03\x3b"  # the form of .eh_frame_hdr that every linker writes: pairs of 32-bit offsets
_MOST_UNPACKED = 1 << 26
_MALFORMED = (ELFError, DWARFError, struct.error, ValueError, KeyError, AssertionError, OverflowError)


def _symbol_tables(elf: ELFFile) -> list[tuple[bytes, bytes]]:
    """Each with its strings. A stripped file may have one packed in an ELF file of its own, as a hardened one does."""
    tables = [*elf.iter_sections("SHT_DYNSYM"), *elf.iter_sections("SHT_SYMTAB")]
    if packed := elf.get_section_by_name(".gnu_debugdata"):
        with suppress(lzma.LZMAError, ELFError):  # names are a help, and a search goes on without them
            inner = lzma.LZMADecompressor(memlimit=_MOST_UNPACKED).decompress(packed.data(), _MOST_UNPACKED)
            tables += ELFFile(io.BytesIO(inner)).iter_sections("SHT_SYMTAB")
    return [(table.data(), table.elffile.get_section(table["sh_link"]).data()) for table in tables]


class ModuleSymbol(NamedTuple):
    address: int
    size: int
    name: str


class FrameRule(NamedTuple):
    end: int = 0
    saved_rbp: int = 0
    base: FrameBase = FrameBase.UNKNOWN


class MappedModule:
    """Addresses are the file's own. Image would refuse an executable, and read far more than is needed here."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            elf = ELFFile(file)
            self._loads = [segment.header for segment in elf.iter_segments("PT_LOAD")]
            sections = {section.name: section for section in elf.iter_sections()}
            self._tables = _symbol_tables(elf)
            self._unwind = {
                name: (section["sh_addr"], section.data())
                for name in (".eh_frame", ".eh_frame_hdr")
                if (section := sections.get(name))
            }

    def bias(self, mapping: MappedRange) -> int | None:
        """What the loader added to the file's addresses, given a mapping of its code or of its start."""
        for load in self._loads:
            is_same_kind = bool(load.p_flags & 1) == ("x" in mapping.access)
            if is_same_kind and load.p_offset & -4096 <= mapping.offset < load.p_offset + load.p_filesz:
                return int(mapping.start - mapping.offset + load.p_offset - load.p_vaddr)
        return None

    def functions(self, names: frozenset[str]) -> dict[str, ModuleSymbol]:
        if not any(name.encode() + b"\0" in strings for name in names for _, strings in self._tables):
            return {}
        return {symbol.name: symbol for symbol in self._symbols if symbol.name in names}

    def name_at(self, address: int) -> str | None:
        index = bisect_right(self._symbols, address, key=lambda symbol: symbol.address) - 1
        if index < 0 or address >= self._symbols[index].address + self._symbols[index].size:
            return None
        return self._symbols[index].name

    def frame_rule(self, address: int) -> FrameRule:
        try:
            row = next((row for row in reversed(self._rows(address)) if row["pc"] <= address), None)
        except _MALFORMED:
            return FrameRule()
        if row is None or row["cfa"].expr is not None or _DWARF_RETURN not in row:
            return FrameRule()
        base = {_DWARF_RSP: FrameBase.RSP, _DWARF_RBP: FrameBase.RBP}.get(row["cfa"].reg)
        rbp = row.get(_DWARF_RBP)
        saved_rbp = rbp.arg if rbp and rbp.type == RegisterRule.OFFSET else 0
        is_ordinary = (row[_DWARF_RETURN].type, row[_DWARF_RETURN].arg) == (RegisterRule.OFFSET, -8)
        if base is None or not is_ordinary or not 0 < row["cfa"].offset < 1 << 31 or abs(saved_rbp) >= 1 << 15:
            return FrameRule()
        return FrameRule(row["cfa"].offset, saved_rbp, base)

    @cached_property
    def _symbols(self) -> list[ModuleSymbol]:
        """By address. Of several names for one, the plainest comes last: fclose after _IO_fclose."""
        return sorted(
            self._listed(), key=lambda s: (s.address, not s.name.startswith("_"), s.name == "free", -len(s.name))
        )

    def _listed(self) -> Iterator[ModuleSymbol]:
        for table, strings in self._tables:
            for name, info, _, section, address, size in SYMBOL.iter_unpack(table[: len(table) // 24 * 24]):
                if section and size and info & 15 in (FUNC, OBJECT):
                    text = strings[name : strings.find(b"\0", name)].decode(errors="backslashreplace")
                    yield ModuleSymbol(address, size, text.partition("@")[0])

    def _rows(self, address: int) -> list[dict[Any, Any]]:
        index = bisect_right(self._descriptions, address, key=lambda pair: pair[0]) - 1
        if index < 0:
            return []
        offset = self._descriptions[index][1]
        # The public way parses every entry, which takes seconds for a large library.
        entry = self._frames._parse_entry_at(offset)
        if not isinstance(entry, FDE) or address >= entry["initial_location"] + entry["address_range"]:
            return []
        return list(entry.get_decoded().table)

    @cached_property
    def _frames(self) -> CallFrameInfo:
        address, content = self._unwind[".eh_frame"]
        structs = DWARFStructs(little_endian=True, dwarf_format=32, address_size=8)
        return CallFrameInfo(io.BytesIO(content), len(content), address, structs, for_eh_frame=True)

    @cached_property
    def _descriptions(self) -> list[tuple[int, int]]:
        """Where each function starts, and the offset of its entry in .eh_frame."""
        base, header = self._unwind.get(".eh_frame_hdr", (0, b""))
        if header.startswith(_SEARCH_TABLE):
            section = self._unwind[".eh_frame"][0]
            return [(base + start, base + at - section) for start, at in struct.iter_unpack("<ii", header[12:])]
        entries = [entry for entry in self._frames.get_entries() if isinstance(entry, FDE)]
        return sorted((entry["initial_location"], entry.offset) for entry in entries)


class ModuleCache:
    """A command may start the same program many times."""

    def __init__(self) -> None:
        self._modules: dict[tuple[int, int, int], MappedModule | None] = {}

    def open(self, path: Path) -> MappedModule | None:
        try:
            status = os.stat(path)
        except OSError:
            return None
        key = status.st_dev, status.st_ino, status.st_mtime_ns
        if key not in self._modules:
            try:
                self._modules[key] = MappedModule(path) if path.is_file() else None
            except (OSError, *_MALFORMED):
                self._modules[key] = None
        return self._modules[key]
