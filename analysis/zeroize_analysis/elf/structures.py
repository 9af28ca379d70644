"""The records and constants of ELF, and the one spelling of its names."""

import re
import struct
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from zeroize_analysis.errors import CorruptError

ELF_MAGIC = b"\x7fELF"
IDENTITY_BYTES = 20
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
ET_REL, ET_EXEC, ET_DYN, ET_CORE = 1, 2, 3, 4
EM_X86_64 = 62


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


class Identity(NamedTuple):
    """The start of the header, which has one layout for all processors."""

    os_abi: int
    kind: int
    machine: int
    is_x86_64: bool

    @property
    def is_program_or_library(self) -> bool:
        return self.kind in (ET_EXEC, ET_DYN)


def identify(head: bytes) -> Identity | None:
    """Returns None unless these are the first bytes of an ELF file."""
    if not head.startswith(ELF_MAGIC) or len(head) < IDENTITY_BYTES:
        return None
    kind, machine = struct.unpack_from(">HH" if head[5] == 2 else "<HH", head, 16)
    return Identity(head[7], kind, machine, machine == EM_X86_64 and head[4:6] == b"\2\1")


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


def string_at(table: bytes, offset: int) -> bytes:
    end = table.find(b"\0", offset)
    if end < 0:
        raise CorruptError("a name lies outside its string table")
    return table[offset:end]


def read_symbol(names: bytes, row: tuple[Any, ...], version: str = "") -> Symbol:
    name, info, _, section, value, size = row
    return Symbol(decode_name(string_at(names, name)), value, size, info & 15, info >> 4 != 0, section, version)
