"""Ctrl-C: it ends the command wherever it lands, after the clean-up, and nothing prints a traceback."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from .terminal import ExitCode

_SECONDS_BEFORE_RETRY = 0.005


class Interrupts:
    def __init__(self) -> None:
        self.came = False
        self._owner = os.getpid()

    @contextmanager
    def handled(self) -> Iterator[None]:
        """For the life of the process. After the block there is nothing left to stop, so Ctrl-C is ignored."""
        try:
            if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # as it is for a shell's background job
                signal.signal(signal.SIGINT, self._interrupt)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
            yield
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._owner:  # a forked worker; its parent does the talking
            os._exit(ExitCode.INTERRUPTED)
        self.came = True
        sys.unraisablehook = self._retry
        threading.excepthook = lambda failure: None  # a pool's thread may fail when its workers end
        for worker in multiprocessing.active_children():
            worker.kill()
        raise KeyboardInterrupt

    def _retry(self, lost: "sys.UnraisableHookArgs") -> None:
        """Python drops an exception that is raised in a finaliser or in a callback from C, such as Unicorn's."""
        if lost.exc_type is KeyboardInterrupt:
            signal.signal(signal.SIGALRM, self._interrupt)
            signal.setitimer(signal.ITIMER_REAL, _SECONDS_BEFORE_RETRY)
