"""The allocators of a program's own that an app's folder or a container image holds."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from zeroize_rewrite._core.knowledge.allocators import AllocatorProfile, Use, Variable, find_allocators
from zeroize_rewrite._core.options import Options
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._reports.text import some
from zeroize_rewrite._system.linking import LinkedFile
from zeroize_rewrite._system.locate import read_library

_REASON = "an allocator: "
_PLACES = {"inside": (Use.CONTAINS, Use.SHOWS), "called by": (Use.IMPORTS, Use.MAY_IMPORT)}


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

    def reason_to_copy(self, name: str) -> str | None:
        """Completes "it has ...". A shared allocator needs no copy while it is only called through the heap wipe."""
        found = [
            profile.name
            for profile, users in self._users.items()
            if users.get(name) is Use.SHOWS
            or (users.get(name) is Use.PROVIDES and _having(users, *_PLACES["called by"]))
        ]
        return _REASON + " and ".join(found) if found else None

    def needing_copies(self) -> list[str]:
        return [name for users in self._users.values() for name in users if self.reason_to_copy(name)]

    def gaps(self, copied: Collection[str] = ()) -> Iterator[str]:
        """Gives one for each allocator that neither a variable nor a copy brings within reach."""
        wiping = set(map(os.path.realpath, copied))
        for profile, users in self._users.items():
            if profile.interface and (callers := _having(users, Use.IMPORTS_UNREACHED)):
                functions = " or ".join(profile.interface.unreached)
                yield _gap(profile, f"whose {functions} is called by {_names(callers)}", "free each block first")
            left = _left_unwiped(users, wiping)
            places = [f"{words} {_names(names)}" for words, uses in _PLACES.items() if (names := _having(left, *uses))]
            if places and profile.advice:
                is_reachable = Use.CONTAINS not in left.values() and _having(left, Use.SHOWS, Use.PROVIDES)
                advice = f"harden {_names(is_reachable)} with --wipe-allocators" if is_reachable else profile.advice
                yield _gap(profile, " and ".join(places), advice)


def allocators_in(files: Iterable[LinkedFile]) -> Allocators:
    allocators = Allocators()
    for path, file in {file.path: file for file in files}.items():
        allocators.add(str(path), find_allocators(file))
    return allocators


def is_for_allocator(reason: str) -> bool:
    """Whether a file that was chosen for this reason has no crypto."""
    return reason.startswith(_REASON)


def wiping_allocators(options: Options, reason: str) -> Options:
    """A file without crypto gains nothing else: a trampoline on malloc would only cost time."""
    if is_for_allocator(reason):
        return Options(wipe_allocators=True, boundary="crypto")
    return replace(options, wipe_allocators=True)


def wipes_own_free(program: LinkedFile) -> bool:
    """Whether the `free` that it exports is that of an allocator at whose release functions a copy wipes."""
    shown = [profile for profile, use in find_allocators(program).items() if use in (Use.SHOWS, Use.WIPES)]
    if not shown:
        return False
    from zeroize_rewrite._core.knowledge.releases import is_release_function  # it brings the engines with it

    try:
        return is_release_function(read_library(program.path), "free", shown)
    except InputError:
        return False


def _left_unwiped(users: Mapping[str, Use], wiping: Collection[str]) -> dict[str, Use]:
    """An import is wiped if every file that may define it wipes. A weak one with no such file is never called."""
    left = {
        name: use
        for name, use in users.items()
        if use is Use.CONTAINS or (use in (Use.SHOWS, Use.PROVIDES) and os.path.realpath(name) not in wiping)
    }
    if left:
        return left | {name: users[name] for name in _having(users, Use.IMPORTS, Use.MAY_IMPORT)}
    is_defined = _having(users, Use.SHOWS, Use.PROVIDES, Use.WIPES)
    return {} if is_defined else dict.fromkeys(_having(users, Use.IMPORTS), Use.IMPORTS)


def _having(users: Mapping[str, Use], *uses: Use) -> list[str]:
    return [name for name, use in users.items() if use in uses]


def _names(paths: Iterable[str]) -> str:
    return some(dict.fromkeys(map(os.path.basename, paths)))


def _gap(profile: AllocatorProfile, place: str, advice: str) -> str:
    return (
        f"an allocator is out of the heap wipe's reach: {profile.name}, {place},"
        f" so {profile.unwiped} are freed unwiped; {advice}"
    )
