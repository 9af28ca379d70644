"""Describes the code that a library is to gain. docs/internals.md defines the words.

A hardened file's manifest stores most of these types as they stand, so their fields are part of its format.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, NamedTuple

from .caller_specs import KnownCallers
from .release_specs import NO_RELEASE_WIPES, ReleaseWipes
from .x86_64.abi import Results

Signals = Literal["detect", "always", "ignore"]
WipeStrategy = Literal["auto", "unrolled", "loop", "loop-fenced"]  # of the stores in a wipe
Keys = Literal["use", "require", "off"]
# A call or a jump through a pointer, a call to an import that may wait, or a call to any other function.
CallerStackKind = Literal["call", "jump", "wait", "import"]
WaitTest = Literal["empty", "command waits", "mutex", "musl mutex", "writer", "holder", "musl holder", "blocking"]
Part = Literal["stack", "general", "vector", "flags"]
ALL_PARTS: tuple[Part, ...] = ("stack", "general", "vector", "flags")
UPPER_XMM0 = "upper xmm0"  # among the names of registers to clear: all of it but the low 8 bytes
# What a signal handler may use below the kernel's frame; it pushes some of the interrupted registers again.
HANDLER_ALLOWANCE = 1024
RUN_WIPES = "zeroize_rewrite_wipes_signal_frames"  # the promise of runtime/process/signals.c
RUN_DESCRIPTORS = "zeroize_rewrite_descriptors"  # the table of runtime/process/descriptors.c


class WrapStrategy(Enum):
    """How a wipe is put around a function."""

    FIXED_FRAME = auto()  # Added code calls the function, then wipes a constant length.
    TRACKED_FRAME = auto()  # The frame also holds a floor, which marks can lower.
    FORWARDING_FRAME = auto()  # A tracked frame, which is taken down before a jump to code with uncounted arguments.
    PATCH_EXITS = auto()  # The function is frameless: it returns straight to its caller, and each of its exits wipes.

    @property
    def has_tracked_frame(self) -> bool:
        return self in (WrapStrategy.TRACKED_FRAME, WrapStrategy.FORWARDING_FRAME)


class InsideCall(Enum):
    """What a trampoline does when the call comes from inside the boundary."""

    WIPE = auto()  # It does not test the return address, and treats the call like any other.
    JUMP = auto()  # It jumps to the function, for which the caller has reserved.
    MARK = auto()  # It passes a mark, then jumps to the function.


@dataclass(frozen=True)
class Isolation:
    stack_size: int
    keys: Keys
    blocks_signals: bool = True  # False on the user's word that no handler can run on a private stack
    kept_imports: tuple[str, ...] = ()  # those that stay on the private stack when a pointer leads to them
    has_heap: bool = False


@dataclass(frozen=True)
class Group:
    """Libraries that were hardened together. Those that meet in a process leave the wipe to the outermost call."""

    identity: str  # 16 bytes in hex
    peers: int  # how many other members a return address is tested against
    anchor: str | None  # an export of the leader, whose hints all members use; None in the leader
    wipes_for_others: bool = True  # False if some of its code runs outside any trampoline


@dataclass(frozen=True)
class Settings:
    signals: Signals = "detect"
    handler_allowance: int = HANDLER_ALLOWANCE
    strategy: WipeStrategy = "auto"
    step: int = 32  # the widest store; a processor that lacks it takes its own widest
    clear: tuple[Part, ...] = ALL_PARTS
    speculative: bool = False
    branch_tracking: bool = False  # the library is marked for CET, so indirect branches need `endbr64`
    isolation: Isolation | None = None
    most_below: int | None = None  # the most bytes that a signal or an exception may add to a wipe
    is_partial: bool = False  # the boundary is a part of the file, so some of the file's own calls come from outside
    distrusts_hints: bool = False  # every call is a guest, and every mark wipes for itself
    group: Group | None = None
    may_rely_on_run: bool = False  # for signals, in place of the tripwire

    @property
    def follows_leader(self) -> bool:
        return self.group is not None and self.group.anchor is not None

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
    """A call that leaves the private stack, and runs on the stack that the isolated call came from."""

    stack_bytes: int
    allowance: int
    kind: CallerStackKind
    attempt: str = ""  # an import to try first, which takes the same lock if that needs no wait


@dataclass(frozen=True)
class Isolated:
    """How an entry point moves to a private stack."""

    stack_arguments: int
    outputs: tuple[SecretOutput, ...] = ()
    copy_size_is_upper_bound: bool = False  # a call may pass fewer bytes, and the stack may end right above them
    protects_heap: bool = False
    caller_stack_call: CallerStackCall | None = None  # set if it only opens the key, and runs on its caller's stack


@dataclass(frozen=True)
class Trampoline:
    real: int  # the address of the function
    reserve: int  # stack that the function may use without passing a mark
    strategy: WrapStrategy
    copied: int  # bytes of stack arguments that are copied across the frame
    clearing: Clearing
    unwinds: bool = False  # an exception may leave the call
    inside_call: InsideCall = InsideCall.WIPE
    isolated: Isolated | None = None
    headroom: int = 0  # reserved as well, so that the first marks need not lower the floor
    frees_r10: bool = False  # the function takes nothing in r10
    exits: tuple[int, ...] = ()  # where a frameless function returns or makes a tail jump
    is_taken: bool = False  # the library may call it through a pointer
    serves_as_inner_frame: bool = False  # a call from inside may be treated like any other if no hint is believed
    is_branch_target: bool = True  # the function starts with `endbr64`
    is_offered: bool = False  # another member of the group that has reserved enough may call the function itself
    has_sparse_tripwire: bool = False

    @property
    def is_frameless(self) -> bool:
        return self.strategy is WrapStrategy.PATCH_EXITS

    @property
    def reads_stack_arguments(self) -> bool:
        return bool(self.copied) or self.is_frameless


class Mark(NamedTuple):
    """The stack that a call inside the library needs, and the inner frame to make if no enclosing call is found."""

    reserve: int
    copied: int | None  # bytes of stack arguments; None where no frame can be made, and a sweep follows the call
    forwards: bool = False  # the inner frame is a forwarding one
    may_clobber_r10_r11: bool = False  # they hold nothing, so the usual case needs no stack
    is_counted: bool = True  # or else `copied` is the most that this caller passes, and may take in its variables


class Exit(NamedTuple):
    """What a frameless function does as it returns or makes a tail jump."""

    reserve: int
    clearing: Clearing | None  # for a caller outside the library; None if there can be none
    sweeps: bool  # for a caller inside it, which has not reserved for this function
    counts_out: bool = True  # False if a call from outside can come here that was not counted in
    is_marked: bool = False  # each call from inside that has not reserved for it has passed a mark


class Jump(NamedTuple):
    """A frameless function's tail jump: how it ends, and what the code that it jumps to needs."""

    exit: Exit
    onward: Mark
    stays_frameless: bool = False  # the target is a frameless function, whose own exits count the call out


@dataclass(frozen=True)
class ToFunction:
    """A call that goes straight to an address in the library."""

    target: int


@dataclass(frozen=True)
class ThroughSlot:
    """A call through a GOT slot. While the slot holds the trampoline of `target`, the stub goes to `target` itself."""

    target: int  # 0 for an import
    slot: int
    plt: int | None  # the PLT entry, unless the call read the slot itself


@dataclass(frozen=True)
class ToSetjmp(ThroughSlot):
    """An isolated call to setjmp, after which callbacks must stay on the private stack."""


@dataclass(frozen=True)
class ToCallerStack(ThroughSlot):
    """An isolated call to an import that must run on the caller's stack."""

    call: CallerStackCall


@dataclass(frozen=True)
class ToStandIn:
    """A call to an import that frees or allocates a block, which goes to our stand-in for that import."""

    function: str


Route = ToFunction | ThroughSlot | ToStandIn


class Leaving(NamedTuple):
    """The wipe before a call to an import that may wait, or that does not come back."""

    arguments: int  # how many registers the import takes; the other scratch registers are cleared
    is_longjmp: bool = False
    ends_frames: bool = False  # the frames that cannot be resumed after it are wiped too
    only_if: WaitTest | None = None  # the import waits only if its arguments show this
    # The call is to a function that waits, whose frame would take in old bytes. Only r10 is cleared.
    is_early: bool = False
    is_by_pointer: bool = False  # the import's address is in r11


class BeforeCallback(NamedTuple):
    """What a call or a jump through a pointer does first, if that leads outside the file and its group."""

    clears: tuple[str, ...]
    wipes: bool
    allowance: int = 0  # for the callback, if that is more than the function has reserved


class FrameRow(NamedTuple):
    """What the wipe before leaving needs to know of a frame that it passes, beyond the unwind rules."""

    depth: int = 0  # that no tracked frame answers for
    is_below_rsp: bool = False  # or else that depth counts from the caller's rsp
    may_resume: bool = False  # the function saves its place, as with setjmp
    may_suspend: bool = False  # it has just done so, and may leave a coroutine behind by a longjmp under this call
    is_lost: bool = False  # its use of the stack is unknown, so no walk goes past it


class FrameTable(NamedTuple):
    base: int  # the file's lowest address
    rows: tuple[tuple[int, FrameRow], ...]  # by the start of a function's unwind record, or the last byte of a call
    # In place of those and of the unwind tables, if it is short: each call on the way to a wait, by return address.
    calls: "tuple[tuple[int, FrameLayout, FrameRow], ...] | None"
    fixed_frames: tuple[int, ...]  # the entry points with such a frame that may wait or leave


class Stub(NamedTuple):
    """Added code between one of the library's own calls or tail jumps and its target."""

    route: Route
    mark: Mark | None = None
    hands_over: bool = False  # the target may read stack arguments that a forwarding frame did not copy
    jump: Jump | None = None
    if_unbuffered: int | None = None  # what to mark instead, if the first argument is a stream without a buffer
    leaving: Leaving | None = None
    clears: tuple[str, ...] = ()  # registers that hold only what an earlier callee left

    @property
    def for_unbuffered(self) -> "Stub | None":
        """The stub at which such a call goes on."""
        if self.mark is None or self.if_unbuffered is None:
            return None
        return self._replace(mark=self.mark._replace(reserve=self.if_unbuffered), if_unbuffered=None)


class Door(NamedTuple):
    """Added code that pointers lead to in place of a function that has no trampoline."""

    target: int
    mark: Mark | None
    reads_stack_arguments: bool


class RspWrite(NamedTuple):
    """A write to rsp that passes a mark if it lowers rsp, and sweeps if it raises it."""

    reserve: int  # needed below the new rsp
    keeps_flags: bool
    is_release: bool = False  # it only gives back what the function's marked writes took


class AfterCall(NamedTuple):
    """A sweep at a return address, for a marked call that could not be given an inner frame."""

    reserve: int


class PointerJump(NamedTuple):
    """A jump through a pointer that may leave its function."""

    target: str  # as an operand
    function: tuple[int, int]  # a jump to a place strictly between these stays in the function
    jump: Jump | None
    caller_stack_call: CallerStackCall | None = None
    cold_parts: tuple[tuple[int, int], ...] = ()  # a jump into one of these stays in the function too
    before: BeforeCallback | None = None


class FrameLayout(NamedTuple):
    """Where a function's caller can be found from one of its instructions. Offsets are from the caller's rsp."""

    base: str
    offset: int
    saved: tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Moved:
    """One of the library's instructions, which runs in the added code instead."""

    address: int
    code: bytes
    mnemonic: str
    operands: str
    refers_to: int | None  # the address that a displacement from rip leads to

    @property
    def end(self) -> int:
        return self.address + len(self.code)


# What a detour does around its instruction. An Exit is at a `ret`, and a CallerStackCall at a call through a pointer.
Action = RspWrite | Exit | PointerJump | CallerStackCall


@dataclass(frozen=True)
class DetourStep(Moved):
    action: Action | None = None  # None if the instruction only makes room for the jump
    after_call: AfterCall | None = None  # runs first
    layout: FrameLayout | None = None  # None where the library's unwind rules are missing or unusual

    @property
    def runs_plain_copy(self) -> bool:
        """Whether the step can be checked as a copy of the instruction that goes on to the next step."""
        return not isinstance(self.action, RspWrite | Exit | PointerJump)


class Detour(NamedTuple):
    """Whole instructions that a jump has replaced, and that run in the added code instead."""

    instructions: tuple[DetourStep, ...]
    padding: int = 0  # unused bytes behind them that the jump takes too
    island: int | None = None  # where they are too short even so: a jump nearby, in bytes that another detour frees
    layout_after: FrameLayout | None = None

    @property
    def start(self) -> int:
        return self.instructions[0].address

    @property
    def end(self) -> int:
        return self.instructions[-1].end


class CallbackSite(NamedTuple):
    """A call through a pointer, and the instructions before it that make room for a call to the added code."""

    instructions: tuple[Moved, ...]
    call: CallerStackCall | None
    before: BeforeCallback | None = None  # without `call`
    leaving: Leaving | None = None  # or else this wipe, for a pointer that surely leads to an import

    @property
    def start(self) -> int:
        return self.instructions[0].address

    @property
    def end(self) -> int:
        return self.instructions[-1].end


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
    counts_out: bool = False


class Hooks(NamedTuple):
    """The library's first constructor and last destructor, which ours replace and then run."""

    on_load: int
    on_unload: int  # 0 if nothing is added there


class OwnSlots(NamedTuple):
    """Slots through which the library calls its own exports. As it loads, they are led past the trampolines."""

    targets: tuple[tuple[int, int], ...] = ()  # each slot, and its function
    read_only: tuple[int, int] = (0, 0)  # the start and size of the pages that the loader has protected by then


class MemberSlots(NamedTuple):
    """A member's calls to the others. As it joins, each is led past its trampoline if it has reserved enough."""

    reserves: tuple[tuple[int, int], ...] = ()  # each slot, and the least that a call through it reserves
    read_only: tuple[int, int] = (0, 0)  # as for own slots


class ScratchRegisterSaver(NamedTuple):
    """Calls a trampoline, and gives callers back the scratch registers that they expect to survive."""

    registers: tuple[str, ...]
    copied: int  # bytes of stack arguments that are copied across its frame
    callers: tuple[int, ...] = ()  # if there are any, it acts only for these return addresses


class EntryPatch(NamedTuple):
    """The jump that replaces a function's first instructions in a partial boundary, and leads to its added code."""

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
    # Ranges that hold each call which a frameless entry point can make with no frame above it: start < return <= end.
    frameless_calls: tuple[tuple[int, int], ...] = ()
    own_slots: OwnSlots = OwnSlots()  # noqa: RUF009, since it is a tuple
    member_slots: MemberSlots = MemberSlots()  # noqa: RUF009
    release_wipes: ReleaseWipes = NO_RELEASE_WIPES
    known_callers: KnownCallers | None = None
    frame_table: FrameTable | None = None  # for a file that may wait or leave, or whose group may
    quick_imports: tuple[str, ...] = ()  # a pointer that leads to one of these needs no wipe

    @property
    def entry_patches(self) -> tuple[EntryPatch, ...]:
        return self.partial.entry_patches if self.partial else ()

    @property
    def steps(self) -> list[DetourStep]:
        return [step for detour in self.detours for step in detour.instructions]

    @property
    def leavings(self) -> set[Leaving]:
        return set(filter(None, [*(s.leaving for s in self.stubs), *(site.leaving for site in self.callback_sites)]))

    @property
    def before_callbacks(self) -> set[BeforeCallback]:
        at_calls, at_jumps = (site.before for site in self.callback_sites), (jump.before for jump in self.pointer_jumps)
        return set(filter(None, [*at_calls, *at_jumps]))

    @property
    def walks_frames(self) -> bool:
        return bool(self.leavings) or any(each.wipes for each in self.before_callbacks)

    @property
    def pointer_jumps(self) -> list[PointerJump]:
        return [step.action for step in self.steps if isinstance(step.action, PointerJump)]

    @property
    def caller_stack_calls(self) -> set[CallerStackCall]:
        calls = [jump.caller_stack_call for jump in self.pointer_jumps]
        calls += [stub.route.call for stub in self.stubs if isinstance(stub.route, ToCallerStack)]
        calls += [step.action for step in self.steps if isinstance(step.action, CallerStackCall)]
        calls += [entry.isolated.caller_stack_call for entry in self.trampolines if entry.isolated]
        calls += [site.call for site in self.callback_sites]
        return set(filter(None, calls))

    @property
    def heap_functions(self) -> set[str]:
        """The imports that the library calls through a stand-in."""
        return {stub.route.function for stub in self.stubs if isinstance(stub.route, ToStandIn)}
