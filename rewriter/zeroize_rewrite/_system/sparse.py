"""Which parts of a sparse file or mapping hold anything, without touching the rest."""

import errno
import fcntl
import os
import struct
from collections.abc import Iterator

import numpy as np
from zeroize_patches.x86_64.abi import PAGE

# Documentation/admin-guide/mm/pagemap.rst
PRESENT, SWAPPED, GUARD = 1 << 63, 1 << 62, 1 << 58
_PAGEMAP_SCAN, _SCAN_ARGUMENT = 0xC0606610, struct.Struct("<12Q")
_IS_PRESENT, _IS_SWAPPED = 1 << 3, 1 << 4
_REGIONS_AT_ONCE, _PAGES_AT_ONCE = 512, 1 << 18


def written_parts(descriptor: int, offset: int, size: int, address: int) -> Iterator[range]:
    """The parts of a file that are not holes, as addresses, given that `offset` is mapped at `address`."""
    at, end = offset, offset + size
    while at < end:
        try:
            start = os.lseek(descriptor, at, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:  # only a hole is left
                return
            raise
        if start >= end:
            return
        at = min(os.lseek(descriptor, start, os.SEEK_HOLE), end)
        # Blocks of the file need not line up with pages of the process.
        yield range(address + (start - offset) // PAGE * PAGE, address + min(size, -((offset - at) // PAGE) * PAGE))


def used_pages(pagemap: int, start: int, end: int) -> list[range]:
    """The pages that are in memory or in swap."""
    try:
        return list(_scanned_pages(pagemap, start, end))
    except OSError:  # before Linux 6.7
        return list(listed_pages(pagemap, start, end))


def page_flags(pagemap: int, address: int) -> int:
    return int.from_bytes(os.pread(pagemap, 8, address // PAGE * 8), "little")


def listed_pages(pagemap: int, start: int, end: int) -> Iterator[range]:
    for at in range(start, end, _PAGES_AT_ONCE * PAGE):
        count = min(_PAGES_AT_ONCE, (end - at) // PAGE)
        entries = np.frombuffer(os.pread(pagemap, 8 * count, at // PAGE * 8), "<u8")
        if len(entries) != count:
            raise ProcessLookupError(errno.ESRCH, os.strerror(errno.ESRCH))
        is_used = entries & np.uint64(PRESENT | SWAPPED) != 0
        for first, last in np.flatnonzero(np.diff(is_used, prepend=False, append=False)).reshape(-1, 2).tolist():
            yield range(at + first * PAGE, at + last * PAGE)


def _scanned_pages(pagemap: int, start: int, end: int) -> Iterator[range]:
    regions = np.zeros((_REGIONS_AT_ONCE, 3), "<u8")  # start, end, categories
    wanted = _IS_PRESENT | _IS_SWAPPED
    while start < end:
        fields = _SCAN_ARGUMENT.size, 0, start, end, 0, regions.ctypes.data, len(regions), 0, 0, 0, wanted, wanted
        argument = bytearray(_SCAN_ARGUMENT.pack(*fields))
        count = fcntl.ioctl(pagemap, _PAGEMAP_SCAN, argument)
        yield from (range(first, last) for first, last, _ in regions[:count].tolist())
        start = _SCAN_ARGUMENT.unpack(argument)[4]  # where the walk ended
