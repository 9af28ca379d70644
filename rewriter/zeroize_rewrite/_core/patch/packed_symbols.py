"""Names for a stripped file, in a `.gnu_debugdata` section: an ELF file of its own, with only symbols, packed by xz."""

import lzma
from collections.abc import Sequence

from zeroize_analysis.elf.structures import HEADER, SECTION, SHT, SYMBOL, Section, align_up, encode_name

SECTION_NAME = ".gnu_debugdata"


def pack_symbols(header: bytes, sections: Sequence[tuple[str, Section]], symbols: bytes, strings: bytes) -> bytes:
    """`header` and `sections` are the file's own, up to its last loaded section. The symbols are all local."""
    rows = [row._replace(type=SHT.NOBITS, offset=0, link=0, info=0) for _, row in sections[1:]]
    names = [*(name for name, _ in sections[1:]), ".symtab", ".strtab", ".shstrtab"]
    name_table = b"\0" + b"".join(encode_name(name) + b"\0" for name in names)
    strings_at = HEADER.size + len(symbols)
    rows += [
        Section(
            0, SHT.SYMTAB, 0, 0, HEADER.size, len(symbols), len(rows) + 2, len(symbols) // SYMBOL.size, 8, SYMBOL.size
        ),
        Section(0, SHT.STRTAB, 0, 0, strings_at, len(strings), 0, 0, 1, 0),
        Section(0, SHT.STRTAB, 0, 0, strings_at + len(strings), len(name_table), 0, 0, 1, 0),
    ]
    table, name_at = bytearray(SECTION.size), 1
    for name, row in zip(names, rows, strict=True):
        table += SECTION.pack(*row._replace(name_offset=name_at))
        name_at += len(encode_name(name)) + 1
    body = symbols + strings + name_table
    body = body.ljust(align_up(len(body), 8), b"\0")
    identity = HEADER.unpack_from(header)[:5]
    tables = 0, HEADER.size + len(body), 0, HEADER.size, 0, 0, SECTION.size, len(rows) + 1, len(rows)
    return lzma.compress(HEADER.pack(*identity, *tables) + body + table)
