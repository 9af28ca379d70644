"""The files that a process would load, found as its loader finds them. None of them is run."""

import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from zeroize_rewrite._errors import InputError

from .linking import LinkedFile, read_linking
from .search_path import candidates, expand, is_loadable, places, split_folders
from .system_loader import MUSL_FOLDERS, MUSL_LOADER, PART_OF_MUSL, system_loader

_SYSTEM_PRELOADS = Path("/etc/ld.so.preload")


@dataclass(frozen=True)
class MissingLibrary:
    name: str
    needed_by: Path
    reason: str


class LoadOrder:
    """One process: `first` and all that it needs, and then each module that it opens."""

    def __init__(self, first: LinkedFile, library_path: str = "", preloads: str = "") -> None:
        self.first = first
        self.files: list[LinkedFile] = []
        self.needs: dict[LinkedFile, list[LinkedFile]] = {}
        self.missing: list[MissingLibrary] = []
        self._system = system_loader()
        self._cached = self._system.cached()
        self._library_path = library_path
        self._by_name: dict[str, LinkedFile] = {}
        self._loaded_by: dict[LinkedFile, LinkedFile | None] = {}
        self._waiting: deque[LinkedFile] = deque()
        self._add(first, None)
        if not first.is_for_musl and os.access(_SYSTEM_PRELOADS, os.R_OK):
            preloads += " " + re.sub("#.*", "", os.fsdecode(_SYSTEM_PRELOADS.read_bytes()))
        if first.interpreter:
            self.needs[first] += filter(None, (self._load(name, first) for name in re.findall(r"[^\s:]+", preloads)))
            self.missing.clear()  # the loader goes on without a preload that it cannot find
        self._load_needed()
        self.at_start = list(self.files)

    def open(self, module: LinkedFile) -> LinkedFile:
        """As `dlopen` in the first file would."""
        opened = self._already_loaded(module.path) or self._add(module, self.first)
        self._load_needed()
        return opened

    def scope(self, file: LinkedFile) -> list[LinkedFile]:
        """The file and all that it needs, whichever process it is loaded in."""
        found = [file]
        for each in found:
            found += [other for other in dict.fromkeys(self.needs[each]) if other not in found]
        return found

    def _add(self, file: LinkedFile, loaded_by: LinkedFile | None) -> LinkedFile:
        self.files.append(file)
        self.needs[file], self._loaded_by[file] = [], loaded_by
        self._waiting.append(file)
        if file.soname and not self.first.is_for_musl:
            self._by_name.setdefault(file.soname, file)
        return file

    def _load_needed(self) -> None:
        while self._waiting:
            file = self._waiting.popleft()
            self.needs[file] += filter(None, [self._load(name, file) for name in file.needed])

    def _load(self, name: str, needed_by: LinkedFile) -> LinkedFile | None:
        if name in self._by_name:
            return self._by_name[name]
        try:
            path = next(filter(is_loadable, self._candidates(name, needed_by)), None)
            if path is None:
                raise InputError("it was not found")
            file = self._already_loaded(path) or self._add(read_linking(path.absolute()), needed_by)
        except InputError as error:
            self.missing.append(MissingLibrary(name, needed_by.path, str(error)))
            return None
        if "/" not in name:
            self._by_name[name] = file
        return file

    def _already_loaded(self, path: Path) -> LinkedFile | None:
        return next((file for file in self.files if file.path.samefile(path)), None)

    def _candidates(self, name: str, needed_by: LinkedFile) -> Iterator[Path]:
        if self.first.is_for_musl:
            yield from self._musl_candidates(name, needed_by)
            return
        name, interpreter = expand(name, _origin(needed_by), self._system), self.first.interpreter
        if interpreter and name == os.path.basename(interpreter):
            yield Path(interpreter)
        if "/" in name:
            yield Path(name)
            return
        folders = []
        if needed_by.runpath is None:
            for file in self._chain(needed_by):
                if file.runpath is None:
                    folders += split_folders(file.rpath, _origin(file), self._system)
        folders += split_folders(self._library_path, _origin(self.first), self._system, ":;")
        folders += split_folders(needed_by.runpath, _origin(needed_by), self._system)
        yield from candidates(name, places(folders, self._system, self._cached, not needed_by.skips_default_folders))

    def _musl_candidates(self, name: str, needed_by: LinkedFile) -> Iterator[Path]:
        """musl has no cache and no subfolders, and treats RUNPATH and RPATH alike."""
        loader = Path(self.first.interpreter or MUSL_LOADER)
        if PART_OF_MUSL.match(name):
            yield loader
        if "/" in name:
            yield Path(name)
            return
        paths = [self._library_path]
        paths += [expand(f.runpath or f.rpath or "", _origin(f), self._system) for f in self._chain(needed_by)]
        configured = loader.parent.parent / "etc/ld-musl-x86_64.path"
        paths.append(os.fsdecode(configured.read_bytes()) if os.access(configured, os.R_OK) else MUSL_FOLDERS)
        yield from (Path(folder, name) for path in paths for folder in re.findall(r"[^:\n]+", path))

    def _chain(self, file: LinkedFile | None) -> Iterator[LinkedFile]:
        while file:
            yield file
            file = self._loaded_by[file]


def _origin(file: LinkedFile) -> Path:
    """A program's links are followed, since the kernel tells the loader where it is. A library's are not."""
    return (file.path.resolve() if file.is_program else file.path.absolute()).parent


def load_orders(files: Sequence[LinkedFile], library_path: str, preloads: str) -> list[LoadOrder]:
    """A process for each program, which opens all the other files. With no program, each file stands alone."""
    programs = [file for file in files if file.is_program]
    orders = [LoadOrder(first, library_path, preloads) for first in programs or files]
    if programs:
        for order in orders:
            for module in (file for file in files if not file.is_program):
                order.open(module)
    return orders
