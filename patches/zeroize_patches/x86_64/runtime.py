"""Puts together all the code that one library gains."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

from zeroize_patches.specs import (
    RUN_DESCRIPTORS,
    RUN_WIPES,
    Additions,
    Detour,
    Exit,
    FrameTable,
    InsideCall,
    Jump,
    Mark,
    Settings,
    Stub,
    ThroughSlot,
    Trampoline,
)

from . import linking, processor, release_wipes, stand_ins
from .assembler import Assembly
from .isolation import callbacks, switch
from .isolation import parts as isolation_parts
from .relocation import pointer_label
from .system import saving
from .wiping import (
    before_callbacks,
    callers,
    detours,
    exceptions,
    frame_table,
    frames,
    hints,
    inner_frames,
    known_callers,
    leaving,
    leftovers,
    marks,
    partial,
    registers,
    signal_frames,
    stubs,
    trail,
    trampolines,
    tripwire,
    wipe,
)

ON_LOAD, ON_UNLOAD = "on_load", "on_unload"
# Stubs have no names of their own, and share unwind records: few enough to one that a lookup stays quick.
_STUBS_A_ROUTINE = 32


def assemble(additions: Additions) -> Assembly:
    assembly = Assembly()
    assembly.redirects = {hex(patch.real): partial.body_label(patch.real) for patch in additions.entry_patches}
    assembly.redirects |= isolation_parts.redirects(additions.settings.isolation)
    options = *_options(additions), *release_wipes.routines(additions.release_wipes), leaving.routines(additions)
    for source in (
        *_first(additions),
        *_shared(additions),
        *options,
        leftovers.routines(additions),
        before_callbacks.routines(additions),
        *_in_order(additions),
    ):
        assembly.add(source)
    if additions.settings.group:
        assembly.add(linking.group_tables(additions.trampolines, additions.member_slots, assembly.labels))
    if table := additions.frame_table:
        assembly.add(frame_table.table(table, _fixed_frames(additions, table, assembly.labels)))
    if not additions.partial:
        entries = {entry.real: trampolines.entry_label(entry.real) for entry in additions.trampolines}
        entries |= {door.target: stubs.door_label(door.target) for door in additions.doors}
        assembly.labels |= {pointer_label(at): assembly.labels[name] for at, name in entries.items()}
    return assembly


def _fixed_frames(additions: Additions, table: FrameTable, labels: Mapping[str, int]) -> list[tuple[str, int]]:
    chosen = set(table.fixed_frames)
    depths = {
        f"{_wiping_label(entry)}.back": trampolines.LINKAGE + trampolines.wipe_length(entry)
        for entry in additions.trampolines
        if entry.real in chosen
    }
    return sorted(depths.items(), key=lambda pair: labels[pair[0]])


def _wiping_label(entry: Trampoline) -> str:
    return f"isolated_{entry.real:x}" if entry.isolated else trampolines.entry_label(entry.real)


def imports(additions: Additions) -> list[str]:
    """Weak imports, each reached through a slot labelled `slot.NAME`."""
    names: list[str] = []
    if isolation := additions.settings.isolation:
        names += isolation_parts.imports(additions, isolation)
    if (group := additions.settings.group) and group.anchor:
        names.append(group.anchor)
    if additions.settings.may_rely_on_run:
        names.append(RUN_WIPES)
    if any(each.only_if == "blocking" for each in additions.leavings):
        names.append(RUN_DESCRIPTORS)
    names += additions.quick_imports
    if additions.known_callers:
        names += known_callers.IMPORTS
    return list(dict.fromkeys(names))


def _first(additions: Additions) -> Iterator[str]:
    """`is_inside` takes all the added code behind itself to be inside."""
    if group := additions.settings.group:
        yield linking.group_record(group, additions.member_slots)
    if additions.partial:
        yield from (partial.saver(patch.real, patch.saver) for patch in additions.entry_patches if patch.saver)
        yield partial.is_inside(additions.partial.inside)


def _in_order(additions: Additions) -> Iterator[str]:
    """`hand_over` tells what an address is by where it lies, so the order matters."""
    settings, wrapped = additions.settings, {entry.real for entry in additions.trampolines}
    own_slots = dict(additions.own_slots.targets)

    def entries(has_tracked_frame: bool, reads_stack_arguments: bool) -> Iterator[str]:
        for entry in additions.trampolines:
            if (entry.strategy.has_tracked_frame, entry.reads_stack_arguments) == (
                has_tracked_frame,
                reads_stack_arguments,
            ):
                yield trampoline(entry, settings, additions.known_callers is not None)

    def doors(reads_stack_arguments: bool) -> Iterator[str]:
        chosen = (door for door in additions.doors if door.reads_stack_arguments == reads_stack_arguments)
        return _batched(f"doors_{reads_stack_arguments:d}", (stubs.door(door, settings) for door in chosen))

    def stub(spec: Stub) -> str:
        route, expected = spec.route, None
        if isinstance(route, ThroughSlot) and route.slot in own_slots:
            expected = hex(route.target) if spec.hands_over else None
        elif isinstance(route, ThroughSlot) and route.target in wrapped:
            expected = trampolines.entry_label(route.target)
        return stubs.stub(spec, expected, settings)

    bodies = {patch.site: partial.body(patch.real) for patch in additions.entry_patches}
    entrances = release_wipes.entrances(additions.release_wipes)

    def detour(spec: Detour) -> str:
        return bodies.get(spec.start, "") + detours.detour(spec, settings, bool(additions.bare_targets), entrances)

    yield from _batched("stubs", map(stub, additions.stubs))
    yield "detours:"
    yield from _batched("detours", map(detour, additions.detours))
    yield from _batched("callbacks", map(callbacks.site, additions.callback_sites))
    yield "detours_end:"
    yield from doors(False)
    yield from entries(False, False)
    yield _border("tracked_frames")
    yield from (inner_frames.inner_frame(frame, settings, _unwinds(additions)) for frame in _inner_frames(additions))
    yield from entries(True, False)
    yield _border("reading_arguments")
    yield from entries(True, True)
    yield _border("frameless_code")
    yield from entries(False, True)
    yield from doors(True)
    yield from (exceptions.cleanup(cleanup, settings) for cleanup in additions.cleanups)
    if settings.isolation:
        yield callbacks.caller_stack_routines(additions.caller_stack_calls, settings, exceptions.resume())


def _border(label: str) -> str:
    """A byte of its own, since an audit redirects whatever takes the address of a trampoline."""
    return f"{label}:\n.data cc"


def trampoline(entry: Trampoline, settings: Settings, knows_callers: bool) -> str:
    name, prologue = trampolines.entry_label(entry.real), trampolines.prologue(entry, settings)
    if entry.isolated is None:
        return prologue + trampolines.wiping(name, entry, settings)
    inner = _wiping_label(entry)
    after = known_callers.after_isolated_call(name, entry.clearing) if knows_callers else ""
    outer = switch.outer(name, inner, entry, entry.isolated, settings.branch_target, after)
    return f"{prologue}{outer}\n.routine {inner}\n{trampolines.wiping(inner, entry, settings)}"


def _batched(name: str, sources: Iterable[str]) -> Iterator[str]:
    rest, number = iter(sources), 0
    while batch := list(islice(rest, _STUBS_A_ROUTINE)):
        yield "\n".join([f".routine {name}_{number}", *batch])
        number += 1


def _unwinds(additions: Additions) -> bool:
    return any(entry.unwinds for entry in additions.trampolines)


def _inner_frames(additions: Additions) -> list[inner_frames.InnerFrame]:
    branches: list[tuple[Mark | None, Jump | None]] = [(stub.mark, stub.jump) for stub in additions.stubs]
    branches += [(door.mark, None) for door in additions.doors]
    marking = (entry for entry in additions.trampolines if entry.inside_call is InsideCall.MARK)
    branches += [(trampolines.inner_mark(entry), None) for entry in marking if not entry.serves_as_inner_frame]
    branches += [(None, each.jump) for each in additions.pointer_jumps]
    by_label = {frame.label: frame for branch in branches for frame in stubs.frames_of(*branch)}
    return [by_label[label] for label in sorted(by_label)]


def _options(additions: Additions) -> Iterator[str]:
    """What runs as the library loads and unloads, and what --isolate and --wipe-heap add."""
    settings, hooks, starts = additions.settings, additions.hooks, []
    if hooks is None:
        return
    own = hex if additions.partial else pointer_label  # the library's own function may have a trampoline
    if additions.own_slots.targets:
        yield linking.bind_own_slots(additions.own_slots)
        starts.append("call @start_own_slots")
    if settings.group:
        yield linking.join_group(settings.group)
        starts += "call @start_group", "call @detect"  # it may never be called from outside its group
    if additions.known_callers:
        yield known_callers.start(additions.known_callers) + known_callers.clear_unread(additions.known_callers)
        starts.append("call @start_known_callers")
    isolation = settings.isolation
    has_heap = isolation is not None and isolation.has_heap  # it then has stand-ins of its own, and is never unloaded
    if additions.heap_functions and not has_heap:
        yield stand_ins.routines(additions.heap_functions)
        starts.append(f"call @{stand_ins.start_label(additions.heap_functions)}")
    if isolation:
        yield from isolation_parts.routines(additions, isolation)
        starts.append("call @start_isolation")
    if settings.group or (isolation and not has_heap):  # an isolated library is in no group
        yield f".routine {ON_UNLOAD}\n{settings.branch_target}\npush rax\n.cfa rsp, 16\ncall @{own(hooks.on_unload)}"
        yield f"pop rax\n.cfa rsp, 8\njmp @{'leave_group' if settings.group else 'end_isolation'}"
    push, pop = saving("rdi", "rsi", "rdx")  # glibc gives constructors argc, argv and the environment
    yield "\n".join([f".routine {ON_LOAD}", settings.branch_target, push, *starts, pop, f"jmp @{own(hooks.on_load)}"])


def _shared(additions: Additions) -> Iterator[str]:
    settings, entries = additions.settings, additions.trampolines
    clearings = [entry.clearing for entry in entries]
    clearings += [frame.clearing for frame in _inner_frames(additions) if frame.clearing]
    exits = (step.action for step in additions.steps if isinstance(step.action, Exit))
    clearings += [exit.clearing for exit in exits if exit.clearing]
    yield processor.detect(settings, inner_frames.NOTE_PLAIN_CODE)
    yield from (signal_frames.below_signals(settings), registers.clear_apx())
    if _unwinds(additions):
        yield exceptions.routines(settings)
        clearings.append(exceptions.KEEPS_EXCEPTION)
    yield from (hints.routines(), trail.routines(settings), frames.without_frame(settings), frames.release(settings))
    yield from (inner_frames.leaving(settings), inner_frames.hand_over(settings, additions.bare_targets))
    yield callers.is_in_frameless(additions.frameless_calls)
    yield from (marks.sweep(settings), marks.move_rsp(settings), marks.mark(settings), callers.routines(settings))
    has_sparse = any(entry.has_sparse_tripwire for entry in entries)
    yield frames.claim(settings) + tripwire.arm(settings) + (tripwire.arm_sparse() if has_sparse else "")
    tracked = {registers.finish_label(entry.clearing) for entry in entries if entry.strategy.has_tracked_frame}
    finishes = {registers.finish_label(clearing): clearing for clearing in clearings}
    for name in sorted(finishes):
        yield registers.finish(finishes[name], settings, name in tracked, additions.known_callers is not None)
    yield wipe.wipes(settings, {trampolines.wipe_length(entry) for entry in entries}, has_sparse)
