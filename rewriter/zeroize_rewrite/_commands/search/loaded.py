"""The files whose code the searched processes had loaded, so that a report says which bytes it speaks for."""

import hashlib
import io
import os
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from zeroize_rewrite._core.manifest import OWNER
from zeroize_rewrite._reports.search import LoadedFile

from .snapshot import Snapshot

_LONGEST_NOTES = 1 << 16


class _Content(NamedTuple):
    sha256: str | None = None
    is_hardened: bool | None = None


class LoadedFiles:
    def __init__(self) -> None:
        self._contents: dict[tuple[int, int, int], _Content] = {}  # a command may start the same program many times
        self._pids: defaultdict[tuple[str, _Content], list[int]] = defaultdict(list)

    def add(self, snapshot: Snapshot) -> None:
        for name, mapping in {m.name: m for m in snapshot.mappings if m.is_file and "x" in m.access}.items():
            self._pids[name, self._content(snapshot.file_of(mapping))].append(snapshot.pid)

    def all(self) -> list[LoadedFile]:
        return [LoadedFile(name, *content, pids) for (name, content), pids in self._pids.items()]

    def _content(self, path: Path | None) -> _Content:
        """The name of a file that was replaced ends in " (deleted)", so its successor is not taken for it."""
        try:
            if path is None or not path.is_file():
                return _Content()
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                key = status.st_dev, status.st_ino, status.st_ctime_ns
                if key not in self._contents:
                    self._contents[key] = _Content(hashlib.file_digest(file, "sha256").hexdigest(), _is_hardened(file))
                return self._contents[key]
        except OSError:
            return _Content()


def _is_hardened(file: io.BufferedReader) -> bool:
    try:
        elf = ELFFile(file)
        notes = [note for note in elf.iter_segments("PT_NOTE") if note["p_filesz"] <= _LONGEST_NOTES]
        return any(OWNER in note.data() for note in notes)
    except (ELFError, OverflowError):
        return False
