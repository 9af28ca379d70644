"""Puts together all the code that one library gains."""

from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from zeroize_patches.specs import Detour, Settings, Stub, Trampoline

from . import processor
from .assembler import Assembly
from .heap import stand_ins
from .isolation import private_stacks, stack_lifetime, switch
from .system import saving
from .wiping import exceptions, records, registers, stubs, trampolines, tripwire, wipe

ON_LOAD, ON_UNLOAD = "on_load", "on_unload"
# Stubs have no names of their own, and share unwind records: few enough to one that a lookup stays quick.
_STUBS_A_ROUTINE = 32


class Hooks(NamedTuple):
    """The library's first constructor and last destructor, which ours stand in for."""

    on_load: int
    on_unload: int


def assemble(
    entries: Sequence[Trampoline],
    call_stubs: Collection[Stub],
    pointer_stubs: Collection[Stub],
    detours: Sequence[Detour],
    settings: Settings,
    hooks: Hooks,
) -> Assembly:
    assembly = Assembly()
    for source in (*_shared(entries, settings), *_options(entries, _releases(call_stubs), settings, hooks)):
        assembly.add(source)
    for entry in entries:
        assembly.add(trampolines.trampoline(entry, settings))
    wrapped = {entry.real for entry in entries}
    inner = {trampolines.inner_stub(entry) for entry in entries if entry.from_inside == "mark"}
    ordered = iter(sorted({*call_stubs, *pointer_stubs, *inner}, key=stubs.stub_label))
    while batch := list(islice(ordered, _STUBS_A_ROUTINE)):
        assembly.add(f".routine stubs_{batch[0].target:x}_{len(assembly.routines)}")
        for stub in batch:
            expected = trampolines.entry_label(stub.target) if stub.target in wrapped else None
            assembly.add(stubs.stub(stub, expected, settings, stub in pointer_stubs))
    if detours:
        assembly.add("\n".join([".routine detours", ".outermost", *map(stubs.detour, detours)]))
    return assembly


def imports(entries: Sequence[Trampoline], call_stubs: Collection[Stub], settings: Settings) -> list[str]:
    """Weak imports, each reached through a slot labelled `slot.NAME`."""
    names = [exceptions.PERSONALITY, exceptions.RESUME] if any(entry.unwinds for entry in entries) else []
    releases = _releases(call_stubs)
    return names + [*stack_lifetime.IMPORTS] * bool(settings.isolation) + stand_ins.imports(releases) * bool(releases)


def _releases(call_stubs: Collection[Stub]) -> set[str]:
    return {stub.release for stub in call_stubs if stub.release}


def _options(entries: Sequence[Trampoline], releases: set[str], settings: Settings, hooks: Hooks) -> Iterator[str]:
    """What --isolate and --wipe-heap add. Only these need code to run as the library loads."""
    endbr = "endbr64" * settings.branch_tracking
    if releases:
        yield stand_ins.routines(releases)
    if settings.isolation:
        yield stack_lifetime.lifetime(settings.isolation, endbr) + stack_lifetime.provide(settings.isolation)
        yield switch.failures() + private_stacks.shut_key()
        if any(entry.unwinds for entry in entries):
            yield private_stacks.give_back("give_back_and_resume", exceptions.resume(8))
        yield private_stacks.take(settings.isolation)
        yield private_stacks.give_back("give_back", "lfence\n" * settings.is_fenced + "ret")
        yield f".routine {ON_UNLOAD}\n{endbr}\npush rax\n.cfa rsp, 16\ncall @{hooks.on_unload:#x}"
        yield "pop rax\n.cfa rsp, 8\njmp @end_isolation"
    if starts := ["call @start_heap"] * bool(releases) + ["call @start_isolation"] * bool(settings.isolation):
        push, pop = saving("rdi", "rsi", "rdx")  # glibc gives constructors argc, argv and the environment
        yield "\n".join([f".routine {ON_LOAD}", endbr, push, *starts, pop, f"jmp @{hooks.on_load:#x}"])


def _shared(entries: Sequence[Trampoline], settings: Settings) -> list[str]:
    unwinds = any(entry.unwinds for entry in entries)
    clearings = [entry.clearing for entry in entries] + [exceptions.KEEPS_EXCEPTION] * unwinds
    finishes = {registers.finish_label(clearing): clearing for clearing in clearings}
    leaves = {trampolines.leave_label(entry): entry.clearing for entry in entries if entry.copied is None}
    return [
        processor.detect(settings),
        records.allocate(),
        exceptions.routines(settings) * unwinds,
        tripwire.arm(settings),
        records.enter(),
        records.mark(settings),
        *(f"{records.leave(name)}\njmp @{registers.finish_label(leaves[name])}" for name in sorted(leaves)),
        *(registers.finish(finishes[name], settings) for name in sorted(finishes)),
        wipe.wipes(settings, {trampolines.wipe_length(entry) for entry in entries}),
    ]
