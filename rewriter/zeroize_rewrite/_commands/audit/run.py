"""An audit from start to end: examine, instrument, run, read."""

import mmap
import os
import subprocess
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from itertools import combinations
from pathlib import Path

from zeroize_analysis.elf.image import Image

from zeroize_rewrite._batch.substitute import substitute, substitute_program
from zeroize_rewrite._core.describe.rewrite import describe_file
from zeroize_rewrite._core.options import Options
from zeroize_rewrite._core.refusals import integrity_sign
from zeroize_rewrite._errors import InputError, translated
from zeroize_rewrite._progress import Progress
from zeroize_rewrite._reports.audit import Audit, AuditEntry, Verdict
from zeroize_rewrite._reports.circumstances import circumstances
from zeroize_rewrite._reports.envelope import tool_version
from zeroize_rewrite._reports.text import printable_path
from zeroize_rewrite._system.launch import check_command, find_program
from zeroize_rewrite._system.locate import locate, read_library
from zeroize_rewrite._system.outputs import output_path

from . import counters
from .instrument import instrument
from .interception import Interceptions
from .limits import check_request
from .tracer import CommandRun
from .tracer_process import run_traced
from .unlisted import all_entries, guard_notes
from .watched import WatchedLibrary, examine

Command = Sequence[Path | str]


def audit_together(
    libraries: Sequence[Path | str],
    command: Command,
    options: Options,
    secrets: Sequence[bytes],
    window: int,
    trace: bool,
    progress: Progress,
) -> list[Audit]:
    """Runs the command once, and gives an audit for each library."""
    check_command(command)
    check_request(len(libraries), secrets, window)
    program = printable_path(command[0])
    images = [(path, read_library(path)) for path in map(locate, libraries)]
    _check_distinct(images)
    find_program(command[0], os.environ)
    with ExitStack() as resources:
        audited, environments, copies = [], [], []
        words = [os.fspath(word) for word in command]
        for path, image in images:
            progress.begin(f"instrumenting a copy of {path}")
            with translated(path):
                library = examine(path, image, options)
                memory, counters_path = resources.enter_context(counters.shared_memory(len(library.watched)))
                folder = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="zeroize-audit-"))).absolute()
                largest_window = max((counters.window_of(each, window) for each in library.watched), default=window)
                content, copy = instrument(library, counters_path, largest_window if len(images) > 1 else 0, trace)
                if image.is_program:
                    words, environment = substitute_program(path, content, folder, words)
                else:
                    environment = substitute(path, image.soname, content, folder)
                environments.append(environment)
                copies.append(copy)
            counters.prepare(memory, library.watched, secrets, window)
            audited.append((library, memory))
        progress.begin(f"running {program}")
        environment = _merged(environments)
        run = run_traced(words, environment, copies) if trace else _run_untraced(words, environment, len(copies))
        return [
            _read(library, memory, seen, program, run, secrets, window)
            for (library, memory), seen in zip(audited, run.interceptions, strict=True)
        ]


def _run_untraced(command: Sequence[str], environment: Mapping[str, str], libraries: int) -> CommandRun:
    try:
        status = subprocess.run(command, env=environment, close_fds=False, check=False).returncode
    except OSError as error:
        raise InputError(f"{printable_path(command[0])}: cannot run it: {error.strerror}") from None
    return CommandRun([Interceptions() for _ in range(libraries)], status, was_traced=False)


def _check_distinct(images: Sequence[tuple[Path, Image]]) -> None:
    names = {path: output_path(None, path, image.soname, is_folder=True).name for path, image in images}
    for (first, _), (second, _) in combinations(images, 2):
        if first.samefile(second) or names[first] == names[second]:
            raise InputError(f"{first} and {second} are one library to the loader; audit each in a run of its own")


def _merged(environments: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Each environment is this process's own, with entries put at the front of some of the loader's lists."""
    merged = dict(os.environ)
    for environment in environments:
        for name, value in environment.items():
            if value != os.environ.get(name):
                front = value.removesuffix(f":{os.environ.get(name, '')}")
                merged[name] = f"{front}:{merged[name]}" if merged.get(name) else front
    return merged


def _read(
    library: WatchedLibrary,
    memory: mmap.mmap,
    seen: Interceptions,
    program: str,
    run: CommandRun,
    secrets: Sequence[bytes],
    window: int,
) -> Audit:
    entries = all_entries(library, memory, seen, secrets)
    is_guarded = run.was_traced and library.boundary_test is None
    notes = [*guard_notes(library, entries, seen, run), *library.notes]
    if not counters.was_loaded(memory):
        notes.append("no process reported loading the library")
    if sign := integrity_sign(library.path, library.image):
        notes.append(f"the library checks its own integrity ({sign}), which the instrumented copy may fail")
    return Audit(
        tool_version=tool_version(),
        library=describe_file(library.path, library.image.data),
        hardened=library.hardened,
        program=program,
        exit_status=run.exit_status,
        verdict=_verdict(entries, run.exit_status, is_guarded),
        registers_seen=counters.registers_seen(memory),
        window=window,
        secrets=len(secrets),
        notes=[printable_path(note) for note in notes],
        entries=entries,
        guarded=is_guarded,
        circumstances=circumstances(),
    )


def _verdict(entries: list[AuditEntry], status: int, is_guarded: bool) -> Verdict:
    seen = {entry.verdict for entry in entries}
    if "residue" in seen:
        return "residue"
    if seen <= {"not called"}:
        return "not called"
    return "incomplete" if status or not is_guarded or "incomplete" in seen else "clean"
