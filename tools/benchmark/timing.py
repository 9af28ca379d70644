"""Ticks of the time-stamp counter for each call, with every copy loaded in one process and timed in turns."""

import ctypes
import os
import random
import statistics
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

from tools.benchmark.cases import CASES, OUT, OUT_SIZE, LoadedCopy, TableRow, TimedCall
from tools.benchmark.variants import KEYLESS, STOCK, UNDER_RUN
from tools.cache import ToolError, cached, fingerprint, run

BATCH_TICKS = 50_000  # long against the counter's steps of some 30 ticks, short against the gap between interrupts
SECONDS_PER_COPY = 0.04  # for each row, in each process
FEWEST_ROUNDS = 25
SHIM_ARGUMENTS = 9

Round = dict[str, float]  # variant -> ticks a call


@dataclass(frozen=True)
class RowTiming:
    row: TableRow
    rounds: list[Round]

    @property
    def variants(self) -> list[str]:
        return list(self.rounds[0])

    def ticks(self, variant: str) -> float:
        return statistics.median(turns[variant] for turns in self.rounds)

    # Comparing within a round cancels drift in clock speed and load.
    def overhead(self, variant: str) -> float:
        return statistics.median(turns[variant] / turns[STOCK] for turns in self.rounds) - 1

    def added_ticks(self, variant: str, base: str) -> float:
        return statistics.median(turns[variant] - turns[base] for turns in self.rounds)


def measure(library: str, files: dict[str, Path], processes: int) -> list[RowTiming]:
    """Each process has its own address layout, which alone can move a short call by a few percent."""
    source = Path(__file__).with_name("shim.c")
    shim = cached(
        f"build/shim-{fingerprint([source])}",
        lambda folder: run("cc", "-O2", "-shared", "-fPIC", "-o", folder / "shim.so", source),
    )
    rounds: dict[TableRow, list[Round]] = defaultdict(list)
    for seed in range(processes):
        with patch.dict(os.environ, _preloading(files)), ProcessPoolExecutor(1, get_context("spawn")) as pool:
            try:
                measured = pool.submit(_measure_here, library, files, shim / "shim.so", seed).result()
            except BrokenProcessPool:
                raise ToolError(f"{library} crashed while being timed, as one of {', '.join(files)}") from None
        for row, more in measured.items():
            rounds[row] += more
    return [RowTiming(*item) for item in rounds.items()]


def _preloading(files: dict[str, Path]) -> dict[str, str]:
    if UNDER_RUN not in files:
        return {}
    app = next(folder for folder in files[UNDER_RUN].parents if (folder / "app.json").exists())
    return {"LD_PRELOAD": str(app / "loader/x86_64/zeroize-wipe.so")}


def _measure_here(library: str, files: dict[str, Path], shim_file: Path, seed: int) -> dict[TableRow, list[Round]]:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    shuffler = random.Random(seed)
    order = shuffler.sample(list(files), len(files))
    copies, cases, outputs = {}, {}, {}
    for variant in sorted(order, key=lambda variant: variant == KEYLESS):
        if variant == KEYLESS:
            _take_all_protection_keys()
        copies[variant] = _load(files[variant])
        cases[variant] = CASES[library](copies[variant])
        outputs[variant] = [_output(variant, copies[variant], case) for case in cases[variant]]
    for variant in files:
        if outputs[variant] != outputs[STOCK]:
            raise ToolError(f"{library}, {variant}: the output differs from the stock library's")

    shim = LoadedCopy(ctypes.CDLL(str(shim_file)))
    return {
        case.row: _take_turns(shim, {v: (copies[v], cases[v][index]) for v in files}, shuffler)
        for index, case in enumerate(cases[STOCK])
    }


def _load(file: Path) -> LoadedCopy:
    # With DEEPBIND a copy's calls to its own exports stay in that copy.
    return LoadedCopy(ctypes.CDLL(str(file), os.RTLD_LOCAL | os.RTLD_DEEPBIND))


def _take_all_protection_keys() -> None:
    """After this, pkey_alloc fails just as it does on a processor without keys."""
    while ctypes.CDLL(None).pkey_alloc(0, 0) >= 0:
        pass


def _output(variant: str, copy: LoadedCopy, case: TimedCall) -> bytes:
    ctypes.memset(OUT, 0, OUT_SIZE)
    returned = ctypes.c_int(copy(case.function, *case.arguments)).value
    if case.success not in (None, returned):
        raise ToolError(f"{variant}: {case.function} returned {returned}")
    case.collect()
    return ctypes.string_at(OUT, OUT_SIZE)


def _take_turns(
    shim: LoadedCopy, contenders: dict[str, tuple[LoadedCopy, TimedCall]], shuffler: random.Random
) -> list[Round]:
    time_calls = shim.handle.time_calls
    time_calls.restype, time_calls.argtypes = ctypes.c_uint64, (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint64)
    turns = {
        variant: (copy.address(case.function), (ctypes.c_uint64 * SHIM_ARGUMENTS)(*case.arguments))
        for variant, (copy, case) in contenders.items()
    }
    calls = 1 + BATCH_TICKS // min(time_calls(*turns[STOCK], 1) for _ in range(5))
    rounds: list[Round] = []
    deadline = time.monotonic() + SECONDS_PER_COPY * len(turns)
    while len(rounds) < FEWEST_ROUNDS or time.monotonic() < deadline:
        ticks = {variant: time_calls(*turns[variant], calls) for variant in shuffler.sample(list(turns), len(turns))}
        rounds.append({variant: ticks[variant] / calls for variant in turns})
    return rounds
