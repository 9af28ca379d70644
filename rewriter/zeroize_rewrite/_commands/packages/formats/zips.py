"""Zip archives: wheels, jars and the like."""

import copy
import os
import re
import shutil
import stat
import struct
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from zeroize_analysis.elf.structures import ELF_MAGIC

from zeroize_rewrite._commands.packages.tree import Changes, Tree
from zeroize_rewrite._commands.packages.workspace import Workspace
from zeroize_rewrite._errors import InputError

from .compression import damage_refused
from .container import Container
from .stage import Stage

_INNER_ARCHIVES = (".jar", ".war", ".ear", ".whl")
# Of a jar, a wheel and a NuGet package.
_SIGNATURE = re.compile(
    r"META-INF/([^/]*\.(SF|RSA|DSA|EC)|SIG-[^/]*)|[^/]*\.dist-info/RECORD\.(jws|p7s)|\.signature\.p7s", re.IGNORECASE
)
_ENCRYPTED, _ZIP64_FIELD, _LONGEST_LINK = 1, 1, 4096
_FIELD = struct.Struct("<HH")


def is_inner_archive(name: str) -> bool:
    return name.lower().endswith(_INNER_ARCHIVES)


def may_hold_elf(path: Path) -> bool:
    """Looks without unpacking, since few of the hundreds of jars in a Java application hold native code."""
    with opened_zip(path) as archive:
        for member in archive.infolist():
            if is_inner_archive(member.filename):
                return True
            if not member.filename.endswith((".class", "/")):
                with archive.open(member) as content:
                    if content.read(len(ELF_MAGIC)) == ELF_MAGIC:
                        return True
    return False


class ZipContainer(Container):
    def __init__(self, path: Path, shown: str, workspace: Workspace) -> None:
        self._path, stage = path, Stage(workspace.new_path())
        with opened_zip(path) as archive:
            members = archive.infolist()
            workspace.quota.spend(sum(member.file_size for member in members), len(members))
            self._names = [_unpack(archive, member, stage) for member in members]
        stage.refuse_outward_links()
        # Tools disagree on which of two members with one name they take, so the other would go unexamined.
        first_of_name: dict[str, zipfile.ZipInfo] = {}
        self._ambiguous = {
            name
            for name, member in zip(self._names, members, strict=True)
            if first_of_name.setdefault(name, member).CRC != member.CRC
        }
        super().__init__(Tree(stage.folder, shown), [name for name in self._names if _SIGNATURE.fullmatch(name)])

    def write(self, changes: Changes, target: Path) -> None:
        if twice := sorted(self._ambiguous & changes.keys()):
            raise InputError(f"it has two different members named {twice[0]}; remove the one that is not used")
        with opened_zip(self._path) as stock, self._path.open("rb") as file, target.open("wb") as output:
            # An executable jar starts with a script.
            output.write(file.read(min(member.header_offset for member in stock.infolist())))
            with zipfile.ZipFile(output, "w") as archive, warnings.catch_warnings(action="ignore"):  # of equal names
                archive.comment = stock.comment
                for name, member in zip(self._names, stock.infolist(), strict=True):
                    if name not in self.signatures:
                        _copy_member(stock, member, changes.get(name), archive)


@contextmanager
def opened_zip(path: Path, names_in: str | None = "utf-8") -> Iterator[zipfile.ZipFile]:
    """Java and Info-ZIP write names in UTF-8 without always saying so."""
    with damage_refused(), zipfile.ZipFile(path, metadata_encoding=names_in) as archive:
        if any(member.flag_bits & _ENCRYPTED for member in archive.infolist()):
            raise InputError("it is encrypted; unpack it, and give the folder")
        # zipfile puts no bound on what one read of the other methods unpacks to.
        if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in archive.infolist()):
            raise InputError("it is compressed with another method than deflate; unpack it, and give the folder")
        yield archive


def _unpack(archive: zipfile.ZipFile, member: zipfile.ZipInfo, stage: Stage) -> str:
    if member.filename.endswith("/"):
        return stage.add_folder("" if member.filename == "/" else member.filename)
    with archive.open(member) as content:
        if stat.S_ISLNK(member.external_attr >> 16):
            return stage.add_symlink(member.filename, os.fsdecode(content.read(_LONGEST_LINK)))
        return stage.add_file(member.filename, content)


def _copy_member(stock: zipfile.ZipFile, member: zipfile.ZipInfo, new: Path | None, archive: zipfile.ZipFile) -> None:
    header = copy.copy(member)
    header.extra = b"".join(_fields_but_sizes(member.extra))
    header.file_size = new.stat().st_size if new else member.file_size
    with new.open("rb") if new else stock.open(member) as content, archive.open(header, "w") as output:
        shutil.copyfileobj(content, output)
    header.external_attr = member.external_attr  # zipfile gives mode 600 to a member that has none


def _fields_but_sizes(extra: bytes) -> Iterator[bytes]:
    while len(extra) >= _FIELD.size:
        kind, size = _FIELD.unpack_from(extra)
        field, extra = extra[: _FIELD.size + size], extra[_FIELD.size + size :]
        if kind != _ZIP64_FIELD:
            yield field
