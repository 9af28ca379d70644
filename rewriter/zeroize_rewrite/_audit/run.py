"""An audit from start to end: examine, instrument, run, read."""

import mmap
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from importlib.metadata import version
from itertools import combinations
from pathlib import Path
from typing import overload

from zeroize_analysis.elf.image import Image

from zeroize_rewrite._errors import InputError, translated
from zeroize_rewrite._inputs.locate import locate, read_library
from zeroize_rewrite._inputs.options import Options
from zeroize_rewrite._inputs.outputs import output_path
from zeroize_rewrite._inputs.refusals import integrity_sign
from zeroize_rewrite._progress import Progress
from zeroize_rewrite._report.describe import describe_file, printable_path

from . import tally
from .instrument import instrument
from .limits import check_request
from .report import Audit, AuditEntry, Verdict
from .substitute import substitute
from .watched import WatchedLibrary, examine

Command = Sequence[Path | str]


@overload
def run_audit(
    library: Path | str, command: Command, options: Options, secrets: Sequence[bytes], window: int, progress: Progress
) -> Audit: ...


@overload
def run_audit(
    library: list[Path | str],
    command: Command,
    options: Options,
    secrets: Sequence[bytes],
    window: int,
    progress: Progress,
) -> list[Audit]: ...


def run_audit(
    library: Path | str | list[Path | str],
    command: Command,
    options: Options,
    secrets: Sequence[bytes],
    window: int,
    progress: Progress,
) -> Audit | list[Audit]:
    """For the public `audit`, which gives a list for a list."""
    if isinstance(library, str | os.PathLike):
        return audit_together([library], command, options, secrets, window, progress)[0]
    return audit_together(library, command, options, secrets, window, progress)


def audit_together(
    libraries: Sequence[Path | str],
    command: Command,
    options: Options,
    secrets: Sequence[bytes],
    window: int,
    progress: Progress,
) -> list[Audit]:
    """Runs the command once, and gives an audit for each library."""
    check_request(len(libraries), command, secrets, window)
    program = printable_path(command[0])
    images = [(path, read_library(path)) for path in map(locate, libraries)]
    _check_distinct(images)
    if shutil.which(command[0]) is None:
        raise InputError(f"{program}: no such program, or it is not executable")
    with ExitStack() as resources:
        tallies, environments = [], []
        for path, image in images:
            progress.begin(f"instrumenting a copy of {path}")
            with translated(path):
                library = examine(path, image, options)
                counters, tally_path = resources.enter_context(tally.shared_tally(len(library.watched)))
                folder = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="zeroize-audit-"))).absolute()
                largest_window = max((tally.window_of(each, window) for each in library.watched), default=0)
                copy = instrument(library, tally_path, saved_bytes=largest_window if len(images) > 1 else 0)
                environments.append(substitute(path, image.soname, copy, folder))
            tally.prepare(counters, library.watched, secrets, window)
            tallies.append((library, counters))
        progress.begin(f"running {program}")
        try:
            status = subprocess.run(command, env=_merged(environments), close_fds=False, check=False).returncode
        except OSError as error:
            raise InputError(f"{program}: cannot run it: {error.strerror}") from None
        return [_read(library, counters, program, status, secrets, window) for library, counters in tallies]


def _check_distinct(images: Sequence[tuple[Path, Image]]) -> None:
    names = {path: output_path(None, path, image.soname, is_folder=True).name for path, image in images}
    for (first, _), (second, _) in combinations(images, 2):
        if first.samefile(second) or names[first] == names[second]:
            raise InputError(f"{first} and {second} are one library to the loader; audit each in a run of its own")


def _merged(environments: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Each of them is ours, with something put at the front of some of the loader's lists."""
    merged = dict(os.environ)
    for environment in environments:
        for name, value in environment.items():
            if value != os.environ.get(name):
                front = value.removesuffix(f":{os.environ.get(name, '')}")
                merged[name] = f"{front}:{merged[name]}" if merged.get(name) else front
    return merged


def _read(
    library: WatchedLibrary, counters: mmap.mmap, program: str, status: int, secrets: Sequence[bytes], window: int
) -> Audit:
    entries, notes = tally.read_entries(counters, library.watched, secrets), list(library.notes)
    if not tally.was_loaded(counters):
        notes.append("no process reported loading the library")
    if sign := integrity_sign(library.path, library.image):
        notes.append(f"the library checks its own integrity ({sign}), which the instrumented copy may fail")
    return Audit(
        tool_version=version("zeroize-rewrite"),
        library=describe_file(library.path, library.image.data),
        hardened=library.hardened,
        program=program,
        exit_status=status,
        verdict=_verdict(entries, status),
        registers_seen=tally.registers_seen(counters),
        window=window,
        secrets=len(secrets),
        notes=[printable_path(note) for note in notes],
        entries=entries,
    )


def _verdict(entries: list[AuditEntry], status: int) -> Verdict:
    seen = {entry.verdict for entry in entries}
    if "residue" in seen:
        return "residue"
    if seen <= {"not called"}:
        return "not called"
    return "incomplete" if status or "incomplete" in seen else "clean"
