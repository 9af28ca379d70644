"""The emulated address space. Its pages are Python's own, so that a snapshot is a copy."""

import ctypes
import mmap
import struct
from typing import Any

import unicorn
from zeroize_analysis.elf.structures import align_up
from zeroize_patches.x86_64.abi import PAGE

from .endings import FaultError

READ, WRITE, EXECUTE = unicorn.UC_PROT_READ, unicorn.UC_PROT_WRITE, unicorn.UC_PROT_EXEC
WORD_MASK = (1 << 64) - 1


class Region:
    def __init__(self, start: int, size: int, access: int) -> None:
        self.start, self.end, self.access = start, start + size, access
        self.pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)

    def __contains__(self, address: int) -> bool:
        return self.start <= address < self.end

    def reset(self, content: bytes) -> None:
        if len(content) < len(self.pages):
            self.pages.madvise(mmap.MADV_DONTNEED)  # zeroes without touching every page
        self.pages[: len(content)] = content


class Memory:
    def __init__(self, cpu: Any) -> None:
        self._cpu = cpu
        self.regions: list[Region] = []

    def map(self, start: int, size: int, access: int = READ | WRITE) -> Region:
        region = Region(start, align_up(size, PAGE), access)
        host = ctypes.addressof(ctypes.c_char.from_buffer(region.pages))
        self._cpu.mem_map_ptr(start, len(region.pages), access, host)
        self.regions.append(region)
        return region

    def protect(self, start: int, size: int, access: int) -> None:
        """For the processor only, and only within memory that was mapped read-only."""
        if any(start in region and start + size <= region.end and region.access == READ for region in self.regions):
            self._cpu.mem_protect(start, align_up(size, PAGE), access & (READ | WRITE))

    def unmap(self, region: Region) -> None:
        self._cpu.mem_unmap(region.start, len(region.pages))
        self.regions.remove(region)

    def find(self, address: int, size: int = 1, access: int = READ) -> Region:
        for region in self.regions:
            if region.start <= address < region.end and region.access & access:
                if address + size > region.end:
                    raise FaultError(region.end)
                return region
        raise FaultError(address)

    def rest(self, address: int, limit: int) -> bytes:
        """Up to `limit` bytes, stopping where the region does."""
        region = self.find(address)
        return region.pages[address - region.start : min(address + limit, region.end) - region.start]

    def read(self, address: int, size: int) -> bytes:
        if not size:
            return b""
        region = self.find(address, size)
        return region.pages[address - region.start : address - region.start + size]

    def write(self, address: int, content: bytes, access: int = WRITE) -> None:
        """The loader writes with `READ`, to pages that the library itself cannot write."""
        if content:
            region = self.find(address, len(content), access)
            region.pages[address - region.start : address - region.start + len(content)] = content

    def fill(self, address: int, byte: int, size: int) -> None:
        if size:
            self.find(address, size, WRITE)  # before a wild size is allocated
            self.write(address, bytes([byte & 0xFF]) * size)

    def word(self, address: int) -> int:
        return int.from_bytes(self.read(address, 8), "little")

    def set_word(self, address: int, value: int, access: int = WRITE) -> None:
        self.write(address, struct.pack("<Q", value & WORD_MASK), access)

    def string(self, address: int, limit: int = WORD_MASK) -> bytes:
        if not limit:
            return b""
        region = self.find(address)
        start = address - region.start
        end = region.pages.find(b"\0", start, min(start + limit, len(region.pages)))
        return region.pages[start:end] if end >= 0 else self.read(address, limit)
