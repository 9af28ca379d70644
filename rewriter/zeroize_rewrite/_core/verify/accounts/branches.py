"""Each change to the library's code is a branch or a taken address, and leads to added code for what it led to."""

import re
from functools import cache

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import R
from zeroize_analysis.x86_64.decode import RIP, Decoder, operation
from zeroize_patches.specs import ThroughSlot, ToFunction, ToStandIn

from zeroize_rewrite._core.manifest import Manifest
from zeroize_rewrite._core.manifest.model import Change
from zeroize_rewrite._core.verify.breach import BreachError

from .ledger import Ledger

_THROUGH_SLOT = re.compile(rb"[\xf2\x3e]*\xff([\x15\x25])(....)", re.DOTALL)
_DIRECT = re.compile(rb"(\x67*\xe8|\xe9)(....)\xcc*", re.DOTALL)
_BRANCH_OPCODE = re.compile(rb".[\xe8\xe9]|\x0f[\x80-\x8f]", re.DOTALL)
_LEA_FROM_RIP = re.compile(rb"\x8d[\x05\x0d\x15\x1d\x25\x2d\x35\x3d]")
_CALL_THROUGH = b"\x15"
_FIELD = 4
_LONGEST_PLT_PREAMBLE = 3  # such as `endbr64`, and mold's `mov r11d, index`


def check_branches(stock: Image, hardened: Image, manifest: Manifest, ledger: Ledger) -> list[Change]:
    for _, detour in manifest.detours:  # `check_copies` follows their jumps
        ledger.explain(detour.start, detour.end + detour.padding - detour.start)
    reader, changes = _BranchReader(stock, hardened, manifest), []
    for start, end in stock.code_ranges:
        done = start
        for address in ledger.unexplained(start, end - start):
            if address >= done:
                changes.append(reader.change_at(address))
                done = changes[-1].place
        ledger.explain(start, end - start)
    return changes


class _BranchReader:
    def __init__(self, stock: Image, hardened: Image, manifest: Manifest) -> None:
        self._stock, self._hardened, self._decoder = stock, hardened, Decoder(stock)
        self._wrapped_functions, self._bodies = {} if manifest.partial else manifest.wrapped_functions, manifest.bodies
        self._routes = {manifest.code + offset: stub.route for offset, stub in manifest.stubs}
        self._slot_behind = cache(self._find_slot_behind)

    def change_at(self, address: int) -> Change:
        """`address` is the first byte that differs. The change is known by the end of its instruction."""
        if through := _THROUGH_SLOT.match(self._stock.rest(address, 15)):
            end, direct = address + through.end(), _DIRECT.fullmatch(self._hardened.read(address, through.end()))
            if direct and direct[1].endswith(b"\xe8") == (through[1] == _CALL_THROUGH):
                target = address + direct.end(2) + _distance(direct[2])
                if self._replaces_slot(target, end + _distance(through[2]), None):
                    return Change("branch", end, (target,))
        for end in range(address + _FIELD, address, -1):
            opcode = self._stock.rest(end - _FIELD - 2, 2)
            is_branch = _BRANCH_OPCODE.fullmatch(opcode)
            if is_branch or _LEA_FROM_RIP.fullmatch(opcode):
                old, new = (end + _distance(each.rest(end - _FIELD, _FIELD)) for each in (self._stock, self._hardened))
                if self._replaces(new, old) if is_branch else self._wrapped_functions.get(new) == old:
                    return Change("branch", end, (new,))
        raise BreachError(f"the code at {address:#x} has changed, and does not lead to added code for its old target")

    def _replaces(self, new: int, old: int) -> bool:
        if self._routes.get(new) == ToFunction(old) or self._bodies.get(new) == old:
            return True
        slot = self._slot_behind(old)
        return slot is not None and self._replaces_slot(new, slot, old)

    def _replaces_slot(self, new: int, slot: int, plt: int | None) -> bool:
        """Only a slot that nobody can interpose may be passed by."""
        relocation = self._stock.relocations.get(slot)
        if relocation is None:
            return False
        match self._routes.get(new) or ToFunction(self._bodies.get(new, new)):
            case ToStandIn(function):
                return self._stock.symbols[relocation.symbol].name == function
            case ThroughSlot() as route:
                is_same_function = not route.target or self._stock.pointer_at(slot) in (None, route.target)
                return route.slot == slot and route.plt in (plt, None) and is_same_function
            case ToFunction(target):
                return relocation.type == R.RELATIVE and relocation.addend == target

    def _find_slot_behind(self, address: int) -> int | None:
        """The slot that the PLT entry at `address` reads."""
        for _ in range(_LONGEST_PLT_PREAMBLE + 1):
            instruction = self._decoder.at(address)
            if instruction is None:
                break
            address += instruction.size
            memory = operation(instruction.mnemonic, instruction.text).memory
            if memory and memory.base == RIP:
                return address + memory.displacement
        return None


def _distance(field: bytes) -> int:
    return int.from_bytes(field, "little", signed=True)
