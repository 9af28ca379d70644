"""A call through a pointer that was led elsewhere still does all that it did, and returns to the same place."""

from collections.abc import Mapping

from msgspec.structs import replace
from zeroize_analysis.elf.image import Image
from zeroize_analysis.facts import Instruction
from zeroize_analysis.x86_64.decode import Decoder

from zeroize_rewrite._core.manifest import Manifest
from zeroize_rewrite._core.verify.breach import BreachError

from .copies import plain_meaning as meaning
from .ledger import Ledger

_CALL = 5
_TAKEN_BRANCH = 8  # instructions


def check_callback_sites(stock: Image, hardened: Image, manifest: Manifest, ledger: Ledger) -> None:
    old, new, bodies = Decoder(stock), Decoder(hardened), manifest.bodies
    pointers = {} if manifest.partial else {real: place for place, real in manifest.wrapped_functions.items()}
    for offset, site in manifest.callback_sites:
        start, room = manifest.code + offset, site.end - site.start - _CALL
        *before, call = (old.at(moved.address) for moved in site.instructions)
        is_led = hardened.read(site.start, room) == b"\x90" * room
        if not is_led or meaning(new.at(site.end - _CALL)) != ("call", start) or call is None:
            raise BreachError(f"the call that ends at {site.end:#x} does not lead to its added code")
        first = _run(new, start, 1)[0]
        raises_rsp = (first.mnemonic, first.text) == ("lea", "rsp, [rsp + 8]")  # past the return address
        if not raises_rsp and any(map(_needs_rsp, [*before, call])):
            raise BreachError(f"the instructions before the call that ends at {site.end:#x} run with another rsp")
        *copies, load = _run(new, start + first.size * raises_rsp, len(before) + 1)
        is_same = all(
            meaning(original, pointers) == meaning(copy) or _is_same_branch(original, copy, new, bodies)
            for original, copy in zip(before, copies, strict=True)
        )
        if not is_same or load.mnemonic != "mov" or meaning(replace(load, mnemonic="call"))[2:] != meaning(call)[1:]:
            raise BreachError(f"an instruction before the call that ends at {site.end:#x} is missing")
        ledger.explain(site.start, site.end - site.start)


def _needs_rsp(found: Instruction | None) -> bool:
    return found is None or "sp" in found.text or found.mnemonic.startswith(("push", "pop", "leave", "enter", "j"))


def _run(decoder: Decoder, address: int, count: int) -> list[Instruction]:
    found = []
    for _ in range(count):
        instruction = decoder.at(address)
        if instruction is None:
            raise BreachError(f"the added code at {address:#x} is damaged")
        found.append(instruction)
        address += instruction.size
    return found


def _is_same_branch(
    original: Instruction | None, copy: Instruction, decoder: Decoder, bodies: Mapping[int, int]
) -> bool:
    """A branch first drops the call from the shadow stack, and then jumps on."""
    if original is None or not original.mnemonic.startswith("j") or copy.mnemonic != original.mnemonic:
        return False
    jump = _run(decoder, int(copy.text, 0), _TAKEN_BRANCH)[-1]
    if jump.mnemonic != "jmp" or not jump.text.startswith("0x"):
        return False
    return bodies.get(int(jump.text, 0), int(jump.text, 0)) == int(original.text, 0)
