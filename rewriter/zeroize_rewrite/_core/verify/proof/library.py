"""Proves each shape of added code in a hardened library, and counts what is left without a proof."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from zeroize_analysis.elf.image import Image
from zeroize_patches.specs import (
    RUN_WIPES,
    CallerStackCall,
    Door,
    Exit,
    InsideCall,
    Mark,
    PointerJump,
    RspWrite,
    Stub,
    ThroughSlot,
    ToCallerStack,
    ToFunction,
    ToSetjmp,
    ToStandIn,
    Trampoline,
    WrapStrategy,
)

from zeroize_rewrite._core.manifest import Manifest
from zeroize_rewrite._core.verify.breach import BreachError, blaming
from zeroize_rewrite._core.verify.contracts import import_slots
from zeroize_rewrite._progress import SILENT, Progress
from zeroize_rewrite._reports.model import Proof

from .code import AddedCode, Decoded, Mem, Number, Reg
from .paths import Explorer
from .semantics import Semantics
from .shapes import LENGTH, RESERVE, Instance, Length, ShapeReader
from .terms import TRUE, Sum, at_least, either, unknown
from .theorems import DETOUR_WORDS, Destination, Theorems
from .world import LINKAGE, World

# The loop that copies stack arguments is followed round by round, and the time grows with the square.
MOST_COPIED = 2048
_TOO_MANY_ARGUMENTS = f"with more than {MOST_COPIED} bytes of stack arguments"
# The lengths and reserves that are tried first. These only decide how fast the proof is.
_LEAST_LENGTH, _GRAIN, _MOST, _FEW_COPIED = 256, 32, 1 << 29, 64
Parameters = Mapping[str, Sum]


class _Obligation(NamedTuple):
    """Those with the same `claims` and shape have one proof, for which any of them can stand."""

    kind: str
    name: str
    instance: Instance
    claims: Hashable
    prove: Callable[[Parameters], int | None]  # may give how much of the length is not the function's to use
    reserve: int = 0
    copied: int = 0
    least_reserve: int = 1  # for which the proof is tried first


def prove_library(hardened: Image, manifest: Manifest, length: Length, progress: Progress = SILENT) -> Proof:
    return _Prover(hardened, manifest, length).prove(progress)


class _Prover:
    def __init__(self, hardened: Image, manifest: Manifest, length: Length) -> None:
        code = AddedCode(hardened, manifest.code, manifest)
        self._manifest, self._length, self._reader = manifest, length, ShapeReader(code, manifest)
        self._explorer = Explorer(code, Semantics(hardened, manifest.data, import_slots(hardened, RUN_WIPES)))
        self._world = World(self._explorer, manifest.settings)
        self._theorems = Theorems(self._world)
        self._frameless: list[tuple[Instance, Trampoline]] = []
        self._left: Counter[str] = Counter()

    def prove(self, progress: Progress) -> Proof:
        obligations = [*self._entries(), *self._stubs(), *self._doors(), *self._detours()]
        shapes = defaultdict[Hashable, list[_Obligation]](list)
        for each in obligations:
            shapes[each.kind, each.instance.shape, each.claims].append(each)
        progress.begin(f"proving {len(shapes)} shapes of added code")
        for done, group in enumerate(shapes.values(), 1):
            self._prove_shape(group)
            progress.advance(done, len(shapes))
        self._left["landing pads for exceptions"] += sum(entry.unwinds for _, entry in self._manifest.entries)
        self._left["routines that keep a caller's registers"] += sum(
            bool(p.patch.saver) for p in self._manifest.entry_patches
        )
        self._left["wipes in release functions"] += len(self._manifest.release_wipes.all)
        proved = Counter(each.kind for each in obligations)
        return Proof(shapes=len(shapes), proved=dict(proved), not_proved=dict(+self._left))

    def _prove_shape(self, group: Sequence[_Obligation]) -> None:
        """For every usual length and reserve at once. Where that fails, for each that the file has."""
        # A frame with many arguments needs a length to match.
        least = min(each.instance.parameters.get(LENGTH, 0) for each in group) if group[0].copied > _FEW_COPIED else 0
        usual = {LENGTH: range(max(least, _LEAST_LENGTH), _MOST, _GRAIN), RESERVE: range(group[0].least_reserve, _MOST)}
        if all(value in usual[name] for each in group for name, value in each.instance.parameters.items()):
            with suppress(BreachError):
                self._prove_for(group, {name: _any_of(name, values) for name, values in usual.items()})
                return
        alike = defaultdict[Hashable, list[_Obligation]](list)
        for each in group:
            alike[tuple(each.instance.parameters.items())].append(each)
        for same in alike.values():
            with blaming(f"the proof fails for {same[0].name}"):
                values = {RESERVE: 0, **same[0].instance.parameters}
                self._prove_for(same, {name: Sum(value) for name, value in values.items()})

    def _prove_for(self, group: Sequence[_Obligation], parameters: Parameters) -> None:
        first = group[0]
        self._explorer.instance, self._explorer.stop = first.instance.instructions, None
        self._explorer.semantics.names = {}
        if LENGTH in first.instance.parameters:  # that it covers the reserve is checked below, for each instance
            depth = parameters[LENGTH] + LINKAGE
            self._world.use(parameters, depth, at_least(depth, parameters[RESERVE]))
        else:
            self._world.use(parameters, parameters[RESERVE])
        frame = first.prove(parameters)
        if frame is not None and any(
            each.instance.parameters[LENGTH] + LINKAGE - frame < each.reserve for each in group
        ):
            raise BreachError("it wipes less than its reserve")

    def _entries(self) -> Iterator[_Obligation]:
        for offset, entry in self._manifest.entries:
            if entry.isolated or entry.copied > MOST_COPIED:
                self._left["isolated trampolines" if entry.isolated else f"trampolines {_TOO_MANY_ARGUMENTS}"] += 1
                continue
            start, name = self._manifest.code + offset, f"the trampoline of {entry.real:#x}"
            instance = self._reader.entry(offset, entry, self._length)
            claims = entry.strategy, entry.copied, entry.clearing, entry.inside_call, entry.frees_r10
            yield _Obligation(
                "trampolines",
                name,
                instance,
                claims,
                partial(self._trampoline, instance, entry),
                entry.reserve,
                entry.copied,
            )
            if entry.is_frameless and not any(instance.shape == known.shape for known, _ in self._frameless):
                self._frameless.append((instance, entry))
            if entry.inside_call is not InsideCall.WIPE:
                yield _Obligation(
                    "ways in from inside", name, instance, claims, partial(self._from_inside, start, entry)
                )

    def _trampoline(self, instance: Instance, entry: Trampoline, parameters: Parameters) -> int:
        return self._theorems.trampoline(instance.start, entry, parameters[LENGTH], _ending(instance, entry.real))

    def _from_inside(self, start: int, entry: Trampoline, parameters: Parameters) -> None:
        self._world.use(parameters, parameters[RESERVE])
        destination = Destination(entry.real, keeps_r11=False, has_own_frame=entry.serves_as_inner_frame)
        mark = (
            Mark(entry.reserve, None if entry.is_frameless else entry.copied, may_clobber_r10_r11=entry.frees_r10)
            if entry.inside_call is InsideCall.MARK
            else None
        )
        caller = either(self._world.is_from_inside, self._world.is_from_member)
        self._theorems.call_path(start, destination, mark, parameters[RESERVE], caller)

    def _stubs(self) -> Iterator[_Obligation]:
        for offset, stub in self._manifest.stubs:
            if reason := _why_not(stub) or self._why_not_mark(stub.mark):
                self._left[f"stubs {reason}"] += 1
                continue
            start, destination = self._manifest.code + offset, self._destination(stub)
            instance, claims = self._reader.stub(offset, stub), stub.mark and stub.mark[1:]
            yield _Obligation(
                "stubs", f"the stub at {start:#x}", instance, claims, partial(self._stub, start, destination, stub)
            )

    def _destination(self, stub: Stub) -> Destination:
        route = stub.route
        if isinstance(route, ToFunction):
            return Destination(route.target)
        assert isinstance(route, ThroughSlot)
        trampoline = self._reader.expected(route)
        return Destination(route.target, route.slot, route.plt, trampoline, keeps_r11=trampoline is None)

    def _why_not_mark(self, mark: Mark | None) -> str | None:
        if mark is None or mark.copied is None:
            return None
        return _TOO_MANY_ARGUMENTS if mark.copied > MOST_COPIED else None

    def _stub(self, start: int, destination: Destination, stub: Stub, parameters: Parameters) -> None:
        self._theorems.call_path(start, destination, stub.mark, parameters[RESERVE])

    def _doors(self) -> Iterator[_Obligation]:
        for offset, door in self._manifest.doors:
            if reason := self._why_not_mark(door.mark):
                self._left[f"doors {reason}"] += 1
                continue
            start = self._manifest.code + offset
            instance = self._reader.door(offset, door)
            claims = door.mark and door.mark[1:]
            yield _Obligation(
                "doors", f"the door of {door.target:#x}", instance, claims, partial(self._door, start, door)
            )

    def _door(self, start: int, door: Door, parameters: Parameters) -> None:
        self._theorems.call_path(start, Destination(door.target), door.mark, parameters[RESERVE])

    def _detours(self) -> Iterator[_Obligation]:
        starts = {place.address: self._manifest.code + place.start for place in self._manifest.moved}
        copies = {place.address: self._manifest.code + place.copy for place in self._manifest.moved}
        last = {detour.instructions[-1].address for _, detour in self._manifest.detours}
        for moved in self._manifest.additions.steps:
            start, name = starts[moved.address], f"the detour for {moved.address:#x}"
            action = moved.action
            if isinstance(action, CallerStackCall):
                self._left["detours that leave a private stack"] += 1
            elif isinstance(action, PointerJump):
                self._left["detours that jump through a pointer"] += 1
            elif moved.after_call and action:
                self._left["detours with two tasks at one instruction"] += 1
            elif moved.after_call:
                places = {"return address": moved.address, "copy": copies[moved.address]}
                instance = self._reader.read(start, places, {RESERVE: moved.after_call.reserve}, copies[moved.address])
                prove = partial(self._after_call, start, moved.address, copies[moved.address])
                yield _Obligation("sweeps after a call", name, instance, None, prove)
            elif isinstance(action, RspWrite) and not _is_arithmetic(self._explorer.code.at(copies[moved.address])):
                self._left["detours that set rsp from memory or by `leave`"] += 1
            elif isinstance(action, RspWrite):
                following = moved.end if moved.address in last else starts[moved.end]
                instance = self._reader.read(start, {"next": following}, {RESERVE: action.reserve})
                prove = partial(self._rsp_write, start, copies[moved.address], following, action.is_release)
                claims = copies[moved.address] - start, action.is_release
                yield _Obligation("writes to rsp", name, instance, claims, prove, least_reserve=DETOUR_WORDS)
            elif isinstance(exit := action, Exit):
                parameters = {RESERVE: exit.reserve}
                if exit.clearing:
                    parameters[LENGTH] = self._length(
                        Trampoline(0, exit.reserve, WrapStrategy.PATCH_EXITS, 0, exit.clearing)
                    )
                instance = self._reader.read(start, {}, parameters)
                leave = partial(self._exit, instance, exit)
                yield _Obligation("returns of frameless functions", name, instance, exit[1:], leave, exit.reserve)

    def _after_call(self, start: int, return_address: int, following: int, parameters: Parameters) -> None:
        self._explorer.stop = following
        self._world.use(parameters, parameters[RESERVE] + 8)
        self._theorems.sweep_after_call(start, return_address, parameters[RESERVE], following)

    def _rsp_write(self, start: int, copy: int, following: int, is_release: bool, parameters: Parameters) -> None:
        self._explorer.stop = following
        self._world.use(parameters, parameters[RESERVE] + 8)
        self._theorems.rsp_write(start, self._explorer.code.at(copy), parameters[RESERVE], following, is_release)

    def _exit(self, instance: Instance, exit: Exit, parameters: Parameters) -> int | None:
        world, theorems = self._world, self._theorems
        if exit.clearing:
            for trampoline, entry in self._frameless:
                self._explorer.instance = {**trampoline.instructions, **instance.instructions}
                theorems.frameless_exit(
                    trampoline.start, entry, parameters[LENGTH], instance.start, exit.clearing, instance.shape
                )
        world.use(parameters, parameters[RESERVE])
        caller = either(world.is_from_inside, world.is_from_member) if exit.clearing else TRUE
        theorems.sweeping_return(instance.start, parameters[RESERVE], exit, caller)
        return 0 if exit.clearing else None


def _is_arithmetic(moved: Decoded) -> bool:
    """On whole registers and constants."""
    if moved.name == "and":
        mask = moved.operands[1]
        return isinstance(mask, Number) and mask.value < 0 and (-mask.value).bit_count() == 1
    parts = [
        part
        for each in moved.operands
        for part in (each[:2] if isinstance(each, Mem) and moved.name == "lea" else [each])
    ]
    is_whole = all(
        part is None or isinstance(part, Number) or (isinstance(part, Reg) and part.size == 8) for part in parts
    )
    return is_whole and moved.name in ("add", "sub", "lea", "mov", "xchg")


def _why_not(stub: Stub) -> str | None:
    if isinstance(stub.route, ToStandIn):
        return "that wipe the heap"
    if isinstance(stub.route, ToCallerStack | ToSetjmp):
        return "that leave a private stack"
    if stub.clears:
        return "that clear registers for code outside"
    if stub.leaving:
        return "that wipe before the library waits or leaves"
    if stub.if_unbuffered:
        return "that look at a stream"
    if stub.hands_over:
        return "that hand over"
    return "for a frameless function's tail jump" if stub.jump else None


def _ending(instance: Instance, real: int) -> Hashable:
    """The instructions from the call on, where they run straight to code that all instances share."""
    instructions = instance.instructions
    ending: list[Decoded] = []
    calls = [at + found.size for at, found in instructions.items() if found.name == "call" and found.target == real]
    at = calls[0] if len(calls) == 1 else 0
    while at in instructions and instructions[at].target not in instructions:
        ending.append(instructions[at])
        if not instructions[at].falls_through:
            return tuple(ending)
        at += instructions[at].size
    return instance.start


def _any_of(name: str, values: range) -> Sum:
    return unknown(name, 0, len(values) - 1) * values.step + values.start
