"""Profiles of the allocators and run-times that keep released blocks from `free`, and how each is recognised."""

import fnmatch
from contextlib import suppress
from enum import Enum, auto
from functools import cache
from pathlib import Path
from typing import Literal

import msgspec
from zeroize_analysis.elf.file import ElfFile
from zeroize_analysis.elf.structures import FUNC
from zeroize_analysis.elf.symbol_tables import SymbolTable, symbol_tables
from zeroize_analysis.errors import BinaryError

from zeroize_rewrite._system.linking import LinkedFile

from .policy import StrictTable, read_toml

# A file that only knows of an allocator may quote one of its messages.
_ENOUGH_MESSAGES = 2


class Use(Enum):
    CONTAINS = auto()
    IMPORTS = auto()


class Variable(StrictTable, frozen=True):
    name: str
    value: str
    other_values: tuple[str, ...] = ()  # that serve as well

    def accepts(self, value: str) -> bool:
        return value in (self.value, *self.other_values)


class AllocatorProfile(StrictTable, frozen=True):
    version: Literal[1]
    name: str
    # A file contains the allocator if it has one of these exports, one of these functions in any symbol table, or
    # enough of these messages. The functions are inner ones, since a profiler wraps the public ones.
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
    # With these variables its blocks reach `free`. Without any it is a gap, and the advice says what the user can do.
    variables: tuple[Variable, ...] = ()
    advice: str = ""

    def __post_init__(self) -> None:
        if bool(self.variables) == bool(self.advice):
            raise ValueError(f"the {self.name} profile needs either variables or advice")


def find_allocators(file: LinkedFile) -> dict[AllocatorProfile, Use]:
    content = file.path.read_bytes()
    tables = []
    with suppress(BinaryError):  # the loader needs no sections, and the other signs remain
        tables = symbol_tables(ElfFile(content))
    contained = [each for each in allocator_profiles() if _contains(file, content, tables, each)]
    bundled = {name for each in contained for name in each.bundles}
    found = {each: Use.IMPORTS for each in allocator_profiles() if file.imports.intersection(each.imports)}
    return found | {each: Use.CONTAINS for each in contained if each.name not in bundled}


def _contains(file: LinkedFile, content: bytes, tables: list[SymbolTable], profile: AllocatorProfile) -> bool:
    if not file.is_program and any(fnmatch.fnmatchcase(file.soname or "", glob) for glob in profile.libraries):
        return False
    return (
        not file.defines.isdisjoint(profile.exports)
        or any(_has_function(table, profile.functions) for table in tables)
        or sum(message.encode() in content for message in profile.messages) >= _ENOUGH_MESSAGES
    )


def _has_function(table: SymbolTable, names: tuple[str, ...]) -> bool:
    """A file that looks a function up with dlsym may keep it in a variable of the same name."""
    return any(map(table.may_have, names)) and any(
        symbol.defined and symbol.type == FUNC and symbol.name in names for symbol in table.symbols()
    )


@cache
def allocator_profiles() -> tuple[AllocatorProfile, ...]:
    paths = sorted(Path(__file__).with_name("profiles").glob("allocators/*.toml"))
    return tuple(msgspec.convert(read_toml(path), AllocatorProfile) for path in paths)
