"""The files of a package, on disk: a folder that the user named, or an archive after unpacking."""

import os
import stat
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from zeroize_rewrite._system.root import Root

STORE = ".zeroize-rewrite"  # the name, or the end of the name, of the folder in which --in-place keeps originals
Changes = dict[str, Path | None]  # for each name, a file with its new content, or None to remove it
# A running system mounts these, and none of them holds an installed file.
_NOT_INSTALLED = ("proc", "sys", "dev", "run", "tmp")


@dataclass(frozen=True)
class TreeFile:
    names: tuple[str, ...]  # several if it has hard links
    source: Path  # its stock bytes, which an earlier --in-place may have moved
    stamp: tuple[int, int, int]  # of the file under its name, when it was listed

    @property
    def name(self) -> str:
        return self.names[0]


def stamp_of(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class Tree(Root):
    """The files as they were before any --in-place. `originals` has the stock file of each name, if it had one."""

    def __init__(
        self,
        folder: Path,
        shown: str,
        *,
        is_installed: bool = False,
        originals: Mapping[str, Path | None] | None = None,
        only: str | None = None,
    ) -> None:
        super().__init__(folder)
        self.shown = shown  # what a name follows in a report
        self.only = only  # the one file that counts, if the rest of the folder does not
        self.is_installed = is_installed  # so the files around the folder are its real neighbours
        self.unexamined: list[str] = []  # completes "NAME was not examined"
        self.owners: set[int] = set()
        self._originals = originals or {}
        by_stamp: defaultdict[tuple[int, int, int], list[str]] = defaultdict(list)
        for name, status in [(only, (folder / only).stat())] if only else self._walk():
            by_stamp[stamp_of(status)].append(name)
        self.files = []
        for names, stamp in sorted((sorted(names), stamp) for stamp, names in by_stamp.items()):
            if source := next((self._originals[each] for each in names if each in self._originals), folder / names[0]):
                self.files.append(TreeFile(tuple(names), source, stamp))
        self.by_name = {name: file for file in self.files for name in file.names}

    def file(self, name: str) -> Path | None:
        path = super().file(name)
        found = str(path.relative_to(self.folder)) if path else ""
        return self.by_name[found].source if found in self.by_name else self._originals.get(found, path)

    def name_of(self, path: Path) -> str | None:
        """Gives the name for which `file` returns this path."""
        if path.is_relative_to(self.folder) and (name := str(path.relative_to(self.folder))) in self.by_name:
            return name
        return next((name for name, original in self._originals.items() if original == path), None)

    def grouped(self, changes: Changes) -> Iterator[tuple[tuple[str, ...], Path | None]]:
        """Gives each changed file once, with all its names. New names with the very same content are one file."""
        groups: defaultdict[object, list[str]] = defaultdict(list)
        for name, content in sorted(changes.items()):
            groups[self.by_name.get(name, content)].append(name)
        for names in groups.values():
            yield tuple(names), changes[names[0]]

    def _walk(self) -> Iterator[tuple[str, os.stat_result]]:
        device, folders = self.folder.stat().st_dev, [""]
        for folder in folders:
            try:
                with os.scandir(self.folder / folder) as listing:
                    entries = sorted((entry.name, entry.stat(follow_symlinks=False)) for entry in listing)
            except OSError as error:
                self.unexamined.append(f"{folder or '.'} was not examined: {error.strerror}")
                continue
            for last, status in entries:
                name = folder + last
                self.owners.add(status.st_uid)
                if stat.S_ISREG(status.st_mode):
                    yield name, status
                elif not stat.S_ISDIR(status.st_mode) or last.endswith(STORE):
                    continue
                elif status.st_dev == device:
                    folders.append(f"{name}/")
                elif name not in _NOT_INSTALLED:
                    self.unexamined.append(f"{name} was not examined: it is another file system; give it on its own")
