"""The programs and libraries in a snapshot, found by their headers in memory, which a core has too."""

from dataclasses import dataclass

from zeroize_analysis.elf.file import ElfFile
from zeroize_analysis.elf.structures import EXECUTE, WRITE, Segment
from zeroize_analysis.errors import CorruptError
from zeroize_patches.x86_64.abi import PAGE

from zeroize_rewrite._system.process import MappedRange

from .snapshot import Snapshot


@dataclass(frozen=True)
class LoadedModule:
    """A program or library in memory, with the zero-filled data after it."""

    first: MappedRange
    bias: int
    loads: tuple[Segment, ...]

    @property
    def span(self) -> range:
        last = self.loads[-1]
        return range(self.first.start, (self.bias + last.address + last.size + PAGE - 1) & -PAGE)

    @property
    def code(self) -> list[range]:
        return [self._extent(load) for load in self.loads if load.flags & EXECUTE]

    def has(self, address: int) -> bool:
        return any(address in self._extent(load) for load in self.loads)

    def is_constant(self, address: int) -> bool:
        return any(address in self._extent(load) for load in self.loads if not load.flags & WRITE)

    def _extent(self, load: Segment) -> range:
        return range(self.bias + load.address, self.bias + load.address + load.size)


def loaded_modules(snapshot: Snapshot) -> list[LoadedModule]:
    found: list[LoadedModule] = []
    for mapping in snapshot.mappings:
        is_new = not found or mapping.start >= found[-1].span.stop
        if is_new and mapping.is_file and not mapping.offset and (loads := _loads(snapshot, mapping)):
            bias = mapping.start - (loads[0].address & -PAGE)
            last = snapshot.mapping_at(bias + loads[-1].address)
            if last and last.name == mapping.name:  # or it is only mapped to be read
                found.append(LoadedModule(mapping, bias, tuple(loads)))
    return found


def _loads(snapshot: Snapshot, mapping: MappedRange) -> list[Segment]:
    try:
        return ElfFile(snapshot.read(mapping.start, PAGE)).loads
    except CorruptError:
        return []
