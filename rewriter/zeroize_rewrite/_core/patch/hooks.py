"""Runs added code as the library loads and unloads, in place of one of its own constructors and destructors."""

import struct
from collections.abc import Mapping

from zeroize_analysis.elf.structures import DT, DYNAMIC, PT

from zeroize_rewrite._core.manifest.model import Change
from zeroize_rewrite._core.plan.loading import is_hooked_by_tag

from .editor import Editor
from .redirect import repoint


def hook(editor: Editor, when: tuple[DT, DT], address: int) -> None:
    image, (single, array) = editor.image, when
    if is_hooked_by_tag(image, when):
        _set_tag(editor, single, address)
    else:
        repoint(editor, image.tags[array], address)


def lead_tag(editor: Editor, when: tuple[DT, DT], destinations: Mapping[int, tuple[int, int]]) -> None:
    """DT_INIT and DT_FINI are pointers that no relocation fills."""
    if destination := destinations.get(editor.image.tags.get(when[0], 0)):
        _set_tag(editor, when[0], destination[0])


def _set_tag(editor: Editor, tag: DT, address: int) -> None:
    dynamic = editor.image.segment(PT.DYNAMIC)
    assert dynamic is not None
    row = [each for each, _ in editor.image.dynamic].index(tag)
    editor.edits.put(dynamic.address + row * DYNAMIC.size + 8, struct.pack("<Q", address), "constructor")
    editor.changes.append(Change("tag", tag, (address,)))
