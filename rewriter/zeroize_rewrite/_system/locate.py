"""Finds a library by name as the loader would, and reads it."""

import glob
import os
import re
from pathlib import Path

from zeroize_analysis.elf.image import Image
from zeroize_analysis.errors import BinaryError

from zeroize_rewrite._errors import InputError

from .search_path import LibrarySearch, Place

MAX_BYTES = 256 << 20


def locate(name: Path | str) -> Path:
    if os.path.lexists(name) or "/" in str(name):
        return Path(name)
    found = search(str(name))
    if found is None:
        raise InputError(f"{name}: no such file here or in the loader's folders; give its path")
    return found


def search(name: str) -> Path | None:
    """`libx.so` also finds `libx.so.N`, the highest, for machines without the development package."""
    loader = LibrarySearch()
    # The folders of ld.so.conf come last, for a library that ldconfig has not yet seen.
    places = [*loader.path_folders(()), *loader.system_places(()), *loader.configured_folders()]
    # A name with a version is one that the loader is asked for. One without stands for whichever version comes first.
    exact = None if name.endswith(".so") else loader.first_in(name, places)
    any_version = (loader.first_in(each, [place]) for place in places for each in _versions(name, place))
    return exact or next(filter(None, any_version), None)


def _versions(name: str, place: Place) -> list[str]:
    names = glob.glob(f"{glob.escape(name)}.*", root_dir=place) if isinstance(place, str) else place
    numbered = [each for each in names if each.startswith(name) and re.fullmatch(r"(\.\d+)+", each[len(name) :])]
    return [name, *sorted(numbered, key=lambda each: [-int(part) for part in each[len(name) + 1 :].split(".")])]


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
