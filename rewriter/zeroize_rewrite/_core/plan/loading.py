"""Reads from a library's dynamic section and notes whether it can gain imports and a constructor, and needs CET."""

import struct

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import DT, R

from zeroize_rewrite._errors import InputError

_GNU_PROPERTY, _X86_FEATURES, _BRANCH_TRACKING = 5, 0xC0000002, 1
# The loader runs DT_INIT before the array, and DT_FINI after it; each array's first cell is nearest to those.
LOAD, UNLOAD = (DT.INIT, DT.INIT_ARRAY), (DT.FINI, DT.FINI_ARRAY)


def is_hooked_by_tag(image: Image, when: tuple[DT, DT]) -> bool:
    """A program that was linked before glibc 2.34 calls its own `_init`, whatever the tag says."""
    return when[0] in image.tags and not image.is_program


def can_hook(image: Image, when: tuple[DT, DT]) -> bool:
    relocation = image.relocations.get(image.tags.get(when[1], -1))
    return is_hooked_by_tag(image, when) or bool(relocation and relocation.type == R.RELATIVE)


def hooked(image: Image, when: tuple[DT, DT]) -> int:
    """The function whose place the added code takes as the library loads or unloads."""
    single, array = when
    relocation = image.relocations.get(image.tags.get(array, -1))
    if not can_hook(image, when):
        raise InputError("--isolate and --wipe-heap need a constructor and a destructor to extend, and it lacks one")
    return image.tags[single] if is_hooked_by_tag(image, when) or relocation is None else relocation.addend


def is_hooked(image: Image, when: tuple[DT, DT], function: int) -> bool:
    return can_hook(image, when) and hooked(image, when) == function


def can_import(image: Image) -> bool:
    """A new relocation needs a table to go in; the dynamic section has no room to name another."""
    return (
        not image.is_static and bool(image.tags.get(DT.RELASZ)) and image.tags.get(DT.RELA) != image.tags.get(DT.JMPREL)
    )


def is_marked_for_branch_tracking(image: Image) -> bool:
    for note in (note for note in image.notes if (note.owner, note.type) == (b"GNU", _GNU_PROPERTY)):
        for at in range(0, len(note.content) - 11, 8):
            kind, size, features = struct.unpack_from("<III", note.content, at)
            if (kind, size) == (_X86_FEATURES, 4):
                return bool(features & _BRANCH_TRACKING)
    # A caller may be built for it even so, and a function that has `endbr64` should keep it.
    return any(starts_with_endbr(image, symbol.value) for _, symbol in image.exports)


def starts_with_endbr(image: Image, address: int) -> bool:
    return image.rest(address, 4) == b"\xf3\x0f\x1e\xfa"
