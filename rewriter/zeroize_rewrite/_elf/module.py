"""Makes a shared library of a little machine code, so that no compiler is needed."""

import struct

from zeroize_analysis.elf.image import DT, DYNAMIC, EXECUTE, FUNC, HEADER, PT, READ, SEGMENT, SYMBOL, WRITE, align_up
from zeroize_patches.x86_64.abi import PAGE
from zeroize_patches.x86_64.assembler import Assembly

_IDENTITY = b"\x7fELF\x02\x01\x01"
_SHARED_OBJECT, _X86_64, _GLOBAL, _DT_SYMENT = 3, 62, 0x10, 11


def shared_library(assembly: Assembly) -> bytes:
    """A page of tables, then the code. It exports every routine, and can have no data and no imports."""
    exports = [routine.name for routine in assembly.routines]
    strings, symbols = b"\0", bytes(SYMBOL.size)
    for name in exports:
        symbols += SYMBOL.pack(len(strings), _GLOBAL | FUNC, 0, 1, PAGE + assembly.labels[name], 0)
        strings += name.encode() + b"\0"
    count = len(exports)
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
