"""Tells by its name whether a library is part of a compiler's or the system's run time."""

import fnmatch
import os
from collections.abc import Sequence

_C_LIBRARY = ("libc.*", "libc-*", "libpthread.*", "librt.*", "libm.*")
_SYSTEM = (*_C_LIBRARY, "ld-*", "libdl.*", "libutil.*", "libgcc_s.*", "libstdc++.*")
# A wheel's own copy has a hash in its name.
_OTHERS = ("libgcc_s-*", "libstdc++-*", "libc++[.-]*", "libc++abi[.-]*", "libunwind[.-]*")
_SANITIZERS = ("lib[atl]san.*", "libubsan.*", "libclang_rt.*")


def is_c_library(name: str) -> bool:
    return _is_one_of(name, _C_LIBRARY)


def is_system_library(name: str) -> bool:
    """These differ from machine to machine, so a table of measurements stands for them."""
    return _is_one_of(name, _SYSTEM)


def is_runtime(name: str) -> bool:
    """These unwind, or act for their caller. They get allowances, and are never hardened for a caller's sake."""
    return _is_one_of(name, (*_SYSTEM, *_OTHERS, *_SANITIZERS))


def _is_one_of(name: str, globs: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(os.path.basename(name), glob) for glob in globs)
