"""Whether hardened files are still current, and whether a process has loaded them."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from zeroize_rewrite._errors import InputError
from zeroize_rewrite._system.process import descendants, read_mappings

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


@dataclass(frozen=True)
class Children:
    """The descendants of a process."""

    code: dict[str, list[MappedCode]]  # by words that name the child, as the subject of a sentence
    unread: list[str]  # a sentence for each child that could not be examined


def process_code(pid: int) -> list[MappedCode]:
    """The files whose code the process has mapped, with its program first."""
    try:
        return _read_code(pid)
    except (FileNotFoundError, ProcessLookupError):
        raise InputError(f"process {pid}: no such process is running a program") from None
    except OSError as error:
        raise InputError(f"process {pid}: cannot read it: {error.strerror}; run as its user or as root") from None


def children_of(pid: int) -> Children:
    children = Children({}, [])
    for child in (child for child in descendants(pid) if child != os.getpid()):
        try:
            code = _read_code(child)
        except (FileNotFoundError, ProcessLookupError):  # it has ended, and has no memory left
            continue
        except OSError as error:
            children.unread.append(f"its child {child} cannot be read: {error.strerror}; ask as its user or as root")
        else:
            children.code[f"its child {child} ({code[0].path.name})" if code else f"its child {child}"] = code
    return children


def _read_code(pid: int) -> list[MappedCode]:
    process = Path(f"/proc/{pid}")
    program, mappings = os.readlink(process / "exe"), read_mappings(pid)
    if not mappings:  # it ended between the two reads
        raise ProcessLookupError
    names = [each.name for each in mappings if "x" in each.access]
    if program in names:  # else a copy has been mapped over it, and lies lowest
        names.insert(0, program)
    return [
        MappedCode(Path(name.removesuffix(_DELETED)), not _is_same(f"{process}/root{name}", name))
        for name in dict.fromkeys(names)
        if name.startswith("/") and not name.startswith(("/dev/", "/memfd:", "/SYSV"))  # not files, but a JIT's code
    ]


def _is_same(first: str, second: str) -> bool:
    return os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second)
