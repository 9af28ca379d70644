"""Finds the bit by which an option makes a pool hand its blocks to `free`."""

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import OBJECT
from zeroize_analysis.x86_64.scan import scan_fixed_pointers
from zeroize_patches.release_specs import Switch

from .allocators import SwitchRule


def find_switch(image: Image, rule: SwitchRule) -> Switch | None:
    """None unless the file's own table gives one bit, and the variable has its first value in the file."""
    pointers = {cell: at for cell in image.relocations if (at := image.pointer_at(cell))} | scan_fixed_pointers(image)
    strings = [name.encode() + b"\0" for name in rule.row]
    masks = {
        int.from_bytes(image.rest(cell - 8, 8), "little")
        for cell in pointers
        if all(image.rest(pointers.get(cell + 8 * n, 0), len(each)) == each for n, each in enumerate(strings))
    }
    variable = next((s for s in image.symbols if s.name == rule.variable and s.defined and s.type == OBJECT), None)
    if variable is None or len(masks) != 1 or (mask := masks.pop()).bit_count() != 1:
        return None
    byte, bit = divmod(mask.bit_length() - 1, 8)
    is_stored = byte < variable.size and image.rest(variable.value + byte, 1)
    return Switch(variable.value + byte, 1 << bit) if is_stored else None
