"""Hardens several files at once. Much of one rewrite, and all of angr's part in it, can use only one core."""

import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import as_completed
from typing import NamedTuple, TypeVar

from zeroize_analysis.workers import Workers

from zeroize_rewrite._progress import Progress

from .cache import Rewritten

# A smaller file is done sooner than another process has imported angr.
LEAST_SIZE = 100_000
# Each rewrite may take a gigabyte or more.
_MOST_AT_ONCE = 4
_Key = TypeVar("_Key")


class PendingFile(NamedTuple):
    shown: str
    size: int
    rewrite: Callable[[], Rewritten]  # shows no progress, and uses one core


def in_parallel(files: Mapping[_Key, PendingFile], progress: Progress) -> Iterator[tuple[_Key, Rewritten]]:
    """Gives results in any order. The caller does the other files itself, and so meets any error."""
    large = sorted((key for key, file in files.items() if file.size >= LEAST_SIZE), key=lambda key: -files[key].size)
    processes = min(len(large), len(os.sched_getaffinity(0)), _MOST_AT_ONCE)
    if processes < 2:
        return
    progress.begin(f"hardening {len(large)} files, {processes} at a time")
    done, total = 0, sum(files[key].size for key in large)
    with Workers[_Key, Rewritten](lambda key: files[key].rewrite(), processes) as workers:
        keys = {workers.submit(key): key for key in large}
        for future in as_completed(keys):
            key = keys.pop(future)
            done += files[key].size
            if future.exception() is None:
                progress.begin(f"hardened {files[key].shown}")
                yield key, future.result()
            progress.advance(done, total)
