"""What the walk knows about the content of a register. None stands for anything."""

from enum import Enum

from msgspec import Struct

from zeroize_analysis.facts import NOWHERE, Depth

from .decode import ARGUMENTS

ENTRY_BASE = -1


class Incoming(Struct, frozen=True):
    """What a register held when the function was called."""

    register: int


class Stack(Struct, frozen=True):
    """An address on the stack, exactly `offset` from the rsp that the instruction at `base` left."""

    base: int
    offset: int
    depth: Depth

    def moved(self, distance: int) -> "Stack":
        return Stack(self.base, self.offset + distance, self.depth.plus(-distance))


class Address(Struct, frozen=True):
    """One of some addresses in the image."""

    choices: frozenset[int]


class Loaded(Struct, frozen=True):
    """The word at `pointer + offset` in the image."""

    pointer: "Address | Loaded"
    offset: int


Pointer = Address | Loaded


class Perhaps(Struct, frozen=True):
    """An unknown value that may be one of these. They leak only if it is used, since most such registers are dead."""

    pointers: frozenset[Pointer]
    incoming: frozenset[int] = frozenset()  # what came in these registers, in which the psABI passes nothing
    is_frame_address: bool = False  # see `PathState.is_frame_address`


class TableEntry(Struct, frozen=True):
    """An entry of a jump table, and the base address that has been added to it."""

    table: int
    base: int | None = None
    width: int = 4  # or 8, in a program at a fixed address, whose tables hold the addresses themselves


class AtMost(Struct, frozen=True):
    """A small number worked out from rsp, as generated assembly does to align its frame."""

    limit: int


class Vague(Enum):
    ON_STACK = 1  # computed from a stack address
    RELOADED = 2  # read back from the stack or a vector register, so possibly a saved rsp


class Sign(Enum):
    NEGATED = 1  # as an index, it counts down from the end of an array


Value = Incoming | Stack | Address | Loaded | Perhaps | TableEntry | AtMost | Vague | Sign | int | None
AT_ENTRY = Stack(ENTRY_BASE, 0, Depth(8, 8, NOWHERE))
_NO_POINTERS, _NO_REGISTERS = frozenset[Pointer](), frozenset[int]()
_MAX_CHOICES = 64  # past this a register holds `Perhaps`, so that a loop over addresses settles


def address(value: int) -> Address:
    return Address(frozenset((value,)))


def signed(word: int) -> int:
    return (word + (1 << 63)) % (1 << 64) - (1 << 63)


def only(value: Value) -> int | None:
    """The address, if it is known exactly."""
    return next(iter(value.choices)) if isinstance(value, Address) and len(value.choices) == 1 else None


def cell_of(value: Value) -> int | None:
    """Where a word was loaded from, if that is known exactly."""
    if isinstance(value, Loaded) and (base := only(value.pointer)) is not None:
        return base + value.offset
    return None


def pointers_in(value: Value) -> frozenset[Pointer]:
    if type(value) is Address or type(value) is Loaded:
        return frozenset((value,))
    return value.pointers if type(value) is Perhaps else _NO_POINTERS


def is_on_stack(value: Value) -> bool:
    return type(value) is Stack or value is Vague.ON_STACK


def incoming_in(value: Value) -> frozenset[int]:
    if type(value) is Incoming and value.register not in ARGUMENTS:
        return frozenset((value.register,))
    return value.incoming if type(value) is Perhaps else _NO_REGISTERS


def join(old: Value, new: Value, is_frame_address: bool = False) -> Value:
    """What is known where two paths with different values meet. `is_frame_address` says that either is one."""
    if isinstance(old, Stack) and isinstance(new, Stack) and (old.base, old.offset) == (new.base, new.offset):
        return Stack(old.base, old.offset, old.depth.deepest(new.depth))
    if isinstance(old, Address) and isinstance(new, Address):
        choices = old.choices | new.choices
        if len(choices) <= _MAX_CHOICES:
            return Address(choices)
    if is_on_stack(old) and is_on_stack(new):
        return Vague.ON_STACK
    pointers, incoming = pointers_in(old) | pointers_in(new), incoming_in(old) | incoming_in(new)
    return Perhaps(pointers, incoming, is_frame_address) if pointers or incoming or is_frame_address else None
