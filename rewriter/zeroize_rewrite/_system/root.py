"""A folder that stands for `/`. Links are followed inside it, and libraries are found as its own loader would."""

import errno
import glob
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from zeroize_rewrite._errors import InputError

from .linking import LinkedFile, read_linking
from .search_path import is_loadable, split_folders
from .system_loader import CACHE, LOADER, MUSL_FOLDERS, MUSL_LOADER, PART_OF_MUSL, PLAIN_LOADER

Needs = Mapping[str, Path | None]  # the file for each DT_NEEDED name, where this machine's loader is not to be asked
_MOST_LINKS = 40  # as Linux allows


class LeavesRootError(Exception):
    """A path passes through a link that would lead out of the folder, were the folder not taken for `/`."""


class Root:
    """A *name* is a path inside the folder. One that is returned has no leading slash, and the folder's own is ""."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def resolve(self, name: str, *, may_leave: bool = True) -> str:
        """With every link followed. The parts need not exist."""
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

    def find_library(self, name: str, folders: Sequence[str], is_for_musl: bool) -> Path | None:
        """`folders` are those of RPATH, LD_LIBRARY_PATH and RUNPATH. The processor counts as the plainest one."""
        if is_for_musl and PART_OF_MUSL.match(name):
            return self.file(MUSL_LOADER)
        if "/" in name:
            return self.first_library([name])
        paths = [f"{folder}/{name}" for folder in folders]
        if is_for_musl:
            usual = re.findall(r"[^:\n]+", self.text("/etc/ld-musl-x86_64.path") or MUSL_FOLDERS)
        else:
            paths += filter(None, [self._cached.get(name)])
            usual = [*self._configured, *PLAIN_LOADER.folders]
        return self.first_library([*paths, *(f"{folder}/{name}" for folder in usual)])

    def needs(self, file: LinkedFile) -> Needs:
        """For a library that lies in this folder, or is to be installed there."""
        place = file.path.resolve()
        if place.is_relative_to(self.folder):
            folders = own_folders(file, str(place.relative_to(self.folder)))
            return {name: self.find_library(name, folders, file.is_for_musl) for name in file.needed}
        folders, beside = own_folders(file, place.name), Root(place.parent)
        return {
            name: beside.first_library([name]) or self.find_library(name, folders, file.is_for_musl)
            for name in file.needed
        }

    @cached_property
    def _cached(self) -> dict[str, str]:
        cache = self.file(str(CACHE))
        return PLAIN_LOADER.cached(cache) if cache else {}

    @cached_property
    def _configured(self) -> list[str]:
        return list(self._folders_in("/etc/ld.so.conf", set()))

    def _folders_in(self, name: str, seen: set[str]) -> Iterator[str]:
        if self.file(name) is None or self.resolve(name) in seen:
            return
        seen.add(self.resolve(name))
        for line in self.text(name).replace("\0", "").splitlines():
            match line.partition("#")[0].split():
                case ["include", *patterns]:
                    for pattern in patterns:
                        folder, last = posixpath.split(posixpath.join(posixpath.dirname(name), pattern))
                        for each in sorted(glob.glob(last, root_dir=self.folder / self.resolve(folder))):
                            yield from self._folders_in(f"{folder}/{each}", seen)
                case folders:
                    yield from folders


def own_folders(file: LinkedFile, name: str, library_path: Sequence[str] = ()) -> list[str]:
    """Where the file with this name in a root has its libraries looked for, before the system's folders."""
    own = split_folders(file.runpath or file.rpath, Path("/", name).parent, PLAIN_LOADER)
    comes_first = file.runpath is None and not file.is_for_musl
    return [*own, *library_path] if comes_first else [*library_path, *own]


def needs_in(folder: Path | str | None) -> Callable[[Path], Needs | None]:
    """For --root with libraries that are in no package."""
    root = None if folder is None else given_root(folder)
    return lambda path: root.needs(read_linking(path)) if root else None


def given_root(folder: Path | str) -> Root:
    if not os.path.isdir(folder):
        raise InputError(f"--root {folder}: no such folder; give the root file system that the files will run in")
    return Root(Path(folder).resolve())
