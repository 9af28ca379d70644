"""The progress bar. It uses no thread, because the work that it shows forks."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from rich import progress as rich_progress
from rich.console import Console
from rich.text import Text

_SECONDS_BETWEEN_DRAWINGS = 0.1
_SECONDS_BETWEEN_TICKS = 0.5


class Bar:
    """One line under the current stage's message. It is erased when the stage ends."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._owner = os.getpid()
        self._drawing: rich_progress.Progress | None = None
        self._drawn_at = 0.0
        self._is_busy = False

    def advance(self, done: int = 0, total: int | None = None) -> None:
        """Without a total, there is only the time that has passed."""
        if os.getpid() != self._owner:
            return
        with self._undisturbed():
            if self._drawing is None:
                self._drawing = self._start()
            self._drawing.update(self._drawing.task_ids[0], completed=done, total=total)
        self.redraw()

    def redraw(self) -> None:
        if self._drawing and not self._is_busy and time.monotonic() - self._drawn_at >= _SECONDS_BETWEEN_DRAWINGS:
            with self._undisturbed():
                self._drawing.refresh()
                self._drawn_at = time.monotonic()

    def erase(self) -> None:
        if self._drawing and os.getpid() == self._owner:
            with self._undisturbed():
                drawing, self._drawing = self._drawing, None
                drawing.stop()

    @contextmanager
    def ticking(self) -> Iterator[None]:
        """Keeps the clock moving between counts. A forked process does not inherit the timer."""
        before = signal.signal(signal.SIGALRM, lambda number, frame: self.redraw())
        signal.setitimer(signal.ITIMER_REAL, _SECONDS_BETWEEN_TICKS, _SECONDS_BETWEEN_TICKS)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)

    def _start(self) -> rich_progress.Progress:
        drawing = rich_progress.Progress(
            rich_progress.BarColumn(),
            rich_progress.TaskProgressColumn(),
            rich_progress.TimeElapsedColumn(),
            _TimeLeft(),
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        drawing.add_task("", total=None)
        drawing.start()
        self._console.show_cursor()  # or it would stay hidden if the command were killed
        return drawing

    @contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """A tick must not draw in the middle of a drawing, and a terminal that has gone must not end the work."""
        self._is_busy = True
        try:
            with suppress(OSError):
                yield
        finally:
            self._is_busy = False


class _TimeLeft(rich_progress.ProgressColumn):
    def render(self, task: rich_progress.Task) -> Text:
        if task.time_remaining is None or task.finished:
            return Text()
        return Text(f"about {timedelta(seconds=task.time_remaining)} left", style="progress.remaining")
