"""What the launcher and the loader's modules are told of their folder. runtime/app/settings.c reads it."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from zeroize_patches import runtime

from zeroize_rewrite._core.patch.module import with_data_segment
from zeroize_rewrite._errors import InputError

# glibc puts the processor's name for $PLATFORM, so a 32-bit child gets another file. musl takes it as it is.
PLACE = "loader/$PLATFORM"
COPIES_MODULE = "zeroize-copies.so"
AUDIT_MODULE = f"{PLACE}/{COPIES_MODULE}"
_LONGEST_ENTRY = 254  # glibc passes over a longer one in LD_AUDIT
LONGEST_FOLDER = _LONGEST_ENTRY - len(f"/{AUDIT_MODULE}")


class Use(IntEnum):
    LOADED = 0  # a library
    MAPPED = 1  # a program, which a module maps over the stock one
    EXECUTED = 2  # a program that loads no such module, so its parent executes the copy


class KnownFile(NamedTuple):
    path: str  # absolute, or from the folder
    size: int


class Copy(NamedTuple):
    """`copy` stands in for every path to the stock file, while that has the same bytes as `kept`."""

    stock: KnownFile
    copy: str  # each path but the stock file's starts from the folder
    kept: str = ""  # with none, nothing is compared
    use: Use = Use.LOADED
    changed: int = 0  # the stock file's ctime in nanoseconds, when it had those bytes
    shown: str = ""  # the stock file's path in a message
    name: str = ""  # the copy also stands in for this bare name, wherever a search for it would lead
    library_path: str = ""  # a folder for LD_LIBRARY_PATH
    direct: str = ""  # the direct copy, which takes the place of `copy` where nothing can interpose


class Variable(NamedTuple):
    name: str
    value: str
    is_default: bool = False  # it is set only if it is unset; else the value goes to the front of a list
    is_in_folder: bool = False  # the value is a path from the folder


class Setup(NamedTuple):
    variables: Sequence[Variable] = ()
    unit: str = ""  # for systemd


@dataclass(frozen=True)
class Settings:
    copies: Sequence[Copy]
    bound_now: Sequence[KnownFile] = ()  # these are not bound lazily
    required: Sequence[str] = ()  # the launcher refuses a folder that lacks one of these
    plain: Setup = field(default_factory=Setup)
    with_space: Setup = field(default_factory=Setup)  # for when the folder is moved to a path with a space in it

    @property
    def marker(self) -> Path:
        """An empty file by which an audit module tells its own folder from the others in LD_AUDIT."""
        return Path("loader", hashlib.sha256(repr(self).encode()).hexdigest()[:16])

    def encode(self) -> bytes:
        fields = str(self.marker), LONGEST_FOLDER, [*self.required], [*self.copies], [*self.bound_now]
        setups = (([*each.variables], each.unit) for each in (self.plain, self.with_space))
        return b"".join(os.fsencode(text) + b"\0" for text in _flatten((*fields, *setups)))


def _flatten(value: object) -> Iterator[str]:
    """A list starts with its length."""
    if isinstance(value, list):
        yield str(len(value))
    if isinstance(value, list | tuple):
        for part in value:
            yield from _flatten(part)
    else:
        yield f"{value:d}" if isinstance(value, int) else str(value)


def known_file(path: Path) -> KnownFile:
    return KnownFile(str(path), path.stat().st_size)


def compiled(target: str) -> bytes:
    try:
        return runtime.binary(target)
    except runtime.NotBuiltError as error:
        raise InputError(str(error)) from None


def with_settings(target: str, settings: Settings) -> bytes:
    return with_data_segment(compiled(target), settings.encode())
