"""Pauses a running process, and lets it go on as if nothing had happened."""

import contextlib
import os
import time
from collections.abc import Iterator

from . import ptrace
from .process import status_of


@contextlib.contextmanager
def paused(pid: int) -> Iterator[dict[int, ptrace.WaitStatus | None]]:
    """Gives the stop of each thread by its id, or None for a thread that did not stop in time."""
    stops: dict[int, ptrace.WaitStatus | None] = {}
    try:
        _stop_all(pid, stops)
        if not stops:
            raise ProcessLookupError
        yield stops
    finally:
        for stop in filter(None, stops.values()):
            ptrace.request_if_alive(ptrace.DETACH, stop.tid, stop.signal)


def _stop_all(pid: int, stops: dict[int, ptrace.WaitStatus | None]) -> None:
    """Repeats until no new thread turns up, since a thread that still runs may start another."""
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
            if not status_of(tid)["State"].startswith(("Z", "X")):
                raise
        return False
    return True
