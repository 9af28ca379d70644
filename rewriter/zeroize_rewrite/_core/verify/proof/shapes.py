"""Sorts stretches of added code into shapes: the same instructions, up to constants that the manifest gives."""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import NamedTuple

from zeroize_patches.specs import Door, Stub, ThroughSlot, ToFunction, Trampoline

from zeroize_rewrite._core.manifest import Manifest

from .code import AddedCode, Argument, Decoded, Mem, Number, Place, Reg

LENGTH, RESERVE = "length", "reserve"
# A constant this far past the length is taken to be a place just below the floor.
_NEAR_FLOOR = 4096
_R11D = Reg("general", 11, 4)
# How many bytes below the saved rbp a trampoline is expected to wipe. It only names constants, and is not trusted.
Length = Callable[[Trampoline], int]


class Instance(NamedTuple):
    start: int
    parameters: Mapping[str, int]
    instructions: Mapping[int, Decoded]  # by address, with parameters in place of their values
    shape: Hashable


class ShapeReader:
    def __init__(self, code: AddedCode, manifest: Manifest) -> None:
        self._code = code
        places = [offset for offset, _ in (*manifest.entries, *manifest.stubs, *manifest.doors, *manifest.detours)]
        places += [place.start for place in manifest.moved]
        self._starts = [*sorted(manifest.code + offset for offset in places), code.end]
        self._manifest, self._own_slots = manifest, dict(manifest.own_slots.targets)
        self._trampolines = {entry.real: manifest.code + offset for offset, entry in manifest.entries}

    def everything(self, length: Length) -> Iterator[Instance]:
        """But for the detours, each of which holds instructions of its own."""
        yield from (self.entry(offset, entry, length) for offset, entry in self._manifest.entries)
        yield from (self.stub(offset, stub) for offset, stub in self._manifest.stubs)
        yield from (self.door(offset, door) for offset, door in self._manifest.doors)

    def entry(self, offset: int, entry: Trampoline, length: Length) -> Instance:
        parameters = {LENGTH: length(entry), RESERVE: entry.reserve}
        return self.read(self._manifest.code + offset, {"function": entry.real}, parameters)

    def stub(self, offset: int, stub: Stub) -> Instance:
        route = stub.route
        places: dict[str, int | None] = {"target": route.target} if isinstance(route, ToFunction) else {}
        if isinstance(route, ThroughSlot):
            places = {"target": route.target, "slot": route.slot, "plt": route.plt, "trampoline": self.expected(route)}
        return self.read(self._manifest.code + offset, places, {RESERVE: stub.mark.reserve} if stub.mark else {})

    def expected(self, route: ThroughSlot) -> int | None:
        """The trampoline that a stub's slot holds unless the function is interposed, or the slot is bound at load."""
        return None if route.slot in self._own_slots else self._trampolines.get(route.target)

    def door(self, offset: int, door: Door) -> Instance:
        parameters = {RESERVE: door.mark.reserve} if door.mark else {}
        return self.read(self._manifest.code + offset, {"target": door.target}, parameters)

    def read(
        self, start: int, places: Mapping[str, int | None], parameters: Mapping[str, int], end: int | None = None
    ) -> Instance:
        """Takes all that `start` leads to, short of `end` or the next stretch.

        What lies beyond is known by its address. `places` are this instance's own, such as that of its function.
        """
        code, instructions, pending = self._code, dict[int, Decoded](), [start]
        roles = {address: role for role, address in places.items() if address is not None}
        shape: list[Hashable] = [tuple(roles.values())]
        end = end or self._starts[min(bisect_right(self._starts, start), len(self._starts) - 1)]
        length, reserve = parameters.get(LENGTH), parameters.get(RESERVE)
        while pending:
            address = pending.pop()
            if address in instructions or not start <= address < end:
                continue
            found = code.at(address)
            if found.falls_through:
                pending.append(address + found.size)
                if address + found.size >= end:
                    shape.append(("runs on to", roles.get(address + found.size, address + found.size)))
            operands, named = [], []
            for operand in found.operands:
                part = operand.displacement if isinstance(operand, Mem) else operand
                name: object = operand
                if isinstance(part, Place):
                    pending.append(part.address)
                    own = roles.get(part.address) or (part.address - start if start <= part.address < end else part)
                    name = (own, operand.size) if isinstance(operand, Mem) else own
                elif isinstance(part, Number) and (general := _generalised(found, operand, part, length, reserve)):
                    name = operand = operand._replace(displacement=general) if isinstance(operand, Mem) else general
                operands.append(operand)
                named.append(name)
            instructions[address] = Decoded(found.name, tuple(operands), found.encoding, found.size)
            shape.append((address - start, found.name, found.encoding, *named))
        return Instance(start, parameters, instructions, tuple(shape))


def _generalised(
    found: Decoded, operand: Argument, number: Number, length: int | None, reserve: int | None
) -> Number | None:
    """A wrong guess here does no harm: with the instance's own values put in, the constant is the same."""
    target = found.operands[0]
    is_size = found.name in ("push", "cmp") or isinstance(target, Mem) or target == _R11D
    if number.value == reserve and operand is number and is_size:
        return Number(0, RESERVE)
    if length is not None and 0 <= abs(number.value) - length < _NEAR_FLOOR:
        sign = 1 if number.value > 0 else -1
        return Number(number.value - sign * length, LENGTH, sign)
    return None
