"""Debian packages: an ar archive that holds a tar of control files and a tar of data."""

import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import arpy

from zeroize_rewrite._commands.packages.checksums import renewed_text
from zeroize_rewrite._commands.packages.listings import control_fields, sum_listings
from zeroize_rewrite._commands.packages.tree import Changes
from zeroize_rewrite._commands.packages.workspace import Workspace
from zeroize_rewrite._errors import InputError

from .compression import damage_refused
from .container import Container
from .tars import TarContainer

DEB_MAGIC = b"!<arch>\ndebian-binary"
_AR_MAGIC, _AR_HEADER, _SIZE_FIELD = b"!<arch>\n", 60, slice(48, 58)
_SIGNATURE = "_gpg"  # how debsigs and dpkg-sig start the name of theirs


@dataclass(frozen=True)
class DebPart:
    name: str
    header: bytes
    content: Path


class DebContainer(Container):
    def __init__(self, path: Path, shown: str, workspace: Workspace) -> None:
        self._workspace = workspace
        self._parts = _read_parts(path, workspace)
        self._control = TarContainer(self._part("control.tar").content, shown, workspace)
        self._data = TarContainer(self._part("data.tar").content, shown, workspace)
        self.fields = control_fields(self._control.tree.text("control"))
        if not {"package", "version"} <= self.fields.keys():
            raise InputError("its control file names no package or no version; get an intact copy")
        super().__init__(self._data.tree, [part.name for part in self._parts if part.name.startswith(_SIGNATURE)])

    def write(self, changes: Changes, target: Path) -> None:
        contents = {part: part.content for part in self._parts if part.name not in self.signatures}
        for name, archive, changed in (
            ("control.tar", self._control, self._control_changes(changes)),
            ("data.tar", self._data, changes),
        ):
            contents[self._part(name)] = self._workspace.new_path()
            archive.write(changed, contents[self._part(name)])
        with target.open("wb") as output:
            output.write(_AR_MAGIC)
            for part, content in contents.items():
                header, size = bytearray(part.header), content.stat().st_size
                header[_SIZE_FIELD] = b"%-10d" % size
                output.write(header)
                with content.open("rb") as file:
                    shutil.copyfileobj(file, output)
                output.write(b"\n" if size % 2 else b"")

    def _part(self, start: str) -> DebPart:
        for part in self._parts:
            if part.name.startswith(start):
                return part
        raise InputError(f"it is truncated or damaged (it has no {start}); get an intact copy")

    def _control_changes(self, changes: Changes) -> Changes:
        control = self._control.tree
        growth = sum(
            _kibibytes(content) - _kibibytes(self.tree.by_name[names[0]].source)
            for names, content in self.tree.grouped(changes)
        )
        texts = {
            "control": re.sub(
                r"(?mi)^(Installed-Size:[ \t]*)(\d+)",
                lambda field: f"{field[1]}{int(field[2]) + growth}",
                control.text("control"),
            )
        }
        for name in ("md5sums", "sha256sums"):
            text = control.text(name)
            texts[name], _ = renewed_text(text, sum_listings(text, ""), self.tree, changes)
        changed = {name: text for name, text in texts.items() if text != control.text(name)}
        self.renewed = [f"DEBIAN/{name}" for name in changed]
        return {control.resolve(name): self._workspace.keep(os.fsencode(text)) for name, text in changed.items()}


def _kibibytes(path: Path | None) -> int:
    """Gives the size of a file as dpkg-gencontrol counts it."""
    return -(-path.stat().st_size // 1024) if path else 0


def ar_members(file: IO[bytes]) -> Iterator[Any]:
    """Use it under `damage_refused`."""
    try:
        for member in arpy.Archive(fileobj=file):
            if not 0 <= member.header.size <= os.fstat(file.fileno()).st_size - member.header.file_offset:
                raise ValueError("a member's size does not fit the file")
            yield member
    except (arpy.ArchiveFormatError, arpy.ArchiveAccessError, TypeError) as error:
        raise ValueError(error.args[0]) from None


def _read_parts(path: Path, workspace: Workspace) -> list[DebPart]:
    parts = []
    with damage_refused(), path.open("rb") as file:
        for member in ar_members(file):
            workspace.quota.spend(member.header.size)
            header = os.pread(file.fileno(), _AR_HEADER, member.header.offset)
            parts.append(DebPart(os.fsdecode(member.header.name), header, workspace.new_path()))
            with parts[-1].content.open("wb") as content:
                shutil.copyfileobj(member, content)
    return parts
