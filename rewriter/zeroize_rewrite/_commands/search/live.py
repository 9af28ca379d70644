"""The memory of a stopped process, through /proc."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from zeroize_patches.x86_64.abi import PAGE

from zeroize_rewrite._system.registers import ThreadState

from .snapshot import MappedRange, Snapshot
from .sparse import GUARD, PRESENT, SWAPPED, page_flags, used_pages, written_parts

_MAPPING = re.compile(r"^([0-9a-f]+)-([0-9a-f]+) (...). ([0-9a-f]+) \S+ \d+ *(.*)\n((?:[A-Z].*\n)*)", re.MULTILINE)
_IN_USE = re.compile(r"^(?:Rss|Swap|\w+_Hugetlb): +[1-9]", re.MULTILINE)
_DEVICE = re.compile(r"^VmFlags:.* (?:io|pf)\b", re.MULTILINE)
_KERNEL_PAGES = ("[vvar", "[vsyscall]", "[uprobes]")  # the process cannot write to these
# Reading a page of a file loads it, and reading a page of shared memory allocates it. Up to here that does no harm.
_LARGEST_READ_BLINDLY = 256 << 20


class _Listed(NamedTuple):
    mapping: MappedRange
    is_in_use: bool
    is_device: bool


class ProcessFiles:
    """Open files of one address space. They stay usable if the process later makes itself undumpable."""

    def __init__(self, tid: int, writable: bool = False) -> None:
        self.folder = Path(f"/proc/{tid}")
        with contextlib.ExitStack() as opened:

            def descriptor(name: str, mode: int = os.O_RDONLY) -> int:
                number = os.open(self.folder / name, mode)
                opened.callback(os.close, number)
                return number

            self.memory = descriptor("mem", os.O_RDWR if writable else os.O_RDONLY)
            self.pagemap, self._maps, self._smaps = descriptor("pagemap"), descriptor("maps"), descriptor("smaps")
            self.auxiliary = (self.folder / "auxv").read_bytes()
            self.program = os.readlink(self.folder / "exe")
            self.close = opened.pop_all().close

    def use_thread(self, tid: int) -> None:
        """The folder of a thread that has ended no longer leads to the process's files."""
        self.folder = Path(f"/proc/{tid}")

    def read(self, address: int, size: int) -> bytes:
        """Up to the first page that cannot be read. The kernel lets a tracer read PROT_NONE pages too."""
        try:
            return os.pread(self.memory, size, address)
        except (OSError, OverflowError):
            return b""

    def write(self, address: int, content: bytes) -> None:
        if not os.pwrite(self.memory, content, address):  # a refusal would have raised
            raise ProcessLookupError(errno.ESRCH, os.strerror(errno.ESRCH))

    def mappings(self) -> list[MappedRange]:
        return [listed.mapping for listed in _listing(_read_anew(self._maps))]

    def detailed_mappings(self) -> list[_Listed]:
        return _listing(_read_anew(self._smaps))

    def file_of(self, mapping: MappedRange) -> Path:
        """The file as the process sees it, which may be in a container. An undumpable one hides its root."""
        root = self.folder / "root"
        return root / mapping.name.lstrip("/") if os.path.exists(root) else Path(mapping.name)


def _read_anew(descriptor: int) -> bytes:
    with open(descriptor, "rb", closefd=False) as file:
        file.seek(0)
        return file.read()


@lru_cache(maxsize=1)  # the recorder asks a thousand times while nothing changes
def _listing(text: bytes) -> list[_Listed]:
    return [
        _Listed(
            MappedRange(int(start, 16), int(end, 16), access, name, int(offset, 16)),
            bool(_IN_USE.search(details)),
            bool(_DEVICE.search(details)),
        )
        for start, end, access, offset, name, details in _MAPPING.findall(os.fsdecode(text))
    ]


class LiveSnapshot(Snapshot):
    def __init__(self, pid: int, files: ProcessFiles, threads: list[ThreadState], ours: list[range]) -> None:
        """`ours` is memory that the search itself has put there."""
        self._files = files
        self._listed = [
            listed for listed in files.detailed_mappings() if not any(listed.mapping.start in each for each in ours)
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
                self._account_for(at - at % PAGE)
            padded += part or bytes(min(PAGE - at % PAGE, size - len(padded)))
        return bytes(padded)

    def file_of(self, mapping: MappedRange) -> Path | None:
        return self._files.file_of(mapping)

    def _contents_of(self, mapping: MappedRange, is_in_use: bool, is_device: bool) -> Iterator[range]:
        start, end = mapping.start, mapping.end
        if mapping.name.startswith(_KERNEL_PAGES):
            return
        if is_device:
            self.miss(start, end, f"{mapping.name or 'it'} is a device's memory, which reading could disturb")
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
            self.miss(start, end, "of this large shared memory, only root can list the pages that others wrote")

    def _account_for(self, page: int) -> None:
        mapping, flags = self.mapping_at(page), page_flags(self._files.pagemap, page)
        is_alive = bool(self._files.read(self.mappings[0].start, 1))
        is_past_the_file = mapping is not None and not flags & (PRESENT | SWAPPED) and "secretmem" not in mapping.name
        if not is_alive or not (flags & GUARD or is_past_the_file):
            name = f" ({mapping.name})" if mapping and mapping.name else ""
            self.miss(page, page + PAGE, f"the kernel does not let this memory be read{name}")
