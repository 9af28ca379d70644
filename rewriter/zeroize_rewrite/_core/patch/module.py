"""Makes a shared library of a little machine code, or adds data to a program, so that no compiler is needed."""

import struct
from collections.abc import Mapping, Sequence

from zeroize_analysis.elf.file import ElfFile
from zeroize_analysis.elf.structures import (
    DT,
    DYNAMIC,
    EXECUTE,
    FUNC,
    HEADER,
    PT,
    READ,
    SECTION,
    SEGMENT,
    SHT,
    SYMBOL,
    WRITE,
    Segment,
    align_up,
    encode_name,
)
from zeroize_patches.x86_64 import cfi
from zeroize_patches.x86_64.abi import PAGE
from zeroize_patches.x86_64.assembler import Assembly

from .sections import ALLOCATED

_IDENTITY, _IDENTITY_32 = b"\x7fELF\x02\x01\x01", b"\x7fELF\x01\x01\x01"
_SHARED_OBJECT, _X86_64, _I386, _GLOBAL, _DT_SYMENT = 3, 62, 3, 0x10, 11
_DF_1_INITFIRST = 0x20
_SEGMENTS = 5


def shared_library(assembly: Assembly) -> bytes:
    """Tables, then code and its unwind rules. Every routine is exported, and nothing is imported."""
    names = [routine.name for routine in assembly.routines]
    strings, name_at = _string_table(names)
    hashes = struct.pack(f"<{len(names) + 4}I", 1, len(names) + 1, len(names), 0, *range(len(names)))  # one chain
    sizes = {"symbols": SYMBOL.size * (1 + len(names)), "hashes": len(hashes), "strings": len(strings)}
    at, dynamic_at = _lay_out(sizes, HEADER.size + _SEGMENTS * SEGMENT.size)
    tags: list[tuple[int, int]] = [(DT.SYMTAB, at["symbols"]), (_DT_SYMENT, SYMBOL.size), (DT.HASH, at["hashes"])]
    tags += [(DT.STRTAB, at["strings"]), (DT.STRSZ, len(strings))]
    dynamic_size = DYNAMIC.size * (len(tags) + 1)  # with the end
    code_at = align_up(dynamic_at + dynamic_size, PAGE)
    frames_at = align_up(code_at + len(assembly.code), 8)
    frames, index = cfi.eh_frame(assembly.descriptions(code_at), frames_at, 0)
    index_at = frames_at + len(frames)
    frame_index = cfi.eh_frame_header(index, index_at, frames_at)
    symbols = (SYMBOL.pack(name_at[name], _GLOBAL | FUNC, 0, 1, code_at + assembly.labels[name], 0) for name in names)
    segments = [
        (PT.LOAD, READ | WRITE, 0, code_at, PAGE),
        (PT.LOAD, READ | EXECUTE, code_at, index_at + len(frame_index) - code_at, PAGE),
        (PT.DYNAMIC, READ | WRITE, dynamic_at, dynamic_size, 8),
        (PT.EH_FRAME, READ, index_at, len(frame_index), 4),
        (PT.STACK, READ | WRITE, 0, 0, 16),
    ]
    headers = HEADER.pack(
        _IDENTITY, _SHARED_OBJECT, _X86_64, 1, 0, HEADER.size, 0, 0, HEADER.size, SEGMENT.size, len(segments), 0, 0, 0
    )
    for kind, flags, start, size, align in segments:
        headers += SEGMENT.pack(kind, flags, start, start, start, size, size, align)
    return _place(
        {
            0: headers,
            at["symbols"]: bytes(SYMBOL.size) + b"".join(symbols),
            at["hashes"]: hashes,
            at["strings"]: strings,
            dynamic_at: b"".join(DYNAMIC.pack(*tag) for tag in tags),
            code_at: assembly.link(code_at, {}),
            frames_at: frames + frame_index,
        }
    )


def with_data_segment(program: bytes, data: bytes) -> bytes:
    """Maps `data` on the first page past the end of a program or module from the run-time.

    Its header takes the place of PT_PHDR, which a loader needs only in a dynamic program. It also gets a section, or
    `strip` would drop it. gdb needs the other sections to unwind.
    """
    *start, table_at, sections_at, flags, header_size, entry_size, count, _, sections, names = HEADER.unpack_from(
        program
    )
    table_end = table_at + count * entry_size
    segments = [Segment(*fields) for fields in SEGMENT.iter_unpack(program[table_at:table_end])]
    loads = [each for each in segments if each.type == PT.LOAD]
    others = [each for each in segments if each.type not in (PT.LOAD, PT.PHDR)]
    assert len(loads) + len(others) < count, "the program has no PT_PHDR"
    offset, address = align_up(len(program), PAGE), align_up(loads[-1].address + loads[-1].size, PAGE)
    added = Segment(PT.LOAD, READ, offset, address, address, len(data), len(data), PAGE)
    section = SECTION.pack(0, SHT.PROGBITS, ALLOCATED, address, offset, len(data), 0, 0, 1, 0)
    end, sizes = align_up(offset + len(data), 8), (header_size, entry_size, count, SECTION.size, sections + 1)
    return _place(
        {
            0: HEADER.pack(*start, table_at, end, flags, *sizes, names),
            table_at: b"".join(SEGMENT.pack(*each) for each in (*loads, added, *others)),
            table_end: program[table_end:],
            offset: data,
            end: program[sections_at : sections_at + sections * SECTION.size] + section,
        }
    )


def initialised_first(module: bytes) -> bytes:
    """Sets the flag of `-z initfirst`, an option that zig does not pass on to its linker."""
    dynamic, changed = ElfFile(module).segment(PT.DYNAMIC), bytearray(module)
    assert dynamic is not None
    for at in range(dynamic.offset, dynamic.offset + dynamic.size, DYNAMIC.size):
        tag, flags = DYNAMIC.unpack_from(module, at)
        if tag == DT.FLAGS_1:
            DYNAMIC.pack_into(changed, at, tag, flags | _DF_1_INITFIRST)
    return bytes(changed)


def idle_library_32() -> bytes:
    """For a 32-bit child, whose loader would complain of a 64-bit file. As an audit module it declines to audit."""
    code, strings = bytes.fromhex("31c0c3"), b"\0la_version\0"  # xor eax, eax; ret
    symbols_at, hashes_at, strings_at, dynamic_at = 0x100, 0x120, 0x140, 0x160
    tags = DT.SYMTAB, symbols_at, DT.HASH, hashes_at, DT.STRTAB, strings_at, DT.STRSZ, len(strings), 0, 0
    segments = [
        (PT.LOAD, READ | WRITE, 0, PAGE, PAGE),
        (PT.LOAD, READ | EXECUTE, PAGE, len(code), PAGE),
        (PT.DYNAMIC, READ | WRITE, dynamic_at, 4 * len(tags), 4),
        (PT.STACK, READ | WRITE, 0, 0, 16),
    ]
    header, segment = struct.Struct("<16sHHIIIIIHHHHHH"), struct.Struct("<8I")
    headers = header.pack(
        _IDENTITY_32, _SHARED_OBJECT, _I386, 1, 0, header.size, 0, 0, header.size, segment.size, len(segments), 0, 0, 0
    )
    headers += b"".join(segment.pack(kind, at, at, at, size, size, flags, to) for kind, flags, at, size, to in segments)
    return _place(
        {
            0: headers,
            symbols_at: bytes(16) + struct.pack("<IIIBBH", 1, PAGE, 0, _GLOBAL | FUNC, 0, 1),
            hashes_at: struct.pack("<5I", 1, 2, 1, 0, 0),  # one bucket, which holds symbol 1 of 2
            strings_at: strings,
            dynamic_at: struct.pack(f"<{len(tags)}I", *tags),
            PAGE: code,
        }
    )


def _string_table(names: Sequence[str]) -> tuple[bytes, dict[str, int]]:
    table, offsets = b"\0", {}
    for name in dict.fromkeys(names):
        offsets[name] = len(table)
        table += encode_name(name) + b"\0"
    return table, offsets


def _lay_out(sizes: Mapping[str, int], start: int) -> tuple[dict[str, int], int]:
    addresses = {}
    for name, size in sizes.items():
        addresses[name], start = start, align_up(start + size, 8)
    return addresses, start


def _place(parts: Mapping[int, bytes]) -> bytes:
    content = b""
    for at in sorted(parts):
        content = content.ljust(at, b"\0") + parts[at]
    return content
