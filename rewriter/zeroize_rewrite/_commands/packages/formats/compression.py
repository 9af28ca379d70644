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

_ZSTD_CHECKED: dict[int, int] = {zstd.CompressionParameter.checksum_flag: 1}


@dataclass(frozen=True)
class Compression:
    magic: bytes
    reader: Callable[[IO[bytes]], AbstractContextManager[Any]]
    writer: Callable[[IO[bytes]], AbstractContextManager[Any]]


PLAIN = Compression(b"", nullcontext, nullcontext)
GZIP = Compression(b"\x1f\x8b", gzip.open, lambda file: gzip.GzipFile("", "wb", 6, file, mtime=0))
_KNOWN = (
    GZIP,
    Compression(b"\xfd7zXZ\0", lzma.LZMAFile, partial(lzma.LZMAFile, mode="wb")),
    Compression(b"\x28\xb5\x2f\xfd", zstd.ZstdFile, partial(zstd.ZstdFile, mode="wb", options=_ZSTD_CHECKED)),
    Compression(b"BZh", bz2.BZ2File, partial(bz2.BZ2File, mode="wb")),
    Compression(b"\x5d\0\0", lzma.LZMAFile, partial(lzma.LZMAFile, mode="wb", format=lzma.FORMAT_ALONE)),
)
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, zstd.ZstdError, EOFError, ValueError)


def compression_of(path: Path) -> Compression:
    with path.open("rb") as file:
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
