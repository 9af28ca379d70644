"""Finds a library by name as the loader would, and reads it."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from zeroize_analysis.elf.image import Image
from zeroize_analysis.errors import BinaryError

from zeroize_rewrite._errors import InputError

from .search_path import Place, candidates, is_loadable, places, split_folders
from .system_loader import system_loader

MAX_BYTES = 256 << 20


def locate(name: Path | str) -> Path:
    if os.path.lexists(name) or "/" in str(name):
        return Path(name)
    found = search(str(name))
    if found is None:
        raise InputError(f"{name}: no such file here or in the loader's folders; give its path")
    return found


def search(name: str, first: Sequence[str] = ()) -> Path | None:
    """`libx.so` also finds `libx.so.N`, the highest, for machines without the development package."""
    system = system_loader()
    folders = [*first, *split_folders(os.environ.get("LD_LIBRARY_PATH"), Path(), system, ":;")]
    # Last come the folders that ldconfig has not yet been run on.
    where = [*places(folders, system, system.cached()), *map(Path, _configured(Path("/etc/ld.so.conf")))]
    # A name with a version is one that the loader is asked for. One without stands for whichever version comes first.
    exact = () if name.endswith(".so") else candidates(name, where)
    any_version = (path for place in where for each in _versions(name, place) for path in candidates(each, [place]))
    return next(filter(is_loadable, chain(exact, any_version)), None)


def _versions(name: str, place: Place) -> list[str]:
    names = glob.glob(f"{glob.escape(name)}.*", root_dir=place) if isinstance(place, Path) else place
    numbered = [each for each in names if each.startswith(name) and re.fullmatch(r"(\.\d+)+", each[len(name) :])]
    return [name, *sorted(numbered, key=lambda each: [-int(part) for part in each[len(name) + 1 :].split(".")])]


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
