"""Compressed streams. What is written holds no name and no time, so the same content gives the same bytes."""

import bz2
import gzip
import lzma
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from zeroize_rewrite._errors import InputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


@dataclass(frozen=True)
class Compression:
    magic: bytes
    reader: Callable[[IO[bytes]], AbstractContextManager[Any]]
    _writer: Callable[[IO[bytes], int], AbstractContextManager[Any]]
    _usual_level: int = 6
    _levels: range = range(10)

    def writer(self, file: IO[bytes], level: int | None = None) -> AbstractContextManager[Any]:
        return self._writer(file, level if level is not None and level in self._levels else self._usual_level)


def _zstd_writer(file: IO[bytes], level: int) -> AbstractContextManager[Any]:
    parameter = zstd.CompressionParameter
    options: dict[int, int] = {parameter.checksum_flag: 1, parameter.compression_level: level}
    return zstd.ZstdFile(file, "wb", options=options)


def _lzma_writer(form: int, file: IO[bytes], level: int) -> AbstractContextManager[Any]:
    return lzma.LZMAFile(file, "wb", format=form, preset=level)


PLAIN = Compression(b"", nullcontext, lambda file, level: nullcontext(file))
GZIP = Compression(b"\x1f\x8b", gzip.open, lambda file, level: gzip.GzipFile("", "wb", level, file, mtime=0))
_KNOWN = (
    GZIP,
    Compression(b"\xfd7zXZ\0", lzma.LZMAFile, partial(_lzma_writer, lzma.FORMAT_XZ)),
    Compression(b"\x28\xb5\x2f\xfd", zstd.ZstdFile, _zstd_writer, 3, range(1, 23)),
    Compression(b"BZh", bz2.BZ2File, lambda file, level: bz2.BZ2File(file, "wb", compresslevel=level), 9, range(1, 10)),
    Compression(b"\x5d\0\0", lzma.LZMAFile, partial(_lzma_writer, lzma.FORMAT_ALONE)),
)
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, zstd.ZstdError, EOFError, ValueError)


def compression_of(path: Path, start: int = 0) -> Compression:
    with path.open("rb") as file:
        file.seek(start)
        head = file.read(8)
    return next((each for each in _KNOWN if head.startswith(each.magic)), PLAIN)


@contextmanager
def damage_refused() -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, NotImplementedError, RecursionError, OSError) as error:
        if isinstance(error, OSError) and error.errno:  # gzip and bz2 raise one without a number
            raise
        raise InputError(f"it is truncated or damaged ({error}); get an intact copy") from None
