"""Finds the addresses that code takes by its bytes, and so also in code that nothing is seen to reach."""

import re
from collections.abc import Iterator, Mapping

import numpy as np

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import EXECUTE, SHT, WRITE

LEA_SIZE = 7
_NO_POINTERS = (".eh_frame", ".eh_frame_hdr", ".gcc_except_table", ".got.plt", "__patchable_function_entries")
# `lea REGISTER, [rip + OFFSET]` with any 64-bit REX prefix. APX's longer prefix ends in one of the same bytes.
_LEA = re.compile(rb"(?=[\x48-\x4f]\x8d[\x05\x0d\x15\x1d\x25\x2d\x35\x3d](....))", re.DOTALL)
_VECTOR_LOAD = re.compile(rb"\x0f[\x10\x16\x28\x6f\x7e][\x05\x0d\x15\x1d\x25\x2d\x35\x3d](....)", re.DOTALL)
_MOVABS = re.compile(rb"(?=[\x48\x49][\xb8-\xbf](.{8}))", re.DOTALL)
_PROLOGUE = 128  # bytes; a compiler puts other instructions between the two
# `jmp [INDEX*8 + TABLE]`, or `mov rax, [INDEX*8 + TABLE]` with any other of the first eight registers.
_FROM_TABLE = re.compile(
    rb"(?:\xff\x24|\x8b[\x04\x0c\x14\x1c\x2c\x34\x3c])[\xc5\xcd\xd5\xdd\xe5\xed\xf5\xfd](....)", re.DOTALL
)


def scan_address_loads(image: Image) -> dict[int, int]:
    """For the end of each `lea` that is relative to rip, the address that it loads."""
    return dict(_relative_operands(image, _LEA))


def scan_vector_loads(image: Image) -> set[int]:
    """The constants that SSE loads, among them the labels with which a function fills a table in its frame."""
    return {target for _, target in _relative_operands(image, _VECTOR_LOAD)}


def _relative_operands(image: Image, pattern: re.Pattern[bytes]) -> Iterator[tuple[int, int]]:
    """Gives the end of each match's displacement, which is its first group, and the address that this leads to."""
    for start, end in image.code_ranges:
        for match in pattern.finditer(image.read(start, end - start)):
            after = start + match.end(1)
            yield after, after + int.from_bytes(match[1], "little", signed=True)


def own_addresses(image: Image, loads: Mapping[int, int]) -> set[int]:
    """Where code in the large model loads its own address, only to add the distance to the GOT from a `movabs`."""
    found = set()
    for site in (target for end, target in loads.items() if target == end - LEA_SIZE):
        distances = (int.from_bytes(field, "little") for field in _MOVABS.findall(image.rest(site, _PROLOGUE)))
        if any((load := image.load_at(site + distance)) and load.flags & WRITE for distance in distances):
            found.add(site)
    return found


def data_areas(image: Image) -> list[tuple[int, int]]:
    """The address and size of each stretch of data that may lead to a function."""
    if not image.sections:
        return [(load.address, load.file_size) for load in image.loads if not load.flags & EXECUTE]
    named = zip(image.section_names, image.sections, strict=True)
    data = [s for name, s in named if s.address and s.type == SHT.PROGBITS and name not in _NO_POINTERS]
    return [(s.address, s.size) for s in data if not image.is_code(s.address)]


def scan_fixed_pointers(image: Image) -> dict[int, int]:
    """In a program at a fixed address, each aligned word of data that may point into the program, by its place."""
    if not image.is_fixed:
        return {}
    found: dict[int, int] = {}
    for address, size in data_areas(image):
        start = address + -address % 8
        words = np.frombuffer(image.rest(start, max(address + size - start, 0) // 8 * 8), "<u8")
        indexes = np.flatnonzero((words >= image.start) & (words < image.end))
        found.update(zip((start + 8 * indexes).tolist(), words[indexes].tolist(), strict=True))
    return found


def scan_fixed_tables(image: Image) -> set[int]:
    """In a program at a fixed address, where each table starts that code jumps through or loads a word from."""
    code = (image.read(start, end - start) for start, end in image.code_ranges if image.is_fixed)
    return {int.from_bytes(field, "little") for each in code for field in _FROM_TABLE.findall(each)}
