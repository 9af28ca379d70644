"""Decides what a library does as it loads: which of its slots skip their trampolines, and whether it joins a group."""

from collections.abc import Collection, Mapping

from zeroize_analysis.elf.structures import FUNC, PT, R
from zeroize_patches.specs import Group, OwnSlots
from zeroize_patches.x86_64.abi import PAGE
from zeroize_patches.x86_64.memory import MOST_PEERS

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
    relro = library.image.segment(PT.RELRO)
    if relro is None or not targets:
        return OwnSlots(targets)
    start = max(relro.address, targets[0][0]) // PAGE * PAGE
    end = min((relro.address + relro.size) // PAGE, targets[-1][0] // PAGE + 1) * PAGE
    return OwnSlots(targets, (start, max(end - start, 0)))


def joins_group(library: AnalysedLibrary) -> bool:
    image = library.image
    return bool(library.membership) and can_import(image) and can_hook(image, LOAD) and can_hook(image, UNLOAD)


def calls_group(library: AnalysedLibrary, address: int) -> bool:
    """Whether the function may call another member, which counts on a trampoline above that call."""
    membership, functions = library.membership, library.program.functions
    if membership is None or not joins_group(library):
        return False
    calls = (call for at in library.reachable([address]) for call in functions[at].calls)
    return any(call.is_open or not membership.imports.isdisjoint(call.imports) for call in calls)


def plan_group(library: AnalysedLibrary, grades: Mapping[int, str], wrapped: Collection[int]) -> Group | None:
    """The other members go on wiping after the calls of one that may not wipe for them."""
    membership = library.membership
    if membership is None or not joins_group(library):
        return None
    is_whole = {"waived", "uncovered"}.isdisjoint(grades.values()) and library.assumptions.callback >= MEMBER_ALLOWANCE
    is_whole = is_whole and not library.assumptions.depths  # a declared depth stands for the calls below it too
    is_whole = is_whole and not any(calls_group(library, at) for at in grades if at not in wrapped)
    return Group(membership.identity, min(len(membership.names) - 1, MOST_PEERS), membership.anchor, is_whole)
