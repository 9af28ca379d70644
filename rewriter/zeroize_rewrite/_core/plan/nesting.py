"""Adds up the extra stack where one added frame may run below another."""

from collections.abc import Mapping, Sequence

from zeroize_analysis.facts import CallSite
from zeroize_analysis.program.reach import call_order
from zeroize_patches.specs import EntryPatch, Trampoline
from zeroize_patches.x86_64.wiping import frames
from zeroize_patches.x86_64.wiping.inner_frames import copy_area
from zeroize_patches.x86_64.wiping.partial import saver_frame
from zeroize_patches.x86_64.wiping.trampolines import LINKAGE, frame_size

from .analysed import AnalysedLibrary
from .depths import Depths
from .strategy import import_arguments


def with_nested_calls(
    library: AnalysedLibrary,
    own: Mapping[int, int],
    trampolines: Sequence[Trampoline],
    entry_patches: Sequence[EntryPatch],
) -> Mapping[int, int]:
    """Adds to each entry point's `own` extra stack that of the trampolines below it. A cycle is counted once."""
    if library.part is None:
        return own
    savers = {patch.real: saver_frame(patch.saver) + 8 for patch in entry_patches if patch.saver}
    sizes = {spec.real: LINKAGE + frame_size(spec) for spec in trampolines}
    below, total = dict[int, int](), dict(own)
    for address in call_order(library.program):
        calls = library.program.functions[address].calls
        sources = ((call, total if call.address in library.part.entering_calls else below) for call in calls)
        below[address] = max((known.get(callee, 0) for call, known in sources for callee in call.functions), default=0)
        if address in own:
            total[address] = savers.get(address, 0) + max(own[address], sizes[address] + below[address])
    return total


def inner_frames_below(library: AnalysedLibrary, depths: Depths) -> Mapping[int, int]:
    """By function, the stack that inner frames add on one path under --distrust-hints. A cycle is counted once."""
    program, reserves, below = library.program, depths.reserves, dict[int, int]()

    def through(callee: int, is_marked: bool) -> int:
        frame = LINKAGE + frames.SIZE + copy_area(depths.passing[callee].size)
        return below.get(callee, 0) + (frame if is_marked else 0)

    def added_by(call: CallSite, by_open_pointer: int) -> int:
        is_marked = call.address in reserves.marked_calls
        marking = reserves.marked_on_entry if call.route == "pointer" else ()
        known = (through(callee, is_marked or callee in marking) for callee in call.functions)
        frame = LINKAGE + frames.SIZE + copy_area(import_arguments(library, call) or 0) if is_marked else 0
        return max([frame, by_open_pointer if call.is_open else 0, *known])

    order, by_open_pointer = call_order(program), 0
    for _ in ("without the open pointers", "with them"):
        below = {}
        for address in order:
            below[address] = max(
                (added_by(call, by_open_pointer) for call in program.functions[address].calls), default=0
            )
        by_open_pointer = max((through(at, at in reserves.marked_on_entry) for at in program.escaping), default=0)
    return below
