"""What the loader reads in a program or a library: what it needs, where it looks, what it defines and imports."""

import os
from dataclasses import dataclass
from pathlib import Path

import lief

from zeroize_rewrite._errors import InputError

from .search_path import ELF_MAGIC, is_loadable, read_head

_ELF = lief.ELF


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
    tls_bytes: int
    tls_alignment: int
    defines: frozenset[str]
    imports: frozenset[str]  # without the weak ones
    code: tuple[tuple[int, int], ...]  # ranges of the file

    @property
    def is_for_musl(self) -> bool:
        return "ld-musl" in (self.interpreter or "") or any(
            name == "libc.so" or name.startswith("libc.musl") for name in self.needed
        )


def read_linking(path: Path) -> LinkedFile:
    if not read_head(path).startswith(ELF_MAGIC):
        raise InputError(f"{path}: it is not an ELF file; give an x86-64 Linux program or library")
    if not is_loadable(path):
        raise InputError(f"{path}: it is built for another architecture; only x86-64 is supported")
    lief.logging.disable()
    wanted = _ELF.ParserConfig()
    wanted.parse_symtab_symbols = wanted.parse_relocations = wanted.parse_notes = wanted.parse_overlay = False
    with path.open("rb") as file:
        binary, size = _ELF.parse(file.read(), wanted), file.tell()
    if binary is None or binary.header.file_type not in (_ELF.Header.FILE_TYPE.EXEC, _ELF.Header.FILE_TYPE.DYN):
        raise InputError(f"{path}: it is neither a program nor a shared library")
    loads = [segment for segment in binary.segments if segment.type == _ELF.Segment.TYPE.LOAD]
    if not loads or any(load.physical_size and load.file_offset + load.physical_size > size for load in loads):
        raise InputError(f"{path}: it is truncated or inconsistent; get an intact copy of the file")
    return _describe(path, binary, loads)


def _describe(path: Path, binary: lief.ELF.Binary, loads: list[lief.ELF.Segment]) -> LinkedFile:
    entries, tag, flag = list(binary.dynamic_entries), _ELF.DynamicEntry.TAG, _ELF.DynamicEntryFlags.FLAG
    flags = {each for entry in entries if isinstance(entry, _ELF.DynamicEntryFlags) for each in entry.flags}
    soname = next((os.fsdecode(e.name) for e in entries if isinstance(e, _ELF.DynamicSharedObject)), None)
    interpreter = os.fsdecode(binary.interpreter) if binary.has_interpreter else None
    symbols = [symbol for symbol in binary.dynamic_symbols if symbol.binding != _ELF.Symbol.BINDING.LOCAL]
    tls = next((segment for segment in binary.segments if segment.type == _ELF.Segment.TYPE.TLS), None)
    is_fixed = binary.header.file_type == _ELF.Header.FILE_TYPE.EXEC
    return LinkedFile(
        path=path,
        # libc and libcap have an interpreter too, and a SONAME; older linkers do not set the PIE flag.
        is_program=is_fixed or flag.PIE in flags or (interpreter is not None and soname is None),
        interpreter=interpreter,
        soname=soname,
        needed=tuple(
            os.fsdecode(entry.name)
            for entry in entries
            if isinstance(entry, _ELF.DynamicEntryLibrary | _ELF.DynamicEntryFilter)
        ),
        rpath=next((os.fsdecode(e.rpath) for e in entries if isinstance(e, _ELF.DynamicEntryRpath)), None),
        runpath=next((os.fsdecode(e.runpath) for e in entries if isinstance(e, _ELF.DynamicEntryRunPath)), None),
        skips_default_folders=flag.NODEFLIB in flags,
        binds_lazily=binary.has(tag.JMPREL) and not (binary.has(tag.BIND_NOW) or flags & {flag.BIND_NOW, flag.NOW}),
        tls_bytes=tls.virtual_size if tls else 0,
        tls_alignment=tls.alignment if tls else 0,
        defines=frozenset(os.fsdecode(symbol.name) for symbol in symbols if symbol.shndx),
        imports=frozenset(
            os.fsdecode(symbol.name)
            for symbol in symbols
            if not symbol.shndx and symbol.name and symbol.binding != _ELF.Symbol.BINDING.WEAK
        ),
        code=tuple(
            (load.file_offset, load.file_offset + load.physical_size)
            for load in loads
            if load.has(_ELF.Segment.FLAGS.X)
        ),
    )
