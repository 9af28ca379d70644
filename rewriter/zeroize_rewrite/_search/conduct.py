"""What a traced command loaded and cost, and whether any of it crashed."""

import contextlib
import os
from dataclasses import dataclass, field

from zeroize_rewrite._system.process import ProcessFiles, processor_seconds, status_of

from .snapshot import Snapshot

_LOADER_VARIABLES = ("LD_LIBRARY_PATH", "LD_PRELOAD")


@dataclass
class Conduct:
    """How a command's processes fared until they were searched."""

    processor_seconds: float = 0
    peak_bytes: int = 0  # of the largest
    crashes: list[int] = field(default_factory=list)  # the signals
    code: dict[str, None] = field(default_factory=dict)  # the files that they had loaded, each program before its own
    # The values with which they were started, in order and without repeats.
    loader_variables: dict[str, dict[str, None]] = field(
        default_factory=lambda: {name: {} for name in _LOADER_VARIABLES}
    )

    def add_start(self, files: ProcessFiles) -> None:
        """A server may overwrite its environment later, to change its title."""
        with contextlib.suppress(OSError):
            for entry in os.fsdecode((files.folder / "environ").read_bytes()).split("\0"):
                name, _, value = entry.partition("=")
                if name in self.loader_variables:
                    self.loader_variables[name] |= dict.fromkeys(value.split(":"))

    def add_end(self, snapshot: Snapshot) -> None:
        """Before the search, which brings the pages of mapped files in."""
        self.code |= dict.fromkeys(
            [snapshot.program, *(m.name for m in snapshot.mappings if m.is_file and "x" in m.access)]
        )
        with contextlib.suppress(OSError, KeyError):
            self.processor_seconds += processor_seconds(snapshot.pid)
            self.peak_bytes = max(self.peak_bytes, int(status_of(snapshot.threads[-1].tid)["VmHWM"].split()[0]) << 10)
