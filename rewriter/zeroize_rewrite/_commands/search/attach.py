"""Stops a running process for the time of a search, and lets it go on as if nothing had happened."""

import contextlib
import os
import time
from collections.abc import Iterator

from zeroize_rewrite._errors import InputError
from zeroize_rewrite._reports.search import Unsearched
from zeroize_rewrite._system import ptrace

from .live import LiveSnapshot, ProcessFiles

NOT_STOPPED = "thread {} did not stop, so its registers were not read"


@contextlib.contextmanager
def stopped_process(pid: int) -> Iterator[LiveSnapshot]:
    stops: dict[int, ptrace.WaitStatus | None] = {}
    try:
        pid = int(ptrace.status_of(pid)["Tgid"])
        if pid == os.getpid():
            raise InputError("a process cannot search itself: it holds the secrets in order to look for them")
        _stop_all(pid, stops)
        threads = [ptrace.thread_state(tid) for tid, stop in stops.items() if stop]
        if not stops:
            raise ProcessLookupError
        # The first thread may have ended, and then its folder shows no memory.
        with contextlib.closing(ProcessFiles(next(iter(stops)))) as files:
            snapshot = LiveSnapshot(pid, files, threads, ours=[])
            snapshot.unsearched += [Unsearched(pid, NOT_STOPPED.format(tid)) for tid in stops if not stops[tid]]
            yield snapshot
    except (FileNotFoundError, ProcessLookupError):
        raise InputError(f"process {pid}: there is no such process, or it has ended") from None
    except OSError as error:
        raise InputError(f"process {pid}: cannot read it: {_why_refused(pid, error)}") from None
    finally:
        for stop in filter(None, stops.values()):
            with contextlib.suppress(ProcessLookupError):
                ptrace.request(ptrace.DETACH, stop.tid, stop.signal)


def _stop_all(pid: int, stops: dict[int, ptrace.WaitStatus | None]) -> None:
    """Until no new thread turns up: one that still runs may start another."""
    seen: set[int] = set()
    while new := sorted({int(name) for name in os.listdir(f"/proc/{pid}/task")} - seen):
        seen.update(new)
        seized = [tid for tid in new if _seize(tid)]
        deadline = time.monotonic() + ptrace.STOP_SECONDS
        for tid in seized:
            with contextlib.suppress(ChildProcessError, ProcessLookupError):
                ptrace.request(ptrace.INTERRUPT, tid)
                stop = ptrace.wait(deadline, tid)
                if stop is None:
                    stops[tid] = None
                elif not stop.has_ended:
                    ptrace.hide_interruption(stop)
                    stops[tid] = stop


def _seize(tid: int) -> bool:
    """False if the thread has ended."""
    try:
        ptrace.request(ptrace.SEIZE, tid)
    except ProcessLookupError:
        return False
    except PermissionError:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if not ptrace.status_of(tid)["State"].startswith(("Z", "X")):
                raise
        return False
    return True


def _why_refused(pid: int, error: OSError) -> str:
    with contextlib.suppress(OSError):
        if (tracer := ptrace.status_of(pid)["TracerPid"]) != "0":
            return f"process {tracer} is already tracing it; detach that first"
    return f"{error.strerror}; this needs the right to trace it, so try as root, or start it with `search -- COMMAND`"
