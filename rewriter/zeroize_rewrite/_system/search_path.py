"""The loader's search for one library, in the order of glibc or of musl, on this machine or under a root folder."""

import glob
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from .linking import LinkedFile
from .root import THIS_MACHINE, Root, ThisMachine
from .system_loader import CACHE, MUSL_FOLDERS, MUSL_LOADER, PART_OF_MUSL, PLAIN_LOADER, system_loader

Place = str | dict[str, str]  # a folder, or the names and paths in ld.so.cache
_TOKEN = re.compile(r"\$(?:\{(ORIGIN|LIB|PLATFORM)\}|(ORIGIN|LIB|PLATFORM)(?!\w))")


class Requester(NamedTuple):
    file: LinkedFile
    origin: Path  # what $ORIGIN stands for in that file


# The file that needs the library, then the file that loaded that one, and so on up to the program.
Chain = Sequence[Requester]


def requester(file: LinkedFile) -> Requester:
    """The loader follows the links to a program, since the kernel says where that is, but not those to a library."""
    return Requester(file, (file.path.resolve() if file.is_program else file.path.absolute()).parent)


class LibrarySearch:
    """Under a root folder the processor is not known, so no subfolder for a newer one is searched."""

    def __init__(self, root: Root = THIS_MACHINE, library_path: str | None = None) -> None:
        """`library_path` is LD_LIBRARY_PATH. By default this machine has the environment's, and a root has none."""
        self._root, self._is_here = root, isinstance(root, ThisMachine)
        self._system = system_loader() if self._is_here else PLAIN_LOADER
        default = os.environ.get("LD_LIBRARY_PATH", "") if self._is_here else ""
        self._library_path = default if library_path is None else library_path

    def find(self, name: str, chain: Chain) -> Path | None:
        return self.find_by_paths(name, chain) or self.find_in_system(name, chain)

    def find_by_paths(self, name: str, chain: Chain) -> Path | None:
        """The first half of the search: the loader itself, a name with a slash, RPATH, LD_LIBRARY_PATH and RUNPATH."""
        interpreter = chain[-1].file.interpreter
        if not _is_for_musl(chain):
            name = self._expand(name, chain[0].origin)
        elif PART_OF_MUSL.match(name):
            return self._root.first_library([interpreter or MUSL_LOADER])
        if (
            interpreter
            and name == os.path.basename(interpreter)
            and (loader := self._root.first_library([interpreter]))
        ):
            return loader
        return self._root.first_library([name]) if "/" in name else self.first_in(name, self.path_folders(chain))

    def find_in_system(self, name: str, chain: Chain) -> Path | None:
        """The second half of the search: ld.so.cache and the default folders."""
        if "/" in name or (_is_for_musl(chain) and PART_OF_MUSL.match(name)):
            return None
        return self.first_in(name, self.system_places(chain))

    def first_in(self, name: str, places: Iterable[Place]) -> Path | None:
        paths = (posixpath.join(place, name) if isinstance(place, str) else place.get(name) for place in places)
        return self._root.first_library(filter(None, paths))

    def path_folders(self, chain: Chain) -> list[str]:
        if _is_for_musl(chain):  # it treats RPATH and RUNPATH alike, and has no subfolders
            own = [self._expand(file.runpath or file.rpath or "", origin) for file, origin in chain]
            return _musl_folders(":".join([self._library_path, *own]))
        rpaths, runpath = [], []
        if chain and chain[0].file.runpath is not None:
            runpath = self._split(chain[0].file.runpath, chain[0].origin)
        else:
            inherited = [(file.rpath, origin) for file, origin in chain if file.runpath is None]
            rpaths = [folder for rpath, origin in inherited for folder in self._split(rpath, origin)]
        library_path = self._split(self._library_path, chain[-1].origin if chain else Path(), ":;")
        return self._with_subfolders([*rpaths, *library_path, *runpath])

    def system_places(self, chain: Chain) -> list[Place]:
        if _is_for_musl(chain):
            prefix = Path(chain[-1].file.interpreter or MUSL_LOADER).parent.parent
            return [*_musl_folders(self._root.text(str(prefix / "etc/ld-musl-x86_64.path")) or MUSL_FOLDERS)]
        if chain and chain[0].file.skips_default_folders:
            defaults = tuple(f"{folder}/" for folder in self._system.folders)
            return [{name: path for name, path in self._cached.items() if not path.startswith(defaults)}]
        # The loader never reads ld.so.conf. But a root's cache is often renewed only when the root is put to use.
        configured = [] if self._is_here else self.configured_folders()
        return [self._cached, *configured, *self._with_subfolders(self._system.folders)]

    def configured_folders(self) -> list[str]:
        """The folders from which ldconfig would fill the cache."""
        return list(self._folders_in("/etc/ld.so.conf", set()))

    @cached_property
    def _cached(self) -> dict[str, str]:
        cache = self._root.file(str(CACHE))
        return self._system.cached(cache) if cache else {}

    def _folders_in(self, name: str, seen: set[str]) -> Iterator[str]:
        root = self._root
        if root.file(name) is None or root.resolve(name) in seen:
            return
        seen.add(root.resolve(name))
        for line in root.text(name).replace("\0", "").splitlines():
            match line.partition("#")[0].split():
                case ["include", *patterns]:
                    for pattern in patterns:
                        folder, last = posixpath.split(posixpath.join(posixpath.dirname(name), pattern))
                        for each in sorted(glob.glob(last, root_dir=root.folder / root.resolve(folder))):
                            yield from self._folders_in(f"{folder}/{each}", seen)
                case folders:
                    yield from folders

    def _with_subfolders(self, folders: Iterable[str]) -> list[str]:
        return [posixpath.join(folder, subfolder) for folder in folders for subfolder in self._system.subfolders]

    def _split(self, text: str | None, origin: Path, separators: str = ":") -> list[str]:
        """An empty part means the current folder, but an empty text means no folder."""
        return [self._expand(part, origin) or "." for part in re.split(f"[{separators}]", text)] if text else []

    def _expand(self, text: str, origin: Path) -> str:
        values = {"ORIGIN": str(origin), "LIB": self._system.lib, "PLATFORM": self._system.platform}
        return _TOKEN.sub(lambda token: values[token[1] or token[2]], text)


def _is_for_musl(chain: Chain) -> bool:
    return bool(chain) and chain[-1].file.is_for_musl


def _musl_folders(text: str) -> list[str]:
    return re.findall(r"[^:\n]+", text)
