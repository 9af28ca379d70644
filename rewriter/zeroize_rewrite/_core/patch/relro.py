"""Makes room for function slots in the part of a library that the loader makes read-only once it has filled them.

A loader honours one RELRO range, so the stock one must grow. Nothing may move in memory, which leaves the unused
addresses just below it, or else the spare rows at the end of the dynamic section.
"""

import struct
from typing import NamedTuple

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import DYNAMIC, PT, SECTION, SEGMENT, SHT, Segment, align_up
from zeroize_patches.x86_64.abi import PAGE

SECTION_TABLE_AT = 40
# A segment's place in the file can change only by a multiple of its alignment.
_MOST_INSERTED = 1 << 16


class RelroRoom(NamedTuple):
    image: Image
    address: int
    is_new: bool  # no section of the stock file holds it


def make_relro_room(image: Image, size: int) -> RelroRoom | None:
    relro = image.segment(PT.RELRO)
    if relro is None:
        return None
    if grown := _grown_downwards(image, relro, size):
        return RelroRoom(grown, relro.address - size - relro.address % 8, True)
    dynamic = image.segment(PT.DYNAMIC)
    assert dynamic is not None
    spare, end = dynamic.address + DYNAMIC.size * (len(image.dynamic) + 1), dynamic.address + dynamic.file_size
    becomes_read_only = relro.address <= spare and end <= (relro.address + relro.size) // PAGE * PAGE
    return RelroRoom(image, end - size, False) if becomes_read_only and end - size >= spare else None


def _grown_downwards(image: Image, relro: Segment, size: int) -> Image | None:
    index = next((n for n, load in enumerate(image.loads) if load.address == relro.address), 0)
    load, before, growth = image.loads[index], image.loads[index - 1], size + relro.address % 8
    if not index or load.address - growth < align_up(before.address + before.size, PAGE):
        return None
    ends = [segment.offset + segment.file_size for segment in image.segments if segment.offset < load.offset]
    ends += [s.offset + s.size for s in image.sections if s.offset < load.offset and s.type != SHT.NOBITS]
    inserted = 0 if max(ends) <= load.offset - growth else align_up(growth, max(load.align, PAGE))
    if inserted > _MOST_INSERTED or max(ends) > load.offset or image.segment_table > load.offset:
        return None
    if inserted and image.payload:  # the program may know its offset
        return None

    def shifted(offset: int) -> int:
        return offset + inserted if offset >= load.offset else offset

    data = bytearray(image.data[: load.offset] + bytes(inserted) + image.data[load.offset :])
    for number, old in enumerate(image.segments):
        # mold gives the range no offset if it starts with thread-local zeros.
        new = old._replace(offset=shifted(load.offset if old == relro else old.offset))
        if old in (load, relro):
            lowered = new.offset - growth, new.address - growth, new.physical - growth
            new = Segment(new.type, new.flags, *lowered, new.file_size + growth, new.size + growth, new.align)
        SEGMENT.pack_into(data, image.segment_table + number * SEGMENT.size, *new)
    table = shifted(struct.unpack_from("<Q", data, SECTION_TABLE_AT)[0])
    struct.pack_into("<Q", data, SECTION_TABLE_AT, table)
    for number, section in enumerate(image.sections):
        SECTION.pack_into(data, table + number * SECTION.size, *section._replace(offset=shifted(section.offset)))
    return Image(bytes(data))
