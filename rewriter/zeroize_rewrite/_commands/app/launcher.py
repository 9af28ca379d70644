"""Makes `run`: the compiled launcher, with one folder's settings added. runtime/launcher/settings.c reads them."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from zeroize_patches import runtime
from zeroize_patches.x86_64.audit import loader
from zeroize_patches.x86_64.audit.restart import DEFAULT_TLS_TUNING, tuning

from zeroize_rewrite._batch.heap_wipe import WIPE
from zeroize_rewrite._batch.substitute import AUDIT_MODULE, LONGEST_FOLDER
from zeroize_rewrite._core.patch.module import with_data_segment
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._reports.app import LibraryCopy

from .launch import Launch

_REQUIRED = [f"{Path(loader.PLACE).with_name('x86_64')}/{name}" for name in (WIPE, loader.FILE_NAME)]
# Where the launcher puts the folder's path in the unit's text. systemd expands $ only in a command.
_FOLDER_IN_VALUE, _FOLDER_IN_COMMAND = "\1", "\2"


class _Variable(NamedTuple):
    name: str
    value: str
    is_default: bool = False  # it is set only if it is unset; else the value goes to the front of a list
    is_in_folder: bool = False  # the value is a path from the folder


def compiled_launcher() -> bytes:
    try:
        return runtime.binary("launcher")
    except runtime.NotBuiltError as error:
        raise InputError(str(error)) from None


def launcher(copies: Sequence[LibraryCopy], launch: Launch) -> bytes:
    """Each field ends in a zero byte, and each list starts with its length."""
    fields: list[str | int] = [LONGEST_FOLDER, len(_REQUIRED), *_REQUIRED, len(copies)]
    for each in copies:
        by_name = str(library_path(each, launch)) if _is_found_by_name(each, launch) else ""
        fields += [each.stock, each.kept, each.copy, _shown(each), by_name, each.is_program]
    for has_space in (False, True):  # the folder may be moved
        variables = list(_variables(launch, has_space))
        fields += [len(variables), *(field for each in variables for field in each), _unit(copies, launch, has_space)]
    settings = b"".join(os.fsencode(field if isinstance(field, str) else f"{field:d}") + b"\0" for field in fields)
    return with_data_segment(compiled_launcher(), settings)


def systemd_settings(folder: Path, copies: Sequence[LibraryCopy], launch: Launch) -> bytes:
    """Gives what `run --systemd` will print."""
    place = os.path.realpath(folder)
    unit = _unit(copies, launch, has_space=" " in place).replace(_FOLDER_IN_VALUE, _quote(place))
    return os.fsencode(unit.replace(_FOLDER_IN_COMMAND, _quote(place).replace("$", "$$")))


def library_path(copy: LibraryCopy, launch: Launch) -> Path:
    """Gives the folder for LD_LIBRARY_PATH. Only musl takes $PLATFORM literally, so glibc never sees its copies."""
    return Path(loader.PLACE, Path(copy.kept).parent.name) if launch.route == "musl" else Path(copy.copy).parent


def _is_found_by_name(copy: LibraryCopy, launch: Launch) -> bool:
    return launch.route != "audit" and not copy.is_program


def _shown(copy: LibraryCopy) -> str:
    return copy.stock if copy.stock.isprintable() else ascii(copy.stock)


def _variables(launch: Launch, has_space: bool) -> Iterator[_Variable]:
    if launch.route != "path":
        yield _Variable("LD_AUDIT", AUDIT_MODULE, is_in_folder=True)
    if launch.tls_tuning != DEFAULT_TLS_TUNING:
        yield _Variable("GLIBC_TUNABLES", tuning(launch.tls_tuning))
    for name, value in launch.defaults.items():
        yield _Variable(name, value, is_default=True)
    # $PLATFORM is for the loader, which then finds an idle module for a 32-bit child.
    if has_space:  # a space would end a path in LD_PRELOAD
        yield _Variable("LD_LIBRARY_PATH", loader.PLACE, is_in_folder=True)
        yield _Variable("LD_PRELOAD", WIPE)
    else:
        yield _Variable("LD_PRELOAD", f"{loader.PLACE}/{WIPE}", is_in_folder=True)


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
        if each.is_program or _is_found_by_name(each, launch)
    ]
    for variable in _variables(launch, has_space):
        start = f"{_FOLDER_IN_VALUE}/" if variable.is_in_folder else ""
        lines.append(f'Environment="{variable.name}={start}{_quote(variable.value)}"')
    return "".join(f"{line}\n" for line in lines)


def _quote(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return "".join(f"\\x{ord(letter):02x}" if letter < " " else letter for letter in escaped)
