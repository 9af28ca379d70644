"""Migrates a manifest in format 1, far enough for `verify` to account for the file's bytes and run its real code."""

from typing import Any

import msgspec
from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import PT
from zeroize_patches.specs import Detour, Door, Mark, Settings, ToFunction

from .format_3 import StubRecord, TrampolineRecord
from .model import AddedBytes, Manifest

VERSION = 1
_HARDEN_AGAIN = (
    "it was hardened in format 1, which can break tail calls, greenlets and some unwinders; harden the stock file again"
)


class _ManifestRecord(msgspec.Struct):
    stock_sha256: str
    code_sha256: str
    settings: Settings
    code: int
    data: int
    entries: list[tuple[int, dict[str, Any]]]
    stubs: list[tuple[int, tuple[int, int | None, int | None, int | None, str | None]]]
    detours: list[tuple[int, Any]]
    unwrapped: tuple[tuple[int, int, str | None], ...] = ()


def migrate(content: bytes, image: Image) -> Manifest:
    old = msgspec.json.decode(content, type=_ManifestRecord)
    stubs = tuple(
        (at, StubRecord(target, None if reserve is None else Mark(reserve, None), slot, plt, stand_in).spec())
        for at, (target, reserve, slot, plt, stand_in) in old.stubs
    )
    # Pointers could lead to any stub that had no slot.
    doors = ((at, Door(s.route.target, s.mark, False)) for at, s in stubs if isinstance(s.route, ToFunction))
    return Manifest(
        stock_sha256=old.stock_sha256,
        code_sha256=old.code_sha256,
        settings=old.settings,
        code=old.code,
        data=old.data,
        added=_added_bytes(image, old),
        entries=tuple((at, _trampoline(entry).spec()) for at, entry in old.entries),
        stubs=stubs,
        detours=tuple((at, Detour(())) for at, _ in old.detours),  # only their places are needed
        unwrapped=old.unwrapped,
        doors=tuple(doors),
        outdated=_HARDEN_AGAIN,
        realloc_over_allocates=False,
    )


def _trampoline(entry: dict[str, Any]) -> TrampolineRecord:
    """One that copied no arguments kept its return address outside the stack, and so had no frame."""
    shape = {"shape": "frameless", "copied": 0} if entry.get("copied") is None else {"shape": "fixed"}
    return msgspec.convert(entry | shape, TrampolineRecord)


def _added_bytes(image: Image, old: _ManifestRecord) -> AddedBytes:
    """The manifest does not list these, so they are read from the file. The imports' slots lie before the data."""
    code, data, _ = image.loads[-3:]
    index = image.segment(PT.EH_FRAME)
    slots = sorted(cell for cell in image.relocations if old.code < cell < old.data)
    return AddedBytes(
        code_size=code.size,
        code_sha256="",
        data_size=data.size - data.file_size,
        unwind_index=(index.address, index.size) if index else (0, 0),
        constants_sha256="",
        imports=tuple(image.symbols[image.relocations[cell].symbol].name for cell in slots),
        first_slot=min(slots, default=old.data),
        changes_sha256="",
    )
