"""The pipeline: read, library, harden, verify. Nothing is written here."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from zeroize_analysis.elf.image import Image

from ._elf.apply import Hardened, harden
from ._errors import InputError, translated
from ._inputs.locate import locate, read_library
from ._inputs.options import Options
from ._inputs.outputs import check_writable, output_path
from ._inputs.refusals import check_rewritable, integrity_sign
from ._plan.analysed import AnalysedLibrary, analyse_library, check_user_names
from ._progress import Progress
from ._report.describe import describe
from ._report.model import Report
from ._verify.trampolines import check_hardened


@dataclass(frozen=True)
class Outcome:
    output: Path
    library: AnalysedLibrary
    hardened: Hardened
    report: Report


def prepare(
    libraries: Sequence[Path | str],
    output: Path | str | None,
    options: Options,
    dry_run: bool,
    progress: Progress,
    other_outputs: Sequence[Path] = (),
    processes: int = 1,
) -> list[Outcome]:
    paths = [locate(library) for library in libraries]
    images = [read_library(path) for path in paths]
    outputs, notes = [], []
    for path, image in zip(paths, images, strict=True):
        with translated(path):
            check_rewritable(path, image)
            notes.append(_integrity_notes(path, image, options))
            outputs.append(output_path(output, path, image.soname, is_folder=len(paths) > 1))
    inputs = [*paths, *map(Path, options.policies), *map(Path, options.headers)]
    check_writable([*outputs * (not dry_run), *other_outputs], inputs)
    libraries_analysed = []
    for path, image in zip(paths, images, strict=True):
        progress.begin(f"analysing {path}")
        with translated(path):
            libraries_analysed.append(
                analyse_library(path, image, options, [other for other in paths if other != path])
            )
    check_user_names(libraries_analysed)
    outcomes = []
    for each, target, noted in zip(libraries_analysed, outputs, notes, strict=True):
        with translated(each.path):
            progress.begin(f"patching {each.path}")
            hardened = harden(each)
            progress.begin(f"verifying {len(hardened.manifest.entries)} trampolines on SSE2, AVX and AVX-512")
            runs = check_hardened(each.image, Image(hardened.data), hardened.manifest, processes)
            outcomes.append(Outcome(target, each, hardened, describe(each, hardened, target, not dry_run, runs, noted)))
    return outcomes


def _integrity_notes(path: Path, image: Image, options: Options) -> list[str]:
    sign = integrity_sign(path, image)
    if sign and not options.ignore_integrity:
        raise InputError(
            f"{path}: it checks its own integrity ({sign}), and a patched copy would fail that check;"
            " pass --ignore-integrity if you can renew the check"
        )
    return [f"the library checks its own integrity ({sign}); no certificate carries over to the copy"] * bool(sign)
