"""Makes a program load the instrumented copy, however it names the library."""

import os
from pathlib import Path

from zeroize_patches.x86_64.audit import loader

from zeroize_rewrite._elf.module import shared_library
from zeroize_rewrite._inputs.outputs import output_path


def substitute(library: Path, soname: str | None, content: bytes, folder: Path) -> dict[str, str]:
    """Puts the copy in `folder`, and gives the environment in which it is loaded."""
    status, name = library.stat(), output_path(None, library, soname, is_folder=True).name
    copy = _among_neighbours(library.parent.resolve() / library.name, folder / "root")
    copy.write_bytes(content)
    module = folder / "loader.so"
    module.write_bytes(shared_library(loader.assemble(os.fsencode(name), status.st_dev, status.st_ino, bytes(copy))))
    # musl has no LD_AUDIT, but looks in LD_LIBRARY_PATH before anywhere else.
    by_name = folder / "by-name"
    by_name.mkdir()
    (by_name / name).symlink_to(copy)
    first = {"LD_AUDIT": str(module), "LD_LIBRARY_PATH": str(by_name)}
    return dict(os.environ) | {key: ":".join(filter(None, (first[key], os.environ.get(key)))) for key in first}


def _among_neighbours(path: Path, root: Path) -> Path:
    """A free place for `path` under `root`, with links to all else, so that $ORIGIN/../lib leads where it did."""
    for step in reversed([path, *path.parents][:-1]):
        mirror = root / step.parent.relative_to(path.anchor)
        mirror.mkdir()
        for neighbour in os.listdir(step.parent) if os.access(step.parent, os.R_OK) else ():
            if neighbour != step.name:
                (mirror / neighbour).symlink_to(step.parent / neighbour)
    return root / path.relative_to(path.anchor)
