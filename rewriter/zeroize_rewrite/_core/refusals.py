"""Libraries that are well formed and still must not be rewritten."""

import os
import tomllib
from pathlib import Path

from zeroize_analysis.elf.image import Image

from zeroize_rewrite._errors import InputError

from .manifest import find_note
from .packed import packing_of

_SIGNS = Path(__file__).with_name("integrity.toml")


def check_rewritable(path: Path, image: Image) -> None:
    if find_note(image):
        raise InputError(f"{path}: it is already hardened; rewrite the stock library instead")
    if (packing := packing_of(path)) and packing.is_stub:
        raise InputError(f"{path}: it is {packing.what}, whose real code is packed inside it; {packing.advice}")
    if any(note.owner == b"Go" for note in image.notes) or b"\xff Go buildinf:" in image.data:
        raise InputError(
            f"{path}: it holds the Go runtime, which moves and switches stacks on its own, so it cannot be hardened;"
            " keep the keys in a C library that Go calls through cgo, and harden that library"
        )
    if image.is_static and not image.local_symbols:
        raise InputError(
            f"{path}: it is linked statically and stripped, so the C library in it cannot be told from the rest;"
            " harden it before it is stripped"
        )


def integrity_sign(path: Path, image: Image) -> str | None:
    signs = tomllib.loads(_SIGNS.read_text())
    for file in dict.fromkeys((path, path.resolve())):
        for name in dict.fromkeys((file.name, os.path.basename(image.soname or file.name))):
            for pattern in signs["files"]:
                if os.path.exists(beside := file.parent / pattern.format(name=name, stem=name.partition(".so")[0])):
                    return f"{beside.name} lies beside it"
    marks = [name for name in signs["sections"] if name in image.section_names]
    marks += [text for text in signs["text"] if text.encode() in image.data]
    return f"it holds the FIPS mark {marks[0]}" if marks else None
