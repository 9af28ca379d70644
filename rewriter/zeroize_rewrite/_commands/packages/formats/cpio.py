"""cpio archives in the "new ASCII" format, and in RPM's short form of it."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import IO

from zeroize_rewrite._commands.packages.limits import Quota

from .streams import Part

_NEW, _WITH_SUM, _SHORT = b"070701", b"070702", b"07070X"
_HEADER_BYTES, _SHORT_HEADER_BYTES, _ALIGNMENT, _LONGEST_NAME = 110, 16, 4, 4096
_SIZE, _NAME_SIZE, _SUM, _INDEX = slice(54, 62), slice(94, 102), slice(102, 110), slice(6, 14)
_TRAILER = "TRAILER!!!"


@dataclass(frozen=True)
class CpioMember:
    header: bytes  # with the name and its padding
    name: str
    size: int
    index: int | None = None  # in the short form, of the file in the RPM's header

    @property
    def is_trailer(self) -> bool:
        return self.index is None and self.name == _TRAILER

    @property
    def padding(self) -> bytes:
        return bytes(-self.size % _ALIGNMENT)

    def resized(self, size: int) -> "CpioMember":
        header = bytearray(self.header)
        if self.index is None:
            header[: len(_NEW)], header[_SIZE], header[_SUM] = _NEW, b"%08x" % size, b"%08x" % 0
        return replace(self, header=bytes(header), size=size)


def cpio_members(
    stream: IO[bytes], quota: Quota, listed: Callable[[int], tuple[str, int]] | None = None
) -> Iterator[tuple[CpioMember, Part]]:
    """The last is the trailer. `listed` gives the name and the size of a member in the short form."""
    while True:
        member = _read_header(stream, listed)
        quota.spend(len(member.header) + member.size)
        content = Part(stream, member.size)
        yield member, content
        if member.is_trailer:
            return
        content.skip()
        Part(stream, len(member.padding)).skip()


def _read_header(stream: IO[bytes], listed: Callable[[int], tuple[str, int]] | None) -> CpioMember:
    header = Part(stream, _SHORT_HEADER_BYTES).read()
    if listed and header.startswith(_SHORT):
        index = _number(header[_INDEX])
        return CpioMember(header, *listed(index), index)
    if not header.startswith((_NEW, _WITH_SUM)):
        raise ValueError("a cpio header is not valid")
    header += Part(stream, _HEADER_BYTES - len(header)).read()
    if (name_size := _number(header[_NAME_SIZE])) > _LONGEST_NAME:
        raise ValueError("a member's name is too long")
    name = Part(stream, name_size + -(_HEADER_BYTES + name_size) % _ALIGNMENT).read()
    return CpioMember(header + name, os.fsdecode(name.partition(b"\0")[0]), _number(header[_SIZE]))


def _number(field: bytes) -> int:
    return int.from_bytes(bytes.fromhex(field.decode()))
