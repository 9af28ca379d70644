"""An instruction of the library, written so that it does the same from the added code."""

import re

from zeroize_patches.specs import Moved


def pointer_label(address: int) -> str:
    """Where pointers to an address lead. Unless a trampoline or a door defines it, that is the address itself."""
    return f"{address:#x}.pointer"


def relocated(moved: Moved) -> str:
    if re.fullmatch(r"0x[0-9a-f]+", moved.operands) and (name := moved.mnemonic.split()[-1]).startswith(("j", "call")):
        return f"{name} @{moved.operands}"
    if moved.refers_to is not None:
        distance = (moved.refers_to - moved.end).to_bytes(4, "little", signed=True)
        place = pointer_label(moved.refers_to) if moved.mnemonic == "lea" else hex(moved.refers_to)
        return f".bytes {moved.code.hex()}, {_displacement_at(moved.code, distance)}, {place}"
    return f".bytes {moved.code.hex()}"


def _displacement_at(code: bytes, distance: bytes) -> int:
    """It follows the ModRM byte that asks for rip."""
    return next(at for at in range(1, len(code)) if code[at - 1] & 0xC7 == 5 and code[at : at + 4] == distance)
