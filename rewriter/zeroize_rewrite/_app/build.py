"""`app` from start to end: find the files, choose, harden each, write the folder."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import structs

from zeroize_rewrite._batch.allocators import is_for_allocator, wiping_allocators
from zeroize_rewrite._batch.cache import file_digest
from zeroize_rewrite._batch.dependencies import dependency_options, without_uncalled_gaps
from zeroize_rewrite._batch.known_callers import Surroundings
from zeroize_rewrite._batch.rewriter import BatchRewriter, Hardened, Job, Refused, gaps_in, notes_on
from zeroize_rewrite._batch.settings import Use
from zeroize_rewrite._batch.survey import check_user_files, is_hardened, options_for_each
from zeroize_rewrite._batch.system_calls import SystemCall, raw_system_calls
from zeroize_rewrite._core.direct import direct_copy
from zeroize_rewrite._core.groups import Groups
from zeroize_rewrite._core.options import Options
from zeroize_rewrite._core.packed import packed_gap
from zeroize_rewrite._progress import Progress
from zeroize_rewrite._reports.app import AppRecord, LibraryCopy
from zeroize_rewrite._reports.dependencies import with_settled
from zeroize_rewrite._reports.documents import render
from zeroize_rewrite._reports.envelope import tool_version
from zeroize_rewrite._reports.model import File, Report
from zeroize_rewrite._reports.text import printable_path

from .files import find_file, find_path
from .folder import COPIES, REPORTS, check_folder, copy_path, direct_path, mirror_height, write_folder
from .launch import plan_launch
from .launcher import REQUIRED
from .limits import app_limits
from .running import files_of_process, folder_of, process_variable, read_loaded
from .survey import Choice, Survey, survey

NO_CRYPTO = "no library with crypto was found; name the modules that the program opens, or use --pid or --add"


@dataclass(frozen=True, kw_only=True)
class AppRequest:
    files: Sequence[str]
    folder: Path
    pid: int | None = None
    # Of processes that have ended: their programs and libraries, and LD_LIBRARY_PATH and LD_PRELOAD as they had them.
    loaded: Sequence[Path] = ()
    loader_variables: Mapping[str, str] | None = None
    adds: Sequence[str] = ()
    drops: Sequence[str] = ()
    options: Options = field(default_factory=Options)
    uses_cache: bool = True


def build_app(request: AppRequest, progress: Progress) -> AppRecord:
    check_folder(request.folder)
    check_user_files(request.options)
    named = [find_file(name) for name in request.files]
    variables = request.loader_variables or os.environ
    library_path, preloads = variables.get("LD_LIBRARY_PATH", ""), variables.get("LD_PRELOAD", "")
    running, gaps = read_loaded(request.loaded, "the program")
    if request.pid is not None:
        running, gaps = files_of_process(request.pid)
        library_path, preloads = (process_variable(request.pid, name) for name in ("LD_LIBRARY_PATH", "LD_PRELOAD"))
    started = [*map(find_path, request.files), *(file.path for file in running)]
    gaps += dict.fromkeys(filter(None, map(packed_gap, started)))
    library_path = ":".join(part for part in library_path.split(":") if not folder_of(Path(part)))
    found = survey(named, running, request.adds, request.drops, library_path, preloads, progress)
    has_crypto = not all(is_for_allocator(choice.reason) for choice in found.chosen)
    every_file = [file for order in found.orders for file in order.files]
    raw_calls = {file: raw_system_calls(file) for file in {file.path: file for file in every_file}.values()}
    sees_handlers = not any(SystemCall.SIGACTION in calls for calls in raw_calls.values())
    outcomes, stock_bytes = _harden(found, request, sees_handlers, progress)
    launch = plan_launch(found.orders, [choice.library for choice in found.chosen])
    gaps += [*found.gaps, *launch.gaps]
    notes = [*launch.notes, *(f"{file.path.name} was dropped, and stays as it is" for file in found.dropped)]
    if not any(file.is_program for file in found.roots):
        notes.append("no program was named, so its allocator and any crypto of its own were not examined")
    left_stock = [str(file.path) for file in found.dropped]

    notes += [f"{choice.library.path.name} is already hardened" for choice in found.chosen if choice not in outcomes]
    together = [each.report for each in outcomes.values() if isinstance(each, Hardened)]
    dropped = [file_digest(file.path) or "" for file in found.dropped]

    copies, heights, reports = [], {}, {}
    contents: dict[Path, bytes] = {}
    for choice, rewritten in outcomes.items():
        path, is_program = choice.library.path, choice.library.is_program
        stock = path.resolve() if is_program else path.parent.resolve() / path.name
        if isinstance(rewritten, Refused):
            gaps.append(f"{stock.name} has {choice.reason}, but stays stock: {rewritten.why}")
            left_stock.append(str(stock))
            continue
        height = heights[str(stock)] = mirror_height(choice.library, stock_bytes[path], every_file, launch)
        copy = _describe_copy(stock, choice.reason, rewritten.report, height)
        direct_file = None
        if is_program:
            copy = structs.replace(copy, is_program=True)
        elif rewritten.direct and launch.allows_direct(choice.library):
            direct = direct_copy(rewritten.content, rewritten.direct)
            digest = hashlib.sha256(direct).hexdigest()
            place = direct_path(copy.copy, digest)
            copy, contents[Path(place)] = structs.replace(copy, direct=place, direct_sha256=digest), direct
            direct_file = File(printable_path(request.folder / place), digest, len(direct))
        if launch.use_of(copy) is Use.EXECUTED:
            notes.append(
                f"the copy of {stock.name} runs only where `run` or a dynamically linked program starts it,"
                " and finds this folder in /proc/self/exe"
            )
        settled = with_settled(without_uncalled_gaps(rewritten.report, choice.reason, together), together, dropped)
        report = reports[str(stock)] = _as_written(settled, stock, request.folder / copy.copy, direct_file)
        contents |= {Path(copy.copy): rewritten.content, Path(copy.kept): stock_bytes[path]}
        contents[Path(copy.report)] = render(report, Path(copy.report))
        gaps += gaps_in(report, stock.name, copy.report)
        copies.append(copy)
    notes += notes_on(reports)
    if not has_crypto and not found.dropped:
        gaps.append(NO_CRYPTO)
    record = AppRecord(
        tool_version=tool_version(),
        files=[str(file.path) for file in found.roots],
        library_path=library_path,
        copies=copies,
        left_stock=left_stock,
        gaps=gaps,
        notes=list(dict.fromkeys(notes)),
        limits=tuple(app_limits(found, launch, list(reports.values()), raw_calls)),
        modules=tuple(REQUIRED),
    )
    write_folder(request.folder, record, launch, contents, heights)
    return record


def _harden(
    found: Survey, request: AppRequest, is_for_run: bool, progress: Progress
) -> tuple[dict[Choice, Hardened[bytes] | Refused], dict[Path, bytes]]:
    """Also gives the stock files' bytes. A file's report names the dependencies to choose for the next round."""
    rewriter = BatchRewriter[bytes](bytes, request.uses_cache, progress)
    pending = dict(zip(found.chosen, _options_of(found.chosen, request.options), strict=True))
    outcomes, stock_bytes = dict[Choice, Hardened[bytes] | Refused](), dict[Path, bytes]()
    surroundings = Surroundings(file for order in found.orders for file in order.files)
    groups = Groups(keeps_room=True)
    while pending:
        jobs = {}
        for choice, options in pending.items():
            path = choice.library.path
            if not is_hardened(path):
                stock_bytes[path] = path.read_bytes()
                digest, callers = hashlib.sha256(stock_bytes[path]).hexdigest(), surroundings.callers_of(choice.library)
                jobs[choice] = Job(path, digest, choice.needs, options, callers=callers, is_for_run=is_for_run)
        pending = {}
        for choice, outcome in zip(jobs, rewriter.harden(list(jobs.values()), groups), strict=True):
            outcomes[choice] = outcome
            if isinstance(outcome, Hardened):
                added = found.add_dependencies(choice, outcome.report)
                pending |= dict.fromkeys(added, dependency_options(request.options))
    return outcomes, stock_bytes


def _options_of(chosen: Sequence[Choice], options: Options) -> list[Options]:
    """A file that is chosen only for its allocator is never the one that an option is meant for."""
    with_crypto = [choice for choice in chosen if not is_for_allocator(choice.reason)]
    own = dict(zip(with_crypto, options_for_each(_are_named(with_crypto), options), strict=True))
    return [
        wiping_allocators(own.get(choice, options), choice.reason) if choice.has_allocator else own[choice]
        for choice in chosen
    ]


def _are_named(chosen: Sequence[Choice]) -> list[bool]:
    """Where no file is named, the only library is meant, whether or not the program is chosen too."""
    libraries = [choice for choice in chosen if not choice.library.is_program]
    implied = libraries if len(libraries) == 1 and not any(choice.is_named for choice in chosen) else []
    return [choice.is_named or choice in implied for choice in chosen]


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


def _as_written(report: Report, stock: Path, copy: Path, direct: File | None) -> Report:
    return structs.replace(
        report,
        input=structs.replace(report.input, path=printable_path(stock)),
        output=structs.replace(report.output, path=printable_path(copy)),
        direct_output=direct,
        written=True,
    )
