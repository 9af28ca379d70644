"""Time the start of a process under `run`, in turns with a start under the `run` that an earlier release wrote.

A child inherits the launcher's variables, and so pays only for the modules. At that release it never got its own
copy, so those rows are left out.
"""

import argparse
import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tools import markdown
from tools.arguments import positive
from tools.benchmark.turns import Worker, take_turns
from tools.cache import CHECKOUT, ToolError, cached, fingerprint, run, run_tool
from tools.harden import app_folder

RELEASE, NOW, GOAL = "ff46629", "now", 1.0
STARTS_A_TURN = 5
_SOURCE, _CIPHER = Path(__file__).with_name("start.c"), CHECKOUT / "samples/commands/chacha20.c"
_LIBRARY = "-Wl,--no-as-needed", "-l:libsodium.so.23"


class Program(NamedTuple):
    name: str
    has_copy: bool
    libraries: Sequence[str] = ()
    padding: int = 1


PROGRAMS = [
    Program("no copy", False),
    Program("a library's copy", False, _LIBRARY),
    Program("its own copy, 16 KB", True),
    Program("its own copy, 1.2 MB", True, padding=1_200_000),
    Program("its own copy and a library's", True, _LIBRARY),
]


def build() -> list[Path]:
    def fill(folder: Path) -> None:
        for number, program in enumerate(PROGRAMS):
            sources = [_SOURCE, _CIPHER] if program.has_copy else [_SOURCE]
            run("cc", "-O2", f"-DPADDING={program.padding}", *sources, *program.libraries, "-o", folder / str(number))

    folder = cached(f"build/start-{fingerprint([_SOURCE, _CIPHER, repr(PROGRAMS)])}", fill)
    return [folder / str(number) for number in range(len(PROGRAMS))]


class Launch(NamedTuple):
    command: list[str]
    environment: Mapping[str, str]


def _by_launcher(folder: Path, program: Path) -> Launch:
    return Launch([str(folder / "run"), str(program)], os.environ)


def _as_child(folder: Path, program: Path) -> Launch:
    entries = run(folder / "run", "env", "-0").split("\0")[:-1]
    return Launch([str(program)], dict(entry.split("=", 1) for entry in entries))


def _time_starts(launch: Launch, times: int) -> float:
    seconds = 0.0
    for _ in range(times):
        _, status, usage = os.wait4(os.posix_spawn(launch.command[0], launch.command, launch.environment), 0)
        if status:
            raise ToolError(f"{launch.command[-1]} failed")
        seconds += usage.ru_utime + usage.ru_stime
    return seconds * 1e9 / times


@contextmanager
def _starting(launch: Launch) -> Iterator[Worker]:
    yield Worker(os.getpid(), partial(_time_starts, launch))


def _check_copies(launch: Launch, program: Program) -> None:
    maps = run(*launch.command, "maps", env=launch.environment).splitlines()
    copies = {line.split()[-1] for line in maps if "/app/copies/" in line}
    if len(copies) != program.has_copy + bool(program.libraries):
        raise ToolError(f"{program.name}: it did not load what it should, so its time would mean nothing")


def _compare(launches: Mapping[str, Launch], passes: int) -> list[str]:
    variants = {name: partial(_starting, launch) for name, launch in launches.items()}
    rounds = take_turns(variants, STARTS_A_TURN, passes, lambda *_: None)
    times = [f"{statistics.median(turns[name] for turns in rounds) / 1000:,.0f}" for name in launches]
    return [*times, f"{statistics.median(turns[NOW] / turns[RELEASE] for turns in rounds):.2f}"]


def _rows(paths: Sequence[Path], folders: Mapping[str, Path], passes: int) -> Iterator[Sequence[str]]:
    for how, launch in (("by `run`", _by_launcher), ("as a child", _as_child)):
        for path, program in zip(paths, PROGRAMS, strict=True):
            if launch is _as_child and program.has_copy:
                continue
            launches = {name: launch(folder, path) for name, folder in folders.items()}
            for each in launches.values():
                _check_copies(each, program)
            figures = _compare({"stock": Launch([str(path)], os.environ), **launches}, passes)
            yield how, program.name, *figures, f"{GOAL:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark.start", description=__doc__)
    parser.add_argument("--passes", type=positive, default=1, metavar="N", help="of 200 starts each (default: 1)")
    arguments = parser.parse_args()
    paths = build()
    folders = {RELEASE: app_folder(paths, commit=RELEASE), NOW: app_folder(paths)}
    header = ["started", "with", "stock, CPU microseconds", *folders, "ratio", "goal"]
    print(markdown.table(header, [*_rows(paths, folders, arguments.passes)]))


if __name__ == "__main__":
    run_tool(main)
