"""Links the stand-ins of --wipe-heap, which are the C of runtime/stand_ins, into a file."""

from collections.abc import Collection

_ALIGNED = "St11align_val_t"
_SIZED_DELETES = tuple(f"_Zd{kind}Pvm{aligned}" for kind in "la" for aligned in ("", _ALIGNED))
_BASE_DELETES = tuple(f"_Zd{kind}Pv{aligned}" for kind in "la" for aligned in ("", _ALIGNED))
_DELETES = (*_BASE_DELETES, *(f"{name}RKSt9nothrow_t" for name in _BASE_DELETES))
DEALLOCATORS = ("free", "free_sized", "free_aligned_sized", "realloc", "reallocarray", *_DELETES, *_SIZED_DELETES)


def label(name: str) -> str:
    return f"stand_in_{name}"


def start_label(used: Collection[str]) -> str:
    """The function to run as the file loads."""
    return "start_c_heap" if set(used).isdisjoint(_DELETES) else "start_heap"


def routines(used: Collection[str]) -> str:
    return ", ".join([".embed stand_ins", start_label(used), *map(label, sorted(used))])
