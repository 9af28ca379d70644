"""Forked processes that do one kind of work. They inherit it, so only the arguments and the results are pickled."""

import ctypes
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, Generic, Self, TypeVar

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")
_PR_SET_PDEATHSIG = 1
_inherited: list[Callable[[Any], Any]] = []


class Workers(Generic[_Job, _Result]):
    """Only a program without threads may fork."""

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


def _start(work: Callable[[Any], Any], parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to answer
    # After a parent that is killed, a worker would wait for ever, and keep its locks and pipes open.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)
    _inherited.append(work)


def _work(job: Any) -> Any:
    return _inherited[-1](job)
