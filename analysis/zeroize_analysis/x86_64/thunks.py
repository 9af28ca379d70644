"""Against Spectre, a compiler may make each indirect jump and each return from a `call` that never comes back."""

import re
from typing import NamedTuple

from .decode import Decoder

_SWAP = re.compile(r"qword ptr \[rsp\], (r\w+)")
_DROPS = (("lea", "rsp, [rsp + 8]"), ("add", "rsp, 8"))


class Retpoline(NamedTuple):
    register: str  # that it jumps through
    end: int


def retpoline_called(decoder: Decoder, target: int) -> Retpoline | None:
    """For the target of a call: `mov [rsp], REGISTER; ret` makes that call a jump through the register."""
    swap = decoder.at(target)
    register = _SWAP.fullmatch(swap.text) if swap and swap.mnemonic == "mov" else None
    back = decoder.at(target + swap.size) if swap and register else None
    return Retpoline(register[1], back.address + back.size) if register and back and back.mnemonic == "ret" else None


def retpoline_at(decoder: Decoder, address: int) -> Retpoline | None:
    """The same for the address of that call, where the whole thunk begins."""
    target = _called_at(decoder, address)
    return None if target is None else retpoline_called(decoder, target)


def drops_return_address(decoder: Decoder, target: int) -> bool:
    """Whether a call to it is a mere jump, as in the thunk that stands for `ret`."""
    first = decoder.at(target)
    return first is not None and (first.mnemonic, first.text) in _DROPS


def is_return_thunk(decoder: Decoder, address: int) -> bool:
    target = _called_at(decoder, address)
    drop = decoder.at(target) if target and drops_return_address(decoder, target) else None
    back = decoder.at(drop.address + drop.size) if drop else None
    return back is not None and back.mnemonic == "ret"


def _called_at(decoder: Decoder, address: int) -> int | None:
    call = decoder.at(address)
    return int(call.text, 16) if call and call.mnemonic == "call" and call.text.startswith("0x") else None
