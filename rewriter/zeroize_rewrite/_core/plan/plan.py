"""The Plan: every decision about one library, frozen, before any code is assembled or any byte changed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from zeroize_analysis.facts import ENDLESS
from zeroize_analysis.program.reach import CALLBACK
from zeroize_patches.specs import (
    Additions,
    Door,
    EntryPatch,
    Hooks,
    PartialBoundary,
    ScratchRegisterSaver,
    Settings,
    Stub,
    Trampoline,
    WrapStrategy,
)
from zeroize_patches.x86_64.abi import ANYTHING

from zeroize_rewrite._contract import kept_registers
from zeroize_rewrite._errors import InputError

from .analysed import AnalysedLibrary
from .before_callbacks import Lingering, quick_imports
from .budget import extra_stack
from .callbacks import describe_staying, plan_caller_stack_calls
from .depths import Depths, find_depths
from .entries import SETTLE_RESULTS, EntryPoint, plan_entries, watch_obstacle
from .exits import Exits, plan_cleanups, plan_exits
from .heap import wiping_functions
from .internal_patches import InternalPatchPlanner, function_mark
from .isolation import plan_isolation
from .leaving import plan_frame_table, suspensions, unwiped_waits
from .linking import plan_group, plan_member_slots, plan_own_slots
from .loading import LOAD, UNLOAD, can_import, hooked, is_marked_for_branch_tracking
from .nesting import inner_frames_below, with_nested_calls
from .release_wipes import ReleasePlan, plan_release_wipes
from .reserves import Reserve
from .results import decide_results, kept_for_callers, with_known_callers


@dataclass(frozen=True)
class Boundary:
    """The protected functions and their entry points."""

    entries: tuple[EntryPoint, ...]
    protected: frozenset[int]
    address_loads: Mapping[int, tuple[int, ...]]  # function -> ends of the instructions that take its address
    unwatched: Mapping[int, str | None]  # entry points without a trampoline -> why an audit cannot watch them


@dataclass(frozen=True)
class Plan:
    boundary: Boundary
    additions: Additions
    calls: Mapping[tuple[int, int], Stub | int]  # (site, size) -> a stub, or the function itself
    depths: Depths
    extra_stack: Mapping[int, int]  # by entry point
    usual_extra_stack: int  # on the paths that call no import with an allowance above the slack
    notes: tuple[str, ...]
    releases: ReleasePlan
    unwiped_waits: tuple[str, ...]  # why a call may keep its stack while it waits
    uncleaned: int  # functions that an exception leaves without a wipe
    staying_callbacks: int  # calls that cannot leave a private stack
    lingering: Lingering
    suspensions: tuple[int, ...]  # calls that may leave a coroutine behind, which ends the wipes before a wait


def make_plan(library: AnalysedLibrary) -> Plan:
    image, depths = library.image, find_depths(library)
    entries = plan_entries(library, depths)
    _check_protected_heap(library, entries)
    wrapped = {entry.address for entry in entries if entry.spec}
    protected = library.reachable(wrapped)
    exits = _plan_exits(library, depths, entries, protected)
    entries = [_with_exits(entry, exits) for entry in entries]
    trampolines = tuple(entry.spec for entry in entries if entry.spec)
    doors, bare_targets = _plan_doors(library, depths, entries, protected)

    if library.options.isolate_heap and not any(spec.isolated for spec in trampolines):
        raise InputError(f"{library.path}: --isolate-heap needs an entry point that can be isolated, and it has none")
    wiping = wiping_functions(library, [entry.address for entry in entries if entry.wipes_heap])
    forwarding = [spec.real for spec in trampolines if spec.strategy is WrapStrategy.FORWARDING_FRAME]
    forwarding += [door.target for door in doors if door.mark and door.mark.forwards]
    partial = _plan_entry_patches(library, trampolines, doors)
    entry_patched = {patch.real for patch in partial.entry_patches} if partial else set()
    leaving_calls = plan_caller_stack_calls(library, trampolines)
    releases = plan_release_wipes(library)
    own_slots = plan_own_slots(library, wrapped)
    bound = dict(own_slots.targets)
    inner = InternalPatchPlanner(
        library, depths, exits, protected, wrapped, wiping, entry_patched, leaving_calls, releases.sites, bound
    ).plan(forwarding)
    unwound = exits.functions | inner.sweeping if any(spec.unwinds for spec in trampolines) else ()
    cleanups, problems = plan_cleanups(library, depths, unwound, inner.after_calls, exits)
    stubs = tuple(dict.fromkeys(each for each in inner.calls.values() if isinstance(each, Stub)))
    stubs = tuple(dict.fromkeys([*stubs, *filter(None, (stub.for_unbuffered for stub in stubs))]))
    settings = _settings(library, depths, entries)
    additions = Additions(settings, trampolines, stubs, doors, inner.detours, tuple(cleanups), bare_targets)
    additions = replace(additions, own_slots=own_slots, frameless_calls=_frameless_calls(library, depths))
    if settings.group and settings.group.wipes_for_others:
        additions = replace(additions, member_slots=plan_member_slots(library, inner.calls, depths.reserves))
    releases = releases.beside(inner.detours)
    additions = replace(additions, partial=partial, callback_sites=inner.callbacks.sites, release_wipes=releases.wipes)
    additions = replace(additions, frame_table=plan_frame_table(library, depths, additions))
    if any(each.wipes for each in additions.before_callbacks):
        additions = replace(additions, quick_imports=quick_imports(library))
    if (settings.isolation or additions.heap_functions) and not can_import(image):
        raise InputError(f"{library.path}: it has no relocation table to add to, which --isolate and --wipe-heap need")
    if settings.isolation or additions.heap_functions or settings.group:
        additions = replace(additions, hooks=Hooks(hooked(image, LOAD), hooked(image, UNLOAD)))
    elif bound:
        additions = replace(additions, hooks=Hooks(hooked(image, LOAD), 0))
    additions = with_known_callers(additions, library, any(entry.kept for entry in entries))

    unwatched = {entry.address: watch_obstacle(library, depths, entry.address) for entry in entries if not entry.spec}
    reserves = depths.reserves.functions
    spare = _usual_spare(library, depths, protected)
    inner_frames = inner_frames_below(library, depths) if settings.distrusts_hints else {}
    for_callbacks = max((each.allowance for each in additions.before_callbacks), default=0)

    def extra(spec: Trampoline, most_unused: int = ENDLESS) -> int:
        reserve = reserves[spec.real]
        if CALLBACK in reserve.allowances:
            reserve = replace(reserve, unused=max(reserve.unused, for_callbacks))
        return _extra_stack(spec, reserve, exits, settings, most_unused) + inner_frames.get(spec.real, 0)

    return Plan(
        boundary=Boundary(tuple(entries), protected, _loads_in_place(library, additions), unwatched),
        additions=additions,
        calls=inner.calls,
        depths=depths,
        releases=releases,
        extra_stack=with_nested_calls(
            library, {spec.real: extra(spec) for spec in trampolines}, trampolines, additions.entry_patches
        ),
        usual_extra_stack=max((extra(spec, spare) for spec in trampolines), default=0),
        notes=tuple(
            f"an exception does not wipe as it leaves {problem}: its unwind rules are unusual" for problem in problems
        )
        + describe_staying(inner.callbacks.staying),
        uncleaned=len(problems),
        staying_callbacks=len(inner.callbacks.staying),
        lingering=inner.lingering,
        suspensions=tuple(suspensions(library, depths, protected)),
        unwiped_waits=tuple(unwiped_waits(library, protected)),
    )


def _frameless_calls(library: AnalysedLibrary, depths: Depths) -> tuple[tuple[int, int], ...]:
    """The calls in one function share a range."""
    ranges: list[tuple[int, int]] = []
    for start, end in sorted({(c.address, c.address + c.size) for c in depths.unframed_calls(library.program)}):
        is_same_function = bool(ranges) and library.frames.at(ranges[-1][0]) is library.frames.at(start) is not None
        ranges.append((ranges.pop()[0] if is_same_function else start, end))
    return tuple(ranges)


def _usual_spare(library: AnalysedLibrary, depths: Depths, protected: frozenset[int]) -> int:
    """The most that is reserved and not used, leaving out the functions that call an import with a large allowance."""
    slack, functions, outside = library.budget.spare, library.program.functions, library.assumptions.outside
    plain = (at for at in protected if all(n <= slack for call in functions[at].calls for n in outside(call).values()))
    return max([slack, depths.reserves.unmarked, *(depths.reserves.functions[at].spare for at in plain)])


def _extra_stack(spec: Trampoline, reserve: Reserve, exits: Exits, settings: Settings, most_unused: int) -> int:
    """An exit that is shared with a deeper function wipes that function's reserve."""
    deepest = max([reserve.size, *(exits.by_site[site].reserve for site in spec.exits)])
    return extra_stack(spec, min(reserve.unused, most_unused) + deepest - reserve.size, reserve.is_tracked, settings)


def _loads_in_place(library: AnalysedLibrary, additions: Additions) -> dict[int, tuple[int, ...]]:
    """The instructions that take a function's address and stay in place. One that moves is changed in its detour."""
    before_calls = (each for site in additions.callback_sites for each in site.instructions)
    moved = {each.end for each in (*additions.steps, *before_calls)}
    loads = library.program.address_loads.items()
    return {function: tuple(end for end in ends if end not in moved) for function, ends in loads}


def _plan_entry_patches(
    library: AnalysedLibrary, trampolines: Sequence[Trampoline], doors: Sequence[Door]
) -> PartialBoundary | None:
    part = library.part
    if part is None:
        return None
    savers: dict[int, ScratchRegisterSaver | None] = dict.fromkeys(door.target for door in doors)
    for spec in trampolines:
        registers = kept_for_callers(part.expected[spec.real], part.changed[spec.real])
        callers, copied = part.bounded_calls.get(spec.real, ((), 0))
        savers[spec.real] = ScratchRegisterSaver(registers, max(copied, spec.copied), callers) if registers else None
    entry_patches = (EntryPatch(at, library.room.entry_patch_site(at), savers[at]) for at in sorted(savers))
    return PartialBoundary(tuple(entry_patches), part.inside)


def _plan_exits(
    library: AnalysedLibrary, depths: Depths, entries: Sequence[EntryPoint], protected: frozenset[int]
) -> Exits:
    frameless = {e.address: e.spec.clearing for e in entries if e.spec and e.spec.is_frameless}
    unwrapped = {}
    for address in (entry.address for entry in entries if not entry.spec):
        clearing = decide_results(library.program.functions[address], True, None).clearing
        unwrapped[address] = replace(clearing, results=ANYTHING)
    return plan_exits(library, depths, frameless, unwrapped, protected)


def _with_exits(entry: EntryPoint, exits: Exits) -> EntryPoint:
    """A `ret` that two entry points share keeps the results of both."""
    clearing = exits.clearings.get(entry.address)
    if entry.spec is None or clearing is None:
        return entry
    kept = tuple(dict.fromkeys([*entry.kept, *kept_registers(clearing.results, entry.spec.clearing.results)]))
    return replace(
        entry,
        spec=replace(entry.spec, clearing=clearing, exits=exits.sites[entry.address]),
        kept=kept,
        remedy=SETTLE_RESULTS if kept else None,
    )


def _plan_doors(
    library: AnalysedLibrary, depths: Depths, entries: Sequence[EntryPoint], protected: frozenset[int]
) -> tuple[tuple[Door, ...], tuple[int, ...]]:
    """Gives the doors for functions without a trampoline, and the functions that need a door and cannot have one."""
    program, reserves = library.program, depths.reserves
    wrapped = {entry.address for entry in entries if entry.spec}
    public = set() if library.part else {entry.address for entry in entries} | library.destructors
    may_forward = any(depths.passing[address].forwards or depths.passing[address].hidden for address in protected)
    doors, bare = [], []
    for address in sorted((public | reserves.marked_on_entry) - wrapped):
        passing = depths.passing[address]
        marks = address in reserves.marked_on_entry and address in protected
        reads = may_forward and address in public & program.taken and bool(passing.size or not passing.is_counted)
        if address in program.pinned or address in program.implementations:
            if reads:
                bare.append(address)
        elif marks or reads:
            mark = function_mark(depths, address) if marks else None
            doors.append(Door(address, mark, reads))
    return tuple(doors), tuple(bare)


def _check_protected_heap(library: AnalysedLibrary, entries: Sequence[EntryPoint]) -> None:
    """An entry point that does not open the key would fault on the library's own blocks."""
    for entry in entries if library.options.isolate_heap and not library.part else ():
        is_shut = entry.grade == "uncovered" or (entry.spec is not None and entry.spec.isolated is None)
        if is_shut:
            why = entry.not_isolated or f"{entry.reason}; give {entry.remedy}"
            raise InputError(f"{library.path}: under --isolate-heap {entry.names[0]} could not reach the heap: {why}")


def _settings(library: AnalysedLibrary, depths: Depths, entries: Sequence[EntryPoint]) -> Settings:
    options = library.options
    settings = Settings(
        signals=library.budget.signals,
        handler_allowance=library.handler_allowance,
        strategy=options.strategy,
        step=options.step,
        clear=tuple(sorted(set(options.clear))),
        speculative=options.attacker == "speculative",
        branch_tracking=is_marked_for_branch_tracking(library.image),
        isolation=plan_isolation(library, depths, [entry.spec for entry in entries if entry.spec]),
        most_below=library.budget.most_below,
        is_partial=library.part is not None,
        distrusts_hints=options.distrust_hints,
        group=plan_group(library, {e.address: e.grade for e in entries}, {e.address for e in entries if e.spec}),
    )
    has_plain_frames = settings.uses_tripwire and not settings.isolation and not settings.is_partial
    return replace(settings, may_rely_on_run=library.is_for_run and has_plain_frames and can_import(library.image))
