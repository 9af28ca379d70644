"""Profiles of the allocators and run-times that keep released blocks from `free`, and how each is recognised."""

import fnmatch
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum, auto
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Literal

import msgspec
from zeroize_analysis.elf.file import ElfFile, FileBytes
from zeroize_analysis.elf.structures import FUNC, SHT
from zeroize_analysis.elf.symbol_tables import SymbolTable, symbol_tables
from zeroize_analysis.errors import BinaryError
from zeroize_patches.release_specs import ResizeSignature, Sizing

from zeroize_rewrite._core.manifest import OWNER, read_manifest
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._system.linking import LinkedFile
from zeroize_rewrite._system.locate import read_library

from .policy import StrictTable, read_toml

# A file that only knows of an allocator may quote one of its messages.
_ENOUGH_MESSAGES = 2
_SHF_EXECINSTR = 4
_FILES_REMEMBERED = 512  # more than a program loads


class Use(Enum):
    CONTAINS = auto()  # where no copy can wipe
    SHOWS = auto()  # it contains it, with the symbols that lead to its release functions or its switch
    PROVIDES = auto()  # it is the allocator's own shared library
    WIPES = auto()  # it is a hardened file that wipes at the release functions
    IMPORTS = auto()
    MAY_IMPORT = auto()  # weakly
    IMPORTS_UNREACHED = auto()


class Variable(StrictTable, frozen=True):
    name: str
    value: str
    other_values: tuple[str, ...] = ()  # that serve as well

    def accepts(self, value: str) -> bool:
        return value in (self.value, *self.other_values)


class ResizeRule(StrictTable, frozen=True):
    function: str
    signature: ResizeSignature
    allocate: tuple[str, ...]  # of each list, the first that the file has is used
    release: tuple[str, ...]
    # The rule is only for a file that has no function to measure a block, and then stands for these functions.
    instead_of: tuple[str, ...] = ()


class Interface(StrictTable, frozen=True):
    """The functions at which a copy wipes. Each name is a glob, in which {} stands for the prefix of the build."""

    prefix_before: str | None = None  # the end of a name that every build has
    measure: tuple[str, ...] = ()
    release: tuple[str, ...] = ()  # their first argument is the block
    sized_release: tuple[str, ...] = ()  # and their second is its size, which serves if nothing can measure it
    # Release functions that need no wipe where they only call another. Those of the second list count only in the
    # allocator's own library, since a program may have functions of its own by these names.
    wrappers: tuple[str, ...] = ()
    library_wrappers: tuple[str, ...] = ()
    resize: tuple[ResizeRule, ...] = ()
    sizing: Sizing = "halves"
    resize_in_place: str | None = None  # as jemalloc's xallocx
    size_class: str | None = None  # as its nallocx
    # A release function's slow paths. Any other caller holds an inlined copy of one, unless it is among `internal`,
    # which release only the allocator's own records.
    inner: tuple[str, ...] = ()
    internal: tuple[str, ...] = ()
    # The library has no names for those, so there each of these exports must be seen to call a release function.
    passing_on: tuple[str, ...] = ()
    unreached: tuple[str, ...] = ()  # these release blocks in a way that no wipe sees; plain names


class SwitchRule(StrictTable, frozen=True):
    """An option that sends a pool's blocks to `free`, by one bit of an exported variable."""

    variable: str
    # The bit is read from the file's table of options, where a word holds it before the pointers to these strings.
    row: tuple[str, ...]


class AllocatorProfile(StrictTable, frozen=True):
    version: Literal[1]
    name: str
    # A file contains the allocator if it has one of these exports, a function whose name ends in one of these in any
    # symbol table, or enough of these messages. The functions are inner ones, since a profiler wraps the public ones.
    exports: tuple[str, ...] = ()
    functions: tuple[str, ...] = ()
    messages: tuple[str, ...] = ()
    # Globs for the SONAME of its own shared library, in front of whose `free` the heap wipe stands.
    libraries: tuple[str, ...] = ()
    # A file that imports one of these releases blocks past the heap wipe.
    imports: tuple[str, ...] = ()
    # Names of other profiles: those whose code this one contains and leaves unused, and those that it is a variant of.
    bundles: tuple[str, ...] = ()
    overrides: tuple[str, ...] = ()
    unwiped: str = "its blocks"  # completes "... are freed unwiped"
    # With these variables its blocks reach `free`. Without any, the advice says what the user can do about a gap.
    variables: tuple[Variable, ...] = ()
    advice: str = ""
    interface: Interface | None = None
    switch: SwitchRule | None = None

    def __post_init__(self) -> None:
        if bool(self.variables) == bool(self.advice):
            raise ValueError(f"the {self.name} profile needs either variables or advice")


@lru_cache(_FILES_REMEMBERED)
def find_allocators(file: LinkedFile) -> Mapping[AllocatorProfile, Use]:
    with file.path.open("rb") as opened:
        found = find_allocators_in(file, FileBytes(opened.fileno()))
    inside = [profile for profile, use in found.items() if use in (Use.SHOWS, Use.PROVIDES)]
    if not inside or not any(owner.startswith(OWNER.decode()) for owner in file.note_owners):
        return found
    if _covers_allocators(file):
        return {**found, **dict.fromkeys(inside, Use.WIPES)}
    # A hardened file can have no copy.
    return {each: Use.CONTAINS if use is Use.SHOWS else use for each, use in found.items() if use is not Use.PROVIDES}


def _covers_allocators(file: LinkedFile) -> bool:
    try:
        manifest = read_manifest(read_library(file.path))
    except InputError:
        return False
    return manifest is not None and manifest.release_wipes.covers_allocators


def find_allocators_in(file: LinkedFile, content: bytes | FileBytes) -> Mapping[AllocatorProfile, Use]:
    signs = _Signs(file, content)
    found = {profile: use for profile in allocator_profiles() if (use := signs.use_of(profile))}
    bundled = {name for profile, use in found.items() if use is Use.CONTAINS for name in profile.bundles}
    return {profile: use for profile, use in found.items() if profile.name not in bundled}


class _Signs:
    """Reads only the symbol tables and the constants, since most of a large file is code and debug information."""

    def __init__(self, file: LinkedFile, content: bytes | FileBytes) -> None:
        self._file, self._tables, self._constants = file, list[SymbolTable](), list[bytes]()
        with suppress(BinaryError):  # the loader needs no sections, and the other signs remain
            elf = ElfFile(content)
            self._tables = symbol_tables(elf)
            loaded = (each for each in elf.sections if each.type == SHT.PROGBITS and each.address)
            self._constants = [elf.section_bytes(each) for each in loaded if not each.flags & _SHF_EXECINSTR]
        self._constants = self._constants or [content[:]]

    def use_of(self, profile: AllocatorProfile) -> Use | None:
        file, interface = self._file, profile.interface
        if not file.is_program and any(fnmatch.fnmatchcase(file.soname or "", glob) for glob in profile.libraries):
            return Use.PROVIDES if interface and not file.defines.isdisjoint(profile.imports) else None
        if any(_has_function(table, profile.functions) for table in self._tables):
            releases = (*interface.release, *interface.sized_release) if interface else ()
            endings = tuple(name.lstrip("{}*") for name in releases)
            return Use.SHOWS if any(_has_function(table, endings) for table in self._tables) else Use.CONTAINS
        if not file.defines.isdisjoint(profile.exports) or self._has_enough(profile.messages):
            return Use.SHOWS if profile.switch and profile.switch.variable in file.defines else Use.CONTAINS
        if interface and not file.imports.isdisjoint(interface.unreached):
            return Use.IMPORTS_UNREACHED
        if not file.imports.isdisjoint(profile.imports):
            return Use.IMPORTS
        return Use.MAY_IMPORT if interface and not self._undefined.isdisjoint(profile.imports) else None

    @cached_property
    def _undefined(self) -> set[str]:
        """Only of a file whose first table, the loader's, may name a release function."""
        names = (name for profile in allocator_profiles() if profile.interface for name in profile.imports)
        if not self._tables or not any(map(self._tables[0].may_have, names)):
            return set()
        return {symbol.name for symbol in self._tables[0].symbols() if not symbol.defined}

    def _has_enough(self, messages: tuple[str, ...]) -> bool:
        return (
            sum(any(message.encode() in part for part in self._constants) for message in messages) >= _ENOUGH_MESSAGES
        )


def _has_function(table: SymbolTable, endings: tuple[str, ...]) -> bool:
    """A file that looks a function up with dlsym may keep it in a variable of the same name."""
    return any(map(table.may_have, endings)) and any(
        symbol.defined and symbol.type == FUNC and symbol.name.endswith(endings) for symbol in table.symbols()
    )


@cache
def allocator_profiles() -> tuple[AllocatorProfile, ...]:
    paths = sorted(Path(__file__).with_name("profiles").glob("allocators/*.toml"))
    return tuple(msgspec.convert(read_toml(path), AllocatorProfile) for path in paths)
