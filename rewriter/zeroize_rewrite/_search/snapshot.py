"""What a stopped process and a core file have in common."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from zeroize_rewrite._reports.search import Unsearched
from zeroize_rewrite._system.process import MappedRange, auxiliary_vector, mapping_at
from zeroize_rewrite._system.registers import ThreadState


class Snapshot(ABC):
    """A process that is paused or has been dumped."""

    def __init__(
        self, pid: int, program: str, mappings: list[MappedRange], threads: list[ThreadState], auxiliary: bytes
    ) -> None:
        self.pid, self.program, self.mappings, self.threads = pid, program, mappings, threads
        self.auxiliary = auxiliary_vector(auxiliary)
        self.unsearched: list[Unsearched] = []
        self.notes: list[str] = []

    @cached_property
    def contents(self) -> list[range]:
        """The addresses that may hold something, in order. Those that cannot be had go to `unsearched`."""
        return _joined(self._parts())

    @cached_property
    def file_names(self) -> set[str]:
        return {Path(mapping.name).name.removesuffix(" (deleted)") for mapping in self.mappings if mapping.is_file}

    @abstractmethod
    def _parts(self) -> Iterable[range]: ...

    @abstractmethod
    def read(self, address: int, size: int) -> bytes:
        """Always `size` bytes, with zeros for what is not there."""

    def read_contents(self, address: int, size: int) -> bytes:
        """Like `read`, within `contents`: what is not there after all goes to `unsearched`."""
        return self.read(address, size)

    def file_of(self, mapping: MappedRange) -> Path | None:
        """Where the mapped file can be opened, if it is sure to be the same one."""
        return None

    def code_file_of(self, mapping: MappedRange) -> Path | None:
        """Where to read the symbols and unwind rules of the program or library that starts with this mapping."""
        return self.file_of(mapping)

    def is_in_use(self, address: int) -> bool:
        index = bisect_right(self.contents, address, key=lambda part: part.start) - 1
        return index >= 0 and address in self.contents[index]

    def word(self, address: int) -> int:
        return int.from_bytes(self.read(address, 8), "little")

    def mapping_at(self, address: int) -> MappedRange | None:
        return mapping_at(self.mappings, address)

    def mark_unsearched(self, start: int, end: int, reason: str) -> None:
        last = self.unsearched[-1] if self.unsearched else Unsearched(self.pid, "")
        if last.reason == reason and last.address and last.size and last.address <= start <= last.address + last.size:
            start, end = last.address, max(end, last.address + last.size)
            self.unsearched.pop()
        self.unsearched.append(Unsearched(self.pid, reason, start, end - start))


def _joined(ranges: Iterable[range]) -> list[range]:
    """Neighbours become one, so that a secret that lies across two mappings is found whole."""
    result: list[range] = []
    for each in sorted(filter(None, ranges), key=lambda each: each.start):
        if result and each.start <= result[-1].stop:
            result[-1] = range(result[-1].start, max(each.stop, result[-1].stop))
        else:
            result.append(each)
    return result
