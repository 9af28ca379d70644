"""The vector, mask and x87 instructions that the added code may use. Unicorn has no AVX, and gets the rest wrong."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from zeroize_analysis.x86_64.decode import MemoryOperand, Operation
from zeroize_patches.x86_64.processor import AVX, AVX512, SSE2

from .breach import BreachError

WIDTH = {SSE2: 16, AVX: 32, AVX512: 64}
COUNT = {SSE2: 16, AVX: 16, AVX512: 32}
_VECTOR = re.compile(r"([xyz])mm(\d+)$")
_BYTES = {"x": 16, "y": 32, "z": 64}


class Stores(NamedTuple):
    """Consecutive stores of one vector register, each just below the one before."""

    base: int
    lowest: int
    size: int
    width: int
    source: int
    aligned: bool


@dataclass
class VectorState:
    vectors: list[bytes]
    masks: list[int]
    x87: list[int]  # st0 first
    x87_used: int = 0
    moved: int = field(default=0, compare=False)  # what `movd` has put in a general register

    @staticmethod
    def filled(byte: int, level: int, x87_used: int = 0) -> "VectorState":
        masks = [byte] * 8 if level == AVX512 else []
        return VectorState([bytes([byte]) * WIDTH[level]] * COUNT[level], masks, [byte] * 8, x87_used)


def is_modelled(op: Operation) -> bool:
    return op.name[0] in "fkv" or any(isinstance(operand, str) and "mm" in operand for operand in op.operands)


def level_needed(op: Operation) -> int:
    vectors = [match for operand in op.operands if isinstance(operand, str) and (match := _VECTOR.match(operand))]
    if op.name[0] == "k" or any(match[1] == "z" or int(match[2]) > 15 for match in vectors):
        return AVX512
    return AVX if op.name[0] == "v" else SSE2


def as_store(op: Operation) -> Stores | None:
    if not op.operands or not isinstance(place := op.operands[0], MemoryOperand):
        return None
    source = _VECTOR.match(str(op.operands[-1]))
    if not re.match(r"v?movdq[au]", op.name) or source is None or place.base is None or place.indexed:
        raise BreachError(f"`{op.name}` to memory is not modelled")
    width = _BYTES[source[1]]
    return Stores(place.base, place.displacement, width, width, int(source[2]), "dqa" in op.name)


def merged(earlier: Stores, later: Stores) -> Stores | None:
    follows = later.lowest + later.size == earlier.lowest and (later.base, *later[3:]) == (earlier.base, *earlier[3:])
    return later._replace(size=earlier.size + later.size) if follows else None


def perform(op: Operation, registers: VectorState) -> None:
    name, operands = op.name, op.operands
    same = len(set(operands)) == 1
    if name == "fldz":
        if registers.x87_used == 8:
            raise BreachError("the x87 stack overflows")
        registers.x87, registers.x87_used = [0, *registers.x87[:7]], registers.x87_used + 1
    elif name == "fstp" and operands == ("st(0)",):
        registers.x87, registers.x87_used = [*registers.x87[1:], registers.x87[0]], registers.x87_used - 1
    elif name == "vzeroall":
        registers.vectors[:16] = [bytes(len(old)) for old in registers.vectors[:16]]
    elif name == "kxorw" and same:
        registers.masks[int(str(operands[0])[1])] = 0
    elif name in ("movd", "vmovd") and (source := _VECTOR.match(str(operands[1]))):
        registers.moved = int.from_bytes(registers.vectors[int(source[2])][:4], "little")
    elif operands and (target := _VECTOR.match(str(operands[0]))):
        old = registers.vectors[int(target[2])]
        if name in ("movd", "vmovd"):
            low = registers.moved.to_bytes(16, "little")
        elif same and name in ("xorps", "vpxor", "vpxord", "movq", "vmovq", "vmovaps"):
            kept = {"vmovaps": _BYTES[target[1]], "movq": 8, "vmovq": 8}.get(name, 0)
            low = old[:kept].ljust(16, b"\0")
        else:
            raise BreachError(f"`{name}` is not modelled")
        # The VEX forms zero the rest of the register; the old ones leave it.
        registers.vectors[int(target[2])] = low.ljust(len(old), b"\0") if name[0] == "v" else low + old[16:]
    else:
        raise BreachError(f"`{name}` is not modelled")
