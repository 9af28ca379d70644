"""What the loader reads in a program or a library: what it needs, where it looks, what it defines and imports."""

import os
from dataclasses import dataclass
from pathlib import Path

from zeroize_analysis.elf.file import ElfFile, FileBytes
from zeroize_analysis.elf.structures import DT, EXECUTE, PT, SYMBOL, decode_name, identify, string_at
from zeroize_analysis.errors import BinaryError, CorruptError, UnsupportedError

from zeroize_rewrite._errors import InputError

_DT_FILTER, _DF_1_NODEFLIB = 0x7FFFFFFF, 0x800
_STB_LOCAL, _STB_WEAK = 0, 2


@dataclass(frozen=True, eq=False)
class LinkedFile:
    path: Path  # as the loader would open it
    is_program: bool
    interpreter: str | None
    soname: str | None
    needed: tuple[str, ...]
    rpath: str | None
    runpath: str | None
    skips_default_folders: bool
    binds_lazily: bool
    has_unwind_index: bool
    tls_bytes: int
    tls_alignment: int
    defines: frozenset[str]
    imports: frozenset[str]  # without the weak ones
    code: tuple[tuple[int, int], ...]  # ranges of the file
    note_owners: frozenset[str]

    @property
    def is_for_musl(self) -> bool:
        return "ld-musl" in (self.interpreter or "") or any(
            name == "libc.so" or name.startswith("libc.musl") for name in self.needed
        )


def read_linking(path: Path, content: bytes | None = None) -> LinkedFile:
    """`content` is for a caller that has read the file already."""
    identity = identify(read_head(path) if content is None else content)
    try:
        if identity is None:
            raise UnsupportedError("it is not an ELF file; give an x86-64 Linux program or library")
        if not identity.is_x86_64:
            raise UnsupportedError("it is built for another architecture; only x86-64 is supported")
        if not identity.is_program_or_library:
            raise UnsupportedError("it is neither a program nor a shared library")
        if content is not None:
            return _describe(path, ElfFile(content))
        with path.open("rb") as file:
            return _describe(path, ElfFile(FileBytes(file.fileno())))
    except BinaryError as error:
        raise InputError(f"{path}: {error}") from None


def _describe(path: Path, elf: ElfFile) -> LinkedFile:
    if not elf.loads or any(load.file_size and load.offset + load.file_size > len(elf.data) for load in elf.loads):
        raise CorruptError("its segments are not all in the file")
    interpreter, tls, (defines, imports) = elf.segment(PT.INTERP), elf.segment(PT.TLS), _symbol_names(elf)
    return LinkedFile(
        path=path,
        is_program=elf.is_program,
        interpreter=os.fsdecode(elf.segment_bytes(interpreter).partition(b"\0")[0]) or None if interpreter else None,
        soname=elf.soname,
        needed=tuple(elf.tag_strings(DT.NEEDED, _DT_FILTER)),
        rpath=next(reversed(elf.tag_strings(DT.RPATH)), None),
        runpath=next(reversed(elf.tag_strings(DT.RUNPATH)), None),
        skips_default_folders=bool(elf.tags.get(DT.FLAGS_1, 0) & _DF_1_NODEFLIB),
        binds_lazily=DT.JMPREL in elf.tags and elf.binds_lazily,
        has_unwind_index=elf.segment(PT.EH_FRAME) is not None,
        tls_bytes=tls.size if tls else 0,
        tls_alignment=tls.align if tls else 0,
        defines=defines,
        imports=imports,
        code=tuple((load.offset, load.offset + load.file_size) for load in elf.loads if load.flags & EXECUTE),
        note_owners=frozenset(decode_name(note.owner) for note in elf.notes),
    )


def _symbol_names(elf: ElfFile) -> tuple[frozenset[str], frozenset[str]]:
    """Returns the names that the file defines, and those that it imports and cannot do without."""
    defined, imported = set(), set()
    table = elf.read(elf.tags.get(DT.SYMTAB, 0), elf.symbol_count() * SYMBOL.size)
    for name, info, _, section, _, _ in SYMBOL.iter_unpack(table):
        if name and section and info >> 4 != _STB_LOCAL:
            defined.add(decode_name(string_at(elf.strings, name)))
        elif name and info >> 4 not in (_STB_LOCAL, _STB_WEAK):
            imported.add(decode_name(string_at(elf.strings, name)))
    return frozenset(defined), frozenset(imported)


def is_loadable(path: Path) -> bool:
    """Whether a search ends here. The loader skips a file that cannot be opened or is built for another processor."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    identity = identify(read_head(path))
    return identity is None or identity.is_x86_64


def read_head(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: it is not a regular file; give a program or a library")
        with path.open("rb") as file:
            return file.read(256)  # as much as the kernel reads of a #! line
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}") from None
