"""Examines each place to which a library's functions may return, in the files that may call them."""

from collections import deque
from collections.abc import Callable, Collection
from typing import NamedTuple

from .calling_file import Branches, CallingFile
from .liveness import ResultLiveness, ReturnSite
from .parts import EVERY_PART

# What is not examined within these keeps its registers. They come to a few seconds at most.
_MOST_STEPS, _MOST_SITES = 400_000, 30_000
_SMALL_CODE = 1 << 20  # every call through a pointer in such a file is examined


class _Work(NamedTuple):
    file: CallingFile
    branches: Branches
    hops: int


class CallSearch:
    def __init__(
        self, liveness: ResultLiveness, importers: Callable[[Collection[str]], list[CallingFile]], most_hops: int
    ) -> None:
        """`importers` gives the files that import any of some names."""
        self._liveness, self._importers, self._most_hops = liveness, importers, most_hops
        self._examined: set[tuple[CallingFile, int]] = set()
        self._wrappers: set[tuple[CallingFile, int]] = set()
        self._pending: deque[_Work] = deque()
        self._touched: dict[CallingFile, None] = {}
        self._found: dict[tuple[CallingFile, int], ReturnSite] = {}

    def run(self, names: Collection[str], others: Collection[CallingFile]) -> dict[tuple[CallingFile, int], ReturnSite]:
        """Gives the sites that leave some part unread. `others` may get the functions' addresses from `dlsym`."""
        self._touched |= dict.fromkeys(others)
        self._add_importers(names, 0)
        self._work()
        for file in [file for file in self._touched if file.code_size <= _SMALL_CODE]:
            if self._has_time():
                self._pending.append(_Work(file, file.pointer_branches(file.image.code_ranges), 0))
                self._work()
        return self._found

    def _has_time(self) -> bool:
        return self._liveness.steps_taken < _MOST_STEPS and len(self._found) < _MOST_SITES

    def _add_importers(self, names: Collection[str], hops: int) -> None:
        for file in self._importers(names):
            self._touched[file] = None
            self._pending.append(_Work(file, file.branches_to(names, ()), hops))

    def _work(self) -> None:
        while self._pending and self._has_time():
            file, (sites, jumps, loads), hops = self._pending.popleft()
            through = file.pointer_branches({*filter(None, map(file.function_at, loads))})
            self._add_wrappers(file, jumps | through.jumps, hops)
            passing = [site - 1 for site in sorted(sites | through.return_sites) if self._passes_on(file, site)]
            if hops < self._most_hops:
                self._add_wrappers(file, passing, hops + 1)

    def _passes_on(self, file: CallingFile, site: int) -> bool:
        if (file, site) in self._examined or not self._has_time():
            return False
        self._examined.add((file, site))
        found = self._liveness.at(file, site)
        if found.read != EVERY_PART:
            self._found[file, site] = found
        return bool(found.passed_on)

    def _add_wrappers(self, file: CallingFile, addresses: Collection[int], hops: int) -> None:
        """The functions around these addresses return what the library has left, so their callers count too."""
        starts = {extent[0] for extent in map(file.function_at, addresses) if extent}
        if new := {start for start in starts if (file, start) not in self._wrappers}:
            self._wrappers.update((file, start) for start in new)
            names = {name for start in new for name in file.names.get(start, ())}
            self._pending.append(_Work(file, file.branches_to(names, new), hops))
            self._add_importers(names, hops)
