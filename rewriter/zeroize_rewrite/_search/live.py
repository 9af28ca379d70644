"""The memory of a stopped process, through /proc."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from zeroize_patches.x86_64.abi import PAGE

from zeroize_rewrite._errors import InputError
from zeroize_rewrite._reports.search import Unsearched
from zeroize_rewrite._system import ptrace
from zeroize_rewrite._system.attach import paused
from zeroize_rewrite._system.process import MappedRange, ProcessFiles, process_of, status_of
from zeroize_rewrite._system.registers import ThreadState
from zeroize_rewrite._system.sparse import GUARD, PRESENT, SWAPPED, page_flags, used_pages, written_parts

from .snapshot import Snapshot

NOT_STOPPED = "thread {} did not stop, so its registers were not read"
_KERNEL_PAGES = ("[vvar", "[vsyscall]", "[uprobes]")  # the process cannot write to these
# Reading a page of a file loads it, and reading a page of shared memory allocates it. Up to here that does no harm.
_LARGEST_READ_BLINDLY = 256 << 20


class EndedError(InputError):
    """The process has no memory left."""


@contextlib.contextmanager
def stopped_process(pid: int) -> Iterator["LiveSnapshot"]:
    try:
        pid = process_of(pid)
        if pid == os.getpid():
            raise InputError("a process cannot search itself: it holds the secrets in order to look for them")
        # The first thread may have ended, and then its folder shows no memory.
        with paused(pid) as stops, contextlib.closing(ProcessFiles(next(iter(stops)))) as files:
            threads = [ptrace.thread_state(tid) for tid, stop in stops.items() if stop]
            snapshot = LiveSnapshot(pid, files, threads, injected=[])
            snapshot.unsearched += [Unsearched(pid, NOT_STOPPED.format(tid)) for tid in stops if not stops[tid]]
            yield snapshot
    except (FileNotFoundError, ProcessLookupError):
        raise EndedError(f"process {pid}: there is no such process, or it has ended") from None
    except OSError as error:
        raise InputError(f"process {pid}: cannot read it: {_why_refused(pid, error)}") from None


def _why_refused(pid: int, error: OSError) -> str:
    with contextlib.suppress(OSError):
        if (tracer := status_of(pid)["TracerPid"]) != "0":
            return f"process {tracer} is already tracing it; detach that first"
    return f"{error.strerror}; this needs the right to trace it, so try as root, or start it with `search -- COMMAND`"


class LiveSnapshot(Snapshot):
    def __init__(self, pid: int, files: ProcessFiles, threads: list[ThreadState], injected: list[range]) -> None:
        """`injected` is memory that the search itself has put there."""
        self._files = files
        self._listed = [
            listed for listed in files.detailed_mappings() if not any(listed.mapping.start in each for each in injected)
        ]
        if not self._listed:
            raise ProcessLookupError(errno.ESRCH, os.strerror(errno.ESRCH))
        super().__init__(pid, files.program, [listed.mapping for listed in self._listed], threads, files.auxiliary)

    def _parts(self) -> list[range]:
        return [part for listed in self._listed for part in self._contents_of(*listed)]

    def read(self, address: int, size: int) -> bytes:
        return self._files.read(address, size).ljust(size, b"\0")

    def read_contents(self, address: int, size: int) -> bytes:
        content = self._files.read(address, size)
        if len(content) == size:
            return content
        padded = bytearray(content)
        while len(padded) < size:
            at = address + len(padded)
            part = self._files.read(at, size - len(padded))
            if not part:
                self._record_unreadable(at - at % PAGE)
            padded += part or bytes(min(PAGE - at % PAGE, size - len(padded)))
        return bytes(padded)

    def file_of(self, mapping: MappedRange) -> Path | None:
        return self._files.file_of(mapping)

    def _contents_of(self, mapping: MappedRange, is_in_use: bool, is_device: bool) -> Iterator[range]:
        start, end = mapping.start, mapping.end
        if mapping.name.startswith(_KERNEL_PAGES):
            return
        if is_device:
            self.mark_unsearched(
                start, end, f"{mapping.name or 'it'} is a device's memory, which reading could disturb"
            )
            return
        if is_in_use:
            yield from used_pages(self._files.pagemap, start, end)
        if mapping.is_shared_memory:
            yield from self._shared_contents(mapping)
        elif mapping.is_file and end - start > _LARGEST_READ_BLINDLY:
            self.notes.append(f"of the large mapped file {mapping.name}, only the pages in use were searched")
        elif mapping.is_file:
            yield range(start, end)

    def _shared_contents(self, mapping: MappedRange) -> Iterator[range]:
        """A shared page may hold data though this process has not touched it, or has lost it to swap."""
        start, end = mapping.start, mapping.end
        for path in (self._files.folder / "map_files" / f"{start:x}-{end:x}", self._files.file_of(mapping)):
            with contextlib.suppress(OSError):  # the first needs privilege, and the second a name
                if path.is_file():
                    with path.open("rb") as file:
                        yield from written_parts(file.fileno(), mapping.offset, end - start, start)
                    return
        if end - start <= _LARGEST_READ_BLINDLY:
            yield range(start, end)
        else:
            self.mark_unsearched(
                start, end, "of this large shared memory, only root can list the pages that others wrote"
            )

    def _record_unreadable(self, page: int) -> None:
        mapping, flags = self.mapping_at(page), page_flags(self._files.pagemap, page)
        is_alive = bool(self._files.read(self.mappings[0].start, 1))
        is_past_the_file = mapping is not None and not flags & (PRESENT | SWAPPED) and "secretmem" not in mapping.name
        if not is_alive or not (flags & GUARD or is_past_the_file):
            name = f" ({mapping.name})" if mapping and mapping.name else ""
            self.mark_unsearched(page, page + PAGE, f"the kernel does not let this memory be read{name}")
