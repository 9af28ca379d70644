"""Whether hardened files are still current, and whether a process has loaded them."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from zeroize_rewrite._errors import InputError
from zeroize_rewrite._system.process import read_mappings

_DELETED = " (deleted)"


@dataclass(frozen=True, kw_only=True)
class Status:
    files: int  # that were hardened
    gaps: int = 0  # that were reported then
    is_interrupted: bool = False
    stale: list[str] = field(default_factory=list)  # mended by hardening again
    unprotected: list[str] = field(default_factory=list)  # mended by starting the process again
    loaded: int = 0  # how many of the files the process has loaded
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class MappedCode:
    path: Path
    is_replaced: bool  # the file that we find at that path is not the one that the process has


def process_code(pid: int) -> list[MappedCode]:
    """The files whose code the process has mapped, with its program first."""
    process = Path(f"/proc/{pid}")
    try:
        names = [os.readlink(process / "exe"), *(each.name for each in read_mappings(pid) if "x" in each.access)]
    except FileNotFoundError:
        raise InputError(f"process {pid}: no such process is running a program") from None
    except OSError as error:
        raise InputError(f"process {pid}: cannot read it: {error.strerror}; run as its user or as root") from None
    return [
        MappedCode(Path(name.removesuffix(_DELETED)), not _is_same(f"{process}/root{name}", name))
        for name in dict.fromkeys(names)
        if name.startswith("/") and not name.startswith(("/dev/", "/memfd:", "/SYSV"))  # not files, but a JIT's code
    ]


def _is_same(first: str, second: str) -> bool:
    return os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second)
