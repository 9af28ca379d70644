"""Decides which calls wipe before they wait or leave, and what that wipe must know of the frames above them."""

import re
from collections.abc import Collection, Iterator
from itertools import islice

from zeroize_analysis.facts import CallSite, Function
from zeroize_analysis.libc import SETJMPS
from zeroize_analysis.program.reach import call_order
from zeroize_analysis.program.saved_places import calls_after_zero
from zeroize_patches.specs import Additions, FrameLayout, FrameRow, FrameTable, Leaving, WrapStrategy
from zeroize_patches.x86_64.abi import ARGUMENTS
from zeroize_patches.x86_64.wiping.frame_table import LARGEST_LISTED, MOST_LISTED
from zeroize_patches.x86_64.wiping.leaving import OWN_STACK

from zeroize_rewrite._reports.text import some
from zeroize_rewrite._system.linking import read_linking

from .analysed import AnalysedLibrary
from .depths import Depths
from .layouts import Layouts
from .leaving_imports import LEAVING, LONGJMPS, SELDOM_WAITS, TESTS_UNDER_RUN, UNDER_MUSL, WAIT_TESTS, WAITS

# After a call to one of these, other code may resume a frame, or read it as a longjmp passes.
_SAVES_PLACE = re.compile(r"setjmp|(get|swap)context|vfork|_pthread_cleanup_push")
_MOST_NAMED = 5


def obstacle(library: AnalysedLibrary) -> str | None:
    if library.budget.room is not None and library.budget.room < OWN_STACK:
        return f"--extra-stack {library.options.extra_stack} has no room to find its frames"
    # No walk can tell where such a stack ends.
    return f"the file has {library.stack_switch}" if library.stack_switch else None


def plan_leaving(library: AnalysedLibrary, depths: Depths, functions: Collection[Function]) -> dict[int, Leaving]:
    """By call site."""
    if obstacle(library):
        return {}
    calls = [call for function in functions for call in function.calls if _has_one_target(call)]
    calls = [call for call in calls if not library.room.moves_call(call.address)]
    waiters = {at for at in _waiters(library) if not depths.passing[at].needs_r10}
    early = (call for call in calls if not call.is_tail and not waiters.isdisjoint(call.functions))
    found = {call.address: Leaving(len(ARGUMENTS), is_early=True) for call in early}
    is_for_musl = read_linking(library.path, library.image.data).is_for_musl
    return found | {call.address: each for call in calls if (each := _before_import(library, call, is_for_musl))}


def _has_one_target(call: CallSite) -> bool:
    """With -fno-plt, and in Rust, a loop keeps an import's address in a register."""
    is_import = len(call.imports) == 1 and not (call.functions or call.is_open or call.is_tail)
    return call.route != "pointer" or is_import


def _waiters(library: AnalysedLibrary) -> set[int]:
    """The functions that wait themselves, or surely call one that does. In a program they may have an entry patch."""
    found, waits = set[int](), WAITS - SELDOM_WAITS
    for address in () if library.part else call_order(library.program):
        calls = (call for call in library.program.functions[address].calls if _has_one_target(call))
        if any(
            waits.intersection(call.imports) or (call.on_every_path and found & {*call.functions}) for call in calls
        ):
            found.add(address)
    return found


def _before_import(library: AnalysedLibrary, call: CallSite, is_for_musl: bool) -> Leaving | None:
    name = call.imports[0] if call.imports else ""
    if name not in LEAVING:
        return None
    # Above an isolated call lies another stack, and above a program's boundary code that was not analysed.
    knows_frames = not (library.options.isolate or library.options.isolate_heap or library.part)
    test = (TESTS_UNDER_RUN if library.is_for_run else WAIT_TESTS).get(name)
    test = UNDER_MUSL.get(test, test) if is_for_musl else test
    is_longjmp = name in LONGJMPS
    return Leaving(LEAVING[name], is_longjmp, is_longjmp and knows_frames, test, False, call.route == "pointer")


def plan_frame_table(library: AnalysedLibrary, depths: Depths, additions: Additions) -> FrameTable | None:
    if not additions.settings.group and not additions.walks_frames:
        return None
    frames = [entry for entry in additions.trampolines if entry.strategy is WrapStrategy.FIXED_FRAME]
    fixed = tuple(entry.real for entry in frames if entry.real in library.leaving)
    is_small = max([library.image.end - library.image.start, *(entry.reserve for entry in frames)]) < LARGEST_LISTED
    # The others have frames of further kinds, in other members or in the added code.
    is_plain = not (additions.settings.group or additions.settings.isolation or library.part)
    calls = _listed_calls(library, depths, MOST_LISTED - len(fixed)) if is_small and is_plain else None
    rows = tuple(_rows_by_record(library, depths).items()) if calls is None else ()
    return FrameTable(library.image.start, rows, calls, fixed)


def _calls_on_the_way(library: AnalysedLibrary) -> Iterator[tuple[Function, CallSite]]:
    """Those whose return address a walk may meet."""
    for address in sorted(library.leaving):
        function = library.program.functions[address]
        for call in (call for call in function.calls if not call.is_tail):
            if call.is_open or not library.leaving.isdisjoint(call.functions) or LEAVING.keys() & call.imports:
                yield function, call


def _listed_calls(
    library: AnalysedLibrary, depths: Depths, most_rows: int
) -> tuple[tuple[int, FrameLayout, FrameRow], ...] | None:
    calls = list(islice(_calls_on_the_way(library), MOST_LISTED + 1))
    rows: dict[int, FrameRow] = {}
    for function, call in calls:
        row = _row(library, depths, function)
        may_suspend = row.may_resume and call in _after_saving(library, function)
        _merge(rows, call.address + call.size, row._replace(may_suspend=may_suspend))
    if len(calls) + sum(map(any, rows.values())) > most_rows:
        return None
    layouts = Layouts(library)
    return tuple((back, layout, row) for back, row in rows.items() if (layout := layouts.at(back - 1)))


def _rows_by_record(library: AnalysedLibrary, depths: Depths) -> dict[int, FrameRow]:
    rows: dict[int, FrameRow] = {}
    for address, function in library.program.functions.items():
        row = _row(library, depths, function) if address in library.leaving or function.lost else FrameRow()
        sites = [address, *(call.address for call in function.calls if not call.is_tail)] if any(row) else []
        for record in filter(None, map(library.frames.at, sites)):  # a function's cold part has one of its own
            _merge(rows, record.start, row)
        for call in _after_saving(library, function) if row.may_resume else ():
            _merge(rows, call.address + call.size - 1, FrameRow(may_suspend=True))
    return rows


def _after_saving(library: AnalysedLibrary, function: Function) -> list[CallSite]:
    """The calls that a function can make between saving its place and being resumed there."""
    saving = [call for call in function.calls if _SAVES_PLACE.search(" ".join(call.imports))]
    is_plain = bool(saving) and all(SETJMPS.issuperset(call.imports) and not call.is_open for call in saving)
    return calls_after_zero(library.image, function, saving) if is_plain else list(function.calls)


def suspensions(library: AnalysedLibrary, depths: Depths, protected: Collection[int]) -> Iterator[int]:
    """The calls under which a longjmp may leave a coroutine behind. Its call then wipes nothing before it waits."""
    functions = [library.program.functions[address] for address in sorted(library.leaving.intersection(protected))]
    jumping = {each.address for each in functions if any(LONGJMPS.intersection(call.imports) for call in each.calls)}
    saving = [each for each in functions if jumping and _row(library, depths, each).may_resume]
    for function in saving:
        if len(saving) == 1 and function.address not in library.reachable(function.callees):
            continue  # no frame above can be resumed
        for call in _after_saving(library, function):
            if LONGJMPS.intersection(call.imports) or jumping & library.reachable(call.functions):
                yield call.address


def _merge(rows: dict[int, FrameRow], address: int, row: FrameRow) -> None:
    """Two functions may share code."""
    rows[address] = FrameRow(*map(max, row, rows.get(address, row)))  # type: ignore[arg-type]


def _row(library: AnalysedLibrary, depths: Depths, function: Function) -> FrameRow:
    by_pointer = any(map(_SAVES_PLACE.search, library.program.escaping_imports))
    may_resume = any(
        any(map(_SAVES_PLACE.search, call.imports))
        or any(depths.reach[callee].needs_caller for callee in call.functions)
        or (call.is_open and by_pointer)
        for call in function.calls
    )
    row = FrameRow(may_resume=may_resume, is_lost=bool(function.lost) or bool(obstacle(library)))
    if function.address not in depths.unframed:
        return row
    reserve = depths.reserves.functions[function.address]
    if not function.marked_writes:
        return row._replace(depth=reserve.size)
    below = max((reserve.size - call.depth.fixed for call in function.calls if not call.depth.is_marked), default=0)
    return row._replace(depth=max(below, reserve.below_marks), is_below_rsp=True)


def unwiped_waits(library: AnalysedLibrary, protected: Collection[int]) -> Iterator[str]:
    """Completes "a call may keep its stack while it waits or after it has left:"."""
    program = library.program
    functions = [program.functions[address] for address in sorted(library.leaving.intersection(protected))]
    calls = [(function, call) for function in functions for call in function.calls]
    if not any(call.is_open or LEAVING.keys() & call.imports for _, call in calls):
        return
    if why := obstacle(library):
        yield why
        return
    on_the_way = (pair for pair in _calls_on_the_way(library) if pair[0].address in protected)
    layouts = Layouts(library)
    unwalkable = {
        program.name(function.address)
        for function, call in on_the_way
        if library.frames.at(call.address) is None
        or (function.marked_writes and layouts.at(call.address + call.size - 1) is None)
    }
    if unwalkable:
        yield f"the unwind rules of {some(sorted(unwalkable), _MOST_NAMED)} are missing or unusual"
