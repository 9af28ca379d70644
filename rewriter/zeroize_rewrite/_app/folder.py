"""Lays out the folder: the copies, the modules for the loader, and the launcher that puts them to use."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from zeroize_rewrite._batch.heap_wipe import WIPE, wipe_module
from zeroize_rewrite._batch.settings import LONGEST_FOLDER, PLACE, Settings, compiled, with_settings
from zeroize_rewrite._batch.substitute import for_each_platform, loader_files, mirror_parent_folders
from zeroize_rewrite._core.patch.module import initialised_first
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._reports.app import RECORD, AppRecord, LibraryCopy, read_record
from zeroize_rewrite._system.linking import LinkedFile
from zeroize_rewrite._system.outputs import check_writable, locked, remove, remove_temporaries, write_all, write_errors

from .launch import Launch
from .launcher import folder_settings, library_path, systemd_settings

RUN, SYSTEMD = "run", "systemd.conf"
COPIES, REPORTS, MODULES = "copies", "reports", "loader"
DIRECT = ".direct"
# This empty file is there until the first run has finished, and while a later one renames its files into place.
UNFINISHED = ".unfinished"
# A program may look for its files in ../lib or ../share, from where the kernel says that it is.
_PROGRAM_HEIGHT = 2
_NAME_KEPT = 48  # letters, so that a direct copy's name stays within 255 bytes
_NOT_FOR_THE_LOADER = re.compile(r"[:;\0-\x1f\x7f]|\$(ORIGIN|LIB|PLATFORM|\{)")


def check_folder(folder: Path) -> None:
    """Refuses a folder in which `app` would overwrite or remove something that it did not write."""
    compiled("launcher")  # a checkout that lacks it should say so before the work
    place = os.path.realpath(folder)
    if found := _NOT_FOR_THE_LOADER.search(place):
        raise InputError(f"{place}: the loader cannot take a path with {found[0]!r} in it; choose another with -o")
    if len(os.fsencode(place)) > LONGEST_FOLDER:
        raise InputError(f"{place}: the loader takes no path above {LONGEST_FOLDER} bytes; choose another with -o")
    check_writable([folder / RUN], [])
    if os.path.lexists(folder / RECORD):
        read_record(folder)
        return
    taken = [name for name in (RUN, SYSTEMD, COPIES, REPORTS, MODULES) if os.path.lexists(folder / name)]
    # Another run may be at work here. It writes the record before it removes UNFINISHED, so the order matters.
    if taken and not os.path.lexists(folder / UNFINISHED) and not os.path.lexists(folder / RECORD):
        raise InputError(f"{folder}: it holds {taken[0]}, which `app` did not write; choose another folder with -o")


def mirror_height(library: LinkedFile, content: bytes, others: Sequence[LinkedFile], launch: Launch) -> int:
    """How many of the folders above the library must be seen from its copy. A neighbour's $ORIGIN leads there too."""
    asks_where_it_is = launch.route != "audit" and "dladdr" in library.imports
    if b"$ORIGIN" not in content and b"${ORIGIN}" not in content and not asks_where_it_is:
        return _PROGRAM_HEIGHT if library.is_program else 0
    paths = [path for file in others for text in (file.rpath, file.runpath, *file.needed) for path in _parts(text)]
    paths += map(os.fsdecode, re.findall(rb"\$\{?ORIGIN[^\0:]*", content))
    height = 1 + max((path.split("/").count("..") for path in paths), default=0)
    return max(height, _PROGRAM_HEIGHT) if library.is_program else height


def _parts(text: str | None) -> list[str]:
    return [part for part in (text or "").split(":") if "ORIGIN" in part]


def copy_path(stock: Path, digest: str, height: int) -> Path:
    """Each copy has a tree of its own, named after its bytes, so writing a new one disturbs no running process."""
    return Path(COPIES, digest, "root", *stock.parts[1:][-max(height, 1) :])


def direct_path(copy: str, sha256: str) -> str:
    """Beside the copy, for a library that looks for its files by the process's maps."""
    return str(Path(copy).with_name(f"{Path(copy).name[:_NAME_KEPT]}.{sha256[:16]}{DIRECT}"))


def is_copy_of(path: Path, name: str) -> bool:
    """By its name alone, so also for one that an earlier run wrote."""
    return path.name == name or (path.suffix == DIRECT and path.name.rsplit(".", 2)[0] == name[:_NAME_KEPT])


def write_folder(
    folder: Path, record: AppRecord, launch: Launch, contents: Mapping[Path, bytes], heights: Mapping[str, int]
) -> None:
    """`contents` are the copies, the kept stock files and the reports, by their paths in the folder.

    No file is replaced until all are on disk, so a full disk leaves the old folder as it was. They are then renamed in
    an order that never sends a program to a copy that is not there.
    """
    _check_library_paths(record.copies, launch)
    programs = [folder / RUN, *(folder / path for each in record.copies for path in each.forms)]
    with locked(folder), write_errors(folder):
        settings = folder_settings(record.copies, launch, contents)
        files = {Path(UNFINISHED): b"", **contents, **_modules(settings, launch)}
        files[Path(RUN)] = with_settings("launcher", settings)
        files[Path(SYSTEMD)] = systemd_settings(folder, record.copies, launch)
        files[Path(RECORD)] = record.to_json()
        if not os.path.lexists(folder / RECORD):
            (folder / UNFINISHED).touch()
        remove_temporaries(folder / path for path in files)
        for each in record.copies:
            mirror_parent_folders(Path(each.stock), folder / _tree(each) / "root", heights[each.stock])
            link = folder / library_path(each, launch)
            if launch.route == "musl" and not each.is_program and not link.is_symlink():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(Path("../..", each.copy).parent)
        write_all({folder / path: content for path, content in files.items()}, executable=programs)
        (folder / UNFINISHED).unlink()
        _remove_old(folder, [*files, *(library_path(each, launch) for each in record.copies)])


def _check_library_paths(copies: Sequence[LibraryCopy], launch: Launch) -> None:
    """A copy's path repeats the stock folders' names. After a colon, the loader would search the working directory."""
    for each in copies if launch.route == "path" else ():
        if not each.is_program and (found := _NOT_FOR_THE_LOADER.search(str(library_path(each, launch)))):
            raise InputError(
                f"{each.stock}: LD_LIBRARY_PATH cannot take a path with {found[0]!r} in it; move or --drop this library"
            )


def _modules(settings: Settings, launch: Launch) -> dict[Path, bytes]:
    wipe = wipe_module(launch.needs_libpthread, settings)
    return loader_files(settings) | for_each_platform(WIPE, initialised_first(wipe)) | {Path(PLACE, WIPE): wipe}


def _tree(copy: LibraryCopy) -> Path:
    return Path(copy.kept).parent


def _remove_old(folder: Path, written: Sequence[Path]) -> None:
    """Only names that `app` gives are removed, so a user's own files stay."""
    current = {part for path in written for part in (path, *path.parents)}
    for parent in (COPIES, REPORTS, MODULES, PLACE):
        for old in (folder / parent).glob("*"):
            if old.relative_to(folder) not in current and re.fullmatch(r"(.*-)?[0-9a-f]{16}(\.json)?", old.name):
                remove(old)
