"""Finds the headers that were installed with a library: on this machine, or in the root or image that holds it.

A package database must say that both come from one build. A header that only lies nearby may be that of an older
version, in which a function was still void, and no look at the code can rule that out.
"""

import filecmp
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .root import Root
from .search_path import LibrarySearch

_HEADER = re.compile(r"(.*/)?include/.*\.(h|hh|hpp|hxx)")
_LIBRARY_FOLDER = re.compile(r"((?:.*/)?)lib(?:64)?(?:/x86_64-linux-\w+)?")
_DPKG, _APK = "var/lib/dpkg", "lib/apk/db/installed"


@dataclass(frozen=True)
class InstalledHeaders:
    root: Path  # stands for `/`
    include: Path  # the folder that `#include <...>` searches
    files: tuple[Path, ...]


class _Package(NamedTuple):
    version: str
    files: list[str]
    digests: dict[str, str]  # MD5, by file, as far as the database has them


def find_headers(library: Path, soname: str | None) -> InstalledHeaders | None:
    """A copy of one of this machine's libraries has that one's headers."""
    with suppress(OSError):
        if found := _installed_with(library):
            return found
        twin = LibrarySearch().find_in_system(soname, ()) if soname else None
        if twin and not twin.samefile(library) and filecmp.cmp(twin, library, shallow=False):
            return _installed_with(twin)
    return None


def _installed_with(library: Path) -> InstalledHeaders | None:
    library = library.resolve()
    root = Root(_root_of(library))
    name = str(library.relative_to(root.folder))
    layout, link = _LIBRARY_FOLDER.fullmatch(os.path.dirname(name)), _development_link(root, name)
    if layout is None or link is None:
        return None
    prefix = layout[1] or ("usr/" if (root.folder / "usr/include").is_dir() else "")
    include = root.folder / root.resolve(f"{prefix}include")
    if not include.is_dir():
        return None
    files = {path for each in _listed(root, name, link) if (path := root.file(each))}
    return InstalledHeaders(root.folder, include, tuple(sorted(files))) if files else None


def _root_of(library: Path) -> Path:
    """The nearest folder that has a package database."""
    marks = (_DPKG, _APK)
    return next(
        (folder for folder in library.parents if any((folder / mark).exists() for mark in marks)), Path(library.anchor)
    )


def _development_link(root: Root, name: str) -> str | None:
    """Headers go with the version that `-lNAME` links. Without such a link, there must be only one version."""
    folder, last = os.path.split(name)
    stem = re.sub(r"(-[\d.]+)?\.so(\..*)?$", "", last)
    for link in (f"{folder}/{stem}.so", f"usr/{folder}/{stem}.so"):
        if os.path.lexists(root.folder / link):
            return link if root.resolve(link) == name else None
    versions = (each for each in os.listdir(root.folder / folder) if each.startswith(f"{stem}.so"))
    return name if {root.resolve(f"{folder}/{each}") for each in versions} == {name} else None


def _listed(root: Root, library: str, link: str) -> list[str]:
    """The headers of the library's development package."""
    packages = [*_dpkg_packages(root, library, link), *_apk_packages(root, library, link)]
    own, development = (
        next((each for each in packages if _spellings(name).intersection(each.files)), None) for name in (library, link)
    )
    if own is None or development is None or own.version != development.version:
        return []
    headers = [name for name in development.files if _HEADER.fullmatch(name)]
    checked = [*((own, name) for name in _spellings(library)), *((development, name) for name in headers)]
    return [] if any(_has_changed(root, *each) for each in checked) else headers


def _spellings(name: str) -> set[str]:
    """/lib may be a link to /usr/lib."""
    return {name.removeprefix("usr/"), f"usr/{name.removeprefix('usr/')}"}


def _has_changed(root: Root, package: _Package, name: str) -> bool:
    if name not in package.digests or (path := root.file(name)) is None:
        return False
    return hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest() != package.digests[name]


def _dpkg_packages(root: Root, *names: str) -> Iterator[_Package]:
    folder = root.folder / root.resolve(f"{_DPKG}/info")
    lines = [os.fsencode(f"/{name.removeprefix('usr/')}\n") for name in names]
    for listing in sorted(folder.glob("*.list")):
        if listing.is_symlink() or not listing.is_file() or not any(map(listing.read_bytes().__contains__, lines)):
            continue
        name = re.escape(listing.stem.partition(":")[0])
        version = re.search(rf"(?m)^Package: {name}\n(?:.+\n)*?Version: (.+)", root.text(f"{_DPKG}/status"))
        sums = re.findall(r"(?m)^(\w{32})  (.+)", root.text(f"{_DPKG}/info/{listing.stem}.md5sums"))
        files = [line.lstrip("/") for line in os.fsdecode(listing.read_bytes()).split("\n")]
        yield _Package(version[1] if version else "", files, {name: digest for digest, name in sums})


def _apk_packages(root: Root, *names: str) -> Iterator[_Package]:
    """Each line has one fact: V the version, F a folder, R a file in it."""
    for paragraph in root.text(_APK).split("\n\n"):
        if any(f"R:{os.path.basename(name)}\n" in f"{paragraph}\n" for name in names):
            facts, files = {"V": "", "F": ""}, []
            for key, value in re.findall(r"(?m)^([VFR]):(.*)", paragraph):
                facts[key] = value
                files += [f"{facts['F']}/{value}"] if key == "R" else []
            yield _Package(facts["V"], files, {})
