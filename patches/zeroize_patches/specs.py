"""What the added code is asked to do. docs/how-it-works.md defines the words."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from .x86_64.abi import Results

Signals = Literal["detect", "always", "ignore"]
Strategy = Literal["auto", "unrolled", "loop", "loop-fenced"]
Keys = Literal["use", "require", "off"]
# Through a pointer, by a call or a jump; to an import that may wait; to any other function.
CallerStackKind = Literal["call", "jump", "wait", "import"]
Part = Literal["stack", "general", "vector", "flags"]
ALL_PARTS: tuple[Part, ...] = ("stack", "general", "vector", "flags")
# What a signal handler may use below the kernel's frame; it pushes some of the interrupted registers again.
HANDLER_ALLOWANCE = 1024

# fixed: a frame, and a wipe of one length. tracked: a frame that holds a floor, which marks can lower.
# forwarding: tracked, and the frame is taken down before a jump to code whose arguments were not copied.
# frameless: the function runs on its caller's own frame, and wipes at its own exits.
Shape = Literal["fixed", "tracked", "forwarding", "frameless"]


@dataclass(frozen=True)
class Isolation:
    stack_size: int
    keys: Keys
    blocks_signals: bool = True  # False on the user's word that no handler can run on a private stack
    kept_imports: tuple[str, ...] = ()  # those that stay on the private stack when a pointer leads to them
    has_heap: bool = False


@dataclass(frozen=True)
class Settings:
    signals: Signals = "detect"
    handler_allowance: int = HANDLER_ALLOWANCE
    strategy: Strategy = "auto"
    step: int = 32  # the widest store; a processor that lacks it takes its own widest
    clear: tuple[Part, ...] = ALL_PARTS
    speculative: bool = False
    branch_tracking: bool = False  # the library is marked for CET, so indirect branches need `endbr64`
    isolation: Isolation | None = None
    most_below: int | None = None  # a limit on what a signal or an exception adds to a wipe
    is_partial: bool = False  # the boundary is a part of the file, so some of the file's own calls come from outside
    distrusts_hints: bool = False  # every mark wipes for itself, whatever frame its hint leads to

    @property
    def uses_tripwire(self) -> bool:
        return self.signals == "detect" and "stack" in self.clear

    @property
    def is_fenced(self) -> bool:
        return self.speculative or self.strategy == "loop-fenced"

    @property
    def branch_target(self) -> str:
        """The first instruction wherever an indirect branch may lead."""
        return "endbr64" if self.branch_tracking else ""


@dataclass(frozen=True, order=True)
class Clearing:
    """What one entry point does with the registers."""

    results: Results
    x87: bool = True  # False where no x87 or MMX instruction can run
    microsoft: bool = False  # rsi, rdi and xmm6 to xmm15 go back as the function left them


class SecretOutput(NamedTuple):
    """Positions count integer and pointer arguments, from 1."""

    argument: int
    length: int | None
    length_argument: int | None
    has_narrow_length: bool = False  # the length is an int, so the top half of its register is undefined


class CallerStackCall(NamedTuple):
    """How an isolated call runs code outside the file on its caller's stack."""

    stack_bytes: int
    allowance: int
    kind: CallerStackKind
    attempt: str = ""  # an import to try first, which takes the same lock if that needs no wait


@dataclass(frozen=True)
class Isolated:
    stack_arguments: int
    outputs: tuple[SecretOutput, ...] = ()
    is_generous: bool = False  # a call may pass fewer bytes, and the stack may end right above them
    protects_heap: bool = False
    way_out: CallerStackCall | None = None  # it only opens the key, and runs on its caller's stack


@dataclass(frozen=True)
class Trampoline:
    real: int
    reserve: int  # stack that the function may use without passing a mark
    shape: Shape
    copied: int  # bytes of stack arguments that its frame takes along
    clearing: Clearing
    unwinds: bool = False
    # What a call from the library itself does here: "jump" to the function, or "mark" first.
    from_inside: Literal["jump", "mark"] | None = None
    isolated: Isolated | None = None
    headroom: int = 0  # reserved as well, so that the first marks need not lower the floor
    frees_r10: bool = False  # the function takes nothing in it
    exits: tuple[int, ...] = ()  # where a frameless function returns or jumps on

    @property
    def reads_stack_arguments(self) -> bool:
        return bool(self.copied) or self.shape == "frameless"


class Mark(NamedTuple):
    """Stack that a call inside the library needs, and the frame that it makes if no enclosing call will wipe that."""

    reserve: int
    copied: int | None  # None where no frame can be made; a sweep then follows the call
    forwards: bool = False
    may_clobber_r10_r11: bool = False  # r10 and r11 hold nothing, so the usual case needs no stack


class Exit(NamedTuple):
    """What a frameless function does as it returns or jumps on."""

    reserve: int
    clearing: Clearing | None  # for a caller outside the library; None if there can be none
    sweeps: bool  # for a caller inside it, which has not reserved for this function


class Jump(NamedTuple):
    """A frameless function's tail jump: how it ends, and what the code that it jumps to needs."""

    exit: Exit
    onward: Mark


class Stub(NamedTuple):
    """Stands between a call in the library and its target."""

    target: int
    mark: Mark | None = None
    # The call went through this slot. It takes the short way only while the slot holds our trampoline.
    slot: int | None = None
    plt: int | None = None  # the long way, where it is not the slot itself
    release: str | None = None  # an import that frees or allocates a block, to be reached through its stand-in
    hands_over: bool = False  # the target may read stack arguments that a forwarding frame did not copy
    jump: Jump | None = None
    way_out: CallerStackCall | None = None
    saves_place: bool = False  # it leads to setjmp, in an isolated call


class Door(NamedTuple):
    """Where pointers to a function without a trampoline lead."""

    target: int
    mark: Mark | None  # for the library's own calls
    forgets: int | None  # for anyone else's: over this much stack, no earlier call's hint may be believed
    reads_stack_arguments: bool


class RspWrite(NamedTuple):
    reserve: int  # needed below the new rsp
    keeps_flags: bool


class AfterCall(NamedTuple):
    """At a return address: sweep what the call used."""

    reserve: int


class PointerJump(NamedTuple):
    """A jump through a pointer that may leave its function."""

    target: str  # as an operand
    function: tuple[int, int]  # a jump to a place strictly between these stays in the function
    jump: Jump | None
    mark: Mark | None = None
    way_out: CallerStackCall | None = None
    cold_parts: tuple[tuple[int, int], ...] = ()  # so does one to these, from the first byte of each


class FrameLayout(NamedTuple):
    """Where a function's caller can be found from one of its instructions. Offsets are from the caller's rsp."""

    base: str
    offset: int
    saved: tuple[tuple[str, int], ...]


class Moved(NamedTuple):
    address: int
    code: bytes
    mnemonic: str
    operands: str
    refers_to: int | None = None  # by a displacement from rip
    rsp_write: RspWrite | None = None
    exit: Exit | None = None  # at a `ret`
    pointer_jump: PointerJump | None = None
    after_call: AfterCall | None = None
    layout: FrameLayout | None = None  # None where the library's unwind rules are missing or unusual
    way_out: CallerStackCall | None = None  # at a call through a pointer


class Detour(NamedTuple):
    """Whole instructions that make way for a jump, and run in the added code instead."""

    instructions: tuple[Moved, ...]
    padding: int = 0  # unused bytes behind them that the jump takes too
    island: int | None = None  # where they are too short even so: a jump nearby, in bytes that another detour frees
    layout_after: FrameLayout | None = None

    @property
    def start(self) -> int:
        return self.instructions[0].address

    @property
    def end(self) -> int:
        return self.instructions[-1].address + len(self.instructions[-1].code)


class CallbackSite(NamedTuple):
    """A call through a pointer, and the instructions before it that make room for a call to the added code."""

    instructions: tuple[Moved, ...]
    call: CallerStackCall

    @property
    def start(self) -> int:
        return self.instructions[0].address

    @property
    def end(self) -> int:
        return self.instructions[-1].address + len(self.instructions[-1].code)


class Cleanup(NamedTuple):
    """Replaces the unwind record of a frameless function, so that an exception wipes as it leaves."""

    start: int
    size: int
    program: bytes  # the function's own unwind rules
    personality: int | None  # its own routine, or the cell that holds it
    is_indirect: bool
    lsda: int | None
    reserve: int  # below the rsp of any of the calls
    calls: tuple[tuple[int, FrameLayout], ...]  # by return address


class Hooks(NamedTuple):
    """The library's first constructor and last destructor, which ours stand in for."""

    on_load: int
    on_unload: int


class ScratchRegisterSaver(NamedTuple):
    """Stands before a trampoline, and gives callers back the scratch registers that they expect to survive."""

    registers: tuple[str, ...]
    copied: int  # bytes of stack arguments that its frame takes along
    callers: tuple[int, ...] = ()  # if any, it acts only for these return addresses


class EntryPatch(NamedTuple):
    """A function whose first instructions make way for a jump to its trampoline or door."""

    real: int
    site: int  # of the jump, which is behind `endbr64` if there is one; a detour starts there
    saver: ScratchRegisterSaver | None = None


class PartialBoundary(NamedTuple):
    entry_patches: tuple[EntryPatch, ...]
    inside: tuple[tuple[int, int], ...]  # a return address counts as inside if start < it <= end


@dataclass(frozen=True)
class Additions:
    """All the code that one library gains."""

    settings: Settings
    trampolines: tuple[Trampoline, ...]
    stubs: tuple[Stub, ...] = ()
    doors: tuple[Door, ...] = ()
    detours: tuple[Detour, ...] = ()
    cleanups: tuple[Cleanup, ...] = ()
    # Functions that may read stack arguments and that a pointer reaches directly, with no door or trampoline.
    bare_targets: tuple[int, ...] = ()
    hooks: Hooks | None = None
    callback_sites: tuple[CallbackSite, ...] = ()
    partial: PartialBoundary | None = None

    @property
    def entry_patches(self) -> tuple[EntryPatch, ...]:
        return self.partial.entry_patches if self.partial else ()

    @property
    def moved(self) -> list[Moved]:
        return [moved for detour in self.detours for moved in detour.instructions]

    @property
    def caller_stack_calls(self) -> set[CallerStackCall]:
        jumps = (moved.pointer_jump for moved in self.moved if moved.pointer_jump)
        ways = (*(stub.way_out for stub in self.stubs), *(jump.way_out for jump in jumps))
        ways += tuple(moved.way_out for moved in self.moved)
        ways += tuple(entry.isolated.way_out for entry in self.trampolines if entry.isolated)
        return {*filter(None, ways), *(site.call for site in self.callback_sites)}

    @property
    def heap_functions(self) -> set[str]:
        return {stub.release for stub in self.stubs if stub.release}
