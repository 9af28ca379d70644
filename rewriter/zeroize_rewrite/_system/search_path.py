"""The places where glibc's loader looks for one name, in its order."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from zeroize_rewrite._errors import InputError

from .system_loader import SystemLoader

Place = Path | dict[str, str]  # a folder, or the names and paths in ld.so.cache
ELF_MAGIC = b"\x7fELF"
_X86_64 = b"\x02\x3e\x00"  # the class, then the machine
_TOKEN = re.compile(r"\$(?:\{(ORIGIN|LIB|PLATFORM)\}|(ORIGIN|LIB|PLATFORM)(?!\w))")


def expand(text: str, origin: Path, system: SystemLoader) -> str:
    values = {"ORIGIN": str(origin), "LIB": system.lib, "PLATFORM": system.platform}
    return _TOKEN.sub(lambda token: values[token[1] or token[2]], text)


def split_folders(text: str | None, origin: Path, system: SystemLoader, separators: str = ":") -> list[str]:
    """An empty part means the current folder, but an empty text means none."""
    return [expand(part, origin, system) or "." for part in re.split(f"[{separators}]", text)] if text else []


def places(
    folders: Sequence[str], system: SystemLoader, cached: dict[str, str], with_defaults: bool = True
) -> Iterator[Place]:
    """`folders` are those of RPATH, LD_LIBRARY_PATH and RUNPATH."""
    yield from (Path(folder, subfolder) for folder in folders for subfolder in system.subfolders)
    if with_defaults:
        yield cached
        yield from (Path(folder, subfolder) for folder in system.folders for subfolder in system.subfolders)
    else:
        defaults = tuple(f"{folder}/" for folder in system.folders)
        yield {name: path for name, path in cached.items() if not path.startswith(defaults)}


def candidates(name: str, where: Iterable[Place]) -> Iterator[Path]:
    for place in where:
        if isinstance(place, Path):
            yield place / name
        elif name in place:
            yield Path(place[name])


def is_loadable(path: Path) -> bool:
    """Whether a search ends here. It passes over a file that cannot be opened or is built for another processor."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    head = read_head(path)
    return not head.startswith(ELF_MAGIC) or head[4:5] + head[18:20] == _X86_64


def read_head(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: it is not a regular file; give a program or a library")
        with path.open("rb") as file:
            return file.read(256)  # as much as the kernel reads of a #! line
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}") from None
