"""What changes inside the library: calls that skip a trampoline or record a depth, and writes to rsp that do."""

from collections.abc import Collection
from dataclasses import dataclass, field

from zeroize_analysis.elf.image import R
from zeroize_analysis.facts import CallSite
from zeroize_patches.specs import Detour, Moved, Stub
from zeroize_patches.x86_64.heap import stand_ins

from zeroize_rewrite._elf.redirect import plt_stub

from .analysed import AnalysedLibrary


@dataclass
class Inner:
    calls: dict[tuple[int, int], Stub | int] = field(default_factory=dict)  # (site, size) -> a stub, or the function
    pointers: dict[int, Stub] = field(default_factory=dict)  # functions that mark and have no trampoline
    detours: list[Detour] = field(default_factory=list)


def plan_inner(library: AnalysedLibrary, wrapped: Collection[int], tracks: bool, wiping: Collection[int]) -> Inner:
    """Without `tracks` nothing keeps a record, and so nothing needs a mark."""
    inner, reserves = Inner(), library.reserves
    below_marks: dict[int, int] = {}
    for address, function in library.program.functions.items():
        for call in function.calls:
            is_cut = tracks and call.address in reserves.cut_calls
            if address in wiping and call.route == "slot" and call.imports and call.imports[0] in stand_ins.RELEASES:
                reserve = max(library.assumptions.outside(call).values(), default=0) if is_cut else None
                inner.calls[call.address, call.size] = Stub(0, reserve, release=call.imports[0])
            elif is_cut or (call.route == "slot" and any(callee in wrapped for callee in call.functions)):
                inner.calls.setdefault((call.address, call.size), _way(library, call, is_cut))
        for site in function.marked_writes if tracks else ():
            below_marks[site] = max(below_marks.get(site, 0), reserves.functions[address].below_marks)
    for address in reserves.marked_on_entry - {*wrapped} - library.program.pinned.keys() if tracks else ():
        inner.pointers[address] = Stub(address, reserves.functions[address].size)
    for window in library.windows if tracks else ():
        moved = (
            Moved(library.image.read(at, size), name, text, below_marks.get(at)) for at, size, name, text in window
        )
        inner.detours.append(Detour(window[0].address, tuple(moved)))
    return inner


def _way(library: AnalysedLibrary, call: CallSite, is_cut: bool) -> Stub | int:
    sizes = [
        *library.assumptions.outside(call).values(),
        *(library.reserves.functions[at].size for at in call.functions),
    ]
    reserve, target = max(sizes, default=0) if is_cut else None, next(iter(call.functions), 0)
    if call.slot is None or library.image.relocations[call.slot].type == R.RELATIVE:
        return Stub(target, reserve) if is_cut else target
    return Stub(target, reserve, call.slot, plt_stub(library.image.read(call.address, call.size), call.address))
