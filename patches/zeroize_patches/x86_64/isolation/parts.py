"""Puts together the shared routines that a file gains under --isolate and --isolate-heap."""

from collections.abc import Iterator

from zeroize_patches.specs import Additions, Isolation
from zeroize_patches.x86_64.domains import WATCH
from zeroize_patches.x86_64.heap import stand_ins
from zeroize_patches.x86_64.wiping import exceptions

from . import (
    allocators,
    callbacks,
    free_hooks,
    lifetime,
    private_stacks,
    protected_heap,
    regions,
    sharing,
    stack_pool,
    switch,
)


def imports(additions: Additions, isolation: Isolation) -> list[str]:
    names = [*stack_pool.IMPORTS, WATCH, *isolation.kept_imports]
    names += sorted(call.attempt for call in additions.caller_stack_calls if call.attempt)
    if isolation.has_heap:
        names += [*sharing.IMPORTS, *stand_ins.imports(stand_ins.DEALLOCATORS), *_allocators(additions, isolation)]
    return names


def routines(additions: Additions, isolation: Isolation) -> Iterator[str]:
    yield lifetime.routines(isolation) + regions.routines() + stack_pool.routines(isolation) + switch.routines()
    yield private_stacks.routines(isolation) + private_stacks.give_back(additions.settings)
    yield private_stacks.give_back_and_resume(exceptions.resume())
    replaced = {*stand_ins.DEALLOCATORS, *allocators.ALLOCATORS} if isolation.has_heap else set()
    yield callbacks.helpers(
        {name: stand_ins.label(name) if name in replaced else None for name in isolation.kept_imports}
    )
    if isolation.has_heap:
        yield stand_ins.routines(stand_ins.DEALLOCATORS, has_protected_heap=True)
        yield protected_heap.routines() + allocators.routines(_allocators(additions, isolation)) + free_hooks.routines()
        yield sharing.routines(isolation)


def _allocators(additions: Additions, isolation: Isolation) -> list[str]:
    return sorted(additions.heap_functions.union(isolation.kept_imports).intersection(allocators.ALLOCATORS))
