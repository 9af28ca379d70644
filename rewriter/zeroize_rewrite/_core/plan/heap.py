"""Decides which functions --wipe-heap and --isolate-heap apply to."""

from collections.abc import Sequence

from zeroize_patches.x86_64 import stand_ins
from zeroize_patches.x86_64.isolation.parts import ALLOCATORS

from .analysed import AnalysedLibrary


def wants_wiped_heap(library: AnalysedLibrary, names: Sequence[str]) -> bool:
    chosen = library.knowledge.rule(names).wipe_heap
    return library.options.isolate_heap or (library.options.wipe_heap if chosen is None else chosen)


def protects_heap(library: AnalysedLibrary, address: int) -> bool:
    """Whether its calls allocate from the protected heap. In a partial boundary, by default only named ones do."""
    readable = library.knowledge.rule(library.names(address)).readable_results
    if readable is None:
        readable = library.part is not None and address not in library.part.selection.named
    return library.options.isolate_heap and not readable


def has_stand_in(library: AnalysedLibrary, name: str) -> bool:
    return name in stand_ins.DEALLOCATORS or (library.options.isolate_heap and name in ALLOCATORS)


def wiping_functions(library: AnalysedLibrary, roots: Sequence[int]) -> frozenset[int]:
    """The functions whose calls to free are led through the stand-ins: all that `roots` can reach."""
    rules = (rule for policy in library.knowledge.policies for rule in policy.functions)
    is_everywhere = library.options.wipe_heap and all(rule.wipe_heap is None for rule in rules)
    if roots and (is_everywhere or library.options.isolate_heap):
        return frozenset(library.program.functions)  # destructors too
    return library.reachable(roots)


def unwiped_frees(library: AnalysedLibrary) -> list[str]:
    """The deallocators that a pointer can lead to. Such a pointer must compare as before, so it is left alone."""
    functions = library.program.functions.values()
    calls = (call for function in functions for call in function.calls if call.route == "pointer")
    reached = library.program.escaping_imports.union(*(call.imports for call in calls))
    return sorted(reached & set(stand_ins.DEALLOCATORS))
