"""Where results go, and writing them whole or not at all."""

import fcntl
import hashlib
import os
import secrets
import shutil
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from zeroize_rewrite._errors import InputError

DEFAULT_FOLDER = Path("hardened")


def output_path(output: Path | str | None, library: Path, soname: str | None, is_folder: bool) -> Path:
    # The SONAME is the library's own text: only its last part may name a file.
    name = Path(soname or "").name
    name = name if name not in ("", "..") and name.isprintable() else library.name
    if output is None:
        return DEFAULT_FOLDER / name
    return Path(output) / name if is_folder or str(output).endswith("/") or os.path.isdir(output) else Path(output)


def check_writable(paths: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Call this before the work, so that a mistake costs no time."""
    taken = {os.path.realpath(path): "an input" for path in inputs}
    for path in paths:
        real = os.path.realpath(path)
        same = next(
            (
                other
                for other in taken
                if os.path.exists(real) and os.path.exists(other) and os.path.samefile(real, other)
            ),
            real,
        )
        if same in taken:
            raise InputError(f"{path}: it is {taken[same]} of this command; choose another name with -o or --report")
        taken[real] = "another output"
        folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
        if not folder.is_dir() or not os.access(folder, os.W_OK) or (os.path.exists(path) and not path.is_file()):
            raise InputError(f"{path}: it cannot be written; choose another place with -o or --report")


def write_all(files: Mapping[Path, bytes], executable: Container[Path] = ()) -> None:
    modes = {path: 0o777 if path in executable else 0o666 for path in files}
    write_atomically({path: partial(_write_file, content, modes[path]) for path, content in files.items()})


def _write_file(content: bytes, mode: int, path: Path) -> None:
    with open(path, "xb", opener=partial(os.open, mode=mode)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_atomically(writers: Mapping[Path, Callable[[Path], None]]) -> None:
    """Each writer makes a file or a folder beside its place. Once all are complete, they are renamed in order."""
    staged = {path: temporary_beside(path) for path in writers}
    try:
        for path, write in writers.items():
            with write_errors(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                write(staged[path])
        for path, temporary in staged.items():
            with write_errors(path):
                os.replace(temporary, path)
    finally:
        for temporary in staged.values():
            remove(temporary)


def temporary_beside(path: Path) -> Path:
    return path.with_name(_temporary_prefix(path) + secrets.token_hex(8))


def remove_temporaries(paths: Iterable[Path]) -> None:
    """Removes what a killed run left beside these outputs. The caller must hold a lock that their writers take."""
    for path in paths:
        for temporary in list(path.parent.glob(f"{_temporary_prefix(path)}*")):
            remove(temporary)


def _temporary_prefix(path: Path) -> str:
    return f".zeroize-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:8]}-"


def remove(path: Path) -> None:
    """Removes a file or a folder as far as it can, since what stays costs only space."""
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


@contextmanager
def locked(*folders: Path) -> Iterator[None]:
    """Makes the folders, and waits until no other run writes to them.

    Do not fork workers meanwhile: one that outlived a killed run would hold the lock.
    """
    with ExitStack() as descriptors:
        for folder in sorted({folder.resolve() for folder in folders}):  # a fixed order rules out a deadlock
            with write_errors(folder):
                folder.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(folder, os.O_RDONLY)
                descriptors.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


@contextmanager
def write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: it cannot be written ({error.strerror}); choose another place") from None
