"""Runs added code as the library loads and unloads, in place of one of its own constructors and destructors."""

import struct

from zeroize_analysis.elf.structures import DT, DYNAMIC, PT

from zeroize_rewrite._core.manifest.model import Change
from zeroize_rewrite._core.plan.loading import is_hooked_by_tag

from .editor import Editor
from .redirect import repoint


def hook(editor: Editor, when: tuple[DT, DT], address: int) -> None:
    image, (single, array) = editor.image, when
    dynamic = image.segment(PT.DYNAMIC)
    if dynamic and is_hooked_by_tag(image, when):
        row = [tag for tag, _ in image.dynamic].index(single)
        editor.edits.put(dynamic.address + row * DYNAMIC.size + 8, struct.pack("<Q", address), "constructor")
        editor.changes.append(Change("tag", single, (address,)))
    else:
        repoint(editor, image.tags[array], address)
