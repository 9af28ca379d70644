"""Each slot that the library leads past a trampoline as it loads is one that the stock file binds to that function."""

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import FUNC, PT, R
from zeroize_patches.x86_64.abi import PAGE
from zeroize_patches.x86_64.linking import OWN_SLOT

from zeroize_rewrite._core.manifest import Manifest
from zeroize_rewrite._core.verify.breach import BreachError


def check_own_slots(stock: Image, hardened: Image, manifest: Manifest) -> None:
    targets, (start, size) = manifest.own_slots
    trampolines = {entry.real: manifest.code + offset for offset, entry in manifest.entries}
    relro = hardened.segment(PT.RELRO)  # the loader protects the pages that end inside it
    protected = range(relro.address // PAGE * PAGE, (relro.address + relro.size) // PAGE * PAGE) if relro else range(0)
    if size and (start % PAGE or size % PAGE or start not in protected or start + size > protected.stop):
        raise BreachError("it would protect pages that the loader leaves writable")
    for number, (slot, target) in enumerate(targets):
        relocation = stock.relocations.get(slot)
        symbol = stock.symbols[relocation.symbol] if relocation and relocation.type == R.JUMP_SLOT else None
        if not (symbol and symbol.defined and symbol.type == FUNC and symbol.value == target and target in trampolines):
            raise BreachError(f"the slot at {slot:#x} is not that of the wrapped export at {target:#x}")
        if slot in protected and not start <= slot < start + size:
            raise BreachError(f"the slot at {slot:#x} would be written while it is read-only")
        row = manifest.code + (manifest.own_slot_rows or 0) + number * OWN_SLOT.size
        if hardened.read(row, OWN_SLOT.size) != OWN_SLOT.pack(slot, trampolines[target], target):
            raise BreachError(f"the table of own slots is wrong for the slot at {slot:#x}")
