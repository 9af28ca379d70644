"""Describes the code that runs first in a release function of an allocator inside the file.

Like the types of specs.py, these are part of the manifest's format. Each `site` is the function's first instruction
behind any `endbr64`, and lies in a detour. Positions count integer and pointer arguments, from 1.
"""

from dataclasses import dataclass
from typing import Literal

# The arguments of a function that may move a block:
#   realloc        block, size
#   rallocx        block, size, jemalloc's flags
#   arena_ralloc   thread, arena, block, its usable size, size, alignment, whether to zero
ResizeSignature = Literal["realloc", "rallocx", "arena_ralloc"]
# When the allocator leaves a block where it is: while the size keeps its class, or is at least half of the block.
Sizing = Literal["classes", "halves"]


@dataclass(frozen=True)
class Release:
    """The block is zeroed, and then the function runs. Exactly one of three fields gives the size."""

    site: int
    argument: int = 1
    size: int | None = None
    size_argument: int | None = None
    size_function: int | None = None
    size_function_arguments: tuple[int, ...] = (1,)
    size_bits: int = 64
    keep: int = 0  # bytes at the block's start that the function still reads
    saves_vectors: bool = False  # the size function may change xmm0 to xmm15, which a caller may rely on


@dataclass(frozen=True)
class Resize:
    """The function would move a block without a wipe, so added code moves it with these other functions."""

    site: int
    signature: ResizeSignature
    sizing: Sizing
    allocate: int
    release: int
    release_takes_size: bool
    measure: int | None = None  # arena_ralloc needs none
    # jemalloc's xallocx and nallocx, with which a large block changes its size in place. Both are set, or neither.
    in_place: int | None = None
    size_class: int | None = None


@dataclass(frozen=True)
class Shrink:
    """jemalloc's xallocx. What a block is about to lose is zeroed, and then the function runs."""

    site: int
    measure: int
    size_class: int


@dataclass(frozen=True)
class Switch:
    """A bit of an initialised variable that the copy has set, after which a pool hands its blocks to `free`."""

    address: int  # of its byte
    mask: int


ReleaseWipe = Release | Resize | Shrink


@dataclass(frozen=True)
class ReleaseWipes:
    releases: tuple[Release, ...] = ()
    resizes: tuple[Resize, ...] = ()
    shrinks: tuple[Shrink, ...] = ()
    switches: tuple[Switch, ...] = ()
    covers_allocators: bool = False  # no allocator that a profile knows is left with a gap

    @property
    def all(self) -> tuple[ReleaseWipe, ...]:
        return *self.releases, *self.resizes, *self.shrinks


NO_RELEASE_WIPES = ReleaseWipes()
