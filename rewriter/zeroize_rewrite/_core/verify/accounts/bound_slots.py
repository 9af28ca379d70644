"""Checks the tables by which a library leads slots past trampolines as it loads, against the stock file."""

from collections.abc import Iterable

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import FUNC, PT, R, Symbol
from zeroize_patches.specs import ThroughSlot
from zeroize_patches.x86_64.abi import PAGE
from zeroize_patches.x86_64.linking import MEMBER_SLOT, OFFER, OWN_SLOT, RECORD

from zeroize_rewrite._core.manifest import Manifest
from zeroize_rewrite._core.verify.breach import BreachError


def check_own_slots(stock: Image, hardened: Image, manifest: Manifest) -> None:
    targets, read_only = manifest.own_slots
    trampolines = {entry.real: manifest.code + offset for offset, entry in manifest.entries}
    _check_pages(hardened, (slot for slot, _ in targets), *read_only)
    for number, (slot, target) in enumerate(targets):
        symbol = _called_through(stock, slot)
        if not (symbol and symbol.defined and symbol.type == FUNC and symbol.value == target and target in trampolines):
            raise BreachError(f"the slot at {slot:#x} is not that of the wrapped export at {target:#x}")
        row = manifest.code + (manifest.own_slot_rows or 0) + number * OWN_SLOT.size
        if hardened.read(row, OWN_SLOT.size) != OWN_SLOT.pack(slot, trampolines[target], target):
            raise BreachError(f"the table of own slots is wrong for the slot at {slot:#x}")


def check_member_slots(stock: Image, hardened: Image, manifest: Manifest) -> None:
    """Both sides: what this member lets the others call directly, and which of its own calls may be direct."""
    if manifest.settings.group is None or manifest.outdated:
        return
    rows, (start, size) = manifest.member_slots
    _, own, _, _, offers, offers_end, slots, slots_end, *pages = RECORD.unpack(
        hardened.read(manifest.code, RECORD.size)
    )
    offered = sorted((manifest.code + at, each.real, each.reserve) for at, each in manifest.entries if each.is_offered)
    if any(entry.is_offered and entry.is_frameless for _, entry in manifest.entries):
        raise BreachError("it offers a frameless function, whose exits may count a call out that was not counted in")
    if hardened.read(offers, offers_end - offers) != b"".join(OFFER.pack(*each) for each in offered):
        raise BreachError("the table of what it offers to its group is wrong")
    is_listed = hardened.read(slots, slots_end - slots) == b"".join(MEMBER_SLOT.pack(*row) for row in rows)
    if not is_listed or own != manifest.code or pages != [start, start + size]:
        raise BreachError("the table of its slots for other members is wrong")
    _check_pages(hardened, (slot for slot, _ in rows), start, size)
    routes = (stub.route for _, stub in manifest.stubs if stub.hands_over or stub.jump)
    bare = {route.slot for route in routes if isinstance(route, ThroughSlot)}
    for slot, _ in rows:
        symbol = _called_through(stock, slot)
        if symbol is None or symbol.defined or slot in bare:
            raise BreachError(f"the slot at {slot:#x} must keep leading to a trampoline")


def _called_through(stock: Image, slot: int) -> Symbol | None:
    relocation = stock.relocations.get(slot)
    return stock.symbols[relocation.symbol] if relocation and relocation.type == R.JUMP_SLOT else None


def _check_pages(hardened: Image, slots: Iterable[int], start: int, size: int) -> None:
    relro = hardened.segment(PT.RELRO)  # the loader protects the pages that end inside it
    protected = range(relro.address // PAGE * PAGE, (relro.address + relro.size) // PAGE * PAGE) if relro else range(0)
    if size and (start % PAGE or size % PAGE or start not in protected or start + size > protected.stop):
        raise BreachError("it would protect pages that the loader leaves writable")
    for slot in slots:
        if slot in protected and not start <= slot < start + size:
            raise BreachError(f"the slot at {slot:#x} would be written while it is read-only")
