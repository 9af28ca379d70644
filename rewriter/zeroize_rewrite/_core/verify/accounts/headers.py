"""The ELF header and the program headers ask the loader for the stock file's segments and the three added ones."""

import struct

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import EXECUTE, PT, READ, SECTION, SEGMENT, WRITE, Segment
from zeroize_patches.x86_64.abi import PAGE

from zeroize_rewrite._core.manifest import Manifest, manifest_note
from zeroize_rewrite._core.patch.sections import ALLOCATED
from zeroize_rewrite._core.verify.breach import BreachError

from .ledger import Ledger

_TABLE_OFFSETS, _SEGMENT_COUNT, _SECTION_COUNTS = (32, 16), (56, 2), (60, 4)
_ADDED_FLAGS = [READ | EXECUTE, READ | WRITE, READ]
_MAY_MOVE = (PT.NOTE, PT.PROPERTY, PT.INTERP)


def check_headers(stock: Image, hardened: Image, manifest: Manifest, ledger: Ledger) -> None:
    if hardened.payload != stock.payload and stock.payload:
        raise BreachError(f"it does not end with the {len(stock.payload):,} bytes that were appended to the stock file")
    _check_section_table(stock, hardened)
    for offset, size in (_TABLE_OFFSETS, _SEGMENT_COUNT, _SECTION_COUNTS):
        ledger.explain(hardened.start + offset, size)
    _check_loads(stock, hardened, manifest)
    table = table_address(hardened), len(hardened.segments) * SEGMENT.size
    _check_others(stock, hardened, manifest, table)
    ledger.explain(*table)


def table_address(image: Image) -> int:
    """Of the program headers, or the end of the image if they are not loaded."""
    load = next((each for each in image.loads if 0 <= image.segment_table - each.offset < each.file_size), None)
    return load.address + image.segment_table - load.offset if load else image.end


def _check_section_table(stock: Image, hardened: Image) -> None:
    """The loader ignores it, and `strip` writes a new one, so it need only be whole."""
    (offset,) = struct.unpack_from("<Q", hardened.data, 40)
    count, names_index = struct.unpack_from("<HH", hardened.data, 60)
    if not stock.sections and stock.data[40:48] + stock.data[60:64] == hardened.data[40:48] + hardened.data[60:64]:
        return
    if (offset, count, names_index) == (0, 0, 0):
        return
    end = len(hardened.data) - len(stock.payload)
    is_whole = hardened.sections and stock.sections and offset + count * SECTION.size == end
    if not is_whole or hardened.section_names[names_index] != stock.section_names[stock.names_index]:
        raise BreachError("the ELF header does not lead to the section headers")


def _check_loads(stock: Image, hardened: Image, manifest: Manifest) -> None:
    kept, added = hardened.loads[: len(stock.loads)], hardened.loads[len(stock.loads) :]
    if [load.flags for load in added] != _ADDED_FLAGS:
        raise BreachError("it does not add one segment each of code, data and constants")
    for old, new in zip(stock.loads, kept, strict=True):
        expected = _with_slots(old, stock, manifest)
        if new._replace(offset=0) not in (each._replace(offset=0) for each in (expected, _stripped(expected, stock))):
            raise BreachError(f"the segment at {old.address:#x} has changed")
    code, data, constants = added
    is_sound = (
        all((load.physical, load.align) == (load.address, PAGE) for load in added)
        and (code.address, code.file_size) == (manifest.code, code.size)
        and data.address + data.file_size == manifest.data
        and constants.file_size == constants.size
        and code.offset + code.file_size <= data.offset <= constants.offset - data.file_size
        and (code.size, data.size - data.file_size) == (manifest.added.code_size, manifest.added.data_size)
    )
    if not is_sound:
        raise BreachError("an added segment is not what the manifest says")


def _stripped(load: Segment, stock: Image) -> Segment:
    """`strip` drops the stock file's unwind index, which ours replaces, from the end of a segment."""
    index = stock.segment(PT.EH_FRAME)
    if index is None or index.address + index.size != load.address + load.size:
        return load
    ends = (s.address + s.size for s in stock.sections if s.flags & ALLOCATED and s.address < index.address)
    size = max(ends, default=index.address) - load.address
    return load._replace(file_size=size, size=size)


def _with_slots(segment: Segment, stock: Image, manifest: Manifest) -> Segment:
    """The RELRO range and its segment may start lower, to hold the slots of the added imports."""
    relro = stock.segment(PT.RELRO)
    if not relro or segment.address != relro.address:
        return segment
    growth = segment.address - manifest.added.first_slot
    if not 0 < growth < 8 * len(manifest.added.imports) + 8:
        return segment
    return segment._replace(
        address=segment.address - growth,
        physical=segment.physical - growth,
        file_size=segment.file_size + growth,
        size=segment.size + growth,
    )


def _check_others(stock: Image, hardened: Image, manifest: Manifest, table: tuple[int, int]) -> None:
    old, new = ([each for each in image.segments if each.type != PT.LOAD] for image in (stock, hardened))
    if not stock.segment(PT.EH_FRAME):
        old.append(Segment(PT.EH_FRAME, READ, 0, 0, 0, 0, 0, 4))
    note = manifest_note(hardened)
    old.append(Segment(PT.NOTE, READ, 0, 0, 0, len(note.record), len(note.record), 4))
    if len(old) != len(new) or hardened.read(new[-1].address, new[-1].size) != note.record:
        raise BreachError("its program headers are not the stock file's and those of the additions")
    for before, after in zip(old, new, strict=True):
        expected = _with_slots(before, stock, manifest) if before.type == PT.RELRO else before
        if before.type == PT.PHDR:
            expected = _placed(before, *table)._replace(align=8)
        elif before.type == PT.EH_FRAME:
            expected = _placed(before, *manifest.added.unwind_index)._replace(flags=READ, align=4)
        elif before is old[-1] or (before.type in _MAY_MOVE and before.address != after.address):
            expected = _placed(before, after.address, before.size)
        if after._replace(offset=0) != expected._replace(offset=0) or not _is_at_its_offset(before, after, hardened):
            raise BreachError(f"the program header of type {before.type:#x} has changed")
        if before.type in _MAY_MOVE and before is not old[-1] and _content(stock, before) != _content(hardened, after):
            raise BreachError(f"the segment at {after.address:#x} does not hold what the stock file's does")


def _placed(segment: Segment, address: int, size: int) -> Segment:
    return segment._replace(address=address, physical=address, file_size=size, size=size)


def _content(image: Image, segment: Segment) -> bytes:
    return image.data[segment.offset : segment.offset + segment.file_size]


def _is_at_its_offset(before: Segment, after: Segment, hardened: Image) -> bool:
    load = hardened.load_at(after.address)
    is_loaded_there = load is not None and after.offset - load.offset == after.address - load.address
    # Thread-local zeros have no bytes in the file, so linkers give them any offset.
    is_empty = before.type == PT.TLS and not before.file_size
    return is_loaded_there or (before.offset == after.offset and before.address == after.address) or is_empty
