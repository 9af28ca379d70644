"""Where --wipe-heap applies."""

from collections.abc import Sequence

from zeroize_patches.x86_64.heap import stand_ins

from .analysed import AnalysedLibrary


def wants_wiped_heap(library: AnalysedLibrary, names: Sequence[str]) -> bool:
    chosen = library.knowledge.rule(names).wipe_heap
    return library.options.wipe_heap if chosen is None else chosen


def wiping_functions(library: AnalysedLibrary, roots: Sequence[int]) -> frozenset[int]:
    """The functions whose calls to free are led through the stand-ins: all that `roots` can reach."""
    rules = (rule for policy in library.knowledge.policies for rule in policy.functions)
    if roots and library.options.wipe_heap and all(rule.wipe_heap is None for rule in rules):
        return frozenset(library.program.functions)  # destructors too
    return library.reachable(roots)


def unwiped_releases(library: AnalysedLibrary) -> list[str]:
    """Those that a pointer can lead to. It must still compare equal to the real function, so it is left alone."""
    functions = library.program.functions.values()
    calls = (call for function in functions for call in function.calls if call.route == "pointer")
    reached = library.program.escaping_imports.union(*(call.imports for call in calls))
    return sorted(reached & set(stand_ins.RELEASES))
