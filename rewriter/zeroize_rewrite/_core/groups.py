"""Sorts the libraries that are hardened together into groups, whose calls to each other do not wipe."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from zeroize_analysis import libc
from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import FUNC
from zeroize_analysis.errors import BinaryError

from zeroize_rewrite._system.linking import LinkedFile

from .options import Options

# What a member reserves, at the least, for a call to another. A function that needs more passes a mark.
MEMBER_ALLOWANCE = libc.CALLBACK_ALLOWANCE
# Raise this whenever members come to share their hints, trail or registry in another way.
_PROTOCOL = 2
_IN_ANY_FILE = "_init", "_fini"  # older linkers export these


class Membership(NamedTuple):
    identity: str
    names: tuple[str, ...]  # of all the members
    anchor: str | None  # an export of the leader; None in the leader
    imports: frozenset[str]  # that other members define
    exports: frozenset[str]  # that other members import

    def may_define(self, name: str) -> bool:
        """Whether an import may lead to another member. A newer member may define more than today's."""
        return name in self.imports or not libc.is_known(name)

    @property
    def key(self) -> object:
        """The same in every process."""
        return self.identity, self.anchor, sorted(self.imports), sorted(self.exports)


def find_groups(files: Sequence[LinkedFile], options: Mapping[Path, Options]) -> dict[Path, Membership]:
    """Libraries are in one group if a chain of dependencies joins them, and they are to be wiped alike."""
    groups: list[list[LinkedFile]] = []
    for file in (file for file in files if _may_join(file, options[file.path])):
        joined = [group for group in groups if any(_are_linked(file, other, options) for other in group)]
        groups = [group for group in groups if group not in joined]
        groups.append([file, *(member for group in joined for member in group)])
    return {path: each for group in groups if len(group) > 1 for path, each in _memberships(group, options).items()}


def _name(file: LinkedFile) -> str:
    return file.soname or file.path.name


def _may_join(file: LinkedFile, options: Options) -> bool:
    """An isolated call moves to another stack, and a hard limit may leave a call less than MEMBER_ALLOWANCE."""
    is_isolated = options.isolate or options.isolate_heap
    return not file.is_program and not is_isolated and options.extra_stack is None and options.boundary != "crypto"


def _wiping(options: Options) -> object:
    return options.signals, sorted(set(options.clear)), options.attacker


def _are_linked(one: LinkedFile, other: LinkedFile, options: Mapping[Path, Options]) -> bool:
    is_needed = _name(one) in other.needed or _name(other) in one.needed
    return is_needed and _wiping(options[one.path]) == _wiping(options[other.path])


def _memberships(group: Sequence[LinkedFile], options: Mapping[Path, Options]) -> dict[Path, Membership]:
    """The leader is the member that most others need, since each member keeps it loaded."""
    names = sorted({_name(file) for file in group})

    def standing(name: str) -> tuple[bool, int]:
        needs_none = not any(_name(file) == name and set(file.needed) & set(names) for file in group)
        return needs_none, sum(name in file.needed for file in group)

    leader = max(names, key=standing)
    anchor = _anchor([file for file in group if _name(file) == leader], group)
    if anchor is None:
        return {}
    identity = hashlib.sha256(repr((_PROTOCOL, names, _wiping(options[group[0].path]))).encode()).hexdigest()[:32]
    defined = frozenset[str]().union(*(file.defines for file in group))
    imported = frozenset[str]().union(*(file.imports for file in group))

    def membership(file: LinkedFile) -> Membership:
        links = file.imports & defined, file.defines & imported
        return Membership(identity, tuple(names), None if _name(file) == leader else anchor, *links)

    return {file.path: membership(file) for file in group}


def _anchor(leaders: Sequence[LinkedFile], group: Sequence[LinkedFile]) -> str | None:
    """A plain function that no other member defines. An image may hold several files of the leader's name."""
    others = frozenset[str]().union(*(file.defines for file in group if file not in leaders))
    try:
        exports = Image(leaders[0].path.read_bytes()).exports
    except (BinaryError, OSError):  # the error comes again when the file is hardened
        return None
    names = (symbol.name for _, symbol in exports if symbol.type == FUNC and symbol.full_name == symbol.name)
    usable = (name for name in names if name not in others and all(name in file.defines for file in leaders))
    plain = (name for name in usable if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) and name not in _IN_ANY_FILE)
    return min(plain, key=lambda name: (name.startswith("_"), name), default=None)
