"""Finds, by their symbols, the release functions that a policy names and those of the allocators inside a file."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import FUNC
from zeroize_analysis.elf.symbol_tables import symbol_tables

from zeroize_rewrite._errors import InputError
from zeroize_rewrite._system.linking import read_linking

from .allocators import AllocatorProfile, Interface, Use, find_allocators_in
from .library import Knowledge
from .policy import ReleaseRule

# Link-time optimisation renames a static function so, and leaves its arguments as they are.
_RENAMED = re.compile(r"\.(lto_priv\.\d+|llvm\.\d+|localalias)$")


class FunctionNames:
    """A *clone* is a compiler's copy of a function or of a part of one, such as `f.isra.0`, with other arguments."""

    def __init__(self, image: Image) -> None:
        self._addresses = defaultdict[str, set[int]](set)
        self._clones = defaultdict[str, set[int]](set)
        self.by_address = defaultdict[int, list[str]](list)
        symbols = (symbol for table in symbol_tables(image) for symbol in table.symbols())
        for symbol in (*(symbol for _, symbol in image.exports), *(each for each in symbols if each.type == FUNC)):
            if symbol.defined and image.is_code(symbol.value):
                name = _RENAMED.sub("", symbol.name)
                self._addresses[name].add(symbol.value)
                self.by_address[symbol.value].append(name)
                if "." in name:
                    self._clones[name.partition(".")[0]].add(symbol.value)

    def __iter__(self) -> Iterator[str]:
        return iter(self._addresses)

    def named(self, name: str) -> set[int]:
        return self._addresses.get(name, set())

    def matching(self, globs: Iterable[str]) -> dict[int, str]:
        """In the order of the globs, and without clones."""
        names = (name for glob in globs for name in _filter(self._addresses, glob) if "." not in name)
        found: dict[int, str] = {}
        for name in names:
            found |= {at: name for at in sorted(self._addresses[name]) if at not in found}
        return found

    def clones_of(self, globs: Iterable[str]) -> set[int]:
        return {at for glob in globs for name in _filter(self._clones, glob) for at in self._clones[name]}


def _filter(names: Mapping[str, object], glob: str) -> list[str]:
    if re.search(r"[*?\[]", glob):
        return fnmatch.filter(names, glob)
    return [glob] if glob in names else []


@dataclass(frozen=True)
class Pool:
    """One function of a policy's [[release]] table."""

    name: str
    function: int
    rule: ReleaseRule
    size_function: int | None


@dataclass(frozen=True)
class KnownAllocators:
    names: FunctionNames | None = None  # None if there is nothing to wipe
    profiles: Mapping[AllocatorProfile, Use] = field(default_factory=dict)
    pools: tuple[Pool, ...] = ()


def find_release_functions(path: Path, image: Image, knowledge: Knowledge) -> KnownAllocators:
    profiles: Mapping[AllocatorProfile, Use] = {}
    if knowledge.options.wipe_allocators:
        found = find_allocators_in(read_linking(path, image.data), image.data).items()
        inside = (Use.CONTAINS, Use.SHOWS, Use.PROVIDES)
        profiles = {profile: use for profile, use in found if (profile.interface or profile.switch) and use in inside}
    if not profiles and not any(policy.releases for policy in knowledge.policies):
        return KnownAllocators()
    names = FunctionNames(image)
    pools = {pool.function: pool for pool in _pools(knowledge, names)}  # the last rule for a function wins
    return KnownAllocators(names, profiles, tuple(pools.values()))


def _pools(knowledge: Knowledge, names: FunctionNames) -> Iterator[Pool]:
    """One policy may serve several libraries, so a function that none of them has is refused later."""

    def address(name: str, what: str) -> int:
        found = sorted(names.named(name))
        if len(found) > 1:
            places = ", ".join(map(hex, found))
            raise InputError(f"{what} {name!r} is the name of {len(found)} functions; give one of {places}")
        return found[0] if found else knowledge.address(name, what)

    for policy in knowledge.policies:
        where = f"policy {policy.source!r}: [[release]]"
        for rule in policy.releases:
            for name in (name for name in rule.functions if names.named(name) or name.startswith(("0x", "sub_"))):
                function = address(name, f"{where} function")
                measure = address(rule.size_function, f"{where} size_function") if rule.size_function else None
                if measure == function:
                    raise InputError(f"{where} function {name!r} cannot be its own size_function")
                yield Pool(name, function, rule, measure)


def is_release_function(image: Image, name: str, profiles: Iterable[AllocatorProfile]) -> bool:
    """Whether the function of this name is one of those profiles' release functions, under any of its names."""
    names = FunctionNames(image)
    interfaces = filter(None, (profile.interface for profile in profiles))
    releases = (
        names.matching(glob.format(each) for glob in i.release) for i in interfaces for each in prefixes(names, i)
    )
    return any(not names.named(name).isdisjoint(found) for found in releases)


def prefixes(names: FunctionNames, interface: Interface) -> set[str]:
    """Of each build of the allocator in the file."""
    ending = interface.prefix_before
    if ending is None:
        return {""}
    public = [glob for glob in (*interface.release, *interface.sized_release) if "{}" in glob]
    found = {name.removesuffix(ending) for name in names.matching([f"*{ending}"]).values()}
    return {prefix for prefix in found if names.matching(glob.format(prefix) for glob in public)}
