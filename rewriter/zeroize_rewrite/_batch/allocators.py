"""The allocators of a program's own that an app's folder or a container image holds."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from zeroize_patches.x86_64.heap import stand_ins, whole_process

from zeroize_rewrite._core.knowledge.allocators import AllocatorProfile, Use, Variable, find_allocators
from zeroize_rewrite._core.patch.module import shared_library
from zeroize_rewrite._reports.text import some
from zeroize_rewrite._system.linking import LinkedFile

PROCESS_WIDE = stand_ins.PROCESS_WIDE  # the export by which the module is known
# All four must come from one file, the allocator, or its blocks cannot be measured and moved.
ALLOCATOR = ("free", "malloc", "realloc", "malloc_usable_size")


def wipe_module() -> bytes:
    return shared_library(whole_process.assemble())


class Allocators:
    """The allocators that keep blocks from `free` in files that share one environment."""

    def __init__(self) -> None:
        self._users = defaultdict[AllocatorProfile, dict[str, Use]](dict)

    def add(self, name: str, found: Mapping[AllocatorProfile, Use]) -> None:
        for profile, use in found.items():
            self._users[profile][name] = use

    def variables(self) -> Iterator[tuple[AllocatorProfile, Variable]]:
        """With these set, a run-time's blocks reach `free`."""
        overridden = {name for profile in self._users for name in profile.overrides}
        for profile in (profile for profile in self._users if profile.name not in overridden):
            yield from ((profile, variable) for variable in profile.variables)

    def gaps(self) -> Iterator[str]:
        """Gives one for each allocator that no variable brings within reach."""
        for profile, users in self._users.items():
            if profile.advice:
                yield (
                    f"an allocator is out of the heap wipe's reach: {profile.name}, {' and '.join(_places(users))},"
                    f" so {profile.unwiped} are freed unwiped; {profile.advice}"
                )


def allocators_in(files: Iterable[LinkedFile]) -> Allocators:
    allocators = Allocators()
    for path, file in {file.path: file for file in files}.items():
        allocators.add(str(path), find_allocators(file))
    return allocators


def _places(users: dict[str, Use]) -> Iterator[str]:
    for use, words in ((Use.CONTAINS, "inside"), (Use.IMPORTS, "called by")):
        if names := dict.fromkeys(os.path.basename(name) for name, each in users.items() if each is use):
            yield f"{words} {some(names)}"
