"""The settings that `run` and the folder's modules get, and the same for a systemd unit."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from zeroize_rewrite._batch.heap_wipe import WIPE
from zeroize_rewrite._batch.settings import (
    AUDIT_MODULE,
    COPIES_MODULE,
    PLACE,
    Copy,
    KnownFile,
    Settings,
    Setup,
    Use,
    Variable,
    known_file,
)
from zeroize_rewrite._reports.app import LibraryCopy

from .launch import Launch

REQUIRED = [f"{Path(PLACE).with_name('x86_64')}/{name}" for name in (WIPE, COPIES_MODULE)]
# Where the launcher puts the folder's path in the unit's text. systemd expands $ only in a command.
_FOLDER_IN_VALUE, _FOLDER_IN_COMMAND = "\1", "\2"


def folder_settings(copies: Sequence[LibraryCopy], launch: Launch, contents: Mapping[Path, bytes]) -> Settings:
    """`contents` has the copies and the kept stock files, by their paths in the folder."""
    bound_now = [known_file(file.path) for file in launch.bound_now]
    bound_now += [
        KnownFile(each.copy, len(contents[Path(each.copy)]))
        for each in copies
        if each.is_program and any(file.path.samefile(each.stock) for file in launch.bound_now)
    ]
    plain, with_space = (Setup([*_variables(launch, has)], _unit(copies, launch, has)) for has in (False, True))
    described = [_describe(each, launch, contents[Path(each.kept)]) for each in copies]
    return Settings(described, bound_now, REQUIRED, plain, with_space)


def _describe(copy: LibraryCopy, launch: Launch, kept: bytes) -> Copy:
    with open(copy.stock, "rb") as stock:  # it may have been updated while it was being hardened
        changed = os.fstat(stock.fileno()).st_ctime_ns
        is_current = stock.read() == kept
    return Copy(
        KnownFile(copy.stock, len(kept)),
        copy.copy,
        copy.kept,
        launch.use_of(copy),
        changed=max(changed, 0) if is_current else 0,
        shown=_shown(copy),
        library_path=str(library_path(copy, launch)) if _is_found_by_name(copy, launch) else "",
        direct=copy.direct or "",
    )


def systemd_settings(folder: Path, copies: Sequence[LibraryCopy], launch: Launch) -> bytes:
    """Gives what `run --systemd` will print."""
    place = os.path.realpath(folder)
    unit = _unit(copies, launch, has_space=" " in place).replace(_FOLDER_IN_VALUE, _quote(place))
    return os.fsencode(unit.replace(_FOLDER_IN_COMMAND, _quote(place).replace("$", "$$")))


def library_path(copy: LibraryCopy, launch: Launch) -> Path:
    """Gives the folder for LD_LIBRARY_PATH. Only musl takes $PLATFORM literally, so glibc never sees its copies."""
    return Path(PLACE, Path(copy.kept).parent.name) if launch.route == "musl" else Path(copy.copy).parent


def _is_found_by_name(copy: LibraryCopy, launch: Launch) -> bool:
    return launch.route != "audit" and not copy.is_program


def _shown(copy: LibraryCopy) -> str:
    return copy.stock if copy.stock.isprintable() else ascii(copy.stock)


def _variables(launch: Launch, has_space: bool) -> Iterator[Variable]:
    if launch.route != "path":
        yield Variable("LD_AUDIT", AUDIT_MODULE, is_in_folder=True)
    if launch.added_tls:
        yield Variable("GLIBC_TUNABLES", launch.tunable)
    for name, value in launch.defaults.items():
        yield Variable(name, value, is_default=True)
    # $PLATFORM is for the loader, which then finds an idle module for a 32-bit child.
    if has_space:  # a space would end a path in LD_PRELOAD
        yield Variable("LD_LIBRARY_PATH", PLACE, is_in_folder=True)
    yield Variable("LD_PRELOAD", WIPE if has_space else f"{PLACE}/{WIPE}", is_in_folder=not has_space)


def _unit(copies: Sequence[LibraryCopy], launch: Launch, has_space: bool) -> str:
    lines = [
        "# A drop-in for a unit. After moving this folder, write it again with: run --systemd",
        "[Service]",
        # systemd executes no path with a quote or a backslash in it, but passes one on.
        f'ExecStartPre=-/bin/sh -c \'exec "$$0" --check\' "{_FOLDER_IN_COMMAND}/run"',
    ]
    lines += [
        f"# The copy of {_shown(each)} is used only if you put this folder's run in front of the command in ExecStart."
        for each in copies
        if launch.use_of(each) is Use.EXECUTED or _is_found_by_name(each, launch)
    ]
    values: dict[str, list[str]] = {}
    for variable in _variables(launch, has_space):
        start = f"{_FOLDER_IN_VALUE}/" if variable.is_in_folder else ""
        values.setdefault(variable.name, []).insert(0, start + _quote(variable.value))
    lines += [f'Environment="{name}={":".join(entries)}"' for name, entries in values.items()]
    return "".join(f"{line}\n" for line in lines)


def _quote(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return "".join(f"\\x{ord(letter):02x}" if letter < " " else letter for letter in escaped)
