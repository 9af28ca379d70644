"""Where results go, and writing them whole or not at all."""

import os
import tempfile
from collections.abc import Iterable, Mapping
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
    """Before the work, so that a mistake costs no time."""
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


def write_all(files: Mapping[Path, bytes], executable: Iterable[Path] = ()) -> None:
    """Every file is complete beside its place before any takes that place."""
    staged: dict[Path, str] = {}
    mask = os.umask(0)
    os.umask(mask)
    try:
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            descriptor, staged[path] = tempfile.mkstemp(dir=path.parent, prefix=".zeroize-")
            with open(descriptor, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(descriptor)
            os.chmod(staged[path], (0o777 if path in executable else 0o666) & ~mask)
        for path in files:
            os.replace(staged[path], path)
            del staged[path]
    except OSError as error:
        raise InputError(f"{path}: it cannot be written ({error.strerror}); choose another place") from None
    finally:
        for temporary in staged.values():
            os.unlink(temporary)
