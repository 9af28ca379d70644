"""Makes a program load a copy of a library, however it names the library."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from zeroize_rewrite._core.patch.module import idle_library_32
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._system.outputs import output_path

from .settings import AUDIT_MODULE, COPIES_MODULE, LONGEST_FOLDER, Copy, Settings, known_file, with_settings
from .settings import PLACE as PLACE

# What glibc can put for $PLATFORM.
_PLATFORMS_64, _PLATFORMS_32 = ("x86_64", "haswell", "xeon_phi"), ("i686", "i586")


def substitute(library: Path, soname: str | None, content: bytes, folder: Path) -> dict[str, str]:
    """Puts the copy in `folder`, and gives the environment in which it is loaded."""
    if len(bytes(folder)) > LONGEST_FOLDER:
        raise InputError(f"{folder}: the loader takes no module from so long a path; set TMPDIR to a shorter one")
    stock, name = library.parent.resolve() / library.name, output_path(None, library, soname, is_folder=True).name
    copy = mirror_parent_folders(stock, folder / "root", len(stock.parents))
    copy.write_bytes(content)
    settings = Settings([Copy(known_file(stock), str(copy.relative_to(folder)), name=name)])
    for path, module in loader_files(settings).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(module)
    # musl has no LD_AUDIT, but looks in LD_LIBRARY_PATH before anywhere else.
    by_name = folder / "by-name"
    by_name.mkdir()
    (by_name / name).symlink_to(copy)
    first = {"LD_AUDIT": f"{folder}/{AUDIT_MODULE}", "LD_LIBRARY_PATH": str(by_name)}
    return dict(os.environ) | {key: ":".join(filter(None, (first[key], os.environ.get(key)))) for key in first}


def substitute_program(
    program: Path, content: bytes, folder: Path, command: Sequence[str]
) -> tuple[list[str], dict[str, str]]:
    """Puts the copy in `folder`. Gives the command with the copy in it, and a PATH on which it comes first."""
    stock = program.parent.resolve() / program.name
    copy = mirror_parent_folders(stock, folder / "root", len(stock.parents))
    copy.write_bytes(content)
    copy.chmod(0o755)
    (folder / "by-name").mkdir()
    (folder / "by-name" / program.name).symlink_to(copy)
    found = [shutil.which(command[0]) or command[0], *command[1:]]
    words = [
        str(copy) if "/" in path and _is_same(path, stock) else word for word, path in zip(command, found, strict=True)
    ]
    return words, dict(os.environ) | {"PATH": f"{folder}/by-name:{os.environ.get('PATH', os.defpath)}"}


def _is_same(word: str, path: Path) -> bool:
    return os.path.exists(word) and path.samefile(word)


def loader_files(settings: Settings) -> dict[Path, bytes]:
    """Gives the files that `AUDIT_MODULE` needs in its folder."""
    return {settings.marker: b""} | for_each_platform(COPIES_MODULE, with_settings("loader", settings))


def for_each_platform(name: str, module: bytes) -> dict[Path, bytes]:
    files = dict.fromkeys(_PLATFORMS_64, module) | dict.fromkeys(_PLATFORMS_32, idle_library_32())
    return {Path(PLACE).with_name(platform) / name: content for platform, content in files.items()}


def mirror_parent_folders(path: Path, root: Path, height: int) -> Path:
    """Gives a free place for `path` under `root`, which mirrors the folder `height` steps above it.

    Links lead to all else in those folders, so that $ORIGIN/../lib leads where it did.
    """
    steps = [path, *path.parents][: min(height, len(path.parents))]
    top = steps[-1].parent if steps else path.parent
    for step in reversed(steps):
        mirror = root / step.parent.relative_to(top)
        mirror.mkdir(parents=True, exist_ok=True)
        for neighbour in os.listdir(step.parent) if os.access(step.parent, os.R_OK) else ():
            if neighbour != step.name and not os.path.lexists(mirror / neighbour):
                (mirror / neighbour).symlink_to(step.parent / neighbour)
    return root / path.relative_to(top)
