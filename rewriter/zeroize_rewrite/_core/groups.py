"""Sorts the libraries that are hardened together into groups, whose calls to each other do not wipe."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from zeroize_analysis import libc
from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import FUNC
from zeroize_analysis.errors import BinaryError
from zeroize_patches.x86_64.memory import MOST_PEERS

from zeroize_rewrite._system.linking import LinkedFile
from zeroize_rewrite._system.runtimes import is_runtime

from .options import Options

# What a member reserves, at the least, for a call to another. A function that needs more passes a mark.
MEMBER_ALLOWANCE = libc.CALLBACK_ALLOWANCE
# Raise this whenever members come to share their hints, trail or registry in another way.
_PROTOCOL = 2
_IN_ANY_FILE = "_init", "_fini"  # older linkers export these


class Membership(NamedTuple):
    identity: str
    names: tuple[str, ...]  # of the members so far
    anchor: str | None  # an export of the leader; None in the leader
    peers: int  # how many other members there may come to be
    imports: frozenset[str]  # that other members define
    exports: frozenset[str]  # that other members import

    def may_define(self, name: str) -> bool:
        """Whether an import may lead to another member. A newer member may define more than today's."""
        return name in self.imports or not libc.is_known(name)

    @property
    def key(self) -> object:
        """The same in every process."""
        return self.identity, self.names, self.anchor, self.peers, sorted(self.imports), sorted(self.exports)


@dataclass
class _Group:
    identity: str
    leader: str
    anchor: str
    wiping: object
    size: int  # in names, with the room that is kept
    files: list[LinkedFile]

    @property
    def names(self) -> set[str]:
        return set(map(_name, self.files))

    def admits(self, file: LinkedFile, options: Options) -> bool:
        is_needed = any(_name(file) in member.needed for member in self.files)
        has_room = len(self.names | {_name(file)}) <= self.size
        return is_needed and has_room and _wiping(options) == self.wiping and self.anchor not in file.defines

    def membership(self, file: LinkedFile) -> Membership:
        imports = frozenset(name for member in self.files for name in file.imports & member.defines)
        exports = frozenset(name for member in self.files for name in file.defines & member.imports)
        anchor, peers = None if _name(file) == self.leader else self.anchor, min(self.size - 1, MOST_PEERS)
        return Membership(self.identity, tuple(sorted(self.names)), anchor, peers, imports, exports)


class Groups:
    """Libraries are in one group if a chain of dependencies joins them, and they are to be wiped alike.

    With `keeps_room`, a dependency that is hardened in a later round joins the group that needs it.
    """

    def __init__(self, keeps_room: bool = False) -> None:
        self._keeps_room, self._groups = keeps_room, list[_Group]()

    def place(self, files: Sequence[LinkedFile], options: Mapping[Path, Options]) -> dict[Path, Membership]:
        chains: list[list[LinkedFile]] = []
        for file in (file for file in files if _may_join(file, options[file.path])):
            if group := next((each for each in self._groups if each.admits(file, options[file.path])), None):
                group.files.append(file)
                continue
            joined = [chain for chain in chains if any(_are_linked(file, other, options) for other in chain)]
            chains = [chain for chain in chains if chain not in joined]
            chains.append([file, *(member for chain in joined for member in chain)])
        self._groups += filter(None, (self._found(chain, options) for chain in chains if len(chain) > 1))
        paths = {file.path for file in files}
        return {file.path: each.membership(file) for each in self._groups for file in each.files if file.path in paths}

    def _found(self, files: list[LinkedFile], options: Mapping[Path, Options]) -> _Group | None:
        """The leader is the member that most others need, since each member keeps it loaded."""
        names, wiping = sorted(set(map(_name, files))), _wiping(options[files[0].path])

        def standing(name: str) -> tuple[bool, int]:
            needs_none = not any(_name(file) == name and set(file.needed) & set(names) for file in files)
            return needs_none, sum(name in file.needed for file in files)

        leader = max(names, key=standing)
        anchor = _anchor([file for file in files if _name(file) == leader], files)
        if anchor is None:
            return None
        identity = hashlib.sha256(repr((_PROTOCOL, names, wiping)).encode()).hexdigest()[:32]
        further = {name for file in files for name in file.needed if not is_runtime(name)} if self._keeps_room else ()
        size = max(len(names), min(len({*names, *further}), MOST_PEERS + 1))
        return _Group(identity, leader, anchor, wiping, size, files)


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
