"""The pipeline: read, analyse, cross-check and plan, assemble and patch, verify, report. Nothing is written here."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace
from zeroize_analysis.elf.image import Image
from zeroize_analysis.workers import ahead
from zeroize_patches.caller_specs import KnownCallers

from zeroize_rewrite._errors import InputError, VerificationError, translated
from zeroize_rewrite._progress import Progress
from zeroize_rewrite._reports.dependencies import with_settled
from zeroize_rewrite._reports.model import RealCode, Report
from zeroize_rewrite._system.linking import read_linking
from zeroize_rewrite._system.locate import locate, read_library
from zeroize_rewrite._system.outputs import check_writable, output_path
from zeroize_rewrite._system.root import Needs

from .describe.rewrite import describe
from .direct import encode_differences
from .groups import Groups, Membership
from .options import Options
from .patch.apply import Hardened, apply_plan
from .patch.direct import find_differences
from .plan.analysed import AnalysedLibrary, analyse_library, check_user_names, inferring_nothing
from .plan.cross_check import CheckedPlan, make_checked_plan
from .refusals import check_rewritable, integrity_sign
from .verify.breach import blaming
from .verify.direct import check_direct
from .verify.real_code import compare_real_code
from .verify.trampolines import check_hardened


@dataclass(frozen=True)
class Outcome:
    output: Path
    hardened: Hardened
    report: Report
    slot_calls: tuple[int, ...] = ()  # where the stock library calls or jumps through a slot

    def direct_differences(self) -> bytes:
        """What turns the file into its direct copy; nothing if it has none."""
        if self.hardened.manifest.settings.is_partial:
            return b""
        image, manifest = Image(self.hardened.data), self.hardened.manifest
        differences = find_differences(image, manifest, self.slot_calls)
        check_direct(image, manifest, differences)
        return encode_differences(differences)


def prepare(
    libraries: Sequence[Path | str],
    output: Path | str | None,
    options: Options,
    dry_run: bool,
    progress: Progress,
    other_outputs: Sequence[Path] = (),
    processes: int = 1,
    needs_of: Callable[[Path], Needs | None] = lambda path: None,
    groups: Mapping[Path, Membership] | None = None,
    callers: KnownCallers | None = None,
    is_for_run: bool = False,
) -> list[Outcome]:
    """`groups` is for a caller that hardens more files than these together."""
    paths = [locate(library) for library in libraries]
    images = [read_library(path) for path in paths]
    outputs, notes = [], []
    for path, image in zip(paths, images, strict=True):
        with translated(path):
            check_rewritable(path, image)
            notes.append(_integrity_notes(path, image, options))
            outputs.append(output_path(output, path, image.soname, is_folder=len(paths) > 1))
    inputs = [*paths, *map(Path, options.policies), *map(Path, options.headers)]
    check_writable(other_outputs if dry_run else [*outputs, *other_outputs], inputs)
    if groups is None:
        files = [read_linking(path, image.data) for path, image in zip(paths, images, strict=True) if len(paths) > 1]
        groups = Groups().place(files, dict.fromkeys(paths, options))
    analysed = []
    for path, image in zip(paths, images, strict=True):
        progress.begin(f"analysing {path}")
        with translated(path):
            beside = [other for other in paths if other != path]
            context = needs_of(path), groups.get(path)
            analysed.append(analyse_library(path, image, options, beside, progress, processes, *context))
    check_user_names(analysed)
    analysed = [dataclasses.replace(library, known_callers=callers, is_for_run=is_for_run) for library in analysed]
    outcomes = []
    for library, target, noted in zip(analysed, outputs, notes, strict=True):
        with translated(library.path):
            checked, hardened, runs, real_code = _harden(library, progress, processes)
            report = describe(checked, hardened, target, not dry_run, runs, real_code, noted)
            calls = (call for function in checked.library.program.functions.values() for call in function.calls)
            outcomes.append(Outcome(target, hardened, report, tuple(c.address for c in calls if c.route == "slot")))
    reports = [outcome.report for outcome in outcomes]
    return [
        Outcome(each.output, each.hardened, with_settled(each.report, reports), each.slot_calls) for each in outcomes
    ]


def _harden(
    library: AnalysedLibrary, progress: Progress, processes: int
) -> tuple[CheckedPlan, Hardened, int, RealCode]:
    """An entry point whose real code runs otherwise in the copy gets one more try, with nothing inferred of it."""
    corrected: dict[int, str] = {}
    while True:
        checked = make_checked_plan(inferring_nothing(library, corrected), progress)
        progress.begin(f"patching {library.path}")
        hardened = apply_plan(checked.plan, library.image, library.frames)
        image, entries = Image(hardened.data), checked.plan.boundary.entries
        compare = partial(compare_real_code, checked.library, entries, image, hardened.manifest, corrected)
        with ahead(compare, forks=processes > 1) as compared:
            runs = check_hardened(library.image, image, hardened.manifest, progress, processes)
            progress.begin("running the real code, stock against hardened")
            with blaming("the real code"):
                comparison = compared()
        if not comparison.differences:
            return checked, hardened, runs, replace(comparison.counts, corrected=sorted(corrected.values()))
        for address in sorted(comparison.differences.keys() & corrected.keys()):
            is_declared = library.options.policies or library.options.headers
            advice = "Check what your policy or header says of it" if is_declared else "Please report this"
            difference = comparison.differences[address]
            raise VerificationError(f"{library.path}: {difference}. {advice}; to go on, --skip that function")
        corrected |= comparison.differences


def _integrity_notes(path: Path, image: Image, options: Options) -> list[str]:
    sign = integrity_sign(path, image)
    if sign and not options.ignore_integrity:
        raise InputError(
            f"{path}: it checks its own integrity ({sign}), and a patched copy would fail that check;"
            " pass --ignore-integrity if you can renew the check"
        )
    return [f"the library checks its own integrity ({sign}); no certificate carries over to the copy"] if sign else []
