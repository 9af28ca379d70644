"""Gives every round the same standard input. A round that got none might never hold the secret, and so pass."""

import contextlib
import os
import select
import stat
import threading
from collections.abc import Iterator

from zeroize_rewrite._errors import InputError

_LONGEST_PIPED = 256 << 20
_POLL_SECONDS, _CHUNK = 0.05, 64 << 10


class SameInput:
    def __init__(self) -> None:
        self._start: int | None = None
        self._is_pipe = self._is_exhausted = False
        self._piped = bytearray()
        with contextlib.suppress(OSError):  # it is closed, or a terminal
            mode = os.fstat(0).st_mode
            self._is_pipe = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
            self._start = os.lseek(0, 0, os.SEEK_CUR)

    @contextlib.contextmanager
    def descriptor(self) -> Iterator[int | None]:
        """None for this process's own."""
        if not self._is_pipe:
            if self._start is not None:
                os.lseek(0, self._start, os.SEEK_SET)
            yield None
            return
        (theirs, ours), done = os.pipe(), threading.Event()
        os.set_blocking(ours, False)
        feeder = threading.Thread(target=self._feed, args=(ours, done))
        feeder.start()
        try:
            yield theirs
        finally:
            done.set()
            feeder.join()
            os.close(theirs)
        if len(self._piped) > _LONGEST_PIPED:
            raise InputError(f"over {_LONGEST_PIPED >> 20} MiB came through a pipe, which each round needs; use a file")

    def _feed(self, pipe: int, done: threading.Event) -> None:
        """First what earlier rounds have read. The pipe may never end, so it is read only as the program reads."""
        sent = 0
        with open(pipe, "wb", buffering=0) as file:
            while not done.is_set():
                if sent < len(self._piped):
                    if select.select([], [pipe], [], _POLL_SECONDS)[1]:
                        sent += file.write(self._piped[sent : sent + _CHUNK]) or 0
                elif self._is_exhausted or sent > _LONGEST_PIPED:
                    return
                elif select.select([0], [], [], _POLL_SECONDS)[0]:
                    self._piped += (more := os.read(0, _CHUNK))
                    self._is_exhausted = not more
