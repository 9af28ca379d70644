"""`app` from start to end: find the files, choose, harden each, write the folder."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

from msgspec import structs

from zeroize_rewrite._batch import cache
from zeroize_rewrite._batch.cache import Rewritten
from zeroize_rewrite._batch.side_by_side import PendingFile, side_by_side
from zeroize_rewrite._core.knowledge.policy import load_policy
from zeroize_rewrite._core.manifest import find_note
from zeroize_rewrite._core.options import Options
from zeroize_rewrite._errors import InputError, ZeroizeError
from zeroize_rewrite._progress import SILENT, Progress
from zeroize_rewrite._reports.app import AppRecord, LibraryCopy
from zeroize_rewrite._reports.documents import render
from zeroize_rewrite._reports.model import Report
from zeroize_rewrite._reports.text import printable_path
from zeroize_rewrite._system.linking import LinkedFile
from zeroize_rewrite._system.locate import read_library

from .files import find_file
from .folder import COPIES, REPORTS, check_folder, copy_path, mirror_height, write_folder
from .launch import plan_launch
from .running import files_of_process, folder_of, process_variable
from .survey import Choice, survey

# These say something about one library, so they apply only to those that the user names.
_ABOUT_ONE_LIBRARY = "only skip entries headers include_dirs defines returns policies ignore_integrity boundary"


@dataclass(frozen=True, kw_only=True)
class AppRequest:
    files: Sequence[str]
    folder: Path
    pid: int | None = None
    adds: Sequence[str] = ()
    drops: Sequence[str] = ()
    options: Options = field(default_factory=Options)
    uses_cache: bool = True


def build_app(request: AppRequest, progress: Progress) -> AppRecord:
    check_folder(request.folder)
    check_user_files(request.options)
    named = [find_file(name) for name in request.files]
    library_path, preloads = os.environ.get("LD_LIBRARY_PATH", ""), os.environ.get("LD_PRELOAD", "")
    running: list[LinkedFile] = []
    gaps: list[str] = []
    if request.pid is not None:
        running, gaps = files_of_process(request.pid)
        library_path, preloads = (process_variable(request.pid, name) for name in ("LD_LIBRARY_PATH", "LD_PRELOAD"))
    library_path = ":".join(part for part in library_path.split(":") if not folder_of(Path(part)))
    found = survey(named, running, request.adds, request.drops, library_path, preloads, progress)
    launch = plan_launch(found.orders)
    options = options_for_each(_are_named(found.chosen), request.options)
    gaps += [*found.gaps, *launch.gaps]
    notes = [*launch.notes, *(f"{file.path.name} was dropped, and stays as it is" for file in found.dropped)]
    if not any(file.is_program for file in found.roots):
        notes.append("no program was named, so its allocator and any crypto of its own were not examined")
    left_stock = [str(file.path) for file in found.dropped]
    every_file = [file for order in found.orders for file in order.files]

    ahead = _rewrite_ahead(found.chosen, options, request.uses_cache, progress)
    copies, heights = [], {}
    contents: dict[Path, bytes] = {}
    for choice, chosen_options in zip(found.chosen, options, strict=True):
        path, is_program = choice.library.path, choice.library.is_program
        stock = path.resolve() if is_program else path.parent.resolve() / path.name
        try:
            image = read_library(stock)
            if find_note(image):
                notes.append(f"{stock.name} is already hardened")
                continue
            processes = len(os.sched_getaffinity(0))
            rewritten = ahead.get(path) or _rewrite(choice, chosen_options, request.uses_cache, progress, processes)
            if rewritten.report.input.sha256 != hashlib.sha256(image.data).hexdigest():
                raise InputError("it changed while it was being hardened")
        except ZeroizeError as error:
            why = str(error).removeprefix(f"{choice.library.path}: ").removeprefix(f"{stock}: ")
            gaps.append(f"{stock.name} has {choice.reason}, but stays stock: {why}")
            left_stock.append(str(stock))
            continue
        height = heights[str(stock)] = mirror_height(choice.library, image.data, every_file, launch)
        copy = _describe_copy(stock, choice.reason, rewritten.report, height)
        if is_program:
            copy = structs.replace(copy, is_program=True)
            notes.append(f"the copy of {stock.name} runs only where `run` starts it, or it starts itself again")
        report = _as_written(rewritten.report, stock, request.folder / copy.copy)
        contents |= {Path(copy.copy): rewritten.data, Path(copy.kept): image.data}
        contents[Path(copy.report)] = render(report, Path(copy.report))
        gaps += gaps_in(report, stock.name, copy.report)
        notes += weak_points(report, stock.name)
        copies.append(copy)
    if not found.chosen and not found.dropped:
        gaps.append("no library with crypto was found; name the modules that the program opens, or use --pid or --add")
    record = AppRecord(
        tool_version=version("zeroize-rewrite"),
        files=[str(file.path) for file in found.roots],
        library_path=library_path,
        copies=copies,
        left_stock=left_stock,
        gaps=gaps,
        notes=list(dict.fromkeys(notes)),
    )
    write_folder(request.folder, record, launch, contents, heights)
    return record


def check_user_files(options: Options) -> None:
    """A mistake in one is bad input, and not one library's refusal."""
    for policy in options.policies:
        load_policy(Path(policy))
    for header in options.headers:
        if not os.path.isfile(header):
            raise InputError(f"{header}: no such header")


def options_for_each(are_named: Sequence[bool], options: Options) -> list[Options]:
    """For each chosen file, given whether the user named it."""
    general = replace(options, **{name: getattr(Options(), name) for name in _ABOUT_ONE_LIBRARY.split()})
    if len(are_named) > 1 and general != options and not any(are_named):
        raise InputError("an option such as --policy or --skip is about one library; name that library with --add")
    return [options if is_named or len(are_named) == 1 else general for is_named in are_named]


def _are_named(chosen: Sequence[Choice]) -> list[bool]:
    """Where no file is named, the only library is meant, whether or not the program is chosen too."""
    libraries = [choice for choice in chosen if not choice.library.is_program]
    implied = libraries if len(libraries) == 1 and not any(choice.is_named for choice in chosen) else []
    return [choice.is_named or choice in implied for choice in chosen]


def _rewrite_ahead(
    chosen: Sequence[Choice], options: Sequence[Options], uses_cache: bool, progress: Progress
) -> dict[Path, Rewritten]:
    """Those that are in the cache, and those that can be done side by side."""
    done, pending = {}, {}
    for choice, its_options in zip(chosen, options, strict=True):
        path = choice.library.path
        with suppress(ZeroizeError, OSError):  # it is met again when the file's turn comes
            key = cache.cache_key(choice.library, choice.needs, its_options) if uses_cache else None
            if key and (known := cache.load(key)):
                progress.begin(f"taking {path} from the cache")
                done[path] = known
            else:
                rewrite = partial(_rewrite, choice, its_options, uses_cache, SILENT, 1)
                pending[path] = PendingFile(str(path), path.stat().st_size, rewrite)
    return done | dict(side_by_side(pending, progress))


def _rewrite(choice: Choice, options: Options, uses_cache: bool, progress: Progress, processes: int) -> Rewritten:
    from zeroize_rewrite._core.pipeline import prepare

    key = cache.cache_key(choice.library, choice.needs, options) if uses_cache else None
    (outcome,) = prepare([choice.library.path], None, options, True, progress, (), processes)
    rewritten = Rewritten(outcome.hardened.data, outcome.report)
    if key and key == cache.cache_key(choice.library, choice.needs, options):  # no input changed meanwhile
        cache.store(key, rewritten)
    return rewritten


def _describe_copy(stock: Path, reason: str, report: Report, height: int) -> LibraryCopy:
    digest = hashlib.sha256(repr((stock, report.output.sha256, height)).encode()).hexdigest()[:16]
    return LibraryCopy(
        stock=str(stock),
        stock_sha256=report.input.sha256,
        reason=reason,
        copy=str(copy_path(stock, digest, height)),
        kept=f"{COPIES}/{digest}/stock",
        report=f"{REPORTS}/{stock.name[:64]}-{digest}.json",
        copy_sha256=report.output.sha256,
        real_code=report.real_code,
    )


def _as_written(report: Report, stock: Path, copy: Path) -> Report:
    return structs.replace(
        report,
        input=structs.replace(report.input, path=printable_path(stock)),
        output=structs.replace(report.output, path=printable_path(copy)),
        written=True,
    )


def gaps_in(report: Report, name: str, report_path: str) -> Iterator[str]:
    if count := sum(entry.grade == "uncovered" for entry in report.entries):
        yield f"{name}: {count} of {len(report.entries)} entry points are not wiped; see {report_path}"
    if count := sum(entry.not_isolated is not None for entry in report.entries):
        yield f"{name}: {count} of {len(report.entries)} entry points are not isolated; see {report_path}"


def weak_points(report: Report, name: str) -> Iterator[str]:
    yield from (f"weakened: {text}" for text in report.weakened)
    if count := sum(bool(entry.kept) for entry in report.entries):
        yield f"{name}: result registers are kept in {count} of its entry points; a --header settles that"
