"""Each relocation type, dynamic tag and segment type is understood, known not to matter, or named."""

from elftools.elf.enums import ENUM_D_TAG_COMMON

from zeroize_analysis.errors import UnsupportedError

from .image import Image
from .structures import DT, EXECUTE, FUNC, IFUNC, PT, WRITE, R

# These give a size, or a narrow or relative pointer that is found by a symbol's name and so reaches its trampoline.
_BY_NAME = {2, 10, 24, 32, 33}  # PC32, 32, PC64, SIZE32 and SIZE64

# None of these leads to code or data that the other tags do not. A loader runs no PREINIT_ARRAY in a library.
_HARMLESS_TAG_NAMES = """
    SYMENT SYMBOLIC PLTREL DEBUG RELRENT PREINIT_ARRAY PREINIT_ARRAYSZ SYMTAB_SHNDX RELACOUNT VERDEFNUM
    VERNEEDNUM TLSDESC_PLT TLSDESC_GOT GNU_PRELINKED CHECKSUM GNU_LIBLIST GNU_LIBLISTSZ AUDIT DEPAUDIT"""
_GNU_FLAGS_1 = 0x6FFFFDF4
_MARKED_PLT = (0x70000000, 0x70000001, 0x70000003)  # where the PLT lies, from `ld -z mark-plt`
_KNOWN_TAGS = {*DT, _GNU_FLAGS_1, *_MARKED_PLT, *(ENUM_D_TAG_COMMON[f"DT_{n}"] for n in _HARMLESS_TAG_NAMES.split())}
_PACKED_RELOCATIONS = {
    0x6000000F: "Android's format",
    0x60000011: "Android's format",
    0x6FFFE000: "Android's form of RELR",
    0x40000026: "the CREL format",
}
_FILTERS = (0x7FFFFFFD, 0x7FFFFFFF)  # DT_AUXILIARY and DT_FILTER

_UNUSED, _SFRAME, _PAX_FLAGS = 0, 0x6474E554, 0x65041580
_KNOWN_SEGMENTS = {*PT, _UNUSED, _SFRAME, _PAX_FLAGS}


def check_relocations(image: Image) -> None:
    """A relocation that is not understood may be the only pointer to a function."""
    for tag in sorted(image.tags.keys() & _PACKED_RELOCATIONS):
        raise UnsupportedError(
            f"its relocations are packed in {_PACKED_RELOCATIONS[tag]}, which glibc and musl do not read either;"
            " ask the vendor for a build for Linux"
        )
    understood = set(R) if image.is_program else set(R) - {R.COPY}
    for cell, relocation in image.relocations.items():
        is_by_name = relocation.type in _BY_NAME and image.symbols[relocation.symbol].is_global
        if relocation.type not in understood and not is_by_name:
            raise UnsupportedError(
                f"the relocation at {cell:#x} has type {relocation.type}, which is not supported and may hide a"
                " function; check the file with eu-elflint"
            )


def is_filter(image: Image) -> bool:
    return not image.tags.keys().isdisjoint(_FILTERS)


def unknown_parts(image: Image) -> list[str]:
    """Notes for the report on the parts of the file that the analysis does not understand."""
    notes = []
    if is_filter(image):
        notes.append("it is a filter, so the loader may take its exports from another library; harden that one")
    for tag in sorted(image.tags.keys() - _KNOWN_TAGS - {*_FILTERS}):
        notes.append(f"the dynamic tag {tag:#x} is not understood, and is taken not to affect the code")
    for segment in image.segments:
        where = f"the segment at {segment.address:#x}"
        if segment.type not in _KNOWN_SEGMENTS:
            notes.append(f"{where} has the unknown type {segment.type:#x}, and is taken not to affect the code")
        elif segment.type == PT.LOAD and segment.flags & WRITE and segment.flags & EXECUTE:
            notes.append(f"{where} is both writable and executable; its code is taken not to change")
    for symbol in image.symbols:
        if symbol.defined and symbol.is_global and symbol.type in (FUNC, IFUNC) and not image.is_code(symbol.value):
            notes.append(f"{symbol.full_name} at {symbol.value:#x} lies outside the code, so it is not wrapped")
    return notes
