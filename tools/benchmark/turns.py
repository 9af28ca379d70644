"""Times several processes in turns, and compares each with the first."""

import os
import random
import statistics
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from tools import markdown
from tools.cache import ToolError, progress

WARM_UP_TURNS, ROUNDS = 6, 40  # for each process

Round = dict[str, float]  # variant -> nanoseconds a job


class Worker(NamedTuple):
    pid: int
    time: Callable[[int], float]  # does that many jobs, and gives the CPU nanoseconds of one


Start = Callable[[], AbstractContextManager[Worker]]


@contextmanager
def piped(command: Sequence[str | Path], env: Mapping[str, str] | None = None) -> Iterator[Worker]:
    """A program that reads a number of jobs from each line of its input, and prints the time of one."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, env=env) as process:

        def time(jobs: int) -> float:
            assert process.stdin and process.stdout
            process.stdin.write(b"%d\n" % jobs)
            if not (line := process.stdout.readline()):
                raise ToolError("the timed program failed")
            return float(line)

        yield Worker(process.pid, time)


def _warm_turn(worker: Worker, jobs: int) -> float:
    """Some variants share their files' pages, and so would find their code in the processor's caches more often."""
    worker.time(jobs)
    return worker.time(jobs)


def take_turns(
    variants: Mapping[str, Start], jobs: int, processes: int, check: Callable[[str, int], None]
) -> list[Round]:
    """In fresh processes, since the address layout alone can move a time by a percent. `check` gets each one's id."""
    progress("timing")
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    shuffler, rounds = random.Random(0), []
    for _ in range(processes):
        with ExitStack() as running:
            workers = {name: running.enter_context(start()) for name, start in variants.items()}
            for name, worker in workers.items():
                worker.time(WARM_UP_TURNS * jobs)
                check(name, worker.pid)
            for _ in range(ROUNDS):
                order = shuffler.sample([*workers], len(workers))
                rounds.append({name: _warm_turn(workers[name], jobs) for name in order})
    return rounds


def table(rounds: Sequence[Round], names: Sequence[str], goals: Mapping[str, float]) -> str:
    rows = []
    for name in names:
        # Comparing within a round cancels drift in clock speed and load.
        low, overhead, high = statistics.quantiles([turns[name] / turns[names[0]] - 1 for turns in rounds])
        microseconds = statistics.median(turns[name] for turns in rounds) / 1000
        compared = ["", ""] if name == names[0] else [f"{overhead:+.1%}", f"{low:+.1%} to {high:+.1%}"]
        rows.append([name, f"{microseconds:,.4g}", *compared, f"{goals[name]:+.0%}" if name in goals else ""])
    return markdown.table(["variant", "CPU microseconds", "overhead", "its quartiles", "goal"], rows)
