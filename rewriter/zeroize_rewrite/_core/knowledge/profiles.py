"""Profiles: policies that ship with the tool, each with a test for the library that it describes."""

import fnmatch
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from .policy import Policy, StrictTable, parse_policy, read_toml

# auditwheel renames libfoo.so.1.2 to libfoo-0123abcd.so.1.2, and again each time that a wheel is repaired.
_WHEEL_HASH = re.compile(r"(-[0-9a-f]{8})+(?=\.so)")
_ENOUGH_NAMES = 4


class Identity(StrictTable, frozen=True):
    name: str
    exports: tuple[str, ...]  # all must be present: a SONAME alone proves little
    sonames: tuple[str, ...] = ()  # globs; none means any
    # Globs for where the library is linked into another file: its interface, and its other functions.
    names: tuple[str, ...] = ()
    internals: tuple[str, ...] = ()

    def fits(self, soname: str, exports: Collection[str]) -> bool:
        # A full file name such as libfoo.so.1.2.3, which auditwheel makes the SONAME, still fits libfoo.so.1.
        named = any(fnmatch.fnmatchcase(f"{soname}.", f"{glob}.*") for glob in self.sonames)
        return (named or not self.sonames) and bool(self.exports) and all(name in exports for name in self.exports)


@dataclass(frozen=True)
class Profile:
    identity: Identity
    policy: Policy


def find_profile(soname: str, exports: Collection[str]) -> Policy | None:
    soname = _WHEEL_HASH.sub("", soname)
    return next((profile.policy for profile in all_profiles() if profile.identity.fits(soname, exports)), None)


class Embedded(NamedTuple):
    """A library that is linked into another file."""

    profile: Profile
    interface: frozenset[str]
    internals: frozenset[str]


def find_embedded(names: Collection[str]) -> list[Embedded]:
    """A linker takes only what is used, so any single name of a library may be missing."""

    def matching(globs: Sequence[str]) -> frozenset[str]:
        return frozenset(filter(re.compile("|".join(map(fnmatch.translate, globs))).match, names) if globs else ())

    found = (
        Embedded(each, matching(each.identity.names), matching(each.identity.internals)) for each in all_profiles()
    )
    found = (each for each in found if each.interface or not each.profile.identity.names)
    return [each for each in found if len(each.interface | each.internals) >= _ENOUGH_NAMES]


@cache
def all_profiles() -> tuple[Profile, ...]:
    """The profiles that name a library come before those that describe an interface."""
    profiles = []
    for path in sorted(Path(__file__).with_name("profiles").glob("*.toml")):
        table = read_toml(path)
        identity = msgspec.convert(table.pop("profile"), Identity)
        profiles.append(Profile(identity, parse_policy(table, f"{identity.name} profile")))
    return tuple(sorted(profiles, key=lambda profile: not profile.identity.sonames))
