"""Finds a library by name as the loader would, and reads it."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from zeroize_analysis.elf.image import Image
from zeroize_analysis.errors import BinaryError

from zeroize_rewrite._errors import InputError

MAX_BYTES = 256 << 20
_DEFAULT_FOLDERS = ("/lib/x86_64-linux-gnu", "/usr/lib/x86_64-linux-gnu", "/lib64", "/usr/lib64", "/lib", "/usr/lib")


def locate(name: Path | str) -> Path:
    if os.path.lexists(name) or "/" in str(name):
        return Path(name)
    found = search(str(name))
    if found is None:
        raise InputError(f"{name}: no such file here or in the loader's folders; give its path")
    return found


def search(name: str, first: Sequence[str] = ()) -> Path | None:
    """`libx.so` also finds `libx.so.N`, the highest, for machines without the development package."""
    folders = [*first, *filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))]
    folders += [*_configured(Path("/etc/ld.so.conf")), *_DEFAULT_FOLDERS]
    for folder in map(Path, folders):
        versions = [
            path for path in folder.glob(f"{glob.escape(name)}.*") if re.fullmatch(r"(\.\d+)+", path.name[len(name) :])
        ]
        versions.sort(key=lambda path: [-int(part) for part in path.name[len(name) + 1 :].split(".")])
        for path in (folder / name, *versions):
            if os.path.isfile(path) and not _is_32_bit(path):
                return path
    return None


def _is_32_bit(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(5) == b"\x7fELF\x01"


def _configured(path: Path) -> Iterator[str]:
    for line in path.read_text().splitlines() if path.is_file() else ():
        match line.partition("#")[0].split():
            case ["include", *patterns]:
                for included in sorted(name for pattern in patterns for name in glob.glob(str(path.parent / pattern))):
                    yield from _configured(Path(included))
            case folders:
                yield from folders


def read_library(path: Path) -> Image:
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: it is not a regular file; give the shared library itself")
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}: it is larger than the limit of {MAX_BYTES >> 20} MiB; strip it first")
        return Image(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}") from None
    except BinaryError as error:
        raise InputError(f"{path}: {error}") from None
