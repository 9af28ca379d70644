"""Plays a sample's scenarios with and without the library that `run` preloads."""

import pytest
from zeroize_rewrite._system.locate import search

from .building import INCLUDES, sample_file, tool
from .process_memory import secrets_left, waiting

ALLOCATORS = {"jemalloc": "libjemalloc.so.2", "tcmalloc": "libtcmalloc_minimal.so.4", "mimalloc": "libmimalloc.so.2"}
EVERYWHERE = ["glibc", "musl", *ALLOCATORS]


class Player:
    def __init__(self, program, wipe, allocator):
        self.program = program
        self.stock = {"LD_PRELOAD": allocator}
        self.wiped = {"LD_PRELOAD": f"{wipe} {allocator}"}

    def is_wiped(self, *scenario, **env):
        assert secrets_left(self.program, *scenario, env=self.stock | env) > 0
        assert secrets_left(self.program, *scenario, env=self.wiped | env) == 0

    def behaves(self, *scenario, **env):
        for preloads in (self.stock, self.wiped):
            with waiting(self.program, *scenario, env=preloads | env):
                pass


def player_of(workshop, sample, allocator="glibc", *extra):
    def make(directory):
        flags = "-O1", "-fno-builtin", "-pthread", "-Wl,-z,now,--eh-frame-hdr", *INCLUDES, *extra
        tool(compiler, sample_file(f"{sample}.c"), *flags, "-o", directory / sample)
        return directory / sample

    compiler = "musl-gcc" if allocator == "musl" else "gcc"
    preload = "" if allocator in ("glibc", "musl") else search(str(ALLOCATORS.get(allocator, allocator)))
    if preload is None:
        pytest.skip(f"{allocator} is not installed")
    return Player(workshop.once(sample, (compiler, extra), make), workshop.wipe(), str(preload))
