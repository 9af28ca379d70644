"""Puts together all the code that one library gains."""

from collections.abc import Collection, Sequence
from itertools import islice

from . import exceptions, processor, records, registers, stubs, trampolines, tripwire, wipe
from .assembler import Assembly
from .specs import Detour, Entry, Settings, Stub

# Stubs have no names of their own, and share unwind records: few enough to one that a lookup stays quick.
_STUBS_A_ROUTINE = 32


def assemble(
    entries: Sequence[Entry],
    call_stubs: Collection[Stub],
    pointer_stubs: Collection[Stub],
    detours: Sequence[Detour],
    settings: Settings,
) -> Assembly:
    assembly = Assembly()
    for source in _shared(entries, settings):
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


def imports(entries: Sequence[Entry]) -> list[str]:
    """Weak imports, each reached through a slot labelled `slot.NAME`."""
    return [exceptions.PERSONALITY, exceptions.RESUME] if any(entry.unwinds for entry in entries) else []


def _shared(entries: Sequence[Entry], settings: Settings) -> list[str]:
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
