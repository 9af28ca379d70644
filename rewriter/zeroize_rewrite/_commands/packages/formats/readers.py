"""Reads the members of an archive that is only examined. No member's name is ever used as a path."""

import io
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from zeroize_rewrite._commands.packages.limits import Quota
from zeroize_rewrite._core.packed import HEAD_BYTES, Format, bundled_files
from zeroize_rewrite._errors import InputError

from .compression import compression_of
from .cpio import cpio_members
from .deb import ar_members
from .rpm import RpmPackage
from .streams import CHUNK, Part
from .tars import TarReader, holds_tar
from .zips import opened_zip

Members = Iterator[tuple[str, IO[bytes]]]  # a name is empty if the archive is one compressed file


def _tar(path: Path, start: int, quota: Quota) -> Members:
    if start and not holds_tar(path, start):
        raise InputError("what is appended is not a tar or zip archive")
    with path.open("rb") as file:
        file.seek(start)
        with compression_of(path, start).reader(file) as stream:
            reader = TarReader(stream, quota, may_lack_padding=True)
            for member in reader:
                if member.header.isreg():
                    yield member.header.name, reader.content(member)


def _compressed(path: Path, start: int, quota: Quota) -> Members:
    with path.open("rb") as file, compression_of(path).reader(file) as stream:
        yield "", stream


def _zip(path: Path, start: int, quota: Quota) -> Members:
    with opened_zip(path, names_in=None) as archive:
        for member in archive.infolist():
            if not member.filename.endswith((".class", "/")):
                quota.spend(min(member.file_size, HEAD_BYTES))
                with archive.open(member) as content:
                    yield member.filename, content


def _ar(path: Path, start: int, quota: Quota) -> Members:
    with path.open("rb") as file:
        for member in ar_members(file):
            yield os.fsdecode(member.header.name), member


def _cpio(path: Path, start: int, quota: Quota) -> Members:
    with path.open("rb") as file:
        yield from ((member.name, content) for member, content in cpio_members(file, quota))
        # In an initramfs, another archive may follow.
        while chunk := file.read(CHUNK):
            if rest := chunk.lstrip(b"\0"):
                file.seek(-len(rest), os.SEEK_CUR)
                yield "", file
                return


def _rpm(path: Path, start: int, quota: Quota) -> Members:
    return ((member.name, content) for member, content in RpmPackage(path).members(quota))


def _pyinstaller(path: Path, start: int, quota: Quota) -> Members:
    with path.open("rb") as file:
        for member in bundled_files(file, start):
            quota.spend(member.size)
            file.seek(member.offset)
            content = Part(file, member.size)
            yield member.name, io.BufferedReader(_Inflating(content)) if member.is_compressed else content


class _Inflating(io.RawIOBase):
    """The standard library has no file object for zlib's own format."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._state = stream, zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        content = b""
        while not content and not self._state.eof:
            more = self._state.unconsumed_tail or self._stream.read(HEAD_BYTES)
            content = self._state.decompress(more, len(buffer))
            if not more and not content:
                raise EOFError("it ends too soon")
        buffer[: len(content)] = content
        return len(content)


READERS: dict[Format, Callable[[Path, int, Quota], Members]] = {
    "ar": _ar,
    "compressed": _compressed,
    "cpio": _cpio,
    "pyinstaller": _pyinstaller,
    "rpm": _rpm,
    "tar": _tar,
    "zip": _zip,
}
