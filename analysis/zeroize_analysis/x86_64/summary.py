"""What the walk of one function finds. It follows from the file and the `Callee` of each function that it calls."""

from collections.abc import Mapping

from msgspec import Struct

from zeroize_analysis.facts import Depth, Floats, Function, Problem, RegisterEffects

from .decode import R8, R9, R10, R11, RAX, RCX, RDI, RDX, RSI, WATCHED
from .targets import Destination
from .values import Pointer

UNBALANCED = "a return that leaves rsp moved"
ANY_EFFECTS = RegisterEffects(0, WATCHED, 0)
SCRATCH = (RAX, RCX, RDX, RSI, RDI, R8, R9, R10, R11)
XMM6_TO_15 = -1  # stands for all ten among the numbers of general registers
ANY_WRITES = frozenset([*SCRATCH, XMM6_TO_15])


class Callee(Struct, frozen=True):
    """What a caller's walk needs to know of a function. The defaults hold for any that keeps to the psABI."""

    returns: bool = True
    register_effects: RegisterEffects = ANY_EFFECTS
    preserved: frozenset[int] = frozenset()  # scratch registers that return as they came
    saves_xmm6_to_15: bool = False
    rewrites_return: bool = False
    inputs: frozenset[int] = frozenset()  # registers that it reads although the psABI passes no argument in them
    unrestored: frozenset[int] = frozenset()  # callee-saved registers that it changes, as a helper in assembly may


UNKNOWN_CALLEE = Callee()


class PassedRegister(Struct, frozen=True):
    """A register that holds, at a call, either a stack address or a value that the caller itself was passed."""

    register: int
    origin: int | None = None  # the register in which the caller got it
    distance: int = 0  # bytes from the address up to the caller's stack arguments, or to a saved rsp
    is_below_saved_rsp: bool = False


class Transfer(Struct, frozen=True):
    """A call or a tail jump, before its pointers are resolved."""

    size: int
    is_tail: bool
    depth: Depth
    in_place: bool  # the instruction itself names where it goes
    returns: bool = False
    on_every_path: bool = False
    destinations: frozenset[Destination] = frozenset()
    pointers: frozenset[Pointer | None] = frozenset()  # None is a pointer of unknown origin
    floats: Floats = Floats.NONE
    fits_registers: bool = False
    format_may_go_deep: bool = False
    passed: frozenset[PassedRegister] = frozenset()
    labels: frozenset[int] = frozenset()  # where a jump through a pointer may also lead, without leaving the function


class Store(Struct, frozen=True):
    """A write to the image at `base + offset`. A `value` of None is anything but a pointer that is followed."""

    base: Pointer
    offset: int
    size: int
    value: Pointer | None


class AddressUses(Struct, frozen=True):
    """What some code does with addresses in the image."""

    leaked: frozenset[Pointer]  # these go where they are not followed
    stepped_back: frozenset[Pointer]  # something is subtracted from these, so they may lead to what lies before
    stores: frozenset[Store]
    loads: Mapping[int, int]  # end of a `lea` -> the address that it takes
    pinned: Mapping[int, Problem]  # addresses that are read from or computed with
    computed: Mapping[int, Problem]  # addresses that are the result of arithmetic
    # Tables of offsets, by where their entries go:
    switch_tables: frozenset[int]
    called_tables: frozenset[int]
    leaked_tables: frozenset[int]


class Summary(Struct, frozen=True):
    function: Function  # without its calls, which wait until the pointers of the whole file are settled
    as_callee: Callee
    transfers: Mapping[int, Transfer]  # by the address of the instruction
    callees: frozenset[int]  # the functions whose `Callee` the walk asked for
    returning_callees: frozenset[int]  # those of them that it may come back from
    writes: frozenset[int]  # the part of ANY_WRITES that it or any other call may write
    uses: AddressUses
    returned: frozenset[Pointer | None]  # what it returns in rax; None is anything
    switches: frozenset[int]  # jumps through tables, or to places not found
    instructions: frozenset[int]
    joins: frozenset[int]  # where control arrives other than by falling through or from a call
    labels: frozenset[int]  # where a jump through a pointer may arrive
    parts: frozenset[int]  # those labels that begin an FDE, and so look like functions
    framed_jumps: frozenset[int]  # through a pointer, while the frame is in place
    ruled_out: Mapping[int, int]  # by instruction: a function that it would run into with its own frame in place
    # By incoming register, a bit for each byte that an operand names through it. For rsp, those are its arguments.
    reads_through: Mapping[int, int]
    ends: frozenset[int]  # the byte after each return or jump
    reads_r11: Problem | None  # as an argument, if that is all that it takes in an undefined register
    is_plausible: bool  # it behaves as a function must; data that happens to decode does not for long
