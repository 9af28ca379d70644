"""One round: start the program, use it, search it and end it."""

import copy
import os
import signal
from dataclasses import dataclass, replace
from pathlib import Path

from zeroize_rewrite._progress import Progress
from zeroize_rewrite._reports.search import Search
from zeroize_rewrite._reports.text import how_it_failed
from zeroize_rewrite._search.conduct import Conduct
from zeroize_rewrite._search.run import SearchRequest, Setting, search_command
from zeroize_rewrite._search.secret_set import SecretSet

from .exercise import Exercise
from .same_input import SameInput


@dataclass(frozen=True, repr=False)
class Trial:
    """What came of one round."""

    search: Search
    conduct: Conduct
    exercise: Exercise | None
    secret_set: SecretSet
    crashes: list[int]  # the signals, apart from those by which a process of the stock program ends too

    @property
    def failure(self) -> str | None:
        """Why the program cannot be said to have worked."""
        if self.search.exit_status:
            return f"the program {how_it_failed(self.search.exit_status)}"
        if self.exercise and self.exercise.failure:
            return f"the --use command {self.exercise.failure}"
        if self.crashes:
            return f"a process crashed ({signal.strsignal(self.crashes[0])})"
        return None


class Rounds:
    def __init__(self, request: SearchRequest, use: str | None, seconds: float, progress: Progress) -> None:
        self._request, self._use, self._seconds = request, use, seconds
        self._progress = replace(progress, advance=lambda done, total: None)  # the program may be using the terminal
        self._given = request.secret_set()  # read once, since a file may be a pipe
        self._input = SameInput()
        self._usual_crashes: set[int] = set()
        self.are_key_logs_fixed = False  # they were written beforehand, and so their secrets count in every round

    def run(self, launcher: Path | None = None) -> Trial:
        self._given.skip_what_is_logged(not self.are_key_logs_fixed)
        secret_set, request = copy.deepcopy(self._given), self._request
        if launcher:
            request = replace(request, command=[launcher, *(request.command or ())])
        environment = dict(os.environ)
        if request.keylogs:
            environment["SSLKEYLOGFILE"] = os.path.abspath(request.keylogs[0])
        exercise = None if self._use is None else Exercise(self._use, environment, self._seconds)
        with self._input.descriptor() as stdin:
            setting = Setting(stdin, exercise.is_over, exercise.running) if exercise else Setting(stdin)
            search, conduct = search_command(request, secret_set, setting, self._progress)
        if launcher is None:
            self._usual_crashes.update(conduct.crashes)
        return Trial(
            search, conduct, exercise, secret_set, [n for n in conduct.crashes if n not in self._usual_crashes]
        )
