"""The limits that `app`'s verdict names: those of the copies, and those of `run` that the examined files can meet."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from zeroize_rewrite._batch.survey import has_private_unwinder
from zeroize_rewrite._batch.system_calls import SystemCall
from zeroize_rewrite._batch.unwalkable import lacks_unwind_tables, switches_stacks
from zeroize_rewrite._reports.limits import PRIVATE_UNWINDER, UNLINKED_IMPORT, limits_of
from zeroize_rewrite._reports.model import Report
from zeroize_rewrite._reports.text import counted, some
from zeroize_rewrite._system.linking import LinkedFile
from zeroize_rewrite._system.runtimes import is_runtime, is_system_library

from .launch import Launch
from .survey import Survey

_NAMES_SHOWN = 2
_OTHER_THREADS = "`run` does not wipe a thread that libc or `clone` starts"
_OWN_CHILD = "a child that a raw system call starts may escape `run`"
_BY_IMPORT = {
    "dlmopen": "`run` does not reach what `dlmopen` loads",
    **dict.fromkeys(("clone", "timer_create", "mq_notify", "aio_read", "aio_read64", "getaddrinfo_a"), _OTHER_THREADS),
}
_BY_SYSTEM_CALL = {
    SystemCall.SIGACTION: "`run` does not wipe after a handler that a raw system call installs",
    SystemCall.FUTEX: "`run` does not wipe before a wait by a raw system call",
    SystemCall.CLONE: _OTHER_THREADS,
    SystemCall.CLONE3: _OTHER_THREADS,
    SystemCall.EXECVE: _OWN_CHILD,
    SystemCall.EXECVEAT: _OWN_CHILD,
}


def app_limits(
    found: Survey, launch: Launch, reports: Sequence[Report], raw_calls: Mapping[LinkedFile, Collection[SystemCall]]
) -> Iterator[str]:
    """`raw_calls` has every file that may be loaded."""
    if found.dropped:
        yield f"{counted(len(found.dropped), 'file is', 'files are')} dropped"
    if waived := sum(entry.grade == "waived" for report in reports for entry in report.entries):
        yield f"{counted(waived, 'entry point is', 'entry points are')} waived"
    if not any(file.is_program for file in found.roots):
        yield "no program was examined"
    is_open = any(_has_unhardened_provider(report, found, raw_calls) for report in reports)
    yield from (text for text in limits_of(reports, is_under_run=True) if text != UNLINKED_IMPORT or is_open)
    causes = defaultdict[str, list[str]](list)
    for text, file in _of_run(found, launch, raw_calls):
        causes[text].append(file.path.name)
    for file in filter(has_private_unwinder, raw_calls if any(report.entries for report in reports) else ()):
        causes[PRIVATE_UNWINDER].append(file.path.name)
    yield from (f"{text} ({some(dict.fromkeys(names), _NAMES_SHOWN)})" for text, names in causes.items())


def _has_unhardened_provider(report: Report, found: Survey, files: Iterable[LinkedFile]) -> bool:
    if UNLINKED_IMPORT not in report.limits:
        return False
    unknown = {each.name for each in report.allowances if each.kind == "unknown"}
    whole = [choice.library for choice in found.chosen if not choice.library.is_program]
    covered = [*whole, *(file for file in files if is_system_library(file.path.name))]
    required = set[str]().union(*(file.imports for file in whole), *(file.defines for file in files))
    return bool((unknown & required).difference(*(file.defines for file in covered)))


def _of_run(
    found: Survey, launch: Launch, raw_calls: Mapping[LinkedFile, Collection[SystemCall]]
) -> Iterator[tuple[str, LinkedFile]]:
    """The run-time libraries import much that they use only when the program asks for it."""
    yield from (("lazy binding saves registers on the stack", file) for file in launch.binding_lazily)
    at_start = {file.path for order in found.orders if order.first.is_program for file in order.at_start}
    for file, calls in raw_calls.items():
        if is_runtime(file.soname or file.path.name):
            continue
        yield from ((text, file) for name, text in _BY_IMPORT.items() if name in file.imports)
        yield from ((text, file) for call, text in _BY_SYSTEM_CALL.items() if call in calls)
        if lacks_unwind_tables(file):
            yield "`run` does not wipe before a wait under code that has no unwind tables", file
        if switches_stacks(file):
            yield "`run` does not wipe a fibre that hand-written code switches to", file
        if file.is_program and "pthread_exit" in file.imports:
            yield "`run` does not wipe the first thread if that ends by `pthread_exit`", file
        if file.tls_bytes and "__tls_get_addr" not in file.imports and at_start and file.path not in at_start:
            yield "`run` may not wipe the thread-local variables of a module", file
