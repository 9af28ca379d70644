"""Leads exports, taken addresses and calls to added code."""

import struct
from collections.abc import Collection, Iterable, Mapping

from zeroize_analysis.elf.structures import IFUNC, RELA, R
from zeroize_patches.specs import Detour
from zeroize_patches.x86_64.assembler import branch

from zeroize_rewrite._core.manifest.model import Change

from .editor import Editor

_NOP = b"\x90"
_THROUGH_SLOT = (b"\xff\x15", b"\xff\x25")
_INT3, _ADDRESS_SIZE_PREFIX, _SHORT_JUMP = b"\xcc", b"\x67", b"\xeb"


def redirect_functions(
    editor: Editor,
    address_loads: Mapping[int, Iterable[int]],
    destinations: dict[int, tuple[int, int]],
    hooked_cells: Collection[int] = (),
) -> None:
    """Make every pointer to each function lead to its (address, size) instead, so that pointers still compare equal."""
    image, edits = editor.image, editor.edits
    for index, symbol in image.exports:
        if symbol.value in destinations and symbol.type != IFUNC:
            editor.point_export(index, *destinations[symbol.value])
    for cell, relocation in image.relocations.items():
        if relocation.type == R.RELATIVE and relocation.addend in destinations and cell not in hooked_cells:
            repoint(editor, cell, destinations[relocation.addend][0])
    for function, (address, _) in destinations.items():
        for end in address_loads.get(function, ()):
            edits.put(end - 4, struct.pack("<i", address - end), "taken address")
            editor.changes.append(Change("branch", end, (address,)))


def repoint(editor: Editor, cell: int, address: int) -> None:
    """Change where a relative relocation leads. A packed one keeps its addend in the cell, and some others a copy."""
    relocation, pointer = editor.image.relocations[cell], struct.pack("<q", address)
    editor.changes.append(Change("pointer", cell, (address,)))
    if relocation.record is not None:
        editor.edits.put(relocation.record + RELA.size - 8, pointer, "relocation")
    if editor.image.rest(cell, 8) == struct.pack("<q", relocation.addend):
        editor.edits.put(cell, pointer, "pointer")


def retarget(editor: Editor, site: int, size: int, target: int) -> None:
    """The instruction keeps its end, which is the return address that the unwind tables know."""
    editor.changes.append(Change("branch", site + size, (target,)))
    opcode = editor.image.read(site, size)[-6:-4]
    if opcode not in _THROUGH_SLOT:
        editor.edits.put(site + size - 4, struct.pack("<i", target - site - size), "call")
    elif opcode == _THROUGH_SLOT[0]:
        editor.edits.put(site, _ADDRESS_SIZE_PREFIX * (size - 5) + branch("call", site + size - 5, target), "call")
    else:
        jump_away(editor, site, size, target, "call")


def call_at_end(editor: Editor, start: int, end: int, target: int) -> None:
    editor.edits.put(start, branch("call", end - 5, target).rjust(end - start, _NOP), "callback")


def jump_away(editor: Editor, site: int, size: int, target: int, purpose: str) -> None:
    editor.edits.put(site, branch("jmp", site, target).ljust(size, _INT3), purpose)


def lead_to_detours(editor: Editor, detours: Mapping[Detour, int]) -> None:
    islands = {each.island: branch("jmp", each.island, to) for each, to in detours.items() if each.island is not None}
    for detour, target in detours.items():
        if detour.island is None:
            jump = branch("jmp", detour.start, target)
        else:
            jump = _SHORT_JUMP + struct.pack("b", detour.island - detour.start - 2)
        code = bytearray(jump.ljust(detour.end + detour.padding - detour.start, _INT3))
        for offset in range(len(code)):
            if far := islands.get(detour.start + offset):
                code[offset : offset + len(far)] = far
        editor.edits.put(detour.start, bytes(code), "detour")
