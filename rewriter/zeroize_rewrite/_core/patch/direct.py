"""Finds the branches that a direct copy leads straight to the function."""

import re
import struct
from collections.abc import Iterable, Iterator
from functools import cache

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import DT, SYMBOL, R
from zeroize_analysis.x86_64.iced import decode_range
from zeroize_patches.specs import Stub, ThroughSlot
from zeroize_patches.x86_64.assembler import branch

from zeroize_rewrite._core.direct import MASK_BYTES, Difference
from zeroize_rewrite._core.manifest import Manifest

_NEAR_BRANCH = re.compile(rb"(?:[\xf2\x67]?[\xe8\xe9]|\x0f[\x80-\x8f])(....)", re.DOTALL)
_JUMP_THROUGH_SLOT = re.compile(rb"\xff\x25(....)", re.DOTALL)
_PLT_ENTRY = re.compile(rb"(?:\xf3\x0f\x1e\xfa)?\xf2?\xff\x25(....)", re.DOTALL)
_LONGEST_MATCH, _LONGEST_STUB = 11, 512
_INFO_AT, _GLOBAL_FUNCTION = 4, 0x12  # in an Elf64_Sym


def find_differences(image: Image, manifest: Manifest, sites: Iterable[int]) -> list[Difference]:
    """`sites` are the stock library's calls and jumps through a slot."""
    wrapped = {entry.real for _, entry in manifest.entries}
    functions = {slot: function for slot, function in manifest.own_slots.targets if _is_checked_at_load(image, slot)}
    behind_stubs = {
        manifest.code + offset: route.target
        for offset, stub in manifest.stubs
        if type(route := stub.route) is ThroughSlot and route.target in wrapped
        if stub == Stub(route, hands_over=stub.hands_over) and _is_checked_at_load(image, route.slot)
    }

    def leads_to(pattern: re.Pattern[bytes], address: int) -> tuple[int, int]:
        """The address that the instruction names, and its size; or zeros."""
        found = pattern.match(image.rest(address, _LONGEST_MATCH)) if image.is_code(address) else None
        return (address + found.end() + struct.unpack("<i", found[1])[0], found.end()) if found else (0, 0)

    behind = cache(lambda address: behind_stubs.get(address) or functions.get(leads_to(_PLT_ENTRY, address)[0]))
    differences = []
    for address in sorted({*_in_place(manifest, sites), *_in_stubs(image, manifest)}):
        old, (target, size) = image.rest(address, MASK_BYTES), leads_to(_NEAR_BRANCH, address)
        if size and (function := behind(target)):
            new = old[: size - 4] + struct.pack("<i", function - address - size) + old[size:]
        elif function := functions.get(leads_to(_JUMP_THROUGH_SLOT, address)[0]):
            new = branch("jmp", address, function) + b"\xcc"
        else:
            continue
        mask = bytes(one ^ other for one, other in zip(old, new, strict=True))
        differences.append(Difference(image.offset(address), mask.ljust(MASK_BYTES, b"\0")))
    return differences


def _is_checked_at_load(image: Image, slot: int) -> bool:
    """The loader's module looks for other definitions of these. C++ defines the same weak name in many files."""
    relocation = image.relocations[slot]
    info = image.read(image.tags[DT.SYMTAB] + relocation.symbol * SYMBOL.size + _INFO_AT, 1)[0]
    return relocation.type in (R.JUMP_SLOT, R.GLOB_DAT) and info == _GLOBAL_FUNCTION


def _in_place(manifest: Manifest, sites: Iterable[int]) -> Iterator[int]:
    copies = {place.address: manifest.code + place.copy for place in manifest.moved}
    replaced = {at for _, site in manifest.callback_sites for at in range(site.start, site.end)}
    return (copies.get(site, site) for site in sites if site not in replaced)


def _in_stubs(image: Image, manifest: Manifest) -> Iterator[int]:
    """A stub that hands over tests its slot, and reaches its last jump only if that has not been changed."""
    own_slots = dict(manifest.own_slots.targets)
    for offset, stub in manifest.stubs:
        route, start = stub.route, manifest.code + offset
        if type(route) is ThroughSlot and route.slot in own_slots and route.plt is None and not stub.hands_over:
            jumps = (each for each in decode_range(image, start, start + _LONGEST_STUB) if each.is_jmp_near_indirect)
            if jump := next(jumps, None):
                yield jump.ip
