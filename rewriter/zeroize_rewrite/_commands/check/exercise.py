"""Runs the user's --use command against a program that has just been started, and says when to search that."""

import contextlib
import math
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping

from zeroize_rewrite._reports.text import how_it_failed
from zeroize_rewrite._system.process import processor_seconds, status_of

_POLL_SECONDS, _LONGEST_PAUSE = 0.1, 0.5
_MOST_HELD = 10  # times the limit, for which searching the children that end does not count against it
_LAST_SECONDS = 5  # that an attempt may still take once the program has ended
# A server may still be closing the connection when its client has ended. It is searched once it has rested this long.
_REST_SECONDS, _LONGEST_UNREST = 0.2, 5
_RESTING_SHARE = 0.02  # of one processor: timers may go on ticking
_OUTPUT_KEPT = 4096


class Exercise:
    """One round's. The command is tried until it succeeds, the time is up, or the program has ended."""

    def __init__(self, command: str, environment: Mapping[str, str], seconds: float) -> None:
        self._command, self._environment, self._seconds = command, environment, seconds
        self._program_ended = threading.Event()
        self._started = self._deadline = self._finished = math.inf
        self._sample = (-math.inf, {-1: 0.0})  # a time, and each process's processor time then
        self.attempts = 0
        self.seconds: float | None = None  # that the successful attempt took
        self.failure: str | None = "was not run"  # completes "the --use command ..."
        self.output = b""  # the end of the last attempt's
        self.is_out_of_time = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """On a thread of its own, since the tracer's thread collects every child that it has."""
        self._started = time.monotonic()
        self._deadline = self._started + self._seconds
        thread = threading.Thread(target=self._keep_trying)
        thread.start()
        try:
            yield
        finally:
            self._deadline = min(self._deadline, time.monotonic() + _LAST_SECONDS)
            self._program_ended.set()
            thread.join()

    def is_over(self, pids: list[int], held_seconds: float) -> bool:
        """Whether the command is done, and these processes have come to rest since."""
        self._deadline = self._started + self._seconds + min(held_seconds, _MOST_HELD * self._seconds)
        now, (then, before) = time.monotonic(), self._sample
        if now < self._finished or now < then + _REST_SECONDS:
            return False
        if now > self._finished + _LONGEST_UNREST:
            return True
        try:
            used = {pid: processor_seconds(pid) for pid in pids}
            states = [status_of(int(tid))["State"][0] for pid in pids for tid in os.listdir(f"/proc/{pid}/task")]
        except OSError:  # one is ending
            return False
        self._sample = now, used
        is_idle = used.keys() == before.keys() and sum(used.values()) - sum(before.values()) <= _RESTING_SHARE * (
            now - then
        )
        return is_idle and set(states) <= {"S", "Z"}

    def _keep_trying(self) -> None:
        try:
            while not self._attempt():
                if self._program_ended.wait(min(_LONGEST_PAUSE, _POLL_SECONDS * self.attempts)):
                    break
                if time.monotonic() >= self._deadline:
                    self.is_out_of_time = True
                    break
        except (OSError, ValueError) as error:
            self.failure = f"could not be started ({error})"
        finally:
            self._finished = time.monotonic()

    def _attempt(self) -> bool:
        self.attempts += 1
        started = time.monotonic()
        with tempfile.TemporaryFile() as output:
            process = subprocess.Popen(
                self._command,
                shell=True,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            ended = self._wait_for(process)
            output.seek(max(0, os.fstat(output.fileno()).st_size - _OUTPUT_KEPT))
            self.output = output.read(_OUTPUT_KEPT)
        if ended is None:
            self.failure = "did not end in time"
        elif process.returncode:
            self.failure = how_it_failed(process.returncode)
        else:
            self.failure, self.seconds = None, ended - started
        return self.failure is None

    def _wait_for(self, process: subprocess.Popen[bytes]) -> float | None:
        """When it ended; None if it had to be killed. `Popen.wait` with a timeout would be late by up to 50 ms."""
        times: list[float] = []

        def wait() -> None:
            process.wait()
            times.append(time.monotonic())

        waiter = threading.Thread(target=wait)
        waiter.start()
        while waiter.is_alive() and time.monotonic() < self._deadline:
            waiter.join(_POLL_SECONDS)
        if not waiter.is_alive():
            return times[0]
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        waiter.join()
        return None
