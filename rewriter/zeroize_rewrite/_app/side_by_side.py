"""Hardens several files at once. Much of one rewrite, and all of angr's part in it, can use only one core."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import as_completed
from typing import NamedTuple

from zeroize_analysis.workers import Workers

from zeroize_rewrite._progress import Progress

from .cache import Rewritten

# A smaller file is done sooner than another process has imported angr.
LEAST_SIZE = 100_000
# Each may take a gigabyte or more.
_MOST_AT_ONCE = 4


class PendingFile(NamedTuple):
    shown: str
    size: int
    rewrite: Callable[[], Rewritten]  # silent, and on one core


def side_by_side(files: Sequence[PendingFile], progress: Progress) -> Iterator[tuple[int, Rewritten]]:
    """Gives positions and results, in any order. The caller does the other files itself, and so meets any error."""
    large = sorted((n for n, file in enumerate(files) if file.size >= LEAST_SIZE), key=lambda n: -files[n].size)
    processes = min(len(large), len(os.sched_getaffinity(0)), _MOST_AT_ONCE)
    if processes < 2:
        return
    progress.begin(f"hardening {len(large)} files, {processes} at a time")
    done, total = 0, sum(files[n].size for n in large)
    with Workers[int, Rewritten](lambda position: files[position].rewrite(), processes) as workers:
        positions = {workers.submit(position): position for position in large}
        for future in as_completed(positions):
            position = positions.pop(future)
            done += files[position].size
            if future.exception() is None:
                progress.begin(f"hardened {files[position].shown}")
                yield position, future.result()
            progress.advance(done, total)
