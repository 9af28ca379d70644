"""How deep the installed C library's functions go. This only ever raises the figures of the table in `libc`."""

import hashlib
from collections.abc import Collection, Mapping
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from zeroize_analysis import libc
from zeroize_analysis.elf.structures import FUNC
from zeroize_analysis.elf.unwind import UnwindTables
from zeroize_analysis.facts import ENDLESS, NOWHERE, CallSite, Depth, Program
from zeroize_analysis.program.graph import components, graph_of
from zeroize_analysis.program.pipeline import analyse

from zeroize_rewrite._system.locate import read_library

# The functions with this allowance or more (stdio, conversions, the loader) are most of the C library's code, and go
# as deep as their input takes them. They are measured for the table, not analysed.
_MEASURED_ONLY = 4096
# A cycle is followed for as many calls as it has functions, up to this.
_MOST_LAPS = 8
# For a frame whose size is computed: glibc's alloca and musl's arrays mostly stop at a path or a page.
_COMPUTED_FRAME = 4096
_LARGE_FRAME = 4096


class Paths(NamedTuple):
    """How deep a function goes. Neither is a bound: open pointers and further recursion are left out."""

    usual: int  # without lazy binding, computed frames, and large frames that only some paths call
    rare: int


def is_worth_analysing(name: str) -> bool:
    facts = libc.describe(name)
    return not libc.is_known(name) or (facts.returns and facts.allowance < _MEASURED_ONLY)


class CLibrary:
    def __init__(self, path: Path) -> None:
        self._image = read_library(path)
        self.digest = hashlib.sha256(self._image.data).hexdigest()
        self._exports = {symbol.name: symbol for _, symbol in self._image.exports if not symbol.version}
        self._depths: dict[str, Paths] = {}

    def depths(self, names: Collection[str]) -> dict[str, Paths]:
        """For those that it defines, the deepest paths that can be followed, in the deepest IFUNC variant."""
        defined = self._exports.keys() & names
        if missing := defined - self._depths.keys():
            program = self._analyse({self._exports[name].value for name in missing})
            usual, rare = _deepest_paths(program, with_rare=False), _deepest_paths(program, with_rare=True)
            for name in missing:
                address = self._exports[name].value
                variants = program.implementations.get(address) or [address]
                self._depths[name] = Paths(max(usual[at] for at in variants), max(rare[at] for at in variants))
        return {name: self._depths[name] for name in defined}

    def remember(self, depths: Mapping[str, Paths]) -> None:
        self._depths.update(depths)

    def _analyse(self, entries: set[int]) -> Program:
        measured = {
            s.value: name for name, s in self._exports.items() if s.type == FUNC and not is_worth_analysing(name)
        }
        return analyse(
            self._image, UnwindTables(self._image), entries, only_entries=True, large_frame=ENDLESS, as_imports=measured
        )


def c_library(path: Path) -> CLibrary:
    """The libraries of one program share it, so it is kept for as long as the file stays the same."""
    status = path.stat()
    return _c_library(path, status.st_ino, status.st_mtime_ns)


@lru_cache(maxsize=4)
def _c_library(path: Path, inode: int, modified: int) -> CLibrary:
    return CLibrary(path)


def _deepest_paths(program: Program, with_rare: bool) -> dict[int, int]:
    def is_followed(call: CallSite) -> bool:
        is_large = any(program.functions[callee].depth.fixed >= _LARGE_FRAME for callee in call.functions)
        return call.returns and (with_rare or call.on_every_path or not is_large)

    calls = {address: list(filter(is_followed, function.calls)) for address, function in program.functions.items()}
    deepest: dict[int, int] = {}

    def of_function(address: int) -> int:
        own = program.functions[address].depth
        # Where a computed frame starts is not known, so it is put below the whole fixed one.
        computed_from = own.fixed + _COMPUTED_FRAME if with_rare else NOWHERE

        def size(depth: Depth) -> int:
            return max(depth.fixed, computed_from + depth.floating)

        depth = size(own)
        for call in calls[address]:
            below = [libc.describe(name).allowance for name in call.imports if with_rare or libc.is_known(name)]
            below += [deepest.get(callee, 0) for callee in call.functions]
            if with_rare and call.is_lazy:
                below.append(libc.LAZY_BINDING_ALLOWANCE)
            depth = max(depth, size(call.depth) + max(below, default=0))
        return depth

    for component in components(graph_of(calls, lambda at: (to for call in calls[at] for to in call.functions))):
        for _ in range(min(len(component), _MOST_LAPS)):
            deepest |= {address: of_function(address) for address in component}
    return deepest
