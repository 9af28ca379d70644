"""Builds the report of a rewrite."""

import hashlib
import re
from importlib.metadata import version
from pathlib import Path

from zeroize_analysis.elf.image import Image
from zeroize_analysis.program.bounds import Bounded
from zeroize_analysis.program.reach import CALLBACK, LAZY_BINDING
from zeroize_patches.specs import ALL_PARTS
from zeroize_patches.x86_64.abi import SCALAR
from zeroize_patches.x86_64.wiping import tripwire

from zeroize_rewrite._elf.apply import Hardened
from zeroize_rewrite._plan.analysed import AnalysedLibrary
from zeroize_rewrite._plan.entries import EntryPoint
from zeroize_rewrite._plan.isolation import unwiped_releases
from zeroize_rewrite._plan.reserves import SLACK

from .model import Allowance, Change, Choices, Entry, File, Frame, Report

# A generated library may have paths of thousands of frames.
_LONGEST_PATH = 64
_PARTS = {
    "stack": "the stack",
    "general": "general registers",
    "vector": "vector, mask and x87 registers",
    "flags": "the flags",
}


_KEYED = "signals wait until a call returns, and a fibre cannot resume a call on another thread"
_KEYS = {
    "use": "without protection keys other threads can read it during a call; with them, " + _KEYED,
    "require": "loading fails without protection keys; with them, " + _KEYED,
    "off": "without protection keys, other threads can read it during a call",
}


def describe_file(path: Path, data: bytes) -> File:
    return File(printable_path(path), hashlib.sha256(data).hexdigest(), len(data))


def printable_path(path: Path | str) -> str:
    return str(path).encode(errors="surrogateescape").decode(errors="backslashreplace")


def describe(
    library: AnalysedLibrary, hardened: Hardened, output: Path, written: bool, runs: int, notes: list[str]
) -> Report:
    options, knowledge, manifest = library.knowledge.options, library.knowledge, hardened.manifest
    trampolines = {entry.real: manifest.code + offset for offset, entry in manifest.entries}
    sources = {CALLBACK: "the user's code, called through a pointer", LAZY_BINDING: "the loader's resolver"}
    allowances = [
        Allowance(
            name,
            size,
            sources.get(name) or ("policy" if name.startswith("declared ") else library.allowances.describe(name)[1]),
        )
        for name, size in sorted(library.reserves.allowances.items())
    ]
    if options.signals != "ignore":
        allowances.append(Allowance("signal handler", manifest.settings.handler_allowance, "below the kernel's frame"))
    notes = [*notes, *knowledge.notes, *library.allowances.notes, *library.program.notes, *_notes(library, hardened)]
    return Report(
        tool_version=version("zeroize-rewrite"),
        input=describe_file(library.path, library.image.data),
        output=describe_file(output, hardened.data),
        written=written,
        settings=Choices(
            signals=options.signals,
            strategy=options.strategy,
            step=options.step,
            clear=list(manifest.settings.clear),
            attacker=options.attacker,
            isolate=options.isolate,
            protection_keys=options.protection_keys,
            wipe_heap=options.wipe_heap,
            profile=knowledge.profile.source if knowledge.profile else None,
            policies=[printable_path(path) for path in options.policies],
            headers=[printable_path(path) for path in options.headers],
        ),
        weakened=[f"--clear leaves {_PARTS[part]} as they are" for part in ALL_PARTS if part not in options.clear]
        + ["--signals ignore leaves a signal's copy of the registers on the stack"] * (options.signals == "ignore"),
        notes=[printable_path(note) for note in notes],
        assumptions=_assumptions(hardened),
        dependencies={printable_path(path): digest for path, digest in library.allowances.dependencies.items()},
        allowances=allowances,
        extra_stack=max([SLACK, *library.reserves.allowances.values()]) + tripwire.SPAN + tripwire.SPACING,
        verified_runs=runs,
        entries=[_entry(library, entry, trampolines.get(entry.address)) for entry in hardened.entries],
        changes=_changes(library.image, hardened),
    )


def _entry(library: AnalysedLibrary, entry: EntryPoint, trampoline: int | None) -> Entry:
    bound, reserve = library.bounds[entry.address], library.reserves.functions[entry.address]
    return Entry(
        name=entry.names[0],
        aliases=entry.names[1:],
        kind="export" if entry.address in library.exports else "table",
        address=entry.address,
        trampoline=trampoline,
        grade=entry.grade,
        reason=entry.reason,
        remedy=entry.remedy,
        tracked=entry.spec is not None and reserve.is_tracked,
        bound=bound.size if isinstance(bound, Bounded) else None,
        path=[Frame(*step) for step in bound.path(_LONGEST_PATH)] if isinstance(bound, Bounded) else [],
        reserve=entry.spec.reserve if entry.spec else None,
        stack_arguments=entry.stack_arguments,
        results_from=entry.results_from,
        kept=entry.kept,
        allowances={name: library.reserves.allowances[name] for name in sorted(reserve.allowances)}
        if entry.spec
        else {},
        isolated=bool(entry.spec and entry.spec.isolated),
        not_isolated=entry.not_isolated,
        wipes_heap=entry.wipes_heap,
    )


def _notes(library: AnalysedLibrary, hardened: Hardened) -> list[str]:
    notes, program = [], library.program
    blind = [
        address for address in sorted(program.escaping) if library.reach[address].lost or address in program.pinned
    ]
    if blind and CALLBACK in library.reserves.allowances:
        names = ", ".join(map(program.name, blind))
        notes.append(f"a call through a pointer may reach these, whose depth is not recorded: {names}")
    if any(
        entry.spec and library.reach[entry.address].unwinds and not entry.spec.unwinds for entry in hardened.entries
    ):
        notes.append("the library has no relocation table to add to, so an exception passes without a wipe")
    if isolation := hardened.manifest.settings.isolation:
        notes.append(f"a private stack has {isolation.stack_size >> 10} KiB; {_KEYS[isolation.keys]}")
    if any(entry.wipes_heap for entry in hardened.entries):
        notes.append("under an allocator that lacks malloc_usable_size, blocks are not wiped, and loading says so")
        if names := ", ".join(unwiped_releases(library)):
            notes.append(f"a block that is released through a pointer to {names} is not wiped")
        if not any(stub.release for _, stub in hardened.manifest.stubs):
            notes.append("--wipe-heap found no call to free, realloc or operator delete")
    return notes


def _assumptions(hardened: Hardened) -> list[str]:
    scalars = sum(
        1
        for entry in hardened.entries
        if entry.spec
        and entry.spec.clearing.results == SCALAR
        and re.search("scalar|profile", entry.results_from or "")
    )
    return [
        "Code outside the file stays within its allowance; so does a function interposed for one of the library's own.",
        "A pointer that the library keeps to itself is written only by instructions that the analysis saw.",
        "The caller's buffers and contexts, the heap, and threads that the library starts are not wiped.",
        "A call that is left by longjmp, and a signal taken on an alternate stack, are not wiped.",
    ] + [
        f"{scalars} entry points are taken to return all of rax; a void or narrower one may leave a value there."
    ] * bool(scalars)


def _changes(stock: Image, hardened: Hardened) -> list[Change]:
    """By comparing the two files, so that nothing is missing; an edit only lends its purpose."""
    image, changes = Image(hardened.data), list[Change]()
    purposes = {at + n: edit.purpose for at, edit in hardened.edits.items() for n in range(len(edit.content))}
    for load in stock.loads:
        old, new = (int.from_bytes(each.read(load.address, load.file_size), "little") for each in (stock, image))
        for run in re.finditer(rb"[^\0]+(?:\0{1,3}[^\0]+)*", (old ^ new).to_bytes(load.file_size, "little")):
            address, purpose = load.address + run.start(), purposes.get(load.address + run.start(), "loader's tables")
            if changes and purpose == "loader's tables" == changes[-1].purpose and changes[-1].address >= load.address:
                address = changes.pop().address
            changes.append(Change(address, load.address + run.end() - address, purpose))
    added = zip(image.loads[len(stock.loads) :], ("added code", "added data", "added tables"), strict=True)
    return changes + [Change(load.address, load.size, purpose) for load, purpose in added]
