"""The stored form of a manifest in format 3.

The names of a dataclass's fields and the order of a tuple's are released, and must not change. A type that has no
record here is stored as it stands.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import msgspec
from zeroize_patches.release_specs import NO_RELEASE_WIPES, ReleaseWipes
from zeroize_patches.specs import (
    AfterCall,
    BeforeCallback,
    CallbackSite,
    CallerStackCall,
    Cleanup,
    Clearing,
    Detour,
    DetourStep,
    Door,
    Exit,
    FrameLayout,
    Hooks,
    InsideCall,
    Isolated,
    Jump,
    Leaving,
    Mark,
    MemberSlots,
    Moved,
    OwnSlots,
    PointerJump,
    Route,
    RspWrite,
    SecretOutput,
    Settings,
    Stub,
    ThroughSlot,
    ToCallerStack,
    ToFunction,
    ToSetjmp,
    ToStandIn,
    Trampoline,
    WrapStrategy,
)

from .columns import by_columns, by_rows
from .model import AddedBytes, Bookkeeping, Manifest, MovedPlace, PartialPlaces

VERSION = 3
_Shape = Literal["fixed", "tracked", "forwarding", "frameless"]
_FromInside = Literal["jump", "mark"] | None
_SHAPES: dict[WrapStrategy, _Shape] = {
    WrapStrategy.FIXED_FRAME: "fixed",
    WrapStrategy.TRACKED_FRAME: "tracked",
    WrapStrategy.FORWARDING_FRAME: "forwarding",
    WrapStrategy.PATCH_EXITS: "frameless",
}
_FROM_INSIDE: dict[InsideCall, _FromInside] = {InsideCall.WIPE: None, InsideCall.JUMP: "jump", InsideCall.MARK: "mark"}
_STRATEGIES = {shape: strategy for strategy, shape in _SHAPES.items()}
_INSIDE_CALLS = {word: call for call, word in _FROM_INSIDE.items()}


@dataclass(frozen=True)
class _IsolatedRecord:
    """The fields of `Isolated`, in the same order."""

    stack_arguments: int
    outputs: tuple[SecretOutput, ...] = ()
    is_generous: bool = False
    protects_heap: bool = False
    way_out: CallerStackCall | None = None


@dataclass(frozen=True)
class TrampolineRecord:
    real: int
    reserve: int
    shape: _Shape
    copied: int
    clearing: Clearing
    unwinds: bool = False
    from_inside: _FromInside = None
    isolated: _IsolatedRecord | None = None
    headroom: int = 0
    frees_r10: bool = False
    exits: tuple[int, ...] = ()
    is_taken: bool = False
    serves_as_inner_frame: bool = False
    is_branch_target: bool = True
    is_offered: bool = False
    has_sparse_tripwire: bool = False

    @classmethod
    def of(cls, spec: Trampoline) -> Self:
        fields: dict[str, Any] = vars(spec) | {
            "isolated": spec.isolated and _IsolatedRecord(*vars(spec.isolated).values())
        }
        shape, from_inside = _SHAPES[fields.pop("strategy")], _FROM_INSIDE[fields.pop("inside_call")]
        return cls(shape=shape, from_inside=from_inside, **fields)

    def spec(self) -> Trampoline:
        fields: dict[str, Any] = vars(self) | {"isolated": self.isolated and Isolated(*vars(self.isolated).values())}
        strategy, inside_call = _STRATEGIES[fields.pop("shape")], _INSIDE_CALLS[fields.pop("from_inside")]
        return Trampoline(strategy=strategy, inside_call=inside_call, **fields)


class StubRecord(NamedTuple):
    target: int
    mark: Mark | None = None
    slot: int | None = None
    plt: int | None = None
    stand_in: str | None = None
    hands_over: bool = False
    jump: Jump | None = None
    caller_stack_call: CallerStackCall | None = None
    is_setjmp: bool = False
    if_unbuffered: int | None = None
    leaving: Leaving | None = None
    clears: tuple[str, ...] = ()

    @classmethod
    def of(cls, stub: Stub) -> Self:
        route = stub.route
        record = cls(0, stub.mark, hands_over=stub.hands_over, jump=stub.jump, if_unbuffered=stub.if_unbuffered)
        record = record._replace(leaving=stub.leaving, clears=stub.clears)
        if isinstance(route, ToStandIn):
            return record._replace(stand_in=route.function)
        if isinstance(route, ToFunction):
            return record._replace(target=route.target)
        return record._replace(
            target=route.target,
            slot=route.slot,
            plt=route.plt,
            caller_stack_call=route.call if isinstance(route, ToCallerStack) else None,
            is_setjmp=isinstance(route, ToSetjmp),
        )

    def spec(self) -> Stub:
        return Stub(self._route(), self.mark, self.hands_over, self.jump, self.if_unbuffered, self.leaving, self.clears)

    def _route(self) -> Route:
        if self.stand_in:
            return ToStandIn(self.stand_in)
        if self.slot is None:
            return ToFunction(self.target)
        if self.caller_stack_call:
            return ToCallerStack(self.target, self.slot, self.plt, self.caller_stack_call)
        return (ToSetjmp if self.is_setjmp else ThroughSlot)(self.target, self.slot, self.plt)


class _MovedRecord(NamedTuple):
    address: int
    code: bytes
    mnemonic: str
    operands: str
    refers_to: int | None = None
    rsp_write: RspWrite | None = None
    exit: Exit | None = None
    pointer_jump: PointerJump | None = None
    after_call: AfterCall | None = None
    layout: FrameLayout | None = None
    caller_stack_call: CallerStackCall | None = None

    @classmethod
    def of(cls, moved: Moved) -> Self:
        record = cls(moved.address, moved.code, moved.mnemonic, moved.operands, moved.refers_to)
        if not isinstance(moved, DetourStep):
            return record
        action = moved.action
        return record._replace(
            rsp_write=action if isinstance(action, RspWrite) else None,
            exit=action if isinstance(action, Exit) else None,
            pointer_jump=action if isinstance(action, PointerJump) else None,
            caller_stack_call=action if isinstance(action, CallerStackCall) else None,
            after_call=moved.after_call,
            layout=moved.layout,
        )

    def step(self) -> DetourStep:
        action = self.rsp_write or self.exit or self.pointer_jump or self.caller_stack_call
        return DetourStep(*self[:5], action, self.after_call, self.layout)


class _DetourRecord(NamedTuple):
    instructions: tuple[_MovedRecord, ...]
    padding: int = 0
    island: int | None = None
    layout_after: FrameLayout | None = None

    @classmethod
    def of(cls, detour: Detour) -> Self:
        return cls(tuple(map(_MovedRecord.of, detour.instructions)), *detour[1:])

    def spec(self) -> Detour:
        return Detour(tuple(record.step() for record in self.instructions), *self[1:])


class _CallbackRecord(NamedTuple):
    instructions: tuple[_MovedRecord, ...]
    call: CallerStackCall | None
    before: BeforeCallback | None = None
    leaving: Leaving | None = None

    @classmethod
    def of(cls, site: CallbackSite) -> Self:
        return cls(tuple(map(_MovedRecord.of, site.instructions)), *site[1:])

    def spec(self) -> CallbackSite:
        return CallbackSite(tuple(Moved(*record[:5]) for record in self.instructions), *self[1:])


@dataclass(frozen=True, kw_only=True)
class _ManifestRecord:
    stock_sha256: str
    code_sha256: str
    settings: Settings
    code: int
    data: int
    entries: tuple[tuple[int, TrampolineRecord], ...]
    stubs: tuple[tuple[int, StubRecord], ...]
    detours: tuple[tuple[int, _DetourRecord], ...]
    unwrapped: tuple[tuple[int, int, str | None], ...] = ()
    doors: tuple[tuple[int, Door], ...] = ()
    moved: tuple[MovedPlace, ...] = ()
    hand_over: int | None = None
    cleanups: tuple[Cleanup, ...] = ()
    bare_targets: tuple[int, ...] = ()
    hooks: Hooks | None = None
    added: AddedBytes
    partial: PartialPlaces | None = None
    callback_sites: tuple[tuple[int, _CallbackRecord], ...] = ()
    ways_out: int | None = None
    release_wipes: ReleaseWipes = NO_RELEASE_WIPES
    own_slots: OwnSlots = OwnSlots()  # noqa: RUF009, since it is a tuple
    waiting_fixed_frame: int | None = None
    member_slots: MemberSlots = MemberSlots()  # noqa: RUF009
    own_slot_rows: int | None = None
    frameless_calls: tuple[tuple[int, int], ...] = ()
    bookkeeping: Bookkeeping | None = None
    version: Literal[3] = 3


def encode(manifest: Manifest) -> bytes:
    fields: dict[str, Any] = vars(manifest) | {
        "entries": [(at, TrampolineRecord.of(entry)) for at, entry in manifest.entries],
        "stubs": [(at, StubRecord.of(stub)) for at, stub in manifest.stubs],
        "detours": [(at, _DetourRecord.of(detour)) for at, detour in manifest.detours],
        "callback_sites": [(at, _CallbackRecord.of(site)) for at, site in manifest.callback_sites],
    }
    del fields["outdated"], fields["realloc_over_allocates"]  # these follow from the format
    record = _ManifestRecord(ways_out=fields.pop("outside_code"), **fields)
    return msgspec.json.encode(by_columns(msgspec.to_builtins(record)))


def parse(content: bytes) -> Any:
    return by_rows(msgspec.json.decode(content))


def decode(parsed: Any) -> Manifest:
    fields = vars(msgspec.convert(parsed, _ManifestRecord))
    for table in ("entries", "stubs", "detours", "callback_sites"):
        fields[table] = tuple((at, record.spec()) for at, record in fields[table])
    del fields["version"]
    return Manifest(outside_code=fields.pop("ways_out"), **fields)
