"""From what the user names to the files themselves."""

import os
import shutil
from pathlib import Path

from zeroize_rewrite._errors import InputError
from zeroize_rewrite._system.linking import LinkedFile, read_head, read_linking
from zeroize_rewrite._system.locate import search

_MOST_INTERPRETERS = 5  # as Linux allows


def find_path(name: str) -> Path:
    """`name` is a path, a command or a library's name."""
    found = name if "/" in name or os.path.isfile(name) else shutil.which(name) or search(name)
    if found is None:
        raise InputError(f"{name}: no such file here, on PATH or in the loader's folders; give its path")
    return Path(found)


def find_file(name: str) -> LinkedFile:
    """For a script, the result is its interpreter."""
    path = find_path(name)
    for _ in range(_MOST_INTERPRETERS):
        head = read_head(path)
        if not head.startswith(b"#!"):
            break
        path = _interpreter(path, os.fsdecode(head[2:].partition(b"\n")[0]).split())
    return read_named(path)


def read_named(path: Path) -> LinkedFile:
    """A library is known by its SONAME where that leads to it, since an update points that name to the new file."""
    file = read_linking(path.absolute())
    by_soname = file.path.parent / file.soname if file.soname and "/" not in file.soname else None
    if by_soname and by_soname != file.path and os.path.exists(by_soname) and by_soname.samefile(path):
        return read_linking(by_soname)
    return file


def _interpreter(script: Path, words: list[str]) -> Path:
    if words and os.path.basename(words[0]) == "env":
        words = [word for word in words[1:] if not word.startswith("-") and "=" not in word]
    if not words or "\0" in words[0] or (found := shutil.which(words[0])) is None:
        raise InputError(f"{script}: the interpreter of this script was not found; name the program that runs it")
    return Path(found)
