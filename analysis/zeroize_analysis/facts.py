"""What the analysis found out. Depths are bytes below the caller's rsp before its `call`.

A type with millions of instances is a `Struct`, which is made five times as fast as a named tuple or a dataclass.
"""

from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import Literal, NamedTuple

from msgspec import Struct, field

NOWHERE = -(1 << 40)  # a depth that no path reaches
ENDLESS = 1 << 40  # a depth that only the run time knows
RETURN_ADDRESS = 8  # the depth at a function's first instruction
RED_ZONE = 128
MARK_STACK = 96  # room for the added code that records a depth
SWITCHES_STACK = "a switch to another stack"  # a reason why a function is lost


class Problem(NamedTuple):
    reason: str
    address: int

    def __str__(self) -> str:
        return f"{self.reason} at {self.address:#x}"


class Depth(Struct, frozen=True):
    """Upper bounds on how deep a point lies, over all paths to it."""

    total: int  # below the caller's frame
    fixed: int  # the same, over paths that pass no marked write to rsp
    floating: int  # below the last marked write, over paths that pass one

    def plus(self, size: int) -> "Depth":
        return Depth(self.total + size, self.fixed + size, self.floating + size)

    @property
    def is_marked(self) -> bool:
        """Whether some path here has passed a marked write to rsp."""
        return self.floating > NOWHERE // 2

    def deepest(self, other: "Depth") -> "Depth":
        if self.total >= other.total and self.fixed >= other.fixed and self.floating >= other.floating:
            return self
        return Depth(max(self.total, other.total), max(self.fixed, other.fixed), max(self.floating, other.floating))


class RegisterEffects(Struct, frozen=True):
    """What each watched register may hold, as the bits of `decode.WATCHED`."""

    unchanged: int
    computed: int  # possibly a result
    leftover: int  # what an import left in a register that its result does not use

    def then(self, later: "RegisterEffects") -> "RegisterEffects":
        through = later.unchanged
        return RegisterEffects(
            self.unchanged & through, self.computed & through | later.computed, self.leftover & through | later.leftover
        )

    def after_writing(self, bits: int) -> "RegisterEffects":
        if not (self.unchanged | self.leftover | ~self.computed) & bits:
            return self
        return RegisterEffects(self.unchanged & ~bits, self.computed | bits, self.leftover & ~bits)

    def either(self, other: "RegisterEffects") -> "RegisterEffects":
        return RegisterEffects(
            self.unchanged | other.unchanged, self.computed | other.computed, self.leftover | other.leftover
        )


class Floats(IntEnum):
    """The widest floating-point type that the format of a `printf` or `scanf` is seen to convert."""

    NONE = 0
    DOUBLE = 1
    LONG_DOUBLE = 2


class CallSite(Struct, frozen=True):
    address: int
    size: int
    is_tail: bool
    depth: Depth  # of the callee's caller frame
    on_every_path: bool
    returns: bool
    route: Literal["direct", "slot", "pointer"]  # the first two can be retargeted in place
    functions: tuple[int, ...] = ()
    imports: tuple[str, ...] = ()
    is_open: bool = False  # it may also reach a callback, or any function whose address escapes
    slot: int | None = None
    is_lazy: bool = False
    floats: Floats = Floats.NONE
    fits_registers: bool = False  # its format shows that the import reads no stack argument
    format_may_go_deep: bool = False  # it is not constant, or may ask for thousands of digits
    cold_parts: tuple[tuple[int, int], ...] = ()  # other ranges of its own function that a jump may lead into


class Function(Struct, frozen=True):
    address: int
    depth: Depth  # its own frame, red zone included
    certain_depth: int  # reached on every path that returns
    calls: tuple[CallSite, ...]
    marked_writes: tuple[int, ...]  # instructions that must tell the run time how far they lower rsp
    releases: tuple[int, ...]  # instructions that raise rsp again after one of those
    returns_at: tuple[int, ...]  # its `ret` instructions
    returns: bool
    register_effects: RegisterEffects
    preserved: frozenset[str]  # scratch registers that return as they came
    saves_xmm6_to_15: bool  # or leaves them alone, as the Microsoft convention asks
    saves_scratch: bool  # restores registers that the psABI lets it destroy
    foreign_convention: Problem | None  # why it does not seem to keep to the psABI
    inputs: frozenset[str]  # registers that it reads although the psABI passes no argument in them
    uses_x87: bool
    stack_arguments: int
    hidden_arguments: Problem | None  # why it may read more than `stack_arguments`
    indexes_frame: Problem | None  # the same, but only if it takes a struct by value
    needs_caller: Problem | None  # why it must be called by its real caller
    lost: Problem | None  # why its use of the stack is unknown
    is_constant: bool
    writes_arguments: bool = False  # on the stack, which is how hand-written code may return results

    @property
    def callees(self) -> Iterator[int]:
        return (callee for call in self.calls for callee in call.functions)


class Instruction(Struct, frozen=True):
    address: int
    size: int
    mnemonic: str
    text: str


class Program(Struct, frozen=True):
    functions: Mapping[int, Function]
    names: Mapping[int, str]
    taken: frozenset[int]  # functions that a pointer can reach
    escaping: frozenset[int]  # those whose address may reach the caller
    escaping_imports: frozenset[str]  # imports that a pointer may lead to
    pinned: Mapping[int, Problem]  # those whose taken addresses cannot be redirected
    address_loads: Mapping[int, tuple[int, ...]]  # function -> ends of the `lea` instructions that take it
    implementations: Mapping[int, tuple[int, ...]]  # IFUNC resolver -> what it may choose
    instructions: frozenset[int]  # where each instruction starts that some function can run
    joins: frozenset[int]  # the leaders that are more than a call's return address
    leaders: frozenset[int]  # where control may arrive other than by falling through
    notes: tuple[str, ...]
    unexplained: Mapping[int, str]  # code that nothing is seen to lead to -> what it is taken for; `notes` lists it
    bodies: Mapping[int, frozenset[int]] = field(default_factory=dict)  # each function's instructions, in a part

    def name(self, address: int) -> str:
        return self.names.get(address) or f"sub_{address:x}"
