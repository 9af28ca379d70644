"""The instructions in the detours are the stock library's, and nothing else that it ran has been lost."""

from collections.abc import Mapping
from itertools import pairwise

from msgspec.structs import replace
from zeroize_analysis.elf.image import Image
from zeroize_analysis.facts import Instruction
from zeroize_analysis.x86_64.decode import RIP, Decoder, operation

from zeroize_rewrite._core.manifest import Manifest
from zeroize_rewrite._core.verify.breach import BreachError

from .entry_patches import check_entry_patches


def check_copies(stock: Image, hardened: Image, manifest: Manifest) -> None:
    old, new = Decoder(stock), Decoder(hardened)
    places = {place.address: place for place in manifest.moved}
    patched, bodies = check_entry_patches(old, new, manifest), manifest.bodies

    pointers = {} if manifest.partial else {real: place for place, real in manifest.wrapped_functions.items()}

    def meaning(instruction: Instruction | None) -> tuple[object, ...]:
        """A branch to where a function's first instructions now lie is a branch to that function."""
        found = plain_meaning(instruction)
        is_direct = instruction and operation(instruction.mnemonic, instruction.text).is_branch and len(found) == 2
        return (found[0], bodies.get(found[1], found[1])) if is_direct and isinstance(found[1], int) else found

    for offset, detour in manifest.detours:
        hops = [detour.start, *filter(None, [detour.island]), patched.get(detour.start, manifest.code + offset)]
        if any(plain_meaning(new.at(source)) != ("jmp", target) for source, target in pairwise(hops)):
            raise BreachError(f"the jump at {detour.start:#x} does not lead to its detour")
        following: int | None = manifest.code + offset
        for moved in detour.instructions:
            place = places[moved.address]
            copy = new.at(manifest.code + place.copy)
            is_in_place = following in (None, manifest.code + place.start)
            if copy is None or not is_in_place or meaning(copy) != plain_meaning(old.at(moved.address), pointers):
                raise BreachError(f"the moved `{moved.mnemonic} {moved.operands}` at {moved.address:#x} is missing")
            following = copy.address + copy.size if moved.runs_plain_copy else None
        goes_on = operation(moved.mnemonic, moved.operands).name not in ("jmp", "ret")
        if following and goes_on and meaning(new.at(following)) != ("jmp", detour.end):
            raise BreachError(f"the detour for {detour.start:#x} does not lead back")


def plain_meaning(instruction: Instruction | None, pointers: Mapping[int, int] | None = None) -> tuple[object, ...]:
    """What does not depend on where the instruction lies. A taken address becomes what `pointers` has for it."""
    if instruction is None:
        return ()
    op = operation(instruction.mnemonic, instruction.text)
    if op.memory and op.memory.base == RIP:
        address = instruction.address + instruction.size + op.memory.displacement
        if pointers and op.name == "lea":
            address = pointers.get(address, address)
        return op.name, *(
            replace(op.memory, displacement=address) if each is op.memory else each for each in op.operands
        )
    return (op.name, *op.operands) if op.is_branch else (instruction.mnemonic, instruction.text)
