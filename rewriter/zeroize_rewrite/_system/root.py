"""A folder that stands for `/`. Symbolic links are followed inside it, absolute ones too."""

import errno
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from zeroize_rewrite._errors import InputError

from .linking import is_loadable
from .system_loader import LOADER, MUSL_LOADER

Needs = Mapping[str, Path | None]  # the file for each DT_NEEDED name, where this machine's loader is not to be asked
_MOST_LINKS = 40  # as Linux allows


class LeavesRootError(Exception):
    """A path passes through a link that would lead out of the folder, were the folder not taken for `/`."""


class Root:
    """A *name* is a path inside the folder. One that is returned has no leading slash, and the folder's own is ""."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def resolve(self, name: str, *, may_leave: bool = True) -> str:
        """Gives the name with every link followed. Its parts need not exist."""
        found: list[str] = []
        ahead, links = name.split("/")[::-1], 0
        while ahead:
            part = ahead.pop()
            if part == "..":
                if not found and not may_leave:
                    raise LeavesRootError
                del found[-1:]
            elif os.path.islink(place := os.path.join(self.folder, *found, part)) and part not in ("", "."):
                target, links = os.readlink(place), links + 1
                if links > _MOST_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), name)
                if target.startswith("/"):
                    if not may_leave:
                        raise LeavesRootError
                    found = []
                ahead += target.split("/")[::-1]
            elif part not in ("", "."):
                found.append(part)
        return "/".join(found)

    def file(self, name: str) -> Path | None:
        """The regular file that the name leads to."""
        try:
            path = self.folder / self.resolve(name)
        except OSError:
            return None
        return path if os.path.isfile(path) else None

    def text(self, name: str) -> str:
        path = self.file(name)
        return os.fsdecode(path.read_bytes()) if path and os.access(path, os.R_OK) else ""

    @property
    def has_glibc(self) -> bool:
        return self.file(str(LOADER)) is not None

    @property
    def has_musl(self) -> bool:
        return self.file(MUSL_LOADER) is not None

    def first_library(self, names: Iterable[str]) -> Path | None:
        return next((path for path in map(self.file, names) if path and is_loadable(path)), None)


class ThisMachine(Root):
    """A path is left as the loader would open it, since a library's $ORIGIN comes from that spelling."""

    def __init__(self) -> None:
        super().__init__(Path("/"))

    def file(self, name: str) -> Path | None:
        return Path(name) if os.path.isfile(name) else None


THIS_MACHINE = ThisMachine()


def given_root(folder: Path | str) -> Root:
    if not os.path.isdir(folder):
        raise InputError(f"--root {folder}: no such folder; give the root file system that the files will run in")
    return Root(Path(folder).resolve())
