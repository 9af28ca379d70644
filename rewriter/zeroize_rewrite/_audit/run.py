"""An audit from start to end: examine, instrument, run, read."""

import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from zeroize_rewrite._errors import InputError, translated
from zeroize_rewrite._inputs.locate import locate, read_library
from zeroize_rewrite._inputs.options import Options
from zeroize_rewrite._inputs.refusals import integrity_sign
from zeroize_rewrite._progress import Progress
from zeroize_rewrite._report.describe import describe_file, printable_path

from . import tally
from .instrument import instrument
from .limits import check_request
from .report import Audit, AuditEntry, Verdict
from .substitute import substitute
from .watched import examine


def run_audit(
    library: Path | str,
    command: Sequence[Path | str],
    options: Options,
    secrets: Sequence[bytes],
    window: int,
    progress: Progress,
) -> Audit:
    check_request(command, secrets, window)
    program, path = printable_path(command[0]), locate(library)
    image = read_library(path)
    if shutil.which(command[0]) is None:
        raise InputError(f"{program}: no such program, or it is not executable")
    progress.begin(f"instrumenting a copy of {path}")
    with translated(path):
        examined = examine(path, image, options)
    with (
        tally.shared_tally(len(examined.watched)) as (counters, tally_path),
        tempfile.TemporaryDirectory(prefix="zeroize-audit-") as folder,
    ):
        with translated(path):
            environment = substitute(path, image.soname, instrument(examined, tally_path), Path(folder).absolute())
        tally.prepare(counters, examined.watched, secrets, window)
        progress.begin(f"running {program}")
        try:
            status = subprocess.run(command, env=environment, close_fds=False, check=False).returncode
        except OSError as error:
            raise InputError(f"{program}: cannot run it: {error.strerror}") from None
        entries = tally.read_entries(counters, examined.watched, secrets)
        registers, was_loaded = tally.registers_seen(counters), tally.was_loaded(counters)
    notes = list(examined.notes)
    if not was_loaded:
        notes.append("no process reported loading the library")
    if sign := integrity_sign(path, image):
        notes.append(f"the library checks its own integrity ({sign}), which the instrumented copy may fail")
    return Audit(
        tool_version=version("zeroize-rewrite"),
        library=describe_file(path, image.data),
        hardened=examined.hardened,
        program=program,
        exit_status=status,
        verdict=_verdict(entries, status),
        registers_seen=registers,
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
