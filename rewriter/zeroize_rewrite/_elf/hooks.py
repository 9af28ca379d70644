"""Runs added code as the library loads and unloads, by standing in for one of its own constructors and destructors."""

import struct

from zeroize_analysis.elf.image import DT, DYNAMIC, PT, Image, R

from zeroize_rewrite._errors import InputError

from .editor import Editor
from .redirect import repoint

# The loader runs DT_INIT before the array, and DT_FINI after it; each array's first cell is nearest to those.
LOAD, UNLOAD = (DT.INIT, DT.INIT_ARRAY), (DT.FINI, DT.FINI_ARRAY)


def hooked(image: Image, when: tuple[DT, DT]) -> int:
    """The function whose place `hook` takes."""
    single, array = when
    relocation = image.relocations.get(image.tags.get(array, -1))
    if single not in image.tags and not (relocation and relocation.type == R.RELATIVE):
        raise InputError("--isolate and --wipe-heap need a constructor and a destructor to extend, and it lacks one")
    return image.tags[single] if single in image.tags or relocation is None else relocation.addend


def hook(editor: Editor, when: tuple[DT, DT], address: int) -> None:
    image, (single, array) = editor.image, when
    dynamic = image.segment(PT.DYNAMIC)
    if dynamic and single in image.tags:
        row = [tag for tag, _ in image.dynamic].index(single)
        editor.edits.put(dynamic.address + row * DYNAMIC.size + 8, struct.pack("<Q", address), "constructor")
    else:
        repoint(editor, image.tags[array], address)
