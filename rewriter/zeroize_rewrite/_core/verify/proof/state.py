"""What the processor and the stack hold on one path through the added code."""

from copy import copy
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from zeroize_rewrite._core.verify.breach import BreachError

from .terms import (
    FALSE,
    TRUE,
    WORD,
    ZERO,
    Solver,
    Statement,
    Sum,
    at_least,
    either,
    equal,
    every,
    negation,
    remainder,
    unknown,
    within,
)

GENERAL = ("rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", *(f"r{number}" for number in range(8, 16)))
RAX, RCX, RDX, RBX, RSP, RBP, RSI, R10, R11 = 0, 1, 2, 3, 4, 5, 6, 10, 11
LANE = 4  # bytes: the narrowest part of a vector register that a result takes
RED_ZONE = 128
HIGHEST_ADDRESS = 1 << 56  # that Linux gives a process
BASE = unknown("where the library is loaded", 0, HIGHEST_ADDRESS)
(_BASE,) = BASE.terms


class ProcessorKind(NamedTuple):
    name: str
    vector_bytes: int
    has_xsave: bool = True
    has_avx: bool = True  # in the processor; the kernel may have left it off
    is_valgrind: bool = False
    has_apx: bool = False
    has_amx: bool = False
    is_under_run: bool = False  # which promises to wipe what a signal leaves


class Write(NamedTuple):
    """Bytes of the stack, `high` excluded. Zero may fill any length; another value is that of the one store."""

    low: Sum
    high: Sum
    value: Sum | None  # None where it is not known
    is_secret: bool = False
    is_reading: bool = False  # nothing was written: a load found this value, and the next one will too
    is_given: bool = False  # the kernel or another call wrote it


class Flags(NamedTuple):
    """The operation that set them last."""

    # "add" or "sub"; "logic", with its result on the left; "carry", with that flag there; "equality", with a value
    # there that is zero if ZF is set; or "unknown"
    operation: str
    left: Sum = ZERO
    right: Sum = ZERO
    size: int = 8


class OtherRegisters(NamedTuple):
    """All but the general ones."""

    vectors: tuple[tuple[Sum, ...], ...]
    masks: tuple[Sum, ...]
    x87: tuple[Sum, ...]  # from st0 as the function left it
    extended: tuple[Sum, ...]  # APX's r16 to r31
    x87_pushed: int = 0


@cache
def secret_registers(owner: str) -> tuple[tuple[Sum, ...], OtherRegisters]:
    def secret(*key: object, high: int = WORD - 1) -> Sum:
        return unknown((owner, *key), 0, high, True)

    vectors = tuple(tuple(secret(n, lane, high=(1 << 8 * LANE) - 1) for lane in range(64 // LANE)) for n in range(32))
    masks, x87 = (tuple(secret(bank, number) for number in range(8)) for bank in ("mask", "x87"))
    return tuple(map(secret, GENERAL)), OtherRegisters(
        vectors, masks, x87, tuple(secret(f"r{n}") for n in range(16, 32))
    )


def in_library(address: Sum) -> Sum | None:
    """The offset, if the address was formed from the library's own."""
    return address - BASE if address.terms.get(_BASE) == 1 else None


@cache
def _apart(low: Sum, high: Sum, other_low: Sum, other_high: Sum) -> Statement:
    return either(at_least(other_low, high), at_least(low, other_high), at_least(other_low, other_high))


@dataclass
class SymbolicState:
    solver: Solver
    processor: ProcessorKind
    place: Sum  # of the next instruction
    general: list[Sum]
    others: OtherRegisters
    facts: frozenset[Statement] = frozenset()
    flags: Flags = field(default=Flags("unknown"))
    stack: tuple[Write, ...] = ()
    variables: tuple[tuple[int, int, Sum], ...] = ()  # the added code's own: address, size and value
    floors: tuple[Sum, ...] = ()  # of the running call, as the path has read or set them
    compared: tuple[Sum, ...] = ()
    calls: int = 0  # that have not returned
    unknowns: int = 0
    has_laid_trail: bool = False  # as a mark that believes no hint does, where the wipe comes later
    has_set_must_sweep: bool = False
    is_fenced: bool = False  # nothing but a return has followed an `lfence`

    def fork(self) -> "SymbolicState":
        other = copy(self)
        other.general = [*self.general]
        return other

    def fresh(self, is_secret: bool, high: int = WORD - 1) -> Sum:
        self.unknowns += 1
        return unknown(self.unknowns, 0, high, is_secret)

    def assume(self, *facts: Statement) -> None:
        self.facts = self.facts.union(fact for fact in facts if fact != TRUE)

    def proves(self, claim: Statement) -> bool:
        return self.solver.proves(self.facts, claim)

    def require(self, claim: Statement, otherwise: str) -> None:
        if not self.proves(claim):
            raise BreachError(otherwise)

    def unsigned(self, value: Sum, size: int = 8) -> Sum:
        """The number that the low `size` bytes stand for."""
        modulus = 1 << 8 * size
        if not value.terms:
            return Sum(value.constant % modulus)
        if (size >= 4 and not value.is_secret) or value.bounds[1] < modulus:
            value = Sum((value.constant + WORD // 2) % WORD - WORD // 2, value.terms)
            if self.proves(within(value, ZERO, Sum(modulus))):
                return value
        return remainder(value, modulus)

    def is_same(self, left: Sum, right: Sum, size: int = 8) -> bool:
        return left == right or self.proves(equal(remainder(left - right, 1 << 8 * size), 0))

    def write(self, address: Sum, size: int, value: Sum) -> None:
        self.stack += (Write(address, address + size, value, value.is_secret),)

    def fill(self, low: Sum, high: Sum) -> None:
        self.stack += (Write(low, high, ZERO),)

    def read(self, address: Sum, size: int) -> Sum:
        """What the path has not written or read before is secret."""
        end, is_secret, is_mixed = address + size, False, False
        for write in reversed(self.stack):
            is_near = write.low.terms == address.terms == write.high.terms  # as most are, and then no solver is needed
            if is_near and (write.low.constant >= end.constant or write.high.constant <= address.constant):
                continue
            if not is_mixed and write.value is not None and write.low == address and write.high == end:
                return write.value if size == 8 else self.unsigned(write.value, size)
            if write.is_reading or self.proves(_apart(address, end, write.low, write.high)):
                continue
            is_inside = self.proves(every(at_least(address, write.low), at_least(write.high, end)))
            if is_inside and not is_mixed and write.value == ZERO:
                return ZERO
            is_secret, is_mixed = is_secret or write.is_secret, True
            if is_inside:
                break
        else:
            is_secret = True
        value = self.fresh(is_secret, (1 << 8 * size) - 1)
        self.stack += (Write(address, end, value, value.is_secret, is_reading=True),)
        return value

    def is_dirty(self, byte: Sum) -> Statement:
        """The last write to this byte may have been of something else than zero."""
        dirty = FALSE
        for write in (write for write in self.stack if not write.is_reading):
            hit = within(byte, write.low, write.high)
            dirty = every(negation(hit), dirty) if write.value == ZERO else either(hit, dirty)
        return dirty

    def is_written(self, byte: Sum) -> Statement:
        own = (write for write in self.stack if not write.is_reading and not write.is_given)
        return either(*(within(byte, write.low, write.high) for write in own))
