"""Gives each entry point its grade, and describes the trampoline that earns that grade."""

from dataclasses import dataclass

from zeroize_analysis.elf.structures import IFUNC
from zeroize_analysis.facts import Problem
from zeroize_analysis.libc import UNKNOWN_ALLOWANCE
from zeroize_analysis.program.bounds import Bounded
from zeroize_analysis.program.reach import Reach
from zeroize_patches.specs import InsideCall, Trampoline, WrapStrategy
from zeroize_patches.x86_64.abi import ANYTHING, VOID, Results
from zeroize_patches.x86_64.wiping.inner_frames import copy_area

from zeroize_rewrite._contract import Grade

from .analysed import AnalysedLibrary
from .depths import Depths, handed_over
from .heap import wants_wiped_heap
from .isolation import plan_isolated
from .linking import calls_group, is_offered, looping_through_slots
from .loading import starts_with_endbr
from .part import Part
from .reserves import Reserve
from .results import ResultPlanner, fit_to_callers
from .strategy import Passing, inside_call, trampoline_strategy

_WAIVE = "a `waive` in a --policy"
_ENTER_HIGHER = f"--entry for the function that calls it, or {_WAIVE}"
SETTLE_RESULTS = "--header FILE, --returns scalar, or `returns` in a --policy"


@dataclass(frozen=True)
class EntryPoint:
    address: int
    names: list[str]
    grade: Grade
    reason: str
    remedy: str | None = None
    spec: Trampoline | None = None
    stack_arguments: int | None = None  # None where their number is open
    kept: tuple[str, ...] = ()
    results_from: str | None = None
    not_isolated: str | None = None  # why, where it was asked for
    wipes_heap: bool = False
    hands_over: str | None = None  # where the call may end before the code that it jumps to has run


def plan_entries(library: AnalysedLibrary, depths: Depths) -> list[EntryPoint]:
    addresses = sorted(library.public if library.part else library.public | handed_over(library, depths.passing))
    looping = looping_through_slots(library, depths.reserves)
    results = ResultPlanner(library)
    has_open = any(call.is_open and not call.is_tail for call in depths.unframed_calls(library.program))
    return [_decide(library, depths, results, address, address in looping, has_open) for address in addresses]


def _is_unresolved(library: AnalysedLibrary, address: int) -> bool:
    """Whether this is an IFUNC resolver whose choices are unknown. gcc also exports resolvers as plain functions."""
    if library.program.implementations.get(address) != ():
        return False
    return any(symbol.value == address and symbol.type == IFUNC for _, symbol in library.image.exports)


def _interception_obstacle(
    library: AnalysedLibrary, passing: Passing, reach: Reach, address: int
) -> tuple[Problem, str] | None:
    """Why no added code can run between this function and its caller, and the remedy."""
    if _is_unresolved(library, address):
        return Problem(
            "what this IFUNC resolver chooses is not known", address
        ), f"--entry for each choice, or {_WAIVE}"
    if pinned := library.program.pinned.get(address):
        remedy = f"--entry {address:#x} if it is a function, or {_WAIVE}" if pinned.address == address else _WAIVE
        return pinned, _ENTER_HIGHER if library.part else remedy
    if library.part and address in library.part.obstacles:
        return library.part.obstacles[address], _ENTER_HIGHER
    is_pointed_to = address in library.exports or address in library.program.taken or address in library.constructors
    if not library.part and not is_pointed_to:
        return Problem("no pointer to it is found that could be redirected", address), _WAIVE
    if needs_caller := reach.needs_caller:
        return needs_caller, _WAIVE
    if library.program.functions[address].saves_scratch:
        return Problem("it preserves scratch registers, which its caller may count on", address), _WAIVE
    if (unusual := passing.unusual) and not reach.lost:
        return Problem(f"it keeps to another calling convention: {unusual.reason}", unusual.address), _WAIVE
    return None


def _obstacle(library: AnalysedLibrary, passing: Passing, reach: Reach, address: int) -> tuple[Problem, str] | None:
    if found := _interception_obstacle(library, passing, reach, address):
        return found
    if lost := reach.lost:
        return lost, f"a `depth` in a --policy, or {_WAIVE}"
    if no_strategy := passing.obstacle:
        problem = Problem(
            f"its stack arguments cannot be counted, and there is {no_strategy.reason}", no_strategy.address
        )
        return problem, f"--header FILE, `stack_bytes` in a --policy, or {_WAIVE}"
    return None


def _limit_obstacle(library: AnalysedLibrary, depths: Depths, address: int) -> tuple[Problem, str] | None:
    passing, room = depths.passing[address], library.budget.room
    if (
        room is not None
        and passing.gets_frame
        and depths.reserves.functions[address].unused + copy_area(passing.size) > room
    ):
        return Problem(
            "a copy of its stack arguments would pass the limit", address
        ), f"more --extra-stack, or {_WAIVE}"
    return None


def watch_obstacle(library: AnalysedLibrary, depths: Depths, address: int) -> str | None:
    """Why an audit cannot intercept this entry point. Unlike a trampoline, it needs no depth."""
    found = _interception_obstacle(library, depths.passing[address], depths.reach[address], address)
    return str(found[0]) if found else None


def reason_not_to_wrap(library: AnalysedLibrary, passing: Passing, reach: Reach, address: int) -> str | None:
    """Why the function gets no trampoline, as far as that is known before the reserves are."""
    found = _without_trampoline(library, passing, reach, address)
    return found.reason if found else None


def _without_trampoline(library: AnalysedLibrary, passing: Passing, reach: Reach, address: int) -> EntryPoint | None:
    is_resolver = _is_unresolved(library, address)
    names, function = library.names(address), library.program.functions[address]
    if waiver := library.knowledge.waiver(names):
        return EntryPoint(address, names, "waived", waiver)
    if reach.is_constant and not is_resolver:
        return EntryPoint(address, names, "untouched", "it only returns a constant", stack_arguments=0)
    may_be_data = address in library.program.pinned and not library.part
    never_returns = not (function.returns or reach.unwinds or reach.lost or address in library.leaving)
    # A thread's main loop needs the key of a protected heap like any other function, and must wipe for its group.
    needs_frame = never_returns and (library.options.isolate_heap or calls_group(library, address)) and not library.part
    needs_frame = needs_frame and not _obstacle(library, passing, reach, address)
    if never_returns and not is_resolver and not may_be_data and not needs_frame:
        return EntryPoint(address, names, "untouched", "it never returns")
    if library.part and address in library.program.pinned and library.part.xrefs.is_thunk(address):
        return EntryPoint(address, names, "untouched", "it only jumps on to another function")
    if obstacle := _obstacle(library, passing, reach, address):
        return EntryPoint(address, names, "uncovered", str(obstacle[0]), obstacle[1])
    return None


def _sparse_tripwire_will_do(library: AnalysedLibrary, address: int, reserve: Reserve) -> bool:
    """A wipe before a wait looks for the whole tripwire, which also notices code that passes its allowance."""
    budget = library.budget
    has_tripwire = budget.signals == "detect" and "stack" in library.options.clear and not library.is_for_run
    may_be_passed = reserve.size >= UNKNOWN_ALLOWANCE or library.allowances.rarely_passed & reserve.allowances
    return has_tripwire and not (may_be_passed or library.part) and address not in library.leaving


def _decide(
    library: AnalysedLibrary,
    depths: Depths,
    results: ResultPlanner,
    address: int,
    is_looping: bool,
    has_open: bool,
) -> EntryPoint:
    names, function, reach = library.names(address), library.program.functions[address], depths.reach[address]
    if found := _without_trampoline(library, depths.passing[address], reach, address):
        return found
    if obstacle := _limit_obstacle(library, depths, address):
        return EntryPoint(address, names, "uncovered", str(obstacle[0]), obstacle[1])

    if problem := results.obstacle(address):
        return EntryPoint(address, names, "uncovered", str(problem), _WAIVE)

    passing, reserve = depths.passing[address], depths.reserves.functions[address]
    decision = results.decide(address, reach.uses_x87)
    if part := library.part:
        decision = fit_to_callers(
            decision, part.expected[address], part.changed[address], _by_pointer(library, part, address)
        )
    clearing, kept, source = decision
    isolated, not_isolated = plan_isolated(library, address, passing, reserve)
    strategy = trampoline_strategy(passing, reserve, isolated is not None)
    copied = isolated.stack_arguments if isolated else passing.size
    unwinds = reach.unwinds or reach.can_block or isolated is not None  # a cancelled thread is unwound too
    is_dispatcher = strategy.has_tracked_frame and any(call.is_open for call in function.calls)
    from_inside = inside_call(library, address, strategy, passing, depths.reserves, is_looping, has_open)
    # Only an export's results are known to be the same for every caller.
    is_plain_export = address in library.exports and not (copied or isolated or library.part or passing.needs_r10)
    is_plain_frame = strategy is WrapStrategy.FIXED_FRAME and not (unwinds or isolated)
    spec = Trampoline(
        real=address,
        reserve=reserve.size,
        strategy=strategy,
        copied=0 if strategy is WrapStrategy.PATCH_EXITS else copied,
        clearing=clearing,
        unwinds=unwinds,
        inside_call=from_inside,
        isolated=isolated,
        headroom=library.budget.headroom if is_dispatcher else 0,
        frees_r10=not passing.needs_r10,
        is_taken=address in library.program.taken,
        is_branch_target=starts_with_endbr(library.image, address),
        serves_as_inner_frame=is_plain_export and from_inside is InsideCall.MARK and strategy.has_tracked_frame,
        is_offered=strategy is not WrapStrategy.PATCH_EXITS and is_offered(library, address),
        has_sparse_tripwire=is_plain_frame and _sparse_tripwire_will_do(library, address, reserve),
    )
    grade: Grade = "assumed" if reserve.allowances else "tracked" if reserve.is_tracked else "bounded"
    return EntryPoint(
        address=address,
        names=names,
        grade=grade,
        reason=_reason(depths, address),
        remedy=SETTLE_RESULTS if kept else None,
        spec=spec,
        stack_arguments=passing.size if passing.is_counted else None,
        kept=tuple(kept),
        results_from=source,
        not_isolated=not_isolated,
        wipes_heap=wants_wiped_heap(library, names),
        hands_over=str(passing.forwards) if passing.forwards and not isolated else None,
    )


def _by_pointer(library: AnalysedLibrary, part: Part, address: int) -> Results:
    """The most that a caller may expect whose call is not seen."""
    if not part.xrefs.is_taken(address):
        return VOID
    is_plain = address in part.selection.of_libraries and library.prototype(address) is None
    return library.knowledge.embedded_results if is_plain else ANYTHING


def _reason(depths: Depths, address: int) -> str:
    reserve, bound = depths.reserves.functions[address], depths.bounds[address]
    if not reserve.is_tracked:
        reason = f"a static bound of {reserve.size} bytes"
    elif isinstance(bound, Bounded):
        reason = f"the depth is recorded at run time; it is at most {bound.size} bytes"
    else:
        reason = f"the depth is recorded at run time because of {bound}"
    return f"{reason}, with allowances for code outside the file" if reserve.allowances else reason
