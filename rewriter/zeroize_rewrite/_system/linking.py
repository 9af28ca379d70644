"""What the loader reads in a program or a library: what it needs, where it looks, what it defines and imports."""

import io
import os
from dataclasses import dataclass
from pathlib import Path

from zeroize_analysis.elf.dynamic import DynamicTables, identify
from zeroize_analysis.elf.image import DT, EXECUTE, PT
from zeroize_analysis.errors import BinaryError

from zeroize_rewrite._errors import InputError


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
    note_owners: frozenset[str]

    @property
    def is_for_musl(self) -> bool:
        return "ld-musl" in (self.interpreter or "") or any(
            name == "libc.so" or name.startswith("libc.musl") for name in self.needed
        )


def read_linking(path: Path, content: bytes | None = None) -> LinkedFile:
    """`content` is for a caller that has read the file already."""
    if content is None:
        read_head(path)  # says why a file cannot be opened
    with path.open("rb") if content is None else io.BytesIO(content) as file:
        try:
            return _describe(path, DynamicTables(file))
        except BinaryError as error:
            raise InputError(f"{path}: {error}") from None


def _describe(path: Path, tables: DynamicTables) -> LinkedFile:
    tls, (defines, imports) = tables.segment(PT.TLS), tables.symbol_names()
    return LinkedFile(
        path=path,
        is_program=tables.is_program,
        interpreter=tables.interpreter,
        soname=tables.tag_string(DT.SONAME),
        needed=tables.needed,
        rpath=tables.tag_string(DT.RPATH),
        runpath=tables.tag_string(DT.RUNPATH),
        skips_default_folders=tables.skips_default_folders,
        binds_lazily=tables.binds_lazily,
        tls_bytes=tls.size if tls else 0,
        tls_alignment=tls.align if tls else 0,
        defines=defines,
        imports=imports,
        code=tuple((load.offset, load.offset + load.file_size) for load in tables.loads if load.flags & EXECUTE),
        note_owners=frozenset(tables.note_owners()),
    )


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
