"""A core file, as the kernel or gdb's gcore writes it."""

import os
import struct
from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from zeroize_analysis.elf.file import ElfFile, FileBytes
from zeroize_analysis.elf.structures import EXECUTE, READ, WRITE
from zeroize_analysis.errors import CorruptError
from zeroize_patches.x86_64.abi import PAGE

from zeroize_rewrite._errors import InputError
from zeroize_rewrite._reports.search import Unsearched
from zeroize_rewrite._system.process import AT_BASE, AT_ENTRY, AT_EXECFN, AT_SYSINFO_EHDR, MappedRange
from zeroize_rewrite._system.registers import GENERAL_SET, NT_FPREGSET, NT_PRSTATUS, NT_X86_XSTATE, ThreadState
from zeroize_rewrite._system.sparse import written_parts

from .glibc_heap import ARENA_HEAP, GlibcHeaps
from .snapshot import Snapshot
from .stacks import control_block

_NT_PRPSINFO, _NT_AUXV, _NT_FILE = 3, 6, 0x46494C45
_STATUS_TID, _STATUS_REGISTERS, _INFO_PID = 32, 112, 24  # in struct elf_prstatus and struct elf_prpsinfo
_USER_SPACE_END, _LARGEST_VVAR = 1 << 63, 64 << 10
_LARGEST_GUARDED = 1 << 30
_STACK_GAP = 1 << 20  # the kernel maps nothing this close below the first stack
_LEFT_OUT = "the core leaves this out: it was marked MADV_DONTDUMP or never written, and a core does not say which"
_NOT_DUMPED = "the core leaves this out, as it does memory marked MADV_DONTDUMP"
_BLANKED = "the core has only zeros for a stack, as gdb before 18 writes one with a guard region; use --pid"
_SMALLEST_STACK = 12 << 10  # below its descriptor, with PTHREAD_STACK_MIN
_DESCRIPTOR_ALIGNMENT = 64  # of glibc's struct pthread, and of the list entry in it
_CORE_NOTE = "a core holds no memory marked MADV_DONTDUMP, where keys are often kept; --pid searches that too"


class CoreSnapshot(Snapshot):
    def __init__(self, path: Path, descriptor: int) -> None:
        self._descriptor, self._size = descriptor, os.fstat(descriptor).st_size
        try:
            elf = ElfFile(FileBytes(descriptor))
            notes = [(note.type, note.content) for note in elf.notes if note.owner in (b"CORE", b"LINUX")]
            single, threads = dict(notes), _threads(notes)
            files = _mapped_files(single[_NT_FILE]) if _NT_FILE in single else {}
            (pid,) = struct.unpack_from("<i", single[_NT_PRPSINFO], _INFO_PID) if _NT_PRPSINFO in single else (0,)
        except (CorruptError, struct.error, ValueError, OverflowError):
            raise InputError(f"{path}: the core's headers are damaged or cut short") from None
        self._loads = sorted((load for load in elf.loads if load.size), key=lambda load: load.address)
        if not self._loads or not threads:
            raise InputError(f"{path}: the core holds no memory or no thread")
        if any(one.address + one.size > other.address for one, other in pairwise(self._loads)):
            raise InputError(f"{path}: the core's segments overlap, so it is damaged")
        mappings = dict(files)  # gdb writes no segment for a file that the process has not changed
        for load in self._loads:
            access = "".join(
                c if load.flags & bit else "-" for c, bit in zip("rwx", (READ, WRITE, EXECUTE), strict=True)
            )
            file = files.get(load.address, MappedRange(0, 0, ""))
            mappings[load.address] = MappedRange(load.address, load.address + load.size, access, file.name, file.offset)
        super().__init__(pid, "", [mappings[start] for start in sorted(mappings)], threads, single.get(_NT_AUXV, b""))
        program = self.mapping_at(self.auxiliary.get(AT_ENTRY, 0))
        self.program = program.name if program else "an unknown program"
        self.notes.append(_CORE_NOTE)

    def check_heap(self) -> None:
        if self.contents and not self.unsearched and (end := GlibcHeaps(self).end_of_cut_heap()):
            self.unsearched.append(Unsearched(self.pid, "the core lacks part of the heap, as after MADV_DONTDUMP", end))

    def check_stacks(self) -> None:
        """No stack is all zeros above its stack pointer, nor at its thread's descriptor."""
        pointers = [thread.value("rsp") for thread in self.threads]
        for address in (*pointers, *self._listed_descriptors()):
            mapping = self.mapping_at(address)
            is_named = any(gap.address and 0 <= address - gap.address < (gap.size or 0) for gap in self.unsearched)
            if mapping and mapping.is_anonymous and not is_named and not any(self.read(address & -PAGE, PAGE)):
                self.mark_unsearched(mapping.start, mapping.end, _BLANKED)

    def _listed_descriptors(self) -> Iterator[int]:
        """The loader's variables lead to the stacks of ended threads, which glibc keeps for reuse.

        They also lead to the unused end of its own heap, but that has something just below it.
        """
        loader = self.mapping_at(self.auxiliary.get(AT_BASE, 0))
        for mapping in self.mappings:
            if loader and loader.is_file and mapping.name == loader.name and "w" in mapping.access:
                for (word,) in struct.iter_unpack(
                    "<Q", self.read(mapping.start, min(mapping.end - mapping.start, 4 * PAGE) & -8)
                ):
                    is_aligned = word > _SMALLEST_STACK and word % PAGE and not word % _DESCRIPTOR_ALIGNMENT
                    if is_aligned and not any(self.read(word - _SMALLEST_STACK, _SMALLEST_STACK)):
                        yield word

    def code_file_of(self, mapping: MappedRange) -> Path | None:
        """A core has the first page of each program and library, with its headers and its build ID."""
        path = Path(mapping.name)
        try:
            if not path.is_file():
                return None
            with path.open("rb") as file:
                return path if file.read(PAGE) == self.read(mapping.start, PAGE) else None
        except OSError:
            return None

    def _parts(self) -> list[range]:
        parts: list[range] = []
        for load in self._loads:
            promised = min(load.file_size, load.size)
            present = max(0, min(promised, self._size - load.offset))
            parts += written_parts(self._descriptor, load.offset, present, load.address)
            if present < promised:
                self.mark_unsearched(load.address + present, load.address + promised, "the core file is cut short")
        dumped = {load.address: load.file_size for load in self._loads}
        for mapping in self.mappings:
            start = mapping.start + dumped.get(mapping.start, 0)
            if start < mapping.end and not self._holds_nothing(mapping):
                self.mark_unsearched(start, mapping.end, _LEFT_OUT)
        for below, above in pairwise(self.mappings):
            if below.end < above.start and self._was_mapped_between(below, above):
                self.mark_unsearched(below.end, above.start, _NOT_DUMPED)
        self._note_mapped_files(dumped)
        return parts

    def read(self, address: int, size: int) -> bytes:
        parts, end = [], address + size
        index = max(0, bisect_right(self._loads, address, key=lambda load: load.address) - 1)
        while index < len(self._loads) and (load := self._loads[index]).address < end:
            start, stop = max(address, load.address), min(end, load.address + min(load.file_size, load.size))
            if start < stop and (offset := load.offset + start - load.address) < self._size:
                content = os.pread(self._descriptor, stop - start, offset)
                parts.append(bytes(start - address) + content)
                address = start + len(content)
            index += 1
        return b"".join(parts).ljust(size, b"\0")

    def _was_mapped_between(self, below: MappedRange, above: MappedRange) -> bool:
        """gdb leaves no trace of a mapping that it leaves out. In two places a hole gives one away."""
        if not below.is_anonymous or not above.is_anonymous:
            return False
        hole = above.start - below.end
        if below.may_be_guard and above.may_be_guard:  # allocators for keys put a guard on each side
            return below.end % ARENA_HEAP != 0 and hole <= _LARGEST_GUARDED
        return hole < _STACK_GAP and above.start <= self.auxiliary.get(AT_EXECFN, 0) < above.end

    def _note_mapped_files(self, dumped: dict[int, int]) -> None:
        """A core has the first page of each program and library; any other file is data."""
        seen = {mapping.name for mapping in self.mappings if dumped.get(mapping.start)}
        for name in sorted({mapping.name for mapping in self.mappings if mapping.is_file} - seen):
            self.notes.append(f"the core leaves out the mapped file {name}")

    def _holds_nothing(self, mapping: MappedRange) -> bool:
        """Whether a mapping that the core leaves out is of a kind that a process does not write to."""
        if not mapping.is_anonymous:
            return mapping.is_file and "w" not in mapping.access
        vdso = self.auxiliary.get(AT_SYSINFO_EHDR, 0)
        if mapping.start >= _USER_SPACE_END or (mapping.access == "r--" and 0 < vdso - mapping.start <= _LARGEST_VVAR):
            return True
        if mapping.access != "---":
            return False
        below, above = self.mapping_at(mapping.start - 1), self.mapping_at(mapping.end)
        is_arena_reserve = below is not None and below.start % ARENA_HEAP == 0 == mapping.end % ARENA_HEAP
        return is_arena_reserve or (above is not None and control_block(self, above) is not None)


def _threads(notes: list[tuple[int, bytes]]) -> list[ThreadState]:
    """A thread's status comes first, and its other registers follow it."""
    threads = []
    for kind, content in notes:
        if kind == NT_PRSTATUS:
            (tid,) = struct.unpack_from("<i", content, _STATUS_TID)
            threads.append(ThreadState(tid, content[_STATUS_REGISTERS:][: GENERAL_SET.size], b""))
        elif kind in (NT_FPREGSET, NT_X86_XSTATE) and threads and len(content) > len(threads[-1].vector):
            threads[-1] = ThreadState(threads[-1].tid, threads[-1].general, content)
    return threads


def _mapped_files(note: bytes) -> dict[int, MappedRange]:
    count, unit = struct.unpack_from("<QQ", note)
    names_at = 16 + 24 * count
    rows, names = struct.iter_unpack("<QQQ", note[16:names_at]), note[names_at:].split(b"\0")[:count]
    return {
        start: MappedRange(start, end, "r--", os.fsdecode(name), offset * unit)
        for (start, end, offset), name in zip(rows, names, strict=True)
    }
