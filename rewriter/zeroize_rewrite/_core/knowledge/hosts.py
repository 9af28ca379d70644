"""Profiles for modules that Python, Node or Java loads. They follow from the host, whatever the module does."""

import fnmatch
import re
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec
from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import DT
from zeroize_patches.x86_64.abi import SCALAR, Results

from .policy import RETURNS, Policy, StrictTable, parse_policy, read_toml

# Each function that these call back returns a scalar.
_PLAIN_LIBRARIES = "libc.* libm.* libdl.* librt.* libpthread.* libutil.* ld-* libgcc_s.* libpython* libjvm.*"
_CPP_LIBRARIES = "libstdc++.* libc++.* libc++abi.*"  # a stream's virtual functions can return a pair
_METHOD_NAME, _LONGEST_NAME = re.compile(rb"[A-Za-z_]\w*\0"), 256


class HostIdentity(StrictTable, frozen=True):
    """All but the texts are globs, of which one match is enough."""

    name: str
    exports: tuple[str, ...]
    imports: tuple[str, ...] = ()
    # With one of these, the module may hand out a function that returns something else than a scalar.
    unless_imports: tuple[str, ...] = ()
    unless_text: tuple[str, ...] = ()
    # With one of these texts, that may be any function but the methods in its tables.
    only_methods_with_text: tuple[str, ...] = ()


class Host(NamedTuple):
    policy: Policy
    by_pointer: Results | None  # the most that a caller outside the module can expect of a function without an export
    only: frozenset[int] | None = None  # the functions of which that holds, if not of all

    def results_of(self, address: int) -> Results | None:
        return self.by_pointer if self.only is None or address in self.only else None


def find_host(image: Image) -> Host | None:
    exports = [symbol.name for _, symbol in image.exports]
    imports = [symbol.name for symbol in image.symbols if not symbol.defined]
    for identity, policy in _all_hosts():
        if _any_match(exports, identity.exports) or _any_match(imports, identity.imports):
            is_open = _any_match(imports, identity.unless_imports)
            is_open |= any(text.encode() in image.data for text in identity.unless_text)
            only = (
                _methods(image)
                if any(text.encode() in image.data for text in identity.only_methods_with_text)
                else None
            )
            return Host(policy, None if is_open else _for_dependencies(image.tag_strings(DT.NEEDED)), only)
    return None


def _methods(image: Image) -> frozenset[int]:
    """The functions in rows that start with a name, the function and a number that says how to call it."""

    def is_method(cell: int) -> bool:
        name = image.pointer_at(cell - 8) if cell - 8 in image.relocations else None
        is_named = name is not None and _METHOD_NAME.match(image.rest(name, _LONGEST_NAME))
        return bool(is_named) and cell + 8 not in image.relocations

    return frozenset(filter(None, map(image.pointer_at, filter(is_method, image.relocations))))


def _for_dependencies(needed: Sequence[str]) -> Results | None:
    """Any other library may take a callback that returns whatever it likes."""
    others = [name for name in needed if not _any_match([name], _PLAIN_LIBRARIES.split())]
    if not others:
        return SCALAR
    return RETURNS["pair"] if all(_any_match([name], _CPP_LIBRARIES.split()) for name in others) else None


def _any_match(names: Collection[str], globs: Sequence[str]) -> bool:
    return any(fnmatch.filter(names, glob) for glob in globs)


@cache
def _all_hosts() -> tuple[tuple[HostIdentity, Policy], ...]:
    hosts = []
    for path in sorted(Path(__file__).with_name("profiles").glob("hosts/*.toml")):
        table = read_toml(path)
        identity = msgspec.convert(table.pop("host"), HostIdentity)
        hosts.append((identity, parse_policy(table, f"{identity.name} profile")))
    return tuple(hosts)
