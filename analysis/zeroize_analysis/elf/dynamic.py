"""The parts of an ELF file that the loader reads to link it. Only those are read, so a large file costs little.

`Image` refuses a file that cannot be rewritten. This reader takes any file that could be loaded.
"""

import os
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from zeroize_analysis.errors import CorruptError, UnsupportedError

from .image import DT, DYNAMIC, HEADER, PT, RELA, SEGMENT, SYMBOL, Segment, align_up

ELF_MAGIC = b"\x7fELF"
IDENTITY_BYTES = 20
_EM_X86_64, _ET_EXEC, _ET_DYN = 62, 2, 3
_DT_FILTER = 0x7FFFFFFF
_DF_BIND_NOW, _DF_1_NOW, _DF_1_NODEFLIB, _DF_1_PIE = 8, 1, 0x800, 0x8000000
_STB_LOCAL, _STB_WEAK = 0, 2
_U32, _NOTE = struct.Struct("<I"), struct.Struct("<III")


class Identity(NamedTuple):
    """The start of the header, which has one layout for all processors."""

    os_abi: int
    machine: int
    is_x86_64: bool
    is_program_or_library: bool  # and not an object file, a kernel module or a core file


def identify(head: bytes) -> Identity | None:
    """Returns None unless these are the first bytes of an ELF file."""
    if not head.startswith(ELF_MAGIC) or len(head) < IDENTITY_BYTES:
        return None
    kind, machine = struct.unpack_from(">HH" if head[5] == 2 else "<HH", head, 16)
    return Identity(head[7], machine, machine == _EM_X86_64 and head[4:6] == b"\2\1", kind in (_ET_EXEC, _ET_DYN))


class DynamicTables:
    """Names are decoded as the file system's are, since the loader opens files by them."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, file.seek(0, os.SEEK_END)
        identity = identify(self._read(0, min(self._size, IDENTITY_BYTES)))
        if identity is None:
            raise UnsupportedError("it is not an ELF file; give an x86-64 Linux program or library")
        if not identity.is_x86_64:
            raise UnsupportedError("it is built for another architecture; only x86-64 is supported")
        if not identity.is_program_or_library:
            raise UnsupportedError("it is neither a program nor a shared library")
        _, kind, _, _, _, table, _, _, _, _, count, *_ = HEADER.unpack(self._read(0, HEADER.size))
        self.segments = [Segment(*row) for row in SEGMENT.iter_unpack(self._read(table, count * SEGMENT.size))]
        self.loads = [segment for segment in self.segments if segment.type == PT.LOAD]
        if not self.loads or any(load.file_size and load.offset + load.file_size > self._size for load in self.loads):
            raise CorruptError("its segments are not all in the file")
        self._entries = list(self._read_entries())
        self._tags = tags = dict(self._entries)
        self._strings = self._read_at(tags.get(DT.STRTAB, 0), tags.get(DT.STRSZ, 0))
        self.interpreter = os.fsdecode(self._content(PT.INTERP).partition(b"\0")[0]) or None
        self.needed = tuple(self._string(value) for tag, value in self._entries if tag in (DT.NEEDED, _DT_FILTER))
        flags, flags_1 = tags.get(DT.FLAGS, 0), tags.get(DT.FLAGS_1, 0)
        # libc and libcap have an interpreter too, and a SONAME; older linkers do not set the PIE flag.
        is_started = self.interpreter is not None and DT.SONAME not in tags
        self.is_program = kind == _ET_EXEC or is_started or bool(flags_1 & _DF_1_PIE)
        self.skips_default_folders = bool(flags_1 & _DF_1_NODEFLIB)
        binds_now = DT.BIND_NOW in tags or flags & _DF_BIND_NOW or flags_1 & _DF_1_NOW
        self.binds_lazily = DT.JMPREL in tags and not binds_now

    def segment(self, kind: int) -> Segment | None:
        return next((segment for segment in self.segments if segment.type == kind), None)

    def tag_string(self, tag: int) -> str | None:
        return self._string(self._tags[tag]) if tag in self._tags else None

    def symbol_names(self) -> tuple[frozenset[str], frozenset[str]]:
        """Returns the names that the file defines, and those that it imports and cannot do without."""
        defined, imported = set(), set()
        for name, info, _, section, _, _ in self._rows(SYMBOL, self._tags.get(DT.SYMTAB, 0), self._symbol_count()):
            if name and section and info >> 4 != _STB_LOCAL:
                defined.add(self._string(name))
            elif name and info >> 4 not in (_STB_LOCAL, _STB_WEAK):
                imported.add(self._string(name))
        return frozenset(defined), frozenset(imported)

    def note_owners(self) -> Iterator[str]:
        for segment in (each for each in self.segments if each.type == PT.NOTE):
            area, at, alignment = self._read(segment.offset, segment.file_size), 0, 8 if segment.align == 8 else 4
            while at + _NOTE.size <= len(area):
                name_size, size, _ = _NOTE.unpack_from(area, at)
                at += _NOTE.size
                yield os.fsdecode(area[at : at + name_size].rstrip(b"\0"))
                at = align_up(align_up(at + name_size, alignment) + size, alignment)

    def _read_entries(self) -> Iterator[tuple[int, int]]:
        segment = self.segment(PT.DYNAMIC)
        for tag, value in self._rows(DYNAMIC, segment.address, segment.file_size // DYNAMIC.size) if segment else ():
            if not tag:
                return
            yield tag, value

    def _symbol_count(self) -> int:
        """The dynamic section does not give the count, so it is worked out from a hash table."""
        if DT.HASH in self._tags:
            return self._words(self._tags[DT.HASH], 2)[1]
        if DT.GNU_HASH not in self._tags:
            return 0
        bucket_count, first, bloom_words, _ = self._words(self._tags[DT.GNU_HASH], 4)
        buckets = self._tags[DT.GNU_HASH] + 16 + 8 * bloom_words
        last = max(self._words(buckets, bucket_count), default=0)
        if last < first:  # nothing is exported, so only the relocations tell how many imports there are
            tables = (DT.RELA, DT.RELASZ), (DT.JMPREL, DT.PLTRELSZ)
            rows = (self._rows(RELA, self._tags.get(at, 0), self._tags.get(n, 0) // RELA.size) for at, n in tables)
            return max([first, *(symbol + 1 for table in rows for _, _, symbol, _ in table)])
        while not self._words(buckets + 4 * (bucket_count + last - first), 1)[0] & 1:
            last += 1
        return last + 1

    def _string(self, offset: int) -> str:
        end = self._strings.find(b"\0", offset) if offset < len(self._strings) else -1
        if end < 0:
            raise CorruptError("a name lies outside its string table")
        return os.fsdecode(self._strings[offset:end])

    def _content(self, kind: int) -> bytes:
        segment = self.segment(kind)
        return self._read(segment.offset, segment.file_size) if segment else b""

    def _words(self, address: int, count: int) -> list[int]:
        return [word for (word,) in self._rows(_U32, address, count)]

    def _rows(self, layout: struct.Struct, address: int, count: int) -> Iterator[tuple[Any, ...]]:
        return layout.iter_unpack(self._read_at(address, count * layout.size))

    def _read_at(self, address: int, size: int) -> bytes:
        if not size:
            return b""
        for load in self.loads:
            if 0 <= address - load.address < load.file_size:
                return self._read(load.offset + address - load.address, size)
        raise CorruptError(f"{size} bytes at {address:#x} are not in the file")

    def _read(self, offset: int, size: int) -> bytes:
        if not size:
            return b""
        if offset + size <= self._size:
            self._file.seek(offset)
            if len(content := self._file.read(size)) == size:
                return content
        raise CorruptError("the file ends inside one of its tables")
