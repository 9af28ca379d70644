"""Packages from start to end. All are opened before any is hardened, and all are hardened before any is written."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from zeroize_rewrite._batch.allocators import is_for_allocator, wiping_allocators
from zeroize_rewrite._batch.survey import check_user_files, options_for_each
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._progress import Progress
from zeroize_rewrite._reports.package import PackageReport
from zeroize_rewrite._system.outputs import check_writable
from zeroize_rewrite._system.root import given_root

from .job import PackageJob
from .limits import Quota
from .outputs import check_copies, copy_path, write_copies
from .request import PackageRequest
from .survey import Surveyor
from .workspace import Workspace


def harden_packages(request: PackageRequest, progress: Progress, reports: Sequence[Path] = ()) -> list[PackageReport]:
    """`reports` are the caller's to write, and are only checked here."""
    paths = [Path(package) for package in request.packages]
    outputs = paths if request.in_place else [copy_path(request.output, path, len(paths) > 1) for path in paths]
    _check_places(request, paths, outputs, reports)
    check_user_files(request.options)
    root = None if request.root is None else given_root(request.root)
    surveyor = Surveyor(request.adds, request.drops, progress)
    with ExitStack() as folders:
        jobs = []
        for path, output in zip(paths, outputs, strict=True):
            folder = Path(folders.enter_context(tempfile.TemporaryDirectory(prefix="zeroize-"))).resolve()
            with _about(path):
                jobs.append(PackageJob(path, output, request, surveyor, Workspace(folder, Quota(request.max_gib))))
        surveyor.check_all_matched()
        chosen = [finding for job in jobs for finding in job.chosen]
        plain = [each for each in chosen if not is_for_allocator(each.reason or "")]
        options = dict(zip(plain, options_for_each([each.is_named for each in plain], request.options), strict=True))
        for each in (each for each in chosen if each.has_allocator):
            options[each] = wiping_allocators(options.get(each, request.options), each.reason or "")
        for job in jobs:
            progress.begin(f"files to harden in {job.path}: {len(job.chosen)}")
            with _about(job.path):
                job.harden(options, root, progress)
        libraries = {job: job.hardened_libraries() for job in jobs}
        results = [job.report(set[str]().union(*(libraries[each] for each in jobs if each != job))) for job in jobs]
        if request.dry_run:
            return results
        if not request.in_place:
            write_copies({job.output: job.write_copy for job in jobs})
            return results
        for job, result in zip(jobs, results, strict=True):
            with _about(job.path):
                job.write_in_place(len(result.gaps))
    return results


def _check_places(request: PackageRequest, paths: list[Path], outputs: list[Path], reports: Sequence[Path]) -> None:
    for path in paths:
        if not os.path.isfile(path) and not os.path.isdir(path):
            cause = "it is neither a regular file nor a folder" if os.path.exists(path) else "no such file or folder"
            raise InputError(f"{path}: {cause}; give the path of a package")
        if path.is_dir() and not os.listdir(path):
            raise InputError(f"{path}: it is an empty directory; give a library or a package")
        if request.in_place and sum(path.resolve().is_relative_to(other.resolve()) for other in paths) > 1:
            raise InputError(f"{path}: it is given twice, or lies in another of the folders")
    inputs = [*paths, *map(Path, request.options.policies), *map(Path, request.options.headers)]
    if request.in_place or request.dry_run:
        check_writable(reports, inputs)
    else:
        check_copies(list(zip(paths, outputs, strict=True)), reports, inputs)


@contextmanager
def _about(package: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{package}: {str(error).removeprefix(f'{package}: ')}") from None
