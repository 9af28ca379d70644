"""Reads the status, the mappings and the memory of a process, through /proc."""

import contextlib
import errno
import os
import re
import struct
import time
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

AT_BASE, AT_ENTRY, AT_RANDOM, AT_EXECFN, AT_SYSINFO_EHDR = 7, 9, 25, 31, 33
# How the kernel names memory that has a file only for the kernel's own convenience.
_NOT_ON_DISK = ("/dev/zero", "/dev/shm/", "/memfd:", "/SYSV", "/secretmem", "/anon_hugepage", "[anon_shmem:")
_MAPPING = re.compile(r"^([0-9a-f]+)-([0-9a-f]+) (...). ([0-9a-f]+) \S+ \d+ *(.*)\n((?:[A-Z].*\n)*)", re.MULTILINE)
_IN_USE = re.compile(r"^(?:Rss|Swap|\w+_Hugetlb): +[1-9]", re.MULTILINE)
_DEVICE = re.compile(r"^VmFlags:.* (?:io|pf)\b", re.MULTILINE)
_WORD = 8


@dataclass(frozen=True)
class MappedRange:
    start: int
    end: int
    access: str  # as in "rw-"
    name: str = ""  # a path, a label such as [heap], or nothing
    offset: int = 0

    @property
    def is_shared_memory(self) -> bool:
        return self.name.startswith(_NOT_ON_DISK)

    @property
    def is_file(self) -> bool:
        return self.name.startswith("/") and not self.is_shared_memory

    @property
    def is_anonymous(self) -> bool:
        return not self.is_file and not self.is_shared_memory

    @property
    def may_be_guard(self) -> bool:
        """gdb writes a page without access into a core as a readable one."""
        return self.is_anonymous and self.access in ("---", "r--")


class MappingDetails(NamedTuple):
    mapping: MappedRange
    is_in_use: bool
    is_device: bool


class AddressSpace:
    """The memory and mappings of a process. They stay readable if the process later makes itself undumpable."""

    def __init__(self, tid: int, writable: bool = False) -> None:
        self.folder = Path(f"/proc/{tid}")
        self._descriptors = contextlib.ExitStack()
        try:
            self._open_files(writable)
        except OSError:
            self.close()
            raise

    def _open_files(self, writable: bool) -> None:
        self._memory, self._maps = self._open("mem", os.O_RDWR if writable else os.O_RDONLY), self._open("maps")

    def _open(self, name: str, mode: int = os.O_RDONLY) -> int:
        descriptor = os.open(self.folder / name, mode)
        self._descriptors.callback(os.close, descriptor)
        return descriptor

    def close(self) -> None:
        self._descriptors.close()

    def read(self, address: int, size: int) -> bytes:
        """Stops at the first page that cannot be read. The kernel lets a tracer read PROT_NONE pages too."""
        try:
            return os.pread(self._memory, size, address)
        except (OSError, OverflowError):
            return b""

    def write(self, address: int, content: bytes) -> None:
        if not os.pwrite(self._memory, content, address):  # a refusal would have raised
            raise ProcessLookupError(errno.ESRCH, os.strerror(errno.ESRCH))

    def word(self, address: int) -> int:
        return int.from_bytes(self.read(address, _WORD), "little")

    def put_word(self, address: int, value: int) -> None:
        self.write(address, value.to_bytes(_WORD, "little"))

    def mappings(self) -> list[MappedRange]:
        return [details.mapping for details in _parse_maps(_read_from_start(self._maps))]


class ProcessFiles(AddressSpace):
    """An address space, with what tells which pages are in use and which files they come from."""

    def _open_files(self, writable: bool) -> None:
        super()._open_files(writable)
        self.pagemap, self._smaps = self._open("pagemap"), self._open("smaps")
        self.auxiliary = (self.folder / "auxv").read_bytes()
        self.program = os.readlink(self.folder / "exe")

    def use_thread(self, tid: int) -> None:
        """The folder of a thread that has ended no longer leads to the process's files."""
        self.folder = Path(f"/proc/{tid}")

    def detailed_mappings(self) -> list[MappingDetails]:
        return _parse_maps(_read_from_start(self._smaps))

    def file_of(self, mapping: MappedRange) -> Path:
        """The file as the process sees it, which may be in a container. An undumpable process hides its root."""
        root = self.folder / "root"
        return root / mapping.name.lstrip("/") if os.path.exists(root) else Path(mapping.name)


def read_mappings(pid: int) -> list[MappedRange]:
    """Unlike an `AddressSpace`, this needs no right to trace the process."""
    return [details.mapping for details in _parse_maps(Path(f"/proc/{pid}/maps").read_bytes())]


def status_of(tid: int) -> dict[str, str]:
    lines = Path(f"/proc/{tid}/status").read_text(errors="replace").split("\n")
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def processor_seconds(pid: int) -> float:
    """Of all its threads, to the nanosecond. The clock's id is what clock_getcpuclockid gives."""
    return time.clock_gettime(~pid << 3 | 2)


def process_of(tid: int) -> int:
    return int(status_of(tid)["Tgid"])


def descendants(pid: int) -> list[int]:
    """Not every kernel has a `children` file, so this asks each process for its parent."""
    children = defaultdict[int, list[int]](list)
    for other in sorted(int(name) for name in os.listdir("/proc") if name.isdecimal()):
        with contextlib.suppress(OSError):  # it has ended, or /proc hides it
            children[int(status_of(other)["PPid"])].append(other)
    found = children.pop(pid, [])
    for child in found:
        found += children.pop(child, [])
    return found


def mapping_at(mappings: list[MappedRange], address: int) -> MappedRange | None:
    index = bisect_right(mappings, address, key=lambda mapping: mapping.start) - 1
    return mappings[index] if index >= 0 and address < mappings[index].end else None


def auxiliary_vector(content: bytes) -> dict[int, int]:
    return dict(struct.iter_unpack("<QQ", content[: len(content) // 16 * 16]))


def _read_from_start(descriptor: int) -> bytes:
    with open(descriptor, "rb", closefd=False) as file:
        file.seek(0)
        return file.read()


@lru_cache(maxsize=1)  # a tracer asks a thousand times while nothing changes
def _parse_maps(text: bytes) -> list[MappingDetails]:
    """Takes the text of `maps` or of `smaps`. Only `smaps` has the details."""
    return [
        MappingDetails(
            MappedRange(int(start, 16), int(end, 16), access, name, int(offset, 16)),
            bool(_IN_USE.search(details)),
            bool(_DEVICE.search(details)),
        )
        for start, end, access, offset, name, details in _MAPPING.findall(os.fsdecode(text))
    ]
