"""Builds the report of a rewrite."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.unwinders import hides_unwinder
from zeroize_analysis.program.bounds import Bounded
from zeroize_patches.specs import ALL_PARTS
from zeroize_patches.x86_64 import release_wipes
from zeroize_patches.x86_64.abi import SCALAR
from zeroize_patches.x86_64.wiping.exceptions import UNWINDER

from zeroize_rewrite._core.patch.apply import Hardened
from zeroize_rewrite._core.plan.analysed import AnalysedLibrary
from zeroize_rewrite._core.plan.cross_check import CheckedPlan
from zeroize_rewrite._core.plan.entries import EntryPoint
from zeroize_rewrite._core.plan.plan import Plan
from zeroize_rewrite._reports.envelope import tool_version
from zeroize_rewrite._reports.model import (
    Allowance,
    Change,
    Choices,
    Entry,
    EntryKind,
    File,
    Frame,
    RealCode,
    Report,
    WipedAllocator,
)
from zeroize_rewrite._reports.text import printable_path

from .boundary import boundary_notes, describe_boundary
from .cross_check import describe_cross_check
from .dependencies import deep_dependencies
from .limits import find_limits, left_to_run, notes_without_run
from .outside import OutsideCode

_FRAMES_PILE_UP = "The figures for extra stack count a recursion once. Each further level takes at least 64 bytes more."
# A generated library may have paths of thousands of frames.
_LONGEST_PATH = 64
_PARTS = {
    "stack": "the stack",
    "general": "general registers",
    "vector": "vector, mask and x87 registers",
    "flags": "the flags",
}


_HANDLERS = {
    "any": "signals wait while the library's own code runs",
    "alternate-stack": "a signal handler without an alternate stack ends the process if it interrupts a call",
    "none": "a signal handler ends the process if it interrupts a call",
}
_KEYS = {
    "use": "without protection keys other threads can read it during a call; with them, {signals}",
    "require": "loading fails without protection keys; with them, {signals}",
    "off": "without protection keys, other threads can read it during a call",
}


def describe_file(path: Path, data: bytes) -> File:
    return File(printable_path(path), hashlib.sha256(data).hexdigest(), len(data))


def describe(
    checked: CheckedPlan,
    hardened: Hardened,
    output: Path,
    written: bool,
    runs: int,
    real_code: RealCode | None,
    notes: list[str],
) -> Report:
    library, plan = checked.library, checked.plan
    options, knowledge, manifest = library.options, library.knowledge, hardened.manifest
    trampolines = {entry.real: manifest.code + offset for offset, entry in manifest.entries}
    outside = OutsideCode(library, plan)
    allowances = list(outside.allowances.values())
    if manifest.settings.signals != "ignore":
        size = manifest.settings.handler_allowance
        allowances.append(Allowance("signal handler", size, "below the kernel's frame", "signal"))
    limits = find_limits(library, plan)
    notes = [
        *notes,
        *boundary_notes(library),
        *outside.advice(),
        *(limit.note for limit in limits if limit.note),
        *notes_without_run(library, plan),
        *knowledge.notes,
        *library.allowances.notes,
        *library.program.notes,
        *plan.notes,
        *hardened.notes,
        *_notes(library, plan),
    ]
    in_releases = release_wipes.most_stack(plan.additions.release_wipes)
    return Report(
        tool_version=tool_version(),
        input=describe_file(library.path, library.image.data),
        output=describe_file(output, hardened.data),
        written=written,
        group=[*map(printable_path, library.membership.names)]
        if library.membership and manifest.settings.group
        else [],
        settings=Choices(
            signals=manifest.settings.signals,
            strategy=options.strategy,
            step=options.step,
            clear=list(manifest.settings.clear),
            attacker=options.attacker,
            isolate=options.isolate or options.isolate_heap,
            protection_keys=options.protection_keys,
            wipe_heap=options.wipe_heap or options.isolate_heap,
            profile=knowledge.profile.source if knowledge.profile else None,
            policies=[printable_path(path) for path in options.policies],
            headers=[printable_path(path) for path in options.headers],
            extra_stack=options.extra_stack,
            cross_check=options.cross_check,
            signal_handlers=options.signal_handlers,
            isolate_heap=options.isolate_heap,
            distrust_hints=options.distrust_hints,
            wipe_allocators=options.wipe_allocators,
        ),
        weakened=list(_weakened(library, plan)),
        notes=[printable_path(note) for note in notes],
        assumptions=_assumptions(plan),
        limits=[limit.text for limit in limits],
        left_to_run=list(left_to_run(library, plan)),
        dependencies={printable_path(path): digest for path, digest in library.allowances.dependencies.items()},
        allowances=allowances,
        extra_stack=max(plan.extra_stack.values(), default=0) + in_releases,
        usual_extra_stack=plan.usual_extra_stack + in_releases,
        verified_runs=runs,
        entries=[_entry(checked, outside, entry, trampolines.get(entry.address)) for entry in plan.boundary.entries],
        changes=_changes(library.image, hardened),
        pointer_imports=outside.pointer_imports,
        deep_dependencies=deep_dependencies(library, plan),
        cross_check=describe_cross_check(checked),
        boundary=describe_boundary(library),
        real_code=real_code,
        allocators=[
            WipedAllocator(each.name, [function.name for function in each.functions], each.gaps)
            for each in plan.releases.allocators
        ],
    )


def _entry(checked: CheckedPlan, outside: OutsideCode, entry: EntryPoint, trampoline: int | None) -> Entry:
    library, plan, second = checked.library, checked.plan, checked.second_bounds.get(entry.address)
    bound, reserve = plan.depths.bounds[entry.address], plan.depths.reserves.functions[entry.address]
    return Entry(
        name=entry.names[0],
        aliases=entry.names[1:],
        kind=_kind(library, entry.address),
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
        kept=list(entry.kept),
        allowances={name: plan.depths.reserves.allowances[name] for name in sorted(reserve.allowances)}
        if entry.spec
        else {},
        isolated=bool(entry.spec and entry.spec.isolated and not entry.spec.isolated.caller_stack_call),
        protects_heap=bool(entry.spec and entry.spec.isolated and entry.spec.isolated.protects_heap),
        not_isolated=entry.not_isolated,
        wipes_heap=entry.wipes_heap,
        hands_over=entry.hands_over,
        extra_stack=plan.extra_stack.get(entry.address),
        rests_on=outside.rests_on(reserve.allowances) if entry.grade == "assumed" else None,
        second_bound=second.size if second else None,
        unfollowed=str(second.unfollowed) if second and second.unfollowed else None,
    )


def _kind(library: AnalysedLibrary, address: int) -> EntryKind:
    if address in library.exports:
        return "export"
    return "call" if library.part and not library.part.xrefs.is_taken(address) else "table"


def _notes(library: AnalysedLibrary, plan: Plan) -> list[str]:
    notes = []
    if callers := plan.additions.known_callers:
        notes.append(f"kept registers are cleared all the same after {len(callers.sites):,} examined calls, if unread")
    if isolation := plan.additions.settings.isolation:
        keys = _KEYS[isolation.keys].format(signals=_HANDLERS[library.options.signal_handlers])
        notes.append(f"a private stack has {isolation.stack_size >> 10} KiB; {keys}")
    for allocator in (each for each in plan.releases.allocators if each.switch):
        notes.append(f"{allocator.name} now hand each released block to `free`, where `run` or --wipe-heap wipes it")
    if library.options.wipe_allocators and not library.allocators.profiles:
        notes.append("--wipe-allocators found no allocator in the file")
    if library.options.isolate_heap:
        notes += _protected_heap(plan)
    if any(entry.wipes_heap for entry in plan.boundary.entries):
        notes.append("under an allocator that lacks malloc_usable_size, blocks are not wiped, and loading says so")
        if not plan.additions.heap_functions and not library.options.isolate_heap:
            notes.append("--wipe-heap found no call to free, realloc or operator delete")
    return notes


def _protected_heap(plan: Plan) -> Iterator[str]:
    count = sum(bool(entry.isolated and entry.isolated.protects_heap) for entry in plan.additions.trampolines)
    if count:
        yield (
            f"{count} entry points allocate under the key, and a caller that reads such a block faults;"
            " name those whose results it reads with `readable_results` in a --policy"
        )
    else:
        yield "its blocks are protected only in a call from another file that has --isolate-heap"
    if any(entry.grade == "waived" for entry in plan.boundary.entries):
        yield "a waived entry point does not open the key, and faults if it reaches a protected block"


def _weakened(library: AnalysedLibrary, plan: Plan) -> Iterator[str]:
    options, budget, reserves = library.options, library.budget, plan.depths.reserves
    yield from (f"--clear leaves {_PARTS[part]} as they are" for part in ALL_PARTS if part not in options.clear)
    yield from (f"a call keeps what it has used while it waits or leaves, since {why}" for why in plan.unwiped_waits)
    if options.signals == "ignore":
        yield "--signals ignore leaves a signal's copy of the registers on the stack"
    if any(entry.unwinds for entry in plan.additions.trampolines) and hides_unwinder(library.image):
        yield "it has a private copy of LLVM's or libunwind's unwinder, under which an exception leaves frames unwiped"
    if budget.room is None:
        return
    limit = f"--extra-stack {options.extra_stack}"
    if budget.signals != options.signals:
        yield f"{limit} has no room for a signal's frame, so its copy of the registers is left on the stack"
    elif budget.most_below:
        yield f"{limit} wipes {budget.most_below} bytes for a signal, too few on a thread that has used AMX"
    if cut := sorted(name for name, size in reserves.allowances.items() if size > budget.room):
        yield f"{limit} wipes only {budget.room} bytes under code outside the file: {', '.join(cut)}"
    if clamped := sorted(reserves.clamped & plan.boundary.protected):
        yield f"{limit} may leave the deepest bytes of these functions: {', '.join(map(library.program.name, clamped))}"
    if any(entry.unwinds for entry in plan.additions.trampolines) and (budget.most_below or 0) < UNWINDER:
        yield f"{limit} may leave what the unwinder saves when an exception passes"


def _assumptions(plan: Plan) -> list[str]:
    entries = [entry for entry in plan.boundary.entries if entry.spec]
    if (isolation := plan.additions.settings.isolation) and isolation.has_heap:
        heap = "Only what the file's own code allocates is protected: not its globals, nor what libc allocates for it."
    elif any(entry.wipes_heap for entry in entries):
        heap = "Heap blocks are wiped as the library frees them, but not while they live or when other code frees them."
    elif plan.releases.sites:
        heap = "Of the heap, only what passes the release functions that this report lists is wiped."
    else:
        heap = "The heap is not wiped."
    found = [
        "Code outside the file stays within its allowance; so does a function interposed for one of the library's own.",
        "A pointer that the library keeps to itself is written only by instructions that the analysis saw.",
        "The caller's buffers and contexts are not wiped, nor are the frames of a call that is still open.",
        heap,
        "A call that code outside the file leaves by longjmp, and a signal taken on an alternate stack, are not wiped.",
        "A callback gets the registers that may hold an argument as they are; an earlier callee's result may be one.",
        "A call wipes before a callback, and where the file itself calls the C library to wait.",
    ]
    is_tracked = any(plan.depths.reserves.functions[entry.address].is_tracked for entry in entries)
    if is_tracked and plan.additions.settings.distrusts_hints:
        found.append(_FRAMES_PILE_UP)
    if plan.additions.partial:
        found.append(
            "Code outside the boundary is not wiped after, so a key that it copies to its own frame stays there."
        )
    if handing := sum(1 for entry in entries if entry.hands_over):
        found.append(
            f"{handing} entry points may end by jumping to code whose arguments are unknown. The stack is then wiped"
            " before the jump, and the registers that can hold arguments are left to that code."
        )
    if scalars := sum(1 for entry in entries if _is_taken_for_scalar(entry)):
        found.append(
            f"{scalars} entry points are taken to return all of rax; a void or narrower one may leave a value there."
        )
    return found


def _is_taken_for_scalar(entry: EntryPoint) -> bool:
    is_scalar = entry.spec is not None and entry.spec.clearing.results == SCALAR
    return is_scalar and bool(re.search("scalar|profile", entry.results_from or ""))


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
    for stock_load, load in zip(stock.loads, image.loads, strict=False):
        if load.address < stock_load.address:
            changes.append(Change(load.address, stock_load.address - load.address, "added function slots"))
    added = zip(image.loads[len(stock.loads) :], ("added code", "added data", "added tables"), strict=True)
    return changes + [Change(load.address, load.size, purpose) for load, purpose in added]
