"""The symbols, unwind rules and hashes of the programs and libraries that the searched processes have mapped."""

import hashlib
import os
from bisect import bisect_right
from collections.abc import Callable
from functools import cache, cached_property
from io import BufferedReader
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from zeroize_analysis.elf.file import ElfFile, FileBytes
from zeroize_analysis.elf.frame_rules import read_frame_rules
from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import EXECUTE, FUNC, OBJECT
from zeroize_analysis.elf.symbol_tables import symbol_tables
from zeroize_analysis.elf.unwind import LazyUnwindTables
from zeroize_analysis.errors import BinaryError
from zeroize_patches.x86_64.abi import PAGE
from zeroize_patches.x86_64.search.layout import FrameBase

from zeroize_rewrite._core.manifest import OWNER, read_manifest
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._system.process import MappedRange

_FRAME_BASES = {"rsp": FrameBase.RSP, "rbp": FrameBase.RBP}
_Facts = TypeVar("_Facts", covariant=True)


class ModuleSymbol(NamedTuple):
    address: int
    size: int
    name: str


class FrameRule(NamedTuple):
    end: int = 0
    saved_rbp: int = 0
    base: FrameBase = FrameBase.UNKNOWN


class ModuleIdentity(NamedTuple):
    sha256: str | None = None
    is_hardened: bool | None = None


class ModuleSymbols:
    """Addresses are the file's own."""

    def __init__(self, file: BufferedReader) -> None:
        elf = ElfFile(FileBytes(file.fileno()))
        self._loads, self._tables = elf.loads, symbol_tables(elf)
        self.addresses = cache(self._addresses)

    def bias(self, mapping: MappedRange) -> int | None:
        """What the loader added to the file's addresses, given a mapping of its code or of its start."""
        for load in self._loads:
            is_same_kind = bool(load.flags & EXECUTE) == ("x" in mapping.access)
            if is_same_kind and load.offset & -PAGE <= mapping.offset < load.offset + load.file_size:
                return mapping.start - mapping.offset + load.offset - load.address
        return None

    def functions(self, names: frozenset[str]) -> dict[str, ModuleSymbol]:
        if not any(table.may_have(name) for name in names for table in self._tables):
            return {}
        return {symbol.name: symbol for symbol in self._symbols if symbol.name in names}

    def _addresses(self, names: frozenset[str]) -> dict[int, str]:
        """Of every function with one of these names. One address may have several, and one name several addresses."""
        tables = [table for table in self._tables if any(map(table.may_have, names))]
        return {
            symbol.value: name
            for table in tables
            for symbol in table.symbols()
            if symbol.section and symbol.type == FUNC and (name := symbol.name.partition("@")[0]) in names
        }

    def name_at(self, address: int) -> str | None:
        index = bisect_right(self._symbols, address, key=lambda symbol: symbol.address) - 1
        if index < 0 or address >= self._symbols[index].address + self._symbols[index].size:
            return None
        return self._symbols[index].name

    @cached_property
    def _symbols(self) -> list[ModuleSymbol]:
        """Sorted by address. Of several names for one address, the plainest comes last: fclose after _IO_fclose."""
        symbols = (
            ModuleSymbol(symbol.value, symbol.size, symbol.name.partition("@")[0])
            for table in self._tables
            for symbol in table.symbols()
            if symbol.section and symbol.size and symbol.type in (FUNC, OBJECT)
        )
        return sorted(symbols, key=lambda s: (s.address, not s.name.startswith("_"), s.name == "free", -len(s.name)))


class ModuleFrames:
    """This reads the whole file, so it is made only for a file whose code is on a call stack."""

    def __init__(self, file: BufferedReader) -> None:
        self._image = Image(file.read())
        self._frames = LazyUnwindTables(self._image)
        # Each process of a command asks about the same few addresses again.
        self.function_at, self.rule_at = cache(self._function_at), cache(self._rule_at)

    def read(self, address: int, size: int) -> bytes:
        try:
            return bytes(self._image.read(address, size))
        except BinaryError:
            return b""

    def _function_at(self, address: int) -> tuple[int, int] | None:
        """Where the function starts, and the most by which its rsp is known to lie below its caller's."""
        try:
            frame = self._frames.at(address)
        except BinaryError:
            return None
        return (frame.start, max((row.depth or 0 for row in frame.rows), default=0)) if frame else None

    def _rule_at(self, address: int) -> FrameRule:
        try:
            frame = self._frames.at(address)
            rules = read_frame_rules(self._image, frame) if frame else None
        except BinaryError:
            return FrameRule()
        if rules is None or (caller := rules.caller_at(address)) is None:
            return FrameRule()
        saved_rbp = dict(caller.saved).get("rbp", 0)
        if caller.base not in _FRAME_BASES or not 0 < caller.offset < 1 << 31 or abs(saved_rbp) >= 1 << 15:
            return FrameRule()
        return FrameRule(caller.offset, saved_rbp, _FRAME_BASES[caller.base])


def _identify(file: BufferedReader) -> ModuleIdentity:
    try:
        is_hardened = any(note.owner.startswith(OWNER) for note in ElfFile(FileBytes(file.fileno())).notes)
    except BinaryError:
        is_hardened = False
    return ModuleIdentity(hashlib.file_digest(file, "sha256").hexdigest(), is_hardened)


def _other_entrances(file: BufferedReader) -> dict[int, list[int]]:
    """In a hardened file, by where a function's symbol leads: where the file's own calls enter it."""
    if not _identify(file).is_hardened:
        return {}
    file.seek(0)
    manifest = read_manifest(Image(file.read()))
    assert manifest is not None
    entrances = {entry: [function] for entry, function in manifest.wrapped_functions.items()}
    for body, function in manifest.bodies.items():
        entrances.setdefault(function, []).append(body)
    return entrances


class _OncePerFile(Generic[_Facts]):
    """Reads a file once, by whatever path it is reached. Gives None for a file that cannot be read or understood."""

    def __init__(self, read: Callable[[BufferedReader], _Facts]) -> None:
        self._read = read
        self._known: dict[tuple[int, int, int], _Facts | None] = {}

    def __call__(self, path: Path | None) -> _Facts | None:
        try:
            if path is None or not path.is_file():
                return None
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                key = status.st_dev, status.st_ino, status.st_ctime_ns
                if key not in self._known:
                    self._known[key] = None  # stays so if the file is refused
                    self._known[key] = self._read(file)
                return self._known[key]
        except (OSError, BinaryError, InputError):
            return None


class ModuleCache:
    """A command may start the same program many times."""

    def __init__(self) -> None:
        self.symbols = _OncePerFile(ModuleSymbols)
        self.frames = _OncePerFile(ModuleFrames)
        self.other_entrances = _OncePerFile(_other_entrances)
        self.identity = _OncePerFile(_identify)
