"""Forked processes. They inherit their work, so only the arguments and the results are pickled.

Only a program without threads may fork.
"""

import ctypes
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing import get_context
from typing import Any, Generic, Self, TypeVar

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")
_PR_SET_PDEATHSIG = 1
_NICENESS = 3  # enough to fill the gaps that other workers leave, and too little to starve on a busy machine
_inherited: list[Callable[[Any], Any]] = []


class Workers(Generic[_Job, _Result]):
    """A pool of processes for many jobs of one kind. It has threads of its own while it is open."""

    def __init__(self, work: Callable[[_Job], _Result], processes: int) -> None:
        self._pool = ProcessPoolExecutor(processes, get_context("fork"), _start, (work, os.getpid()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def map(self, jobs: Sequence[_Job], chunk: int = 1) -> Iterator[_Result]:
        return self._pool.map(_work, jobs, chunksize=chunk)

    def submit(self, job: _Job) -> Future[_Result]:
        return self._pool.submit(_work, job)


@contextmanager
def ahead(work: Callable[[], _Result], forks: bool) -> Iterator[Callable[[], _Result]]:
    """Starts the work in a process of low priority, and gives a function that waits for its result.

    Work that fails there is done again here, so that its error is raised as usual.
    """
    if not forks:
        yield work
        return
    context, parent = get_context("fork"), os.getpid()
    receiver, sender = context.Pipe(duplex=False)

    def send() -> None:
        _die_with(parent)
        os.nice(_NICENESS)
        with suppress(Exception):
            sender.send(work())

    def result() -> _Result:
        with suppress(EOFError, OSError):
            return receiver.recv()  # type: ignore[no-any-return]
        return work()

    process = context.Process(target=send)
    with sender:
        process.start()
    try:
        with receiver:
            yield result
    finally:
        process.kill()
        process.join()


def apart(work: Callable[[], _Result], seconds: int) -> _Result | None:
    """Does work that may crash or hang in a process with no input and no output. Gives None if it does either."""
    receiver, sender = get_context("fork").Pipe(duplex=False)
    parent = os.getpid()
    if (child := os.fork()) == 0:  # a worker of a pool may start no process through multiprocessing
        try:
            _die_with(parent)
            for descriptor in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            sender.send(work())
        finally:
            os._exit(0)
    sender.close()
    try:
        with receiver, suppress(EOFError, OSError):
            return receiver.recv() if receiver.poll(seconds) else None
        return None
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def _start(work: Callable[[Any], Any], parent: int) -> None:
    _die_with(parent)
    _inherited.append(work)


def _die_with(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    # After a parent that is killed, a worker would wait for ever, and keep its locks and pipes open.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


def _work(job: Any) -> Any:
    return _inherited[-1](job)
