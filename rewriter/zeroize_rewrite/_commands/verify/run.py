"""Checks a library that was hardened earlier: the added code around dummy functions, then around the real ones."""

import time
from collections.abc import Callable, Iterable
from itertools import takewhile
from pathlib import Path
from typing import TypeVar

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.unwind import UnwindTables
from zeroize_patches.x86_64.wiping.trampolines import wipe_length

from zeroize_rewrite._core.describe.rewrite import describe_file
from zeroize_rewrite._core.direct import other_form, split_differences
from zeroize_rewrite._core.emulate.machine import Machine
from zeroize_rewrite._core.knowledge.library import Knowledge
from zeroize_rewrite._core.manifest import read_manifest
from zeroize_rewrite._core.options import Options
from zeroize_rewrite._core.verify.accounts.whole_file import account_for_bytes, check_origin
from zeroize_rewrite._core.verify.bodies import OUT_OF_TIME, Bodies
from zeroize_rewrite._core.verify.breach import BreachError, blaming
from zeroize_rewrite._core.verify.direct import check_direct
from zeroize_rewrite._core.verify.entry_points import WrappedEntry, find_wrapped_entries, libraries
from zeroize_rewrite._core.verify.proof.library import prove_library
from zeroize_rewrite._core.verify.trampolines import check_hardened
from zeroize_rewrite._errors import InputError, VerificationError, translated
from zeroize_rewrite._progress import Progress
from zeroize_rewrite._reports.circumstances import circumstances, installed_package
from zeroize_rewrite._reports.envelope import tool_version
from zeroize_rewrite._reports.model import Body, Timing, Verification
from zeroize_rewrite._system.locate import locate, read_library

from .constant_time import ConstantTime, secret_calls

_MOST_BREACHES = 3
_Result = TypeVar("_Result")


def verify_files(
    stock_name: Path | str,
    hardened_name: Path | str,
    options: Options,
    constant_time: bool,
    time_limit: float,
    progress: Progress,
) -> Verification:
    if not time_limit > 0:
        raise InputError(f"the time limit cannot be {time_limit}; give a number of seconds above zero")
    stock_path, path = locate(stock_name), locate(hardened_name)
    stock, given = read_library(stock_path), read_library(path)
    with translated(path):
        content, differences = split_differences(given.data)
        hardened = Image(other_form(content, differences)) if differences else given
        manifest = read_manifest(hardened)
        if manifest is None:
            raise InputError(f"{path}: it is not hardened; give the stock library first and the hardened one second")
        check_origin(stock, manifest)
        if differences:
            check_direct(hardened, manifest, differences)
        runs = 0
        if manifest.outdated:
            with blaming("the file"):
                account_for_bytes(stock, hardened, manifest)
        else:
            runs = check_hardened(stock, hardened, manifest, progress)
        knowledge = Knowledge(stock_path, stock, UnwindTables(stock), options)
        stock_library, hardened_library = libraries(stock, hardened, manifest)
        machine = Machine(stock_library)
        entry_points = find_wrapped_entries(machine, manifest, knowledge, options.only)
        proof = None if manifest.outdated else prove_library(hardened, manifest, wipe_length, progress)
        timings = None
        try:
            progress.begin(f"running the real code of {len(entry_points)} entry points")
            runner = Bodies(machine, hardened_library, manifest)
            ran = _each(
                runner.schedule(entry_points),
                runner.check,
                time_limit,
                lambda done: progress.advance(done, len(entry_points)),
            )
            bodies = [ran.get(wrapped.entry.real) or _unreached_body(wrapped) for wrapped in entry_points]
            if constant_time:
                declared = [wrapped for wrapped in entry_points if secret_calls(wrapped)]
                chosen = declared if declared and not options.only else entry_points
                progress.begin(f"comparing the traces of {len(chosen)} entry points under different secrets")
                compared = _each(
                    chosen,
                    ConstantTime(machine, hardened_library, manifest).check,
                    time_limit,
                    lambda done: progress.advance(done, len(chosen)),
                )
                timings = [compared.get(wrapped.entry.real) or _unreached_timing(wrapped) for wrapped in chosen]
        except BreachError as breach:
            raise VerificationError(str(breach)) from None
    notes = [*knowledge.notes]
    if differences:
        notes.append(
            f"it is a direct copy: each of its {len(differences):,} direct calls leads where its slot does when nothing"
            " interposes, and the other checks ran with those calls put back"
        )
    if manifest.outdated:
        notes.append(f"its added code was neither proved nor run on its own: {manifest.outdated}")
    if stop := machine.unconstructed or runner.hardened.unconstructed:
        notes.append(f"a constructor {stop}, so the calls ran on a library that was half initialised")
    stock_file = describe_file(stock_path, stock.data)
    return Verification(
        tool_version=tool_version(),
        stock=stock_file,
        hardened=describe_file(path, given.data),
        stock_package=installed_package(stock_path, stock_file.sha256),
        circumstances=circumstances(),
        trampolines=len(manifest.entries),
        runs=runs,
        bodies=bodies,
        timings=timings,
        notes=notes,
        proof=proof,
    )


def _each(
    entry_points: Iterable[WrappedEntry],
    check: Callable[[WrappedEntry], _Result],
    time_limit: float,
    advance: Callable[[int], None],
) -> dict[int, _Result]:
    """Gives the results by address. If an entry point is checked twice, keep the last result."""
    deadline, results, breaches = time.monotonic() + time_limit, {}, {}
    for wrapped in takewhile(lambda _: time.monotonic() < deadline, entry_points):
        try:
            results[wrapped.entry.real] = check(wrapped)
        except BreachError as breach:
            breaches[wrapped.entry.real] = str(breach)
        advance(len(results))
    if breaches:
        shown, more = [*breaches.values()][:_MOST_BREACHES], len(breaches) - _MOST_BREACHES
        raise BreachError("; ".join(shown) + (f"; and {more} more" if more > 0 else ""))
    return results


def _unreached_body(wrapped: WrappedEntry) -> Body:
    return Body(name=wrapped.name, kind=wrapped.kind, given=bool(wrapped.given), not_checked=OUT_OF_TIME)


def _unreached_timing(wrapped: WrappedEntry) -> Timing:
    return Timing(name=wrapped.name, secrets_declared=bool(secret_calls(wrapped)), not_checked=OUT_OF_TIME)
