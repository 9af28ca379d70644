"""A call to emulate, and what came of it."""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from zeroize_analysis.x86_64.decode import NAMES

from .endings import StoppedError

# Work is counted in bytes of code run, and this much for each block, import or traced access: about a microsecond.
EVENT_COST = 100
GIVEN_BUDGET, GENERATED_BUDGET, FIRST_BUDGET = 400_000_000, 12_000_000, 400_000

Filling = Literal["random", "zeros", "ones", "text", "pointers"]


@dataclass(frozen=True)
class Buffer:
    size: int
    filling: Filling = "random"
    secret: bool = False
    seed: int = 0

    def content(self, position: int, address: int) -> bytes:
        if self.filling == "random":
            return hashlib.shake_128(b"argument %d %d" % (position, self.seed)).digest(self.size)
        pattern = {"zeros": b"\0", "ones": b"\xff", "text": b"0123456789abcdef" * 4 + bytes(8)}
        return (pattern.get(self.filling, address.to_bytes(8, "little")) * self.size)[: self.size]

    def __str__(self) -> str:
        return f"<{self.size} bytes: {self.filling}>"


Argument = int | Buffer | Literal["callback"]


@dataclass(frozen=True)
class TrialCall:
    """The arguments are those that the integer registers and then the stack take."""

    arguments: tuple[Argument, ...]
    setup: tuple[int, ...] = ()  # functions to call first, by their address in the stock library
    budget: int = GENERATED_BUDGET

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.arguments))})"


class Registers(NamedTuple):
    general: tuple[int, ...]
    vectors: tuple[int, ...]
    x87: tuple[tuple[int, int], ...]  # mantissa and exponent, st0 first
    flags: int
    modes: tuple[int, ...]  # what a call must leave as the stock one does: x87 control word and top, MXCSR's control

    def by_name(self) -> dict[str, int]:
        found = dict(zip(NAMES, self.general, strict=True))
        found |= {f"xmm{number}": value for number, value in enumerate(self.vectors)}
        # An MMX write sets the exponent's bits, which hold no data.
        x87 = (exponent << 64 | mantissa if mantissa else 0 for mantissa, exponent in self.x87)
        return found | {f"st{number}": value for number, value in enumerate(x87)}


@dataclass(frozen=True)
class Run:
    stop: StoppedError | None  # None if it returned
    trace: "array[int]"  # the address of each block; on a tracing machine also ~address of each access


class ArgumentUse(NamedTuple):
    size: int = 0  # bytes of stack arguments, up to the end of what a call read or wrote
    trace: Sequence[int] = ()  # of that call, up to there


@dataclass(frozen=True)
class Aftermath:
    before: Registers
    after: Registers
    stack: bytes  # from the lowest byte that changed up to the return address
    memory: dict[str, bytes]  # all that the caller can see, by name

    @property
    def depth(self) -> int:
        return len(self.stack) + 8
