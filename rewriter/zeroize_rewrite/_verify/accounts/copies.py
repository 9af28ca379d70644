"""The instructions in the detours are the stock library's, and nothing else that it ran has been lost."""

from itertools import pairwise

from zeroize_analysis.elf.image import Image
from zeroize_analysis.facts import Instruction
from zeroize_analysis.x86_64.decode import RIP, Decoder, operation

from zeroize_rewrite._inputs.manifest import Manifest
from zeroize_rewrite._verify.breach import BreachError


def check_copies(stock: Image, hardened: Image, manifest: Manifest) -> None:
    old, new = Decoder(stock), Decoder(hardened)
    places = {place.address: place for place in manifest.moved}
    for offset, detour in manifest.detours:
        way = [detour.start, *filter(None, [detour.island]), manifest.code + offset]
        if any(_meaning(new.at(source)) != ("jmp", target) for source, target in pairwise(way)):
            raise BreachError(f"the jump at {detour.start:#x} does not lead to its detour")
        following: int | None = manifest.code + offset
        for moved in detour.instructions:
            place = places[moved.address]
            copy = new.at(manifest.code + place.copy)
            is_in_place = following in (None, manifest.code + place.start)
            if copy is None or not is_in_place or _meaning(copy) != _meaning(old.at(moved.address)):
                raise BreachError(f"the moved `{moved.mnemonic} {moved.operands}` at {moved.address:#x} is missing")
            has_hook = moved.rsp_write or moved.exit or moved.pointer_jump
            following = None if has_hook else copy.address + copy.size
        goes_on = operation(moved.mnemonic, moved.operands).name not in ("jmp", "ret")
        if following and goes_on and _meaning(new.at(following)) != ("jmp", detour.end):
            raise BreachError(f"the detour for {detour.start:#x} does not lead back")


def _meaning(instruction: Instruction | None) -> tuple[object, ...]:
    """What does not depend on where the instruction lies."""
    if instruction is None:
        return ()
    op = operation(instruction.mnemonic, instruction.text)
    if op.memory and op.memory.base == RIP:
        address = instruction.address + instruction.size + op.memory.displacement
        return op.name, *(
            op.memory._replace(displacement=address) if each is op.memory else each for each in op.operands
        )
    return (op.name, *op.operands) if op.is_branch else (instruction.mnemonic, instruction.text)
