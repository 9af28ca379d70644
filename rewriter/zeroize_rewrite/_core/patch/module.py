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
    RELA,
    SEGMENT,
    SYMBOL,
    WRITE,
    R,
    Segment,
    align_up,
    encode_name,
)
from zeroize_patches.x86_64 import cfi
from zeroize_patches.x86_64.abi import PAGE
from zeroize_patches.x86_64.assembler import Assembly
from zeroize_patches.x86_64.linkage import Module, gnu_hash

_IDENTITY, _IDENTITY_32 = b"\x7fELF\x02\x01\x01", b"\x7fELF\x01\x01\x01"
_SHARED_OBJECT, _X86_64, _I386, _GLOBAL, _WEAK, _DT_SYMENT = 3, 62, 3, 0x10, 0x20, 11
_VALUE_IN_SYMBOL = 8
_DF_1_INITFIRST = 0x20
_MOST_SEGMENTS = 6
_BLOOM_WORDS, _BLOOM_SHIFT = 32, 11  # every lookup in a process passes through a preloaded library's filter


def shared_library(module: Module | Assembly) -> bytes:
    """Writable tables, then code and its unwind rules, then variables. Plain assembly exports every routine."""
    if isinstance(module, Assembly):
        module = Module(module, [routine.name for routine in module.routines])
    assembly, imported = module.assembly, sorted(set(module.imports.values()))
    names = [*imported, *module.exports]
    strings, name_at = _string_table([*names, *module.needed])
    hashes = _hash_table(module.exports, 1 + len(imported))
    sizes = {
        "symbols": SYMBOL.size * (1 + len(names)),
        "hashes": len(hashes),
        "strings": len(strings),
        "relocations": RELA.size * len(module.imports),
    }
    cells = {**dict.fromkeys(module.imports, 8), **module.tables}
    at, dynamic_at = _lay_out(sizes, HEADER.size + _MOST_SEGMENTS * SEGMENT.size)
    tags: list[tuple[int, int]] = [(DT.NEEDED, name_at[name]) for name in module.needed]
    tags += [(DT.SYMTAB, at["symbols"]), (_DT_SYMENT, SYMBOL.size), (DT.GNU_HASH, at["hashes"])]
    tags += [(DT.STRTAB, at["strings"]), (DT.STRSZ, len(strings))]
    if module.imports:
        tags += [(DT.RELA, at["relocations"]), (DT.RELASZ, sizes["relocations"]), (DT.RELAENT, RELA.size)]
    dynamic_size = DYNAMIC.size * (len(tags) + 2)  # with room for DT_INIT and the end
    labels, tables_end = _lay_out(cells, dynamic_at + dynamic_size)
    code_at = align_up(tables_end, PAGE)
    if module.constructor:
        tags.append((DT.INIT, code_at + assembly.labels[module.constructor]))

    frames_at = align_up(code_at + len(assembly.code), 8)
    rules = assembly.descriptions(code_at)
    frames, index = cfi.eh_frame(rules, frames_at, 0)
    index_at = frames_at + len(frames)
    frame_index = cfi.eh_frame_header(index, index_at, frames_at)
    end = index_at + len(frame_index)
    variables_at = align_up(end, PAGE)
    variables, variables_end = _lay_out(module.variables, variables_at)

    symbols = bytes(SYMBOL.size) + b"".join(SYMBOL.pack(name_at[name], _WEAK, 0, 0, 0, 0) for name in imported)
    for name in module.exports:
        labels[f"symbol.{name}"] = at["symbols"] + len(symbols) + _VALUE_IN_SYMBOL
        symbols += SYMBOL.pack(name_at[name], _GLOBAL | FUNC, 0, 1, code_at + assembly.labels[name], 0)
    # Not GLOB_DAT, which gives an executable's PLT stub where that has taken the function's address.
    relocations = b"".join(
        RELA.pack(labels[label], R.JUMP_SLOT, 1 + imported.index(name), 0) for label, name in module.imports.items()
    )
    segments = [
        (PT.LOAD, READ | WRITE, 0, 0, code_at, code_at, PAGE),
        (PT.LOAD, READ | EXECUTE, code_at, code_at, end - code_at, end - code_at, PAGE),
        (PT.DYNAMIC, READ | WRITE, dynamic_at, dynamic_at, dynamic_size, dynamic_size, 8),
        (PT.EH_FRAME, READ, index_at, index_at, len(frame_index), len(frame_index), 4),
        (PT.STACK, READ | WRITE, 0, 0, 0, 0, 16),
    ]
    if variables:
        segments.insert(2, (PT.LOAD, READ | WRITE, 0, variables_at, 0, variables_end - variables_at, PAGE))
    headers = HEADER.pack(
        _IDENTITY, _SHARED_OBJECT, _X86_64, 1, 0, HEADER.size, 0, 0, HEADER.size, SEGMENT.size, len(segments), 0, 0, 0
    )
    for kind, flags, offset, address, file_size, size, align in segments:
        headers += SEGMENT.pack(kind, flags, offset, address, address, file_size, size, align)
    return _place(
        {
            0: headers,
            at["symbols"]: symbols,
            at["hashes"]: hashes,
            at["strings"]: strings,
            at["relocations"]: relocations,
            dynamic_at: b"".join(DYNAMIC.pack(*tag) for tag in tags),
            code_at: assembly.link(code_at, {**labels, **variables, "base": 0, "code": code_at}),
            frames_at: frames + frame_index,
        }
    )


def with_data_segment(program: bytes, data: bytes) -> bytes:
    """Maps `data` on the first page past the end of a program or module from the run-time.

    Its header takes the place of PT_PHDR, which a loader needs only in a dynamic program. The section headers go, as
    they would let `strip` drop the data.
    """
    *start, table_at, _, flags, header_size, entry_size, count, _, _, _ = HEADER.unpack_from(program)
    table_end = table_at + count * entry_size
    segments = [Segment(*fields) for fields in SEGMENT.iter_unpack(program[table_at:table_end])]
    loads = [each for each in segments if each.type == PT.LOAD]
    others = [each for each in segments if each.type not in (PT.LOAD, PT.PHDR)]
    assert len(loads) + len(others) < count, "the program has no PT_PHDR"
    offset, address = align_up(len(program), PAGE), align_up(loads[-1].address + loads[-1].size, PAGE)
    added = Segment(PT.LOAD, READ, offset, address, address, len(data), len(data), PAGE)
    return _place(
        {
            0: HEADER.pack(*start, table_at, 0, flags, header_size, entry_size, count, 0, 0, 0),
            table_at: b"".join(SEGMENT.pack(*each) for each in (*loads, added, *others)),
            table_end: program[table_end:],
            offset: data,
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


def _hash_table(exports: Sequence[str], first: int) -> bytes:
    """One bucket behind the filter."""
    hashes, bloom = [gnu_hash(name) for name in exports], [0] * _BLOOM_WORDS
    for value in hashes:
        bloom[value // 64 % _BLOOM_WORDS] |= 1 << value % 64 | 1 << (value >> _BLOOM_SHIFT) % 64
    chain = [value & ~1 for value in hashes]
    chain[-1] |= 1
    return struct.pack(
        f"<4I{_BLOOM_WORDS}Q{1 + len(chain)}I", 1, first, _BLOOM_WORDS, _BLOOM_SHIFT, *bloom, first, *chain
    )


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
