"""One verdict for each entry point: its grade, and the trampoline that earns it."""

from dataclasses import dataclass, field
from typing import Literal

from zeroize_analysis import libc
from zeroize_analysis.elf.image import IFUNC
from zeroize_analysis.facts import Problem
from zeroize_analysis.program.bounds import Bounded
from zeroize_patches.specs import Trampoline
from zeroize_patches.x86_64.wiping.trampolines import MOST_COPIED

from zeroize_rewrite._report.model import Grade

from .analysed import AnalysedLibrary
from .isolation import plan_isolated, wants_isolation, wants_wiped_heap
from .results import decide_results


@dataclass(frozen=True)
class EntryPoint:
    address: int
    names: list[str]
    grade: Grade
    reason: str
    remedy: str | None = None
    spec: Trampoline | None = None
    stack_arguments: int | None = None  # None where their number is open
    kept: list[str] = field(default_factory=list)
    results_from: str | None = None
    not_isolated: str | None = None  # why, where it was asked for
    wipes_heap: bool = False


def plan_entries(library: AnalysedLibrary, can_unwind: bool) -> list[EntryPoint]:
    addresses = library.exports.keys() | library.program.escaping | library.knowledge.entries()
    return [_decide(library, address, _is_unresolved(library, address), can_unwind) for address in sorted(addresses)]


def _is_unresolved(library: AnalysedLibrary, address: int) -> bool:
    """Whether an IFUNC export stands here for lack of its choices. gcc also exports resolvers as plain functions."""
    if library.program.implementations.get(address) != ():
        return False
    return any(symbol.value == address and symbol.type == IFUNC for _, symbol in library.image.exports)


def _obstacle(library: AnalysedLibrary, address: int, is_resolver: bool) -> tuple[Problem, str] | None:
    waive = "a `waive` in a --policy"
    if is_resolver:
        return Problem("what this IFUNC resolver chooses is not known", address), f"--entry for each choice, or {waive}"
    if pinned := library.program.pinned.get(address):
        return pinned, f"--entry {address:#x} if it is a function, or {waive}" if pinned.address == address else waive
    if address not in library.exports and address not in library.program.taken:
        return Problem("no pointer to it is found that could be redirected", address), waive
    if needs_caller := library.reach[address].needs_caller:
        return needs_caller, waive
    if library.program.functions[address].saves_scratch:
        return Problem("it preserves scratch registers, which its caller may count on", address), waive
    if lost := library.reach[address].lost:
        return lost, f"a `depth` in a --policy, or {waive}"
    return None


def watch_obstacle(library: AnalysedLibrary, address: int) -> str | None:
    """Why an audit cannot stand between this entry point and its caller. It needs no depth for that."""
    obstacle = _obstacle(library, address, _is_unresolved(library, address))
    return str(obstacle[0]) if obstacle and obstacle[0] is not library.reach[address].lost else None


def _decide(library: AnalysedLibrary, address: int, is_resolver: bool, can_unwind: bool) -> EntryPoint:
    names, function, reach = library.names(address), library.program.functions[address], library.reach[address]
    if waiver := library.knowledge.waiver(names):
        return EntryPoint(address, names, "waived", waiver)
    if reach.is_constant and not is_resolver:
        return EntryPoint(address, names, "untouched", "it only returns a constant", stack_arguments=0)
    if obstacle := _obstacle(library, address, is_resolver):
        return EntryPoint(address, names, "uncovered", str(obstacle[0]), obstacle[1])
    if not function.returns and not reach.unwinds:
        return EntryPoint(address, names, "untouched", "it never returns")

    prototype, reserve = library.knowledge.prototype(address, names), library.reserves.functions[address]
    arguments: int | None = reach.stack_arguments
    no_structs = library.knowledge.rule(names).structs_by_value is False
    hidden = reach.hidden_arguments or (None if no_structs else reach.indexes_frame)
    if prototype and prototype.stack_bytes is not None and not prototype.variadic:
        arguments = max(reach.stack_arguments, prototype.stack_bytes)
    elif hidden or (prototype and prototype.variadic):
        arguments = None
    copied = None if reserve.is_tracked or arguments is None or arguments > MOST_COPIED else arguments
    from_inside: Literal["jump", "mark"] | None = None
    if address in library.program.taken:
        from_inside = "mark" if address in library.reserves.marked_on_entry else "jump"
    clearing, kept, source = decide_results(function, reach.uses_x87, prototype)
    # The program's own code would run on the fibre for as long as it likes, with its signals blocked.
    holds_signals = library.knowledge.options.protection_keys != "off" and reserve.allowances & libc.FIBRE_CALLS
    isolated = None if holds_signals else plan_isolated(library, names, arguments, prototype)
    spec = Trampoline(address, reserve.size, copied, clearing, reach.unwinds and can_unwind, from_inside, isolated)

    bound = library.bounds[address]
    if not reserve.is_tracked:
        reason = f"a static bound of {reserve.size} bytes"
    elif isinstance(bound, Bounded):
        reason = f"the depth is recorded at run time; it is at most {bound.size} bytes"
    else:
        reason = f"the depth is recorded at run time because of {bound}"
    grade: Grade = "assumed" if reserve.allowances else "tracked" if reserve.is_tracked else "bounded"
    reason += ", with allowances for code outside the file" * bool(reserve.allowances)
    remedy = "--header FILE, --returns scalar, or `returns` in a --policy" if kept else None
    exposed = None
    if holds_signals and wants_isolation(library, names):
        exposed = "it makes or runs a fibre, where signals would stay blocked; --protection-keys off isolates it"
    elif isolated is None and wants_isolation(library, names):
        why = "it is variadic" if prototype and prototype.variadic else hidden
        exposed = f"{why}, so its stack arguments cannot be counted; give --header FILE, or `stack_bytes` in a --policy"
    wipes_heap = wants_wiped_heap(library, names)
    return EntryPoint(address, names, grade, reason, remedy, spec, arguments, kept, source, exposed, wipes_heap)
