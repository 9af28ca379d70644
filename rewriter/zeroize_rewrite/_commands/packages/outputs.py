"""Chooses where a package's copy goes, and writes it there whole or not at all."""

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from zeroize_rewrite._errors import InputError
from zeroize_rewrite._system.outputs import (
    DEFAULT_FOLDER,
    check_writable,
    locked,
    remove_temporaries,
    temporary_beside,
    write_atomically,
)


def copy_path(output: Path | str | None, package: Path, is_one_of_several: bool) -> Path:
    """A package keeps its name, from which pip reads what a wheel is for. One folder's copy is `output` itself."""
    name = package.resolve().name if package.name in ("", "..") else package.name
    if output is None:
        return DEFAULT_FOLDER / (name or "root")
    if is_one_of_several or (not package.is_dir() and (str(output).endswith("/") or os.path.isdir(output))):
        return Path(output) / (name or "root")
    return Path(output)


def check_copies(copies: Sequence[tuple[Path, Path]], others: Sequence[Path], inputs: Sequence[Path]) -> None:
    """`copies` are pairs of a package and its output."""
    for package, output in copies:
        if sum(output.resolve() == other.resolve() for _, other in copies) > 1:
            raise InputError(f"{output}: two of the packages would be written there; give each in a command of its own")
        if not package.is_dir():
            continue
        if output.resolve().is_relative_to(package.resolve()):
            raise InputError(f"{output}: it is within the input {package}; choose another place with -o, or --in-place")
        if os.path.lexists(output) and not (output.is_dir() and not os.listdir(output)):
            raise InputError(f"{output}: it exists and is not an empty folder; remove it, or choose another with -o")
        check_writable([temporary_beside(output.resolve())], [])
        if inside := [path for path in others if path.resolve() == output.resolve()]:
            raise InputError(f"{inside[0]}: it is another output of this command; choose another name")
    check_writable([*(output for package, output in copies if not package.is_dir()), *others], inputs)


def write_copies(writers: Mapping[Path, Callable[[Path], None]]) -> None:
    places = {output.resolve() if output.is_dir() else output: write for output, write in writers.items()}
    with locked(*(place.parent for place in places)):
        remove_temporaries(places)
        write_atomically(places)


def copy_file(content: Path, like: Path, target: Path) -> None:
    with content.open("rb") as source, target.open("xb") as output:
        target.chmod(like.stat().st_mode & 0o777)  # an executable jar stays so, and a private package too
        shutil.copyfileobj(source, output)
        output.flush()
        os.fsync(output.fileno())
