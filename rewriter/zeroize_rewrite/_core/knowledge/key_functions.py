"""The functions through which keys pass, from profiles/keys. `search --learn` watches them, by name, in any file."""

from functools import cache
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from .policy import StrictTable, read_toml

_Position = Annotated[int, msgspec.Meta(ge=1)]


class Operand(StrictTable, frozen=True):
    """An argument, counted from 1; or what is reached from it by loading at each offset in turn."""

    argument: _Position
    offsets: tuple[int, ...] = ()
    unit: Literal["bytes", "bits"] = "bytes"  # for a size


class TakesKey(StrictTable, frozen=True):
    functions: tuple[str, ...]
    key: Operand  # its address
    size: int | tuple[Operand, ...]  # the first that can be read and is not 0
    holder: _Position | None = None  # the object that keeps the key, until it is given another or is released
    released_by: tuple[str, ...] = ()  # each takes the holder first
    # These also run within the functions above, so they count only where another file calls them.
    reset_by: tuple[str, ...] = ()


class _KeyProfile(StrictTable, frozen=True):
    version: Literal[1]
    takes_key: tuple[TakesKey, ...]


class Releases(msgspec.Struct, frozen=True):
    only_from_outside: bool


@cache
def key_functions() -> dict[str, TakesKey | Releases]:
    functions: dict[str, TakesKey | Releases] = {}
    for path in sorted(Path(__file__).with_name("profiles").glob("keys/*.toml")):
        for rule in msgspec.convert(read_toml(path), _KeyProfile).takes_key:
            functions |= dict.fromkeys(rule.functions, rule)
            functions |= dict.fromkeys(rule.released_by, Releases(only_from_outside=False))
            functions |= dict.fromkeys(rule.reset_by, Releases(only_from_outside=True))
    return functions
