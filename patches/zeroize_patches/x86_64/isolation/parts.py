"""Puts together the shared routines that a file gains under --isolate and --isolate-heap.

What every call runs is assembly. The stack pool, the protected heap and a domain's life are the C of runtime/isolation.
"""

import struct
from collections.abc import Iterator

from zeroize_patches.specs import Additions, Isolation
from zeroize_patches.x86_64 import stand_ins
from zeroize_patches.x86_64.wiping import exceptions

from . import callbacks, private_stacks, stack_pool, switch

_NEWS = tuple(
    f"_Zn{kind}m{aligned}{no_throw}"
    for kind in "wa"
    for aligned in ("", "St11align_val_t")
    for no_throw in ("", "RKSt9nothrow_t")
)
_IN_C_LIBRARY = "malloc", "calloc", "aligned_alloc", "memalign", "posix_memalign", "strdup", "strndup", "mmap", "mmap64"
# The functions that have a stand-in in allocators.c.
ALLOCATORS = (*_IN_C_LIBRARY, *_NEWS)
_KEYS = ("off", "use", "require")  # as `enum keys` has them


def imports(additions: Additions, isolation: Isolation) -> list[str]:
    """Those of the assembly."""
    return [*isolation.kept_imports, *sorted(call.attempt for call in additions.caller_stack_calls if call.attempt)]


def redirects(isolation: Isolation | None) -> dict[str, str]:
    """With a protected heap, each stand-in is one that knows of it."""
    return {stand_ins.label(name): _protecting(name) for name in _replaced(isolation)} if isolation else {}


def routines(additions: Additions, isolation: Isolation) -> Iterator[str]:
    yield stack_pool.routines() + switch.routines()
    yield private_stacks.routines(isolation) + private_stacks.give_back(additions.settings)
    yield private_stacks.give_back_and_resume(exceptions.resume())
    replaced = _replaced(isolation)
    yield callbacks.helpers({name: _protecting(name) if name in replaced else None for name in isolation.kept_imports})
    if isolation.has_heap:
        yield stand_ins.routines(stand_ins.DEALLOCATORS)
    used_later = [_protecting(name) for name in sorted(replaced & additions.heap_functions)]
    yield f"""
    .routine start_isolation
        .clobbers caller_saved
        jmp @{"start_shared_domain" if isolation.has_heap else "start_own_domain"}
    .align 8
    isolation_settings:
    .data {struct.pack("<QQ", isolation.stack_size, _KEYS.index(isolation.keys)).hex()}
    .embed {stack_pool.TARGET}, {", ".join(used_later if isolation.has_heap else ["end_isolation"])}
    """


def _replaced(isolation: Isolation) -> set[str]:
    return {*stand_ins.DEALLOCATORS, *ALLOCATORS} if isolation.has_heap else set()


def _protecting(function: str) -> str:
    return f"protecting_{function}"
