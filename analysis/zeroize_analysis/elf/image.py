"""A shared library or a program as the loader sees it: by its program headers, with every table bounds-checked."""

import re
import struct
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

from zeroize_analysis.errors import CorruptError, UnsupportedError

HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
SEGMENT = struct.Struct("<IIQQQQQQ")
SECTION = struct.Struct("<IIQQQQIIQQ")
SYMBOL = struct.Struct("<IBBHQQ")
RELA = struct.Struct("<QIIq")
DYNAMIC = struct.Struct("<qQ")
WORD = struct.Struct("<Q")

EXECUTE, WRITE, READ = 1, 2, 4
NOTYPE, OBJECT, FUNC, TLS, IFUNC = 0, 1, 2, 6, 10
ABSOLUTE = 0xFFF1
# The added code reaches the library's by 32-bit displacements.
MAX_SPAN = 1 << 30
_DF_BIND_NOW, _DF_TEXTREL, _DF_1_NOW, _DF_1_PIE = 8, 4, 1, 0x8000000
_FIXED_PROGRAM, _SHARED_OBJECT = 2, 3
_POINTER_SECTIONS = (".got", ".init_array", ".fini_array")
_LISTINGS = ("__patchable_function_entries", "__mcount_loc")
_MACHINES = {3: "32-bit x86", 20: "PowerPC", 21: "PowerPC", 22: "s390", 40: "Arm", 183: "AArch64", 243: "RISC-V"}


class PT(IntEnum):
    LOAD, DYNAMIC, INTERP, NOTE, PHDR, TLS = 1, 2, 3, 4, 6, 7
    EH_FRAME, STACK, RELRO, PROPERTY = 0x6474E550, 0x6474E551, 0x6474E552, 0x6474E553


class DT(IntEnum):
    NEEDED, PLTRELSZ, PLTGOT, HASH, STRTAB, SYMTAB, RELA, RELASZ, RELAENT, STRSZ = 1, 2, 3, 4, 5, 6, 7, 8, 9, 10
    INIT, FINI, SONAME, RPATH, REL, TEXTREL, JMPREL, BIND_NOW = 12, 13, 14, 15, 17, 22, 23, 24
    INIT_ARRAY, FINI_ARRAY, INIT_ARRAYSZ, FINI_ARRAYSZ, RUNPATH, FLAGS, RELRSZ, RELR = 25, 26, 27, 28, 29, 30, 35, 36
    GNU_HASH, VERSYM, FLAGS_1, VERDEF, VERNEED = 0x6FFFFEF5, 0x6FFFFFF0, 0x6FFFFFFB, 0x6FFFFFFC, 0x6FFFFFFE


class R(IntEnum):
    NONE, DIRECT, GLOB_DAT, JUMP_SLOT, RELATIVE, DTPMOD, DTPOFF, TPOFF = 0, 1, 6, 7, 8, 16, 17, 18
    COPY, TLSDESC, IRELATIVE = 5, 36, 37


SLOT_TYPES = (R.GLOB_DAT, R.JUMP_SLOT)


class SHT(IntEnum):
    PROGBITS, SYMTAB, STRTAB, RELA, NOTE, NOBITS, SHLIB, DYNSYM = 1, 2, 3, 4, 7, 8, 10, 11


class Segment(NamedTuple):
    type: int
    flags: int
    offset: int
    address: int
    physical: int
    file_size: int
    size: int
    align: int


class Section(NamedTuple):
    name_offset: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    align: int
    entry_size: int


@dataclass(frozen=True, slots=True)
class Symbol:
    name: str
    value: int
    size: int
    type: int
    is_global: bool
    section: int
    version: str = ""  # set only for a version that is not the default one

    @property
    def defined(self) -> bool:
        return self.section not in (0, ABSOLUTE)

    @property
    def full_name(self) -> str:
        return f"{self.name}@{self.version}" if self.version else self.name


class Relocation(NamedTuple):
    type: int
    symbol: int
    addend: int
    record: int | None  # address of its Elf64_Rela; None if packed, with the addend in the cell itself


class Note(NamedTuple):
    owner: bytes
    type: int
    content: bytes


def align_up(value: int, alignment: int) -> int:
    return -(-value // alignment) * alignment


def decode_name(raw: bytes) -> str:
    r"""Spells the name of a symbol, a section or a library. A byte that is not UTF-8 becomes `\xNN`.

    A lone surrogate, as from `os.fsdecode`, could be neither printed nor put in JSON.
    """
    return raw.replace(b"\\x", b"\\x5cx").decode(errors="backslashreplace")


def encode_name(name: str) -> bytes:
    """Undoes `decode_name`, for a name that is written to a file or looked for in one."""
    return re.sub(rb"\\x([0-9a-f]{2})", lambda escape: bytes([int(escape[1], 16)]), name.encode())


class Image:
    def __init__(self, data: bytes) -> None:
        self.data = data
        _check_kind(data)
        *_, table, section_table, _, _, entry_size, count, _, section_count, self.names_index = HEADER.unpack_from(data)
        if entry_size != SEGMENT.size:
            raise CorruptError("program headers of the wrong size")
        self.segment_table: int = table
        self.segments = [Segment(*row) for row in self._rows(SEGMENT, table, count, "the program headers")]
        self.loads = [segment for segment in self.segments if segment.type == PT.LOAD]
        self._check_segments()
        self.start = self.loads[0].address
        self.end = self.loads[-1].address + self.loads[-1].size
        rows = self._rows(SECTION, section_table, section_count if section_table else 0, "the section headers")
        self.sections = [Section(*row) for row in rows]
        self._check_sections()
        self.dynamic = self._read_dynamic()
        self.tags = dict(self.dynamic)
        self.entry: int = HEADER.unpack_from(data)[4]
        self.is_fixed: bool = HEADER.unpack_from(data)[1] == _FIXED_PROGRAM  # it is loaded at its own addresses
        # libc and libcap have an interpreter too, and a SONAME; older linkers do not set the PIE flag.
        is_started = self.segment(PT.INTERP) is not None and DT.SONAME not in self.tags
        self.is_program = self.is_fixed or is_started or bool(self.tags.get(DT.FLAGS_1, 0) & _DF_1_PIE)
        self.is_static = self.is_program and self.segment(PT.INTERP) is None
        self._check_dynamic()
        self.strings = self.read(self.tags[DT.STRTAB], self.tags[DT.STRSZ]) if self.dynamic else b"\0"
        self.relocations = self._read_relocations()
        self.symbols = self._read_symbols() if self.dynamic else [Symbol("", 0, 0, NOTYPE, False, 0)]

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

    def is_code(self, address: int) -> bool:
        for start, end in self.code_ranges:  # noqa: SIM110 (three times as fast as `any`)
            if start <= address < end:
                return True
        return False

    def is_constant(self, address: int) -> bool:
        """Whether the program cannot write there once relocation is done."""
        segment, relro = self.load_at(address), self._relro
        in_relro = relro is not None and 0 <= address - relro.address < relro.size
        return in_relro or (segment is not None and not segment.flags & WRITE)

    def is_slot(self, cell: int) -> bool:
        """Whether a cell belongs to the GOT, which only the loader writes."""
        relocation = self.relocations.get(cell)
        if relocation is None or relocation.record is None:
            return False
        of_plt = 0 <= relocation.record - self.tags.get(DT.JMPREL, 0) < self.tags.get(DT.PLTRELSZ, 0)
        return of_plt or relocation.type in SLOT_TYPES

    def resolver_at(self, cell: int) -> int | None:
        """The IFUNC resolver in this file whose choice relocation puts in `cell`, if there is one."""
        relocation = self.relocations.get(cell)
        if relocation is None:
            return None
        if relocation.type == R.IRELATIVE:
            return relocation.addend
        symbol = self.symbols[relocation.symbol]
        return symbol.value if symbol.defined and symbol.type == IFUNC else None

    def is_listing(self, cell: int) -> bool:
        """Whether a pointer only tells a tracer where it may patch the code, so that nothing calls through it."""
        return any(0 <= cell - section.address < section.size for section in self._listings)

    def pointer_at(self, cell: int) -> int | None:
        """The address in this file that relocation puts in `cell`, if it puts one."""
        relocation = self.relocations.get(cell)
        if relocation and relocation.type == R.RELATIVE:
            return relocation.addend
        if relocation and relocation.type in (R.DIRECT, *SLOT_TYPES):
            symbol = self.symbols[relocation.symbol]
            # The psABI gives a slot no addend, so `ld -z mark-plt` keeps a number of its own there.
            addend = relocation.addend if relocation.type == R.DIRECT else 0
            return symbol.value + addend if symbol.defined and symbol.type != IFUNC else None
        return None

    def tag_strings(self, tag: int) -> list[str]:
        return [_string(self.strings, value) for kind, value in self.dynamic if kind == tag]

    def section_name_at(self, address: int) -> str:
        for name, section in zip(self.section_names, self.sections, strict=True):
            if section.address and 0 <= address - section.address < section.size and section.type != SHT.NOBITS:
                return name
        return ""

    def section(self, name: str) -> Section | None:
        return self.sections[self.section_names.index(name)] if name in self.section_names else None

    def section_bytes(self, section: Section) -> bytes:
        return b"" if section.type == SHT.NOBITS else self.data[section.offset : section.offset + section.size]

    @cached_property
    def section_names(self) -> list[str]:
        names = self.section_bytes(self.sections[self.names_index]) if self.sections else b""
        return [_string(names, section.name_offset) for section in self.sections]

    @cached_property
    def _listings(self) -> list[Section]:
        return [section for name, section in zip(self.section_names, self.sections, strict=True) if name in _LISTINGS]

    @cached_property
    def _relro(self) -> Segment | None:
        return self.segment(PT.RELRO)

    @cached_property
    def code_ranges(self) -> list[tuple[int, int]]:
        """Executable bytes. Old linkers put .rodata in the code segment; only sections tell the two apart."""
        loads = [(s.address, s.address + s.file_size) for s in self.loads if s.flags & EXECUTE]
        sections = [(s.address, s.address + s.size) for s in self.sections if s.flags & 6 == 6]
        inside = [(start, end) for start, end in sections if any(a <= start and end <= b for a, b in loads)]
        return inside or loads

    @property
    def soname(self) -> str | None:
        return next(iter(self.tag_strings(DT.SONAME)), None)

    @cached_property
    def payload(self) -> bytes:
        """What was appended to the file, past all that its headers describe. Zeros alone are padding."""
        ends = [segment.offset + segment.file_size for segment in self.segments]
        ends += [section.offset + section.size for section in self.sections if section.type != SHT.NOBITS]
        ends.append(self.segment_table + len(self.segments) * SEGMENT.size)
        ends.append(HEADER.unpack_from(self.data)[6] + len(self.sections) * SECTION.size if self.sections else 0)
        rest = self.data[max(ends) :]
        return rest if rest.strip(b"\0") else b""

    @cached_property
    def binds_lazily(self) -> bool:
        flags, more = self.tags.get(DT.FLAGS, 0), self.tags.get(DT.FLAGS_1, 0)
        return not (DT.BIND_NOW in self.tags or flags & _DF_BIND_NOW or more & _DF_1_NOW)

    @cached_property
    def exports(self) -> list[tuple[int, Symbol]]:
        """Exported code, by symbol index. Assemblers leave the type out, so the address decides."""
        return [
            (index, symbol)
            for index, symbol in enumerate(self.symbols)
            if symbol.defined and symbol.is_global and symbol.type in (FUNC, IFUNC, NOTYPE)
            if self.is_code(symbol.value)
        ]

    @cached_property
    def local_symbols(self) -> list[Symbol]:
        """The static symbol table, where the file is not stripped."""
        table = next((section for section in self.sections if section.type == SHT.SYMTAB), None)
        if table is None:
            return []
        names = self.section_bytes(self.sections[table.link])
        rows = self._rows(SYMBOL, table.offset, table.size // SYMBOL.size, "the symbol table")
        return [_symbol(names, row) for row in rows]

    @cached_property
    def notes(self) -> list[Note]:
        notes = []
        for segment in (s for s in self.segments if s.type == PT.NOTE):
            area, at = self.data[segment.offset : segment.offset + segment.file_size], 0
            alignment = 8 if segment.align == 8 else 4
            while at + 12 <= len(area):
                name_size, size, kind = struct.unpack_from("<III", area, at)
                start = align_up(at + 12 + name_size, alignment)
                notes.append(Note(area[at + 12 :][:name_size].rstrip(b"\0"), kind, area[start : start + size]))
                at = align_up(start + size, alignment)
        return notes

    def _rows(self, layout: struct.Struct, offset: int, count: int, what: str) -> list[tuple[Any, ...]]:
        if count and offset + count * layout.size > len(self.data):
            raise CorruptError(f"the file ends before the end of {what}")
        return list(layout.iter_unpack(self.data[offset : offset + count * layout.size]))

    def _check_segments(self) -> None:
        if not self.loads or self.loads[0].offset or self.loads[0].address % 4096:
            raise CorruptError("no segment maps the ELF header")
        end = 0
        for segment in self.segments:
            if segment.file_size and segment.offset + segment.file_size > len(self.data):
                raise CorruptError(f"the file ends inside the segment at {segment.address:#x}")
            if segment.align & (segment.align - 1) or segment.align > MAX_SPAN:
                raise CorruptError(f"the segment at {segment.address:#x} has an impossible alignment")
            if segment.type == PT.LOAD:
                skewed = (segment.address - segment.offset) % 4096
                if segment.address < end or segment.file_size > segment.size or skewed:
                    raise CorruptError(f"the segment at {segment.address:#x} cannot be mapped")
                end = segment.address + segment.size
        if end - self.loads[0].address > MAX_SPAN:
            raise UnsupportedError("it takes more than 1 GiB of address space, which is the limit")

    def _check_sections(self) -> None:
        for index, section in enumerate(self.sections):
            outside = section.type != SHT.NOBITS and section.offset + section.size > len(self.data)
            odd = section.align & (section.align - 1) or section.align > MAX_SPAN
            if outside or odd or section.link >= len(self.sections):
                raise CorruptError(f"section {index} lies outside the file or is malformed")
        if self.sections and self.names_index >= len(self.sections):
            raise CorruptError("the section names are missing")

    def _read_dynamic(self) -> list[tuple[int, int]]:
        segment = self.segment(PT.DYNAMIC)
        if segment is None and HEADER.unpack_from(self.data)[1] == _FIXED_PROGRAM:
            if not any(load.flags & EXECUTE and load.file_size for load in self.loads):
                raise UnsupportedError("it is a separate debug file; give the program itself")
            return []
        if segment is None:
            raise UnsupportedError("it has no dynamic section, so it is not a shared library; give the .so file")
        if not segment.file_size:
            raise UnsupportedError("it is a separate debug file; give the library itself")
        rows = self._rows(DYNAMIC, self.offset(segment.address), segment.file_size // 16, "the dynamic section")
        tags = [tag for tag, _ in rows]
        if 0 not in tags:
            raise CorruptError("the dynamic section has no end")
        return [(tag, value) for tag, value in rows[: tags.index(0)]]

    def _check_dynamic(self) -> None:
        tags = self.tags
        if self.segment(PT.DYNAMIC) is None:
            return
        if DT.TEXTREL in tags or tags.get(DT.FLAGS, 0) & _DF_TEXTREL:
            raise UnsupportedError("its code is relocated at load (TEXTREL); ask the vendor for a -fPIC build")
        if DT.REL in tags:
            raise CorruptError("REL relocations, which x86-64 does not use")
        if not {DT.STRTAB, DT.STRSZ, DT.SYMTAB} <= tags.keys() or not {DT.HASH, DT.GNU_HASH} & tags.keys():
            raise CorruptError("the dynamic section names no symbol table")

    def _read_relocations(self) -> dict[int, Relocation]:
        found = self._linked_pointers() if self.is_fixed else {}
        tags = (DT.RELA, DT.RELASZ), (DT.JMPREL, DT.PLTRELSZ)
        tables = [(self.tags.get(start, 0), self.tags.get(size, 0)) for start, size in tags]
        if not self.dynamic:  # the C library's start-up code fills the slots of its IFUNCs
            tables = [(s.address, s.size) for s in self.sections if s.type == SHT.RELA and s.address]
        for table, size in tables:
            count = size // RELA.size
            for index, (cell, kind, symbol, addend) in enumerate(RELA.iter_unpack(self.read(table, count * RELA.size))):
                if kind != R.NONE:
                    found[cell] = Relocation(kind, symbol, addend, table + index * RELA.size)
        cell = 0
        for (word,) in WORD.iter_unpack(self.read(self.tags.get(DT.RELR, 0), self.tags.get(DT.RELRSZ, 0) // 8 * 8)):
            if word & 1:
                cells, cell = [cell + 8 * bit for bit in range(63) if word >> bit + 1 & 1], cell + 63 * 8
            else:
                cells, cell = [word], word + 8
            found.update({at: Relocation(R.RELATIVE, 0, self.unpack("<q", at)[0], None) for at in cells})
        for cell in found:
            segment = self.load_at(cell)
            if segment is None or not segment.flags & WRITE:
                raise CorruptError(f"a relocation at {cell:#x} is not in writable memory")
        return found

    def _linked_pointers(self) -> dict[int, Relocation]:
        """At a fixed address the linker has filled the GOT and the constructors' lists. They count as relocated."""
        found = {}
        for name, section in zip(self.section_names, self.sections, strict=True):
            words = self.read(section.address, section.size // 8 * 8) if name in _POINTER_SECTIONS else b""
            for index, (word,) in enumerate(WORD.iter_unpack(words)):
                if self.load_at(word):
                    found[section.address + 8 * index] = Relocation(R.RELATIVE, 0, word, None)
        return found

    def _symbol_count(self) -> int:
        if DT.HASH in self.tags:
            return int(self.unpack("<II", self.tags[DT.HASH])[1])
        table = self.tags[DT.GNU_HASH]
        bucket_count, first, bloom_words, _ = self.unpack("<IIII", table)
        buckets = table + 16 + 8 * bloom_words
        last = max(self.unpack(f"<{bucket_count}I", buckets), default=0)
        if last < first:  # nothing is exported
            return max(int(first), 1 + max((r.symbol for r in self.relocations.values()), default=0))
        while not self.unpack("<I", buckets + 4 * (bucket_count + last - first))[0] & 1:
            last += 1
        return int(last) + 1

    def _read_symbols(self) -> list[Symbol]:
        count = self._symbol_count()
        rows = list(SYMBOL.iter_unpack(self.read(self.tags[DT.SYMTAB], count * SYMBOL.size)))
        if any(relocation.symbol >= count for relocation in self.relocations.values()):
            raise CorruptError("a relocation names a symbol that does not exist")
        versions = self.unpack(f"<{count}H", self.tags[DT.VERSYM]) if DT.VERSYM in self.tags else (0,) * count
        hidden, at = {}, self.tags.get(DT.VERDEF)
        while at:
            _, _, index, _, _, names, step = self.unpack("<HHHHIII", at)
            hidden[index | 0x8000] = _string(self.strings, self.unpack("<I", at + names)[0])
            at = at + step if step else None
        return [
            _symbol(self.strings, row, hidden.get(version, "")) for row, version in zip(rows, versions, strict=True)
        ]


def _string(table: bytes, offset: int) -> str:
    end = table.find(b"\0", offset)
    if end < 0:
        raise CorruptError("a name lies outside its string table")
    return decode_name(table[offset:end])


def _symbol(names: bytes, row: tuple[Any, ...], version: str = "") -> Symbol:
    name, info, _, section, value, size = row
    return Symbol(_string(names, name), value, size, info & 15, info >> 4 != 0, section, version)


def _check_kind(data: bytes) -> None:
    if data.startswith((b"!<arch>", b"!<thin>")):
        if data[8:21] == b"debian-binary":
            raise UnsupportedError("it is a Debian package, where a library or a program is needed")
        raise UnsupportedError(
            "it is a static archive, whose code is not linked yet; link your program or library, then harden that"
        )
    if not data.startswith(b"\x7fELF"):
        if b"\0" not in data[:4096] and any(word in data[:4096] for word in (b"GROUP", b"INPUT")):
            raise UnsupportedError("it is a linker script; give the library that it names")
        raise UnsupportedError("it is not an ELF file; give an x86-64 Linux shared library or program")
    if len(data) < HEADER.size:
        raise CorruptError("the file ends inside its header")
    kind, machine = struct.unpack_from(">HH" if data[5] == 2 else "<HH", data, 16)
    if machine != 62 or data[4:6] != b"\2\1":
        name = _MACHINES.get(machine, "x32" if machine == 62 else f"machine {machine}")
        raise UnsupportedError(f"it is built for another architecture ({name}); only x86-64 is supported")
    if kind == 1:
        raise UnsupportedError("it is an object file; link your program or library, then harden that")
    if kind not in (_FIXED_PROGRAM, _SHARED_OBJECT):
        raise UnsupportedError("it is neither a program nor a library; for a core file, see `zeroize-rewrite search`")
