"""As much of C's and C++'s types as decides how a value is passed. Headers and DWARF are both read into these."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Scalar:
    kind: Literal["integer", "pointer", "callback", "float", "x87", "vector"]
    size: int
    signed: bool = False
    const: bool = False  # of a pointer's target

    @property
    def align(self) -> int:
        return self.size


@dataclass(frozen=True)
class Field:
    bit_offset: int
    type: "Type"
    declared_align: int = 1  # of the type as it was written, which a typedef can lower; 1 when unknown


@dataclass(frozen=True)
class Bits:
    """A bit-field. Compilers disagree on whether one without a name counts."""

    bit_offset: int
    width: int
    named: bool
    declared_align: int = 1


# Records compare by identity: comparing by value would walk a shared member once for every path to it.
@dataclass(frozen=True, eq=False)
class Record:
    size: int
    align: int
    fields: tuple[Field | Bits, ...] | None  # None when the layout, or what compilers make of it, is unknown
    trivial: bool | None = True  # False for a C++ class that is passed by invisible reference; None when unknown
    kind: Literal["struct", "union", "array", "complex"] = "struct"


@dataclass(frozen=True)
class Void:
    size = 0
    align = 1


@dataclass(frozen=True)
class Unknown:
    """An incomplete type, or one that the psABI does not describe."""

    size = 0
    align = 1


Type = Scalar | Record | Void | Unknown

POINTER = Scalar("pointer", 8)
CALLBACK = Scalar("callback", 8)
METHOD_POINTER = Record(16, 8, (Field(0, POINTER), Field(64, Scalar("integer", 8))))
LARGEST_IN_REGISTERS = 64  # a __m512


def integer(size: int, signed: bool) -> Type:
    return Scalar("integer", size, signed) if size in (1, 2, 4, 8, 16) else Unknown()


def complex_of(part: Type) -> Type:
    if not isinstance(part, Scalar):
        return Unknown()
    return Record(2 * part.size, part.align, (Field(0, part), Field(8 * part.size, part)), kind="complex")


def array_of(element: Type, count: int) -> Type:
    if isinstance(element, Unknown):
        return element
    size = element.size * max(count, 0)
    # gcc and clang disagree on arrays without elements, and the layout of a large one never matters.
    known = 0 < size <= LARGEST_IN_REGISTERS
    fields = tuple(Field(8 * element.size * index, element) for index in range(count)) if known else None
    return Record(size, element.align, fields, triviality(True, [element]), "array")


def vector_of(element: Type, size: int) -> Type:
    if size > LARGEST_IN_REGISTERS or size.bit_count() != 1 or not isinstance(element, Scalar):
        return Unknown()
    lone_double = element.kind == "float" and element.size == size
    if size < 8 or element.size > 8 or lone_double:
        return Record(size, size, None)  # outside the psABI, and each compiler has its own way
    return Scalar("vector", size)


def triviality(own: bool | None, members: list[Type]) -> bool | None:
    """Whether a class is passed by value, given what its own special member functions say."""
    plain = all(member.trivial if isinstance(member, Record) else not isinstance(member, Unknown) for member in members)
    return own if plain or own is False else None
