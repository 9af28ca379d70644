"""Makes a program load the instrumented copy, however it names the library."""

import os
import struct
from pathlib import Path

from zeroize_analysis.elf import DT, DYNAMIC, EXECUTE, FUNC, HEADER, PT, READ, SEGMENT, SYMBOL, WRITE, align_up
from zeroize_patches.abi import PAGE
from zeroize_patches.assembler import Assembly
from zeroize_patches.audit import loader

from zeroize_rewrite._files import output_path

_IDENTITY = b"\x7fELF\x02\x01\x01"
_SHARED_OBJECT, _X86_64, _GLOBAL, _DT_SYMENT = 3, 62, 0x10, 11


def substitute(library: Path, soname: str | None, content: bytes, folder: Path) -> dict[str, str]:
    """Puts the copy in `folder`, and gives the environment in which it is loaded."""
    status, name = library.stat(), output_path(None, library, soname, is_folder=True).name
    copy = _among_neighbours(library.parent.resolve() / library.name, folder / "root")
    copy.write_bytes(content)
    module = folder / "loader.so"
    module.write_bytes(_module(loader.assemble(os.fsencode(name), status.st_dev, status.st_ino, bytes(copy))))
    # musl has no LD_AUDIT, but looks in LD_LIBRARY_PATH before anywhere else.
    by_name = folder / "by-name"
    by_name.mkdir()
    (by_name / name).symlink_to(copy)
    first = {"LD_AUDIT": str(module), "LD_LIBRARY_PATH": str(by_name)}
    return dict(os.environ) | {key: ":".join(filter(None, (first[key], os.environ.get(key)))) for key in first}


def _among_neighbours(path: Path, root: Path) -> Path:
    """A free place for `path` under `root`, with links to all else, so that $ORIGIN/../lib leads where it did."""
    for step in reversed([path, *path.parents][:-1]):
        mirror = root / step.parent.relative_to(path.anchor)
        mirror.mkdir()
        for neighbour in os.listdir(step.parent) if os.access(step.parent, os.R_OK) else ():
            if neighbour != step.name:
                (mirror / neighbour).symlink_to(step.parent / neighbour)
    return root / path.relative_to(path.anchor)


def _module(assembly: Assembly) -> bytes:
    """The least shared library that exports the assembly's functions: a page of tables, then the code."""
    strings, symbols = b"\0", bytes(SYMBOL.size)
    for name in loader.EXPORTS:
        symbols += SYMBOL.pack(len(strings), _GLOBAL | FUNC, 0, 1, PAGE + assembly.labels[name], 0)
        strings += name.encode() + b"\0"
    count = len(loader.EXPORTS)
    hashes = struct.pack(f"<{count + 4}I", 1, count + 1, count, 0, *range(count))  # one bucket, chained downwards
    symbols_at = HEADER.size + 4 * SEGMENT.size
    hashes_at = symbols_at + len(symbols)
    strings_at = hashes_at + len(hashes)
    dynamic_at = align_up(strings_at + len(strings), DYNAMIC.size)
    tags = [(DT.SYMTAB, symbols_at), (DT.HASH, hashes_at), (DT.STRTAB, strings_at), (DT.STRSZ, len(strings))]
    dynamic = b"".join(DYNAMIC.pack(*tag) for tag in [*tags, (_DT_SYMENT, SYMBOL.size), (0, 0)])
    code = assembly.link(PAGE, {})
    segments = [
        (PT.LOAD, READ | WRITE, 0, PAGE, PAGE),
        (PT.LOAD, READ | EXECUTE, PAGE, len(code), PAGE),
        (PT.DYNAMIC, READ | WRITE, dynamic_at, len(dynamic), 8),
        (PT.STACK, READ | WRITE, 0, 0, 16),
    ]
    head = HEADER.pack(
        _IDENTITY, _SHARED_OBJECT, _X86_64, 1, 0, HEADER.size, 0, 0, HEADER.size, SEGMENT.size, len(segments), 0, 0, 0
    )
    head += b"".join(
        SEGMENT.pack(kind, flags, at, at, at, size, size, align) for kind, flags, at, size, align in segments
    )
    return ((head + symbols + hashes + strings).ljust(dynamic_at, b"\0") + dynamic).ljust(PAGE, b"\0") + code
