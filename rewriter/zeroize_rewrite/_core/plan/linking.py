"""Decides what a library does as it loads: which of its slots skip their trampolines, and whether it joins a group."""

from collections.abc import Collection, Mapping, Sequence

from zeroize_analysis.elf.structures import FUNC, PT, R
from zeroize_patches.specs import Group, MemberSlots, OwnSlots, Stub
from zeroize_patches.x86_64.abi import PAGE

from zeroize_rewrite._core.groups import MEMBER_ALLOWANCE

from .analysed import AnalysedLibrary
from .loading import LOAD, UNLOAD, can_hook, can_import
from .reserves import Reserves


def bindable_slots(library: AnalysedLibrary) -> dict[int, int]:
    """The function behind each slot that only calls read, and that the loader has filled before a constructor runs."""
    image = library.image
    if library.part or image.binds_lazily or not can_hook(image, LOAD):
        return {}
    calls = (call for function in library.program.functions.values() for call in function.calls)
    slots = {call.slot: call.functions[0] for call in calls if call.route == "slot" and call.functions}
    return {
        slot: target
        for slot, target in slots.items()
        if slot is not None
        and image.relocations[slot].type == R.JUMP_SLOT
        and image.symbols[image.relocations[slot].symbol].type == FUNC
    }


def looping_through_slots(library: AnalysedLibrary, reserves: Reserves) -> set[int]:
    """If the slots cannot be changed, these would get a frame for each round of a loop or a recursion."""
    slots = bindable_slots(library)
    calls = (call for function in library.program.functions.values() for call in function.calls)
    repeated = (call for call in calls if call.is_tail or call.address in reserves.marked_calls)
    return {slots[call.slot] for call in repeated if call.slot is not None and call.slot in slots}


def plan_own_slots(library: AnalysedLibrary, wrapped: Collection[int]) -> OwnSlots:
    targets = tuple(sorted((slot, at) for slot, at in bindable_slots(library).items() if at in wrapped))
    return OwnSlots(targets, _read_only(library, [slot for slot, _ in targets]))


def plan_member_slots(
    library: AnalysedLibrary, stubs: Mapping[tuple[int, int], Stub | int], reserves: Reserves
) -> MemberSlots:
    """A slot stays as it is if a call through it may come with no frame of ours above it, or with no reserve."""
    program, members = library.program, library.membership.imports if library.membership else frozenset[str]()
    calls = [call for function in program.functions.values() for call in function.calls if call.route == "slot"]
    bare = {site for (site, _), stub in stubs.items() if isinstance(stub, Stub) and (stub.hands_over or stub.jump)}
    bare |= reserves.dying_calls
    staying = program.escaping_imports.union(*(call.imports for call in calls if call.address in bare))
    names = {call.slot: call.imports[0] for call in calls if call.slot is not None and call.imports}
    rows = sorted(
        (slot, library.assumptions.imports(name))
        for slot, name in names.items()
        if name in members and name not in staying and library.image.relocations[slot].type == R.JUMP_SLOT
    )
    return MemberSlots(tuple(rows), _read_only(library, [slot for slot, _ in rows]))


def _read_only(library: AnalysedLibrary, slots: Sequence[int]) -> tuple[int, int]:
    relro = library.image.segment(PT.RELRO)
    if relro is None or not slots:
        return 0, 0
    start = max(relro.address, slots[0]) // PAGE * PAGE
    end = min((relro.address + relro.size) // PAGE, slots[-1] // PAGE + 1) * PAGE
    return (start, end - start) if start < end else (0, 0)


def is_offered(library: AnalysedLibrary, address: int) -> bool:
    """Under --distrust-hints every call from another member is to pass its mark."""
    if library.membership is None or not joins_group(library) or library.options.distrust_hints:
        return False
    return any(name.partition("@")[0] in library.membership.exports for name in library.exports.get(address, ()))


def joins_group(library: AnalysedLibrary) -> bool:
    image = library.image
    return bool(library.membership) and can_import(image) and can_hook(image, LOAD) and can_hook(image, UNLOAD)


def calls_group(library: AnalysedLibrary, address: int) -> bool:
    """Whether the function may call another member, which counts on a trampoline above that call."""
    membership, functions = library.membership, library.program.functions
    if membership is None or not joins_group(library):
        return False
    calls = (call for at in library.reachable([address]) for call in functions[at].calls)
    return any(call.is_open or any(map(membership.may_define, call.imports)) for call in calls)


def plan_group(library: AnalysedLibrary, grades: Mapping[int, str], wrapped: Collection[int]) -> Group | None:
    """The other members go on wiping after the calls of one that may not wipe for them."""
    membership = library.membership
    if membership is None or not joins_group(library):
        return None
    is_whole = {"waived", "uncovered"}.isdisjoint(grades.values()) and library.assumptions.callback >= MEMBER_ALLOWANCE
    is_whole = is_whole and not library.assumptions.depths  # a declared depth stands for the calls below it too
    is_whole = is_whole and not any(calls_group(library, at) for at in grades if at not in wrapped)
    return Group(membership.identity, membership.peers, membership.anchor, is_whole)
