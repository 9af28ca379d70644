"""What a running process has loaded."""

import os
from collections.abc import Iterable
from pathlib import Path

from zeroize_rewrite._batch.status import process_code
from zeroize_rewrite._batch.survey import can_be_replaced
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._reports.app import RECORD, read_record
from zeroize_rewrite._system.linking import LinkedFile

from .files import read_named
from .folder import COPIES, MODULES, is_copy_of


def process_variable(pid: int, name: str) -> str:
    """Gives the value that the variable had when the process was started."""
    try:
        entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    except OSError as error:
        raise InputError(f"process {pid}: cannot read it: {error.strerror}; run as its user or as root") from None
    return next((entry.removeprefix(f"{name}=") for entry in entries if entry.startswith(f"{name}=")), "")


def files_of_process(pid: int) -> tuple[list[LinkedFile], list[str]]:
    """Gives the program and libraries that the next start will find, and a gap for each that cannot be examined."""
    program, *others = process_code(pid)
    if not os.path.exists(program.path):
        raise InputError(f"process {pid}: its program {program.path} is not here; run this in its container, if any")
    files, gaps = read_loaded((code.path for code in others), f"process {pid}")
    files.insert(0, read_named(_stock_of(program.path) or program.path))
    if program.is_replaced:
        gaps.append(f"process {pid} runs another {program.path} than the one here, which was examined instead")
    return files, gaps


def read_loaded(paths: Iterable[Path], who: str) -> tuple[list[LinkedFile], list[str]]:
    """The programs among them and the libraries that can have a copy, and a gap for each that cannot be examined."""
    files, gaps = [], []
    for path in filter(None, map(_stock_of, paths)):
        try:
            if (file := read_named(path)).is_program or can_be_replaced(file):
                files.append(file)
        except InputError as error:
            gaps.append(f"{who} has loaded a file that was not examined: {error}")
    return files, gaps


def folder_of(path: Path) -> Path | None:
    """The folder from `app` that this copy or module belongs to, if it is one."""
    for parent in path.parents:
        if parent.name in (COPIES, MODULES) and os.path.isfile(parent.parent / RECORD):
            return parent.parent
    return None


def _stock_of(path: Path) -> Path | None:
    """A process that was started through `run` has copies, and modules that are no part of the program."""
    folder = folder_of(path)
    if folder is None:
        return path
    copies = read_record(folder).copies
    same = (each for each in copies for form in each.forms if folder / form == path)
    earlier = (each for each in copies if is_copy_of(path, Path(each.copy).name))
    return next((Path(each.stock) for each in (*same, *earlier)), None)
