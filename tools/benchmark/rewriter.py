"""What a rewrite itself costs, verification included."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import psutil

from tools import markdown
from tools.benchmark.generated import generated_library
from tools.benchmark.variants import STOCKS
from tools.cache import SHOWN_OUTPUT, ToolError, cached, fingerprint, progress
from tools.harden import RELEASE, REPORT, WRITTEN, command_line, rewrite_command

SCALING, VERIFY = "scaling", "verify"
VERIFY_RELEASE, VERIFY_GOAL = "ff46629", 0.5
SMALL_FUNCTIONS, SCALE, SCALING_GOAL = 1000, 10, 12
SAMPLE_SECONDS = 0.2
MEGABYTE = 10**6

# Prints the CPU time of the analysis alone, without the import and the loading that a rewrite also pays for.
CFGFAST = """
import sys, time, angr
project = angr.Project(sys.argv[1], auto_load_libs=False)
start = time.process_time()
project.analyses.CFGFast()
print(time.process_time() - start)
"""


@dataclass(frozen=True)
class ResourceGoals:
    times_cfgfast: float
    growth: float
    against_release: tuple[float, float, float] | None = None  # CPU time, elapsed time and memory


GOALS = {"libsodium": ResourceGoals(1.5, 0.18), "libcrypto": ResourceGoals(0.4, 0.22, (0.4, 0.33, 0.8))}
SUBJECTS = [*GOALS, SCALING, VERIFY]


@dataclass(frozen=True)
class Usage:
    exit_code: int
    cpu_seconds: float
    wall_seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.cpu_seconds:.1f} s CPU, {self.wall_seconds:.1f} s elapsed, {self.megabytes:,.0f} MB"


def render(subjects: Sequence[str], options: Sequence[str], with_cfgfast: bool) -> str:
    rows: list[Sequence[str]] = []
    for subject in subjects:
        own_rows = {SCALING: _scaling_rows, VERIFY: _verify_rows}.get(subject)
        rows += own_rows(options) if own_rows else _library_rows(subject, options, with_cfgfast)
    return markdown.table(("measure", "result", "goal"), rows)


def _library_rows(name: str, options: Sequence[str], with_cfgfast: bool) -> Iterator[Sequence[str]]:
    (file,), goals = STOCKS[name]().files, GOALS[name]
    usage, growth = _rewrite(file, options)
    yield f"{name}: rewrite", str(usage), ""
    yield f"{name}: file growth", f"{growth:+.1%}", f"{goals.growth:+.0%}"
    if goals.against_release:
        before, _ = _rewrite(file, [], by_release=True)
        yield f"{name}: rewrite at {RELEASE}", str(before), ""
        ratios = {
            "CPU time": usage.cpu_seconds / before.cpu_seconds,
            "elapsed time": usage.wall_seconds / before.wall_seconds,
            "memory": usage.megabytes / before.megabytes,
        }
        for (measure, ratio), goal in zip(ratios.items(), goals.against_release, strict=True):
            yield f"{name}: {measure} against {RELEASE}", f"{ratio:.2f} times", f"{goal} times"
    if with_cfgfast:
        seconds, whole_process = _cfgfast(file)
        ratio = usage.cpu_seconds / seconds
        yield f"{name}: CFGFast", f"{seconds:.1f} s CPU (whole process: {whole_process})", ""
        yield f"{name}: CPU time against CFGFast", f"{ratio:.2f} times", f"{goals.times_cfgfast} times"


def _scaling_rows(options: Sequence[str]) -> Iterator[Sequence[str]]:
    sizes = (SMALL_FUNCTIONS, SMALL_FUNCTIONS * SCALE)
    small, large = (_rewrite(generated_library(size), options)[0] for size in sizes)
    for size, usage in zip(sizes, (small, large), strict=True):
        yield f"generated, {size:,} functions: rewrite", str(usage), ""
    for measure, ratio in (
        ("CPU time", large.cpu_seconds / small.cpu_seconds),
        ("memory", large.megabytes / small.megabytes),
    ):
        yield f"generated, {SCALE} times as large: {measure}", f"{ratio:.1f} times", f"{SCALING_GOAL} times"


def _verify_rows(options: Sequence[str]) -> Iterator[Sequence[str]]:
    (file,), totals = STOCKS["libsodium"]().files, []
    for commit, given in ((None, options), (VERIFY_RELEASE, ())):
        progress(f"rewriting and verifying {file.name}")
        with tempfile.TemporaryDirectory() as temporary:
            folder, start = Path(temporary), command_line(commit)
            steps = {"rewrite": [str(file), "-o", str(folder / file.name), *given]}
            steps["verify"] = ["verify", str(file), str(folder / file.name)]
            totals.append(0.0)
            for step, words in steps.items():
                usage = watch([*start, *words], folder)
                if usage.exit_code:
                    raise ToolError(f"{step} failed on {file}:\n{(folder / 'stderr').read_text()[-SHOWN_OUTPUT:]}")
                totals[-1] += usage.cpu_seconds
                yield f"libsodium: {step}{f' at {commit}' if commit else ''}", str(usage), ""
    ratio = f"{totals[0] / totals[1]:.2f} times"
    yield f"libsodium: CPU time of both against {VERIFY_RELEASE}", ratio, f"{VERIFY_GOAL} times"


def _rewrite(file: Path, options: Sequence[str], by_release: bool = False) -> tuple[Usage, float]:
    progress(f"rewriting {file.name}")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        usage = watch(rewrite_command(file, folder, options, by_release), folder)
        if usage.exit_code not in WRITTEN or not (folder / REPORT).exists():
            raise ToolError(f"the rewrite of {file} failed:\n{(folder / 'stderr').read_text()[-SHOWN_OUTPUT:]}")
        return usage, (folder / file.name).stat().st_size / file.stat().st_size - 1


def _cfgfast(file: Path) -> tuple[float, str]:
    def fill(folder: Path) -> None:
        usage = watch([sys.executable, "-c", CFGFAST, str(file)], folder)
        if usage.exit_code:
            raise ToolError(f"CFGFast failed on {file}; see {folder / 'stderr'}")
        (folder / "usage").write_text(str(usage))

    folder = cached(f"cfgfast/{file.name}-{fingerprint([file, version('angr')])}", fill)
    return float((folder / "stdout").read_text()), (folder / "usage").read_text()


def watch(command: list[str], folder: Path) -> Usage:
    """Runs the command, with its output in the files `stdout` and `stderr` of the folder."""
    start, peak = time.monotonic(), 0
    with (folder / "stdout").open("w") as stdout, (folder / "stderr").open("w") as stderr:
        process = subprocess.Popen(command, stdout=stdout, stderr=stderr)
    # The kernel sums CPU time over children, but gives only the largest one's memory; so the sum is sampled.
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        with contextlib.suppress(psutil.NoSuchProcess):
            parent = psutil.Process(process.pid)
            peak = max(peak, sum(each.memory_full_info().pss for each in (parent, *parent.children(recursive=True))))
        time.sleep(SAMPLE_SECONDS)
    _, status, used = ended
    process.returncode = os.waitstatus_to_exitcode(status)
    megabytes = max(peak, used.ru_maxrss * 1024) / MEGABYTE
    return Usage(process.returncode, used.ru_utime + used.ru_stime, time.monotonic() - start, megabytes)
