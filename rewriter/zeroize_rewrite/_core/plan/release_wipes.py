"""Decides what runs first in each release function, makes room for it, and lists what stays unwiped."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from zeroize_analysis.facts import ENDLESS
from zeroize_analysis.program.cross_references import CrossReferences
from zeroize_analysis.x86_64.walk import walk
from zeroize_patches.release_specs import Release, ReleaseWipe, ReleaseWipes, Resize, Shrink
from zeroize_patches.specs import Detour

from .analysed import AnalysedLibrary
from .release_functions import AllocatorWipes, ReleaseFinder, WipedFunction


@dataclass(frozen=True)
class ReleasePlan:
    allocators: tuple[AllocatorWipes, ...] = ()
    examined_profiles: bool = False

    @property
    def sites(self) -> set[int]:
        return {function.wipe.site for allocator in self.allocators for function in allocator.functions}

    @property
    def wipes(self) -> ReleaseWipes:
        """A policy's word on a function comes last, and so wins over a profile's."""
        by_site: dict[int, ReleaseWipe] = {f.wipe.site: f.wipe for each in self.allocators for f in each.functions}
        return ReleaseWipes(
            tuple(wipe for wipe in by_site.values() if isinstance(wipe, Release)),
            tuple(wipe for wipe in by_site.values() if isinstance(wipe, Resize)),
            tuple(wipe for wipe in by_site.values() if isinstance(wipe, Shrink)),
            tuple(allocator.switch for allocator in self.allocators if allocator.switch),
            self.examined_profiles and not any(allocator.gaps for allocator in self.allocators),
        )

    def beside(self, detours: Collection[Detour]) -> "ReleasePlan":
        """A detour does one thing at each instruction."""
        busy = {step.address for each in detours for step in each.instructions if step.action or step.after_call}
        why = "its first instruction is patched for the stack wipe"
        return replace(self, allocators=tuple(_without(each, dict.fromkeys(busy, why)) for each in self.allocators))


def plan_release_wipes(library: AnalysedLibrary) -> ReleasePlan:
    known = library.allocators
    if known.names is None:
        return ReleasePlan()
    xrefs = library.part.xrefs if library.part else CrossReferences(library.image, library.frames)
    finder = ReleaseFinder(library, xrefs, known.names)
    found = [*(finder.of_profile(*each) for each in known.profiles.items()), *map(finder.of_pool, known.pools)]
    obstacles = dict(_obstacles(library, xrefs, [function for each in found for function in each.functions]))
    return ReleasePlan(tuple(_without(each, obstacles) for each in found), bool(known.profiles))


def _obstacles(
    library: AnalysedLibrary, xrefs: CrossReferences, functions: Collection[WipedFunction]
) -> Iterator[tuple[int, str]]:
    """Gives each site that cannot be patched. A partial boundary need not hold the functions, so they are walked."""
    if library.options.extra_stack is not None:
        yield from ((each.wipe.site, "its wipe does not fit within --extra-stack") for each in functions)
        return
    walks = {each.wipe.site: walk(each.address, xrefs.targets, {}, ENDLESS) for each in functions}
    followed = [summary for summary in walks.values() if not summary.function.lost]
    returns = (at + call.size for each in followed for at, call in each.transfers.items() if not call.is_tail)
    library.room.admit(
        set[int]().union(*(each.instructions for each in followed)),
        xrefs.branch_targets.union(returns, *(each.joins for each in followed)),
    )
    for site, summary in walks.items():
        if summary.function.lost:
            yield site, f"its code cannot be followed: {summary.function.lost}"
        elif not library.room.fits(site):
            yield site, "its first bytes have no room for a jump"


def _without(allocator: AllocatorWipes, obstacles: dict[int, str]) -> AllocatorWipes:
    left_out = [function for function in allocator.functions if function.wipe.site in obstacles]
    return replace(
        allocator,
        functions=[function for function in allocator.functions if function not in left_out],
        gaps=[*allocator.gaps, *(f"{each} does not wipe, as {obstacles[each.wipe.site]}" for each in left_out)],
    )
