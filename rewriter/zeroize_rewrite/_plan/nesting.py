"""In a partial boundary one trampoline may run below another, and the stack that they add sums up."""

from collections.abc import Mapping, Sequence

from zeroize_analysis.program.reach import call_order
from zeroize_patches.specs import Head, Trampoline
from zeroize_patches.x86_64.wiping.partial import keeper_frame
from zeroize_patches.x86_64.wiping.trampolines import LINKAGE, frame_size

from .analysed import AnalysedLibrary


def with_nested_calls(
    library: AnalysedLibrary, own: Mapping[int, int], trampolines: Sequence[Trampoline], heads: Sequence[Head]
) -> Mapping[int, int]:
    """`own` is the extra stack of each entry point alone. A cycle is counted once."""
    if library.part is None:
        return own
    keepers = {head.real: keeper_frame(head.keeper) + 8 for head in heads if head.keeper}
    frames = {spec.real: LINKAGE + frame_size(spec) for spec in trampolines}
    below, total = dict[int, int](), dict(own)
    for address in call_order(library.program):
        calls = library.program.functions[address].calls
        sources = ((call, total if call.address in library.part.crossing else below) for call in calls)
        below[address] = max((known.get(callee, 0) for call, known in sources for callee in call.functions), default=0)
        if address in own:
            total[address] = keepers.get(address, 0) + max(own[address], frames[address] + below[address])
    return total
