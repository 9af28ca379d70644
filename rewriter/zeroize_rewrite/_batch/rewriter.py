"""Hardens many files. Identical files are hardened once, and one refusal does not end the rest."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

from msgspec import structs
from zeroize_patches.caller_specs import KnownCallers

from zeroize_rewrite._core.groups import Groups, Membership
from zeroize_rewrite._core.options import Options
from zeroize_rewrite._errors import InputError, ZeroizeError
from zeroize_rewrite._progress import SILENT, Progress
from zeroize_rewrite._reports.model import Report
from zeroize_rewrite._reports.text import printable_path, some
from zeroize_rewrite._system.linking import read_linking
from zeroize_rewrite._system.root import Needs

from . import cache
from .cache import Rewritten
from .dependencies import dependency_gaps
from .parallel import PendingFile, in_parallel

_Content = TypeVar("_Content")


@dataclass(frozen=True, eq=False)
class Job:
    path: Path
    sha256: str  # of the file that the caller examined
    needs: Needs
    options: Options
    shown: Callable[[Path], str] = str  # the name by which the user knows this file or a dependency
    callers: KnownCallers | None = None
    is_for_run: bool = False
    membership: Membership | None = None


@dataclass(frozen=True)
class Hardened(Generic[_Content]):
    content: _Content
    report: Report  # whose output is left for the caller to name
    direct: bytes = b""  # the list by which the file becomes its direct copy


@dataclass(frozen=True)
class Refused:
    why: str


class BatchRewriter(Generic[_Content]):
    def __init__(self, keep: Callable[[bytes], _Content], uses_cache: bool, progress: Progress) -> None:
        """`keep` stores each hardened file until the caller writes it, in memory or in a temporary file."""
        self._keep, self._uses_cache, self._progress = keep, uses_cache, progress
        self._done: dict[str | Job, Hardened[_Content]] = {}  # by cache key, or by the job if it has none

    def harden(self, jobs: Sequence[Job], groups: Groups) -> list[Hardened[_Content] | Refused]:
        """`groups` lasts through all the rounds of one app or tree."""
        jobs = _in_groups(jobs, groups)
        keys: dict[Job, str | Job] = {job: job for job in jobs}
        pending = {}
        for job in jobs:
            with suppress(ZeroizeError, OSError):  # the error comes again when the file is hardened on its own
                key = keys[job] = _key(job) or job
                if not self._is_done(key, job):
                    rewrite = partial(self._rewrite, job, key, SILENT, 1)
                    pending[key] = PendingFile(job.shown(job.path), job.path.stat().st_size, rewrite)
        for key, rewritten in in_parallel(pending, self._progress):
            self._remember(key, rewritten)
        return [self._finish(job, keys[job]) for job in jobs]

    def _is_done(self, key: str | Job, job: Job) -> bool:
        if key not in self._done and self._uses_cache and isinstance(key, str) and (rewritten := cache.load(key)):
            self._progress.begin(f"taking {job.shown(job.path)} from the cache")
            self._remember(key, rewritten)
        return key in self._done

    def _remember(self, key: str | Job, rewritten: Rewritten) -> None:
        self._done[key] = Hardened(self._keep(rewritten.data), rewritten.report, rewritten.direct)

    def _finish(self, job: Job, key: str | Job) -> Hardened[_Content] | Refused:
        name, begin = job.shown(job.path), self._progress.begin
        progress = Progress(lambda text: begin(text.replace(str(job.path), name)), self._progress.advance)
        try:
            if key not in self._done:
                self._remember(key, self._rewrite(job, key, progress, len(os.sched_getaffinity(0))))
            done = self._done[key]
            if done.report.input.sha256 != job.sha256:
                raise InputError("it changed while it was being hardened")
        except (OSError, MemoryError):
            raise
        except ZeroizeError as error:
            return Refused(str(error).removeprefix(f"{job.path}: "))
        except Exception as error:  # an image can hold hundreds of files, and an hour's work on the others
            return Refused(f"internal error ({type(error).__name__})")
        shown = {printable_path(needed): printable_path(job.shown(path)) for needed, path in job.needs.items() if path}
        dependencies = {shown.get(needed, needed): digest for needed, digest in done.report.dependencies.items()}
        stock = structs.replace(done.report.input, path=printable_path(name))
        return replace(done, report=structs.replace(done.report, input=stock, dependencies=dependencies))

    def _rewrite(self, job: Job, key: str | Job, progress: Progress, processes: int) -> Rewritten:
        from zeroize_rewrite._core.pipeline import prepare  # a run that finds all in the cache needs no engine

        context = (lambda path: job.needs), {job.path: job.membership} if job.membership else {}
        process = job.callers, job.is_for_run
        (outcome,) = prepare([job.path], None, job.options, True, progress, (), processes, *context, *process)
        rewritten = Rewritten(outcome.hardened.data, _without_paths(outcome.report, job), outcome.direct_differences())
        if self._uses_cache and isinstance(key, str) and key == _key(job):  # no input has changed meanwhile
            cache.store(key, rewritten)
        return rewritten


def _in_groups(jobs: Sequence[Job], groups: Groups) -> list[Job]:
    files = []
    for job in jobs:
        with suppress(ZeroizeError, OSError):  # the error comes again when the file is hardened
            files.append(read_linking(job.path))
    placed = groups.place(files, {job.path: job.options for job in jobs})
    return [replace(job, membership=placed.get(job.path)) for job in jobs]


def _key(job: Job) -> str | None:
    return cache.cache_key(job.path, job.needs, job.options, job.membership, job.callers, job.is_for_run)


def _without_paths(report: Report, job: Job) -> Report:
    """Names each dependency as the file does, so that the result serves wherever the same files turn up."""
    names = {printable_path(path): printable_path(needed) for needed, path in job.needs.items() if path}
    notes = report.notes
    for path, name in (*names.items(), (printable_path(job.path), printable_path(job.path.name))):
        notes = [note.replace(path, name) for note in notes]
    dependencies = {names.get(path, path): digest for path, digest in report.dependencies.items()}
    return structs.replace(report, dependencies=dependencies, notes=notes)


def gaps_in(report: Report, name: str, report_path: str) -> Iterator[str]:
    if count := sum(entry.grade == "uncovered" for entry in report.entries):
        yield f"{name}: {count} of {len(report.entries)} entry points are not wiped; see {report_path}"
    if count := sum(entry.not_isolated is not None for entry in report.entries):
        yield f"{name}: {count} of {len(report.entries)} entry points are not isolated; see {report_path}"
    yield from dependency_gaps(report, name)
    for allocator in (each for each in report.allocators if each.gaps):
        more = f"; see {report_path} for {len(allocator.gaps) - 1} more" if allocator.gaps[1:] else ""
        yield f"{name}: an allocator is not wholly wiped: in {allocator.name}, {allocator.gaps[0]}{more}"


def notes_on(reports: Mapping[str, Report]) -> Iterator[str]:
    """Says where the hardened files, given by their paths, are weaker than they could be."""
    yield from (f"weakened: {text}" for report in reports.values() for text in report.weakened)
    keeping = [os.path.basename(path) for path, each in reports.items() if any(entry.kept for entry in each.entries)]
    if keeping:
        names = some(dict.fromkeys(keeping))
        yield (
            f"result registers are kept in {names}, except after a call that was seen not to read them;"
            " install the headers, or name each with --add, and give --header or --returns scalar"
        )
