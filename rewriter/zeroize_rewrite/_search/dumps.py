"""Opens what --core names: the core file of a process, or a raw dump, which is any plain file of memory."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from zeroize_analysis.elf.file import ElfFile, FileBytes
from zeroize_analysis.elf.structures import ET_CORE, identify
from zeroize_analysis.errors import CorruptError

from zeroize_rewrite._errors import InputError
from zeroize_rewrite._system.process import MappedRange
from zeroize_rewrite._system.sparse import written_parts

from .core_file import CoreSnapshot
from .snapshot import Snapshot

_COMPRESSED = re.compile(
    rb"\x28\xb5\x2f\xfd|\x04\x22\x4d\x18|\xfd7zXZ|\x1f\x8b\x08|BZh\d1AY|PK\x03\x04|7z\xbc\xaf|\x89LZO"
)
# Dumps that compress or leave out pages: kdump's two forms, AVML's, and the saved states of QEMU and libvirt.
_PACKED_PAGES = (b"KDUMP   ", b"makedumpfile", b"AVML", b"QEVM", b"LibvirtQemud")
_MACHINE_NOTES = (b"QEMU", b"VMCOREINFO", b"VBCORE", b"Xen")
_HEAD = 64 << 10  # no dump of memory starts with this much text
_SECTION_HEADERS_AT, _SECTION_HEADER_SIZE, _SECTION_COUNT = slice(40, 48), 64, slice(60, 62)  # in an ELF header


class RawDump(Snapshot):
    """An address is an offset in the file."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self._descriptor, self._size = descriptor, os.fstat(descriptor).st_size
        super().__init__(0, str(path), [MappedRange(0, self._size, "rw-")], [], b"")
        self.notes.append(
            "the file was searched as a raw dump: it tells no places or registers, and a copy that lies across two "
            "pages may be in two pieces"
        )

    def _parts(self) -> Iterator[range]:
        return written_parts(self._descriptor, 0, self._size, 0)

    def read(self, address: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, address).ljust(size, b"\0")


@contextlib.contextmanager
def opened_dump(path: Path) -> Iterator[Snapshot]:
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: a core must be a regular file")
        with path.open("rb") as file:
            if _is_core_of_process(path, file.fileno()):
                core = CoreSnapshot(path, file.fileno())
                core.check_heap()
                core.check_stacks()
                yield core
            else:
                yield RawDump(path, file.fileno())
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}") from None


def _is_core_of_process(path: Path, descriptor: int) -> bool:
    """Refuses a file in which "nothing found" would say nothing about the memory."""
    head = os.pread(descriptor, _HEAD, 0)
    if _COMPRESSED.match(head):
        raise InputError(f"{path}: it is compressed; unpack it first, as `coredumpctl dump -o FILE` does")
    if head.startswith(_PACKED_PAGES):
        raise InputError(f"{path}: this kind of dump is compressed or leaves pages out; make a raw or an ELF dump")
    if re.fullmatch(rb"[\t\n\r -~]*", head):
        raise InputError(f"{path}: it is {'text' if head else 'empty'}, and not a core file or a dump of memory")
    if (identity := identify(head)) is None:
        return False
    if identity.kind != ET_CORE:  # a raw dump of a process starts with its program, but does not end as that does
        start, count = (int.from_bytes(head[field], "little") for field in (_SECTION_HEADERS_AT, _SECTION_COUNT))
        if start + count * _SECTION_HEADER_SIZE == os.fstat(descriptor).st_size:
            raise InputError(f"{path}: it is a program or a library, and not the core file of an x86-64 process")
        return False
    with contextlib.suppress(CorruptError):
        if identity.is_x86_64 and any(note.owner in _MACHINE_NOTES for note in ElfFile(FileBytes(descriptor)).notes):
            return False
    return identity.is_x86_64
