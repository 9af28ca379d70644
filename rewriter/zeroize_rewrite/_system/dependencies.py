"""The files that a process would load, found as its loader finds them. None of them is run."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from zeroize_rewrite._errors import InputError

from .linking import LinkedFile, read_linking
from .root import THIS_MACHINE, Needs, Root, given_root
from .search_path import LibrarySearch, Requester, requester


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
        self._needs: dict[LinkedFile, dict[str, LinkedFile | None]] = {}
        self.missing: list[MissingLibrary] = []
        self._search = LibrarySearch(library_path=library_path)
        self._by_name: dict[str, LinkedFile] = {}
        self._loaded_by: dict[LinkedFile, LinkedFile | None] = {}
        self._waiting: deque[LinkedFile] = deque()
        self._add(first, None)
        if not first.is_for_musl:
            preloads += " " + re.sub("#.*", "", THIS_MACHINE.text("/etc/ld.so.preload"))
        if first.interpreter:
            self._needs[first] |= {name: self._load(name, first) for name in re.findall(r"[^\s:]+", preloads)}
            self.missing.clear()  # the loader goes on without a preload that it cannot find
        self._load_needed()
        self.at_start = list(self.files)

    def open(self, module: LinkedFile) -> LinkedFile:
        """Loads a module as a call of `dlopen` in the first file would."""
        opened = self._already_loaded(module.path) or self._add(module, self.first)
        self._load_needed()
        return opened

    def needs(self, file: LinkedFile) -> Needs:
        """The files that this process takes for the libraries that `file` names."""
        return {name: other.path if (other := self._needs[file][name]) else None for name in file.needed}

    def scope(self, file: LinkedFile) -> list[LinkedFile]:
        """The file and all that it needs, whichever process it is loaded in."""
        found = [file]
        for each in found:
            found += [other for other in dict.fromkeys(self._needs[each].values()) if other and other not in found]
        return found

    def _add(self, file: LinkedFile, loaded_by: LinkedFile | None) -> LinkedFile:
        self.files.append(file)
        self._needs[file], self._loaded_by[file] = {}, loaded_by
        self._waiting.append(file)
        if file.soname and not self.first.is_for_musl:
            self._by_name.setdefault(file.soname, file)
        return file

    def _load_needed(self) -> None:
        while self._waiting:
            file = self._waiting.popleft()
            self._needs[file] |= {name: self._load(name, file) for name in file.needed}

    def _load(self, name: str, needed_by: LinkedFile) -> LinkedFile | None:
        if name in self._by_name:
            return self._by_name[name]
        try:
            path = self._search.find(name, list(self._chain(needed_by)))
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

    def _chain(self, file: LinkedFile | None) -> Iterator[Requester]:
        while file:
            yield requester(file)
            file = self._loaded_by[file]


def load_orders(files: Sequence[LinkedFile], library_path: str, preloads: str) -> list[LoadOrder]:
    """Gives a process for each program, which opens all the other files. With no program, each file stands alone."""
    programs = [file for file in files if file.is_program]
    orders = [LoadOrder(first, library_path, preloads) for first in programs or files]
    if programs:
        for order in orders:
            for module in (file for file in files if not file.is_program):
                order.open(module)
    return orders


def possible_libraries(name: str, file: LinkedFile, others: Sequence[Path] = ()) -> list[Path]:
    """The files that may be loaded for one name that `file` needs, when its program is not known.

    The loader's own choice comes first. The program may instead be started with one of `others`, which are hardened
    in the same command. If no search path has the name, it may also be started with a library from beside these files.
    """
    search, chain, last = LibrarySearch(), [requester(file)], os.path.basename(name)
    found = [search.find_by_paths(name, chain)]
    if found == [None]:
        folders = [str(path.parent) for path in (file.path.absolute(), file.path.resolve(), *others)]
        by_real_path = search.find_by_paths(name, [Requester(file, file.path.resolve().parent)])
        found = [search.find_in_system(name, chain), by_real_path or search.first_in(last, folders)]
    found += given_libraries(name, others)
    distinct: dict[Path, Path] = {}
    for path in filter(None, found):
        distinct.setdefault(path.resolve(), path)
    return list(distinct.values())


def given_libraries(name: str, others: Sequence[Path]) -> list[Path]:
    """Those of a command's files that could be loaded for a name."""
    return [other for other in others if os.path.basename(name) in (other.name, read_linking(other).soname)]


def needs_in(folder: Path | str | None) -> Callable[[Path], Needs | None]:
    """Gives the dependencies of a library that is in no package, under --root."""
    root = None if folder is None else given_root(folder)
    return lambda path: _needs_under(root, read_linking(path)) if root else None


def _needs_under(root: Root, file: LinkedFile) -> Needs:
    """A file that is not in the root is yet to be installed there, together with the libraries beside it."""
    search, folder = LibrarySearch(root), file.path.resolve().parent
    if folder.is_relative_to(root.folder):
        chain = [Requester(file, "/" / folder.relative_to(root.folder))]
        return {name: search.find(name, chain) for name in file.needed}
    chain, beside = [Requester(file, Path("/"))], Root(folder)
    return {
        name: search.find_by_paths(name, chain) or beside.first_library([name]) or search.find_in_system(name, chain)
        for name in file.needed
    }
