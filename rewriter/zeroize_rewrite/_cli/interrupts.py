"""Ctrl-C: it ends the command wherever it lands, after the clean-up, and nothing prints a traceback."""

import _thread
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from zeroize_rewrite._console.terminal import ExitCode

_SECONDS_BEFORE_RETRY = 0.005


class Interrupts:
    def __init__(self) -> None:
        self.came = False
        self._owner, self._thread = os.getpid(), threading.get_ident()

    @contextmanager
    def handled(self) -> Iterator[None]:
        """The handler is never restored. After the block there is nothing left to stop, so Ctrl-C is ignored."""
        try:
            if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # as it is for a shell's background job
                signal.signal(signal.SIGINT, self._interrupt)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
            yield
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._owner:  # a forked worker; its parent prints the message
            os._exit(ExitCode.INTERRUPTED)
        self.came = True
        sys.unraisablehook = self._dropped
        threading.excepthook = lambda failure: None  # a pool's thread may fail when its workers end
        for worker in multiprocessing.active_children():
            worker.kill()
        if _is_importing(frame):
            self._retry_soon()
        else:
            raise KeyboardInterrupt

    def _dropped(self, failure: "sys.UnraisableHookArgs") -> None:
        """Python drops an exception that is raised in a finaliser or in a callback from C, such as Unicorn's."""
        if failure.exc_type is KeyboardInterrupt:
            self._retry_soon()

    def _retry_soon(self) -> None:
        def retry() -> None:
            time.sleep(_SECONDS_BEFORE_RETRY)
            signal.pthread_kill(self._thread, signal.SIGINT)

        _thread.start_new_thread(retry, ())  # `threading` takes locks that the interrupted code may hold


def _is_importing(frame: FrameType | None) -> bool:
    """An exception in the set-up of a C++ extension, such as LIEF, aborts the process."""
    return any(each.f_code.co_filename.startswith("<frozen importlib") for each, _ in traceback.walk_stack(frame))
