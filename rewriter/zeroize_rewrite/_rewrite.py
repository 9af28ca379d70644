"""The pipeline: read, study, harden, verify. Nothing is written here."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from zeroize_analysis.elf import Image
from zeroize_analysis.errors import BinaryError
from zeroize_patches.assembler import EncodingError

from ._describe import describe
from ._errors import InputError, VerificationError
from ._files import check_writable, output_path
from ._harden import Hardened, harden
from ._locate import locate, read_library
from ._options import Options
from ._plan.study import Study, check_user_names, study
from ._refusals import check_rewritable, integrity_sign
from ._report import Report
from ._verify.trampolines import check_hardened

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Outcome:
    output: Path
    study: Study
    hardened: Hardened
    report: Report


@contextmanager
def translated(path: Path) -> Iterator[None]:
    """Errors of the other two packages become this one's."""
    # The facts are millions of small objects without cycles, which the collector would scan again and again.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    except BinaryError as error:
        raise InputError(f"{path}: {error}") from None
    except EncodingError as error:
        raise VerificationError(f"{path}: {error}") from None
    finally:
        if was_enabled:
            gc.enable()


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
    studies = []
    for path, image in zip(paths, images, strict=True):
        progress(f"analysing {path}")
        with translated(path):
            studies.append(study(path, image, options, [other for other in paths if other != path]))
    check_user_names(studies)
    outcomes = []
    for each, target, noted in zip(studies, outputs, notes, strict=True):
        with translated(each.path):
            progress(f"patching {each.path}")
            hardened = harden(each)
            progress(f"verifying {len(hardened.manifest.entries)} trampolines on SSE2, AVX and AVX-512")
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
