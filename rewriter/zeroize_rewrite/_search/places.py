"""Says what kind of memory an address is in."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

from zeroize_analysis.elf.file import ElfFile
from zeroize_analysis.elf.structures import Segment
from zeroize_analysis.errors import CorruptError
from zeroize_patches.x86_64.abi import PAGE

from zeroize_rewrite._reports.search import BlockOrigin, PlaceKind
from zeroize_rewrite._system.process import MappedRange

from .glibc_heap import GlibcHeaps, HeapChunk
from .modules import ModuleCache
from .origins import Origins
from .snapshot import Snapshot
from .stacks import StackPlace, stack_place, whole_stack


@dataclass(frozen=True)
class Place:
    kind: PlaceKind
    description: str
    thread: int | None = None
    file: str | None = None
    origin: BlockOrigin | None = None


@dataclass(frozen=True)
class _Loaded:
    """A program or library in memory, with the zero-filled data after it."""

    first: MappedRange
    bias: int
    segments: list[range]

    @property
    def span(self) -> range:
        return range(self.first.start, (self.segments[-1].stop + PAGE - 1) & -PAGE)


class Places:
    def __init__(
        self, snapshot: Snapshot, addresses: Iterable[int], origins: Origins | None, modules: ModuleCache
    ) -> None:
        self._snapshot, self._origins, self._modules = snapshot, origins, modules
        self._stack_around = cache(partial(whole_stack, snapshot))
        self._heaps = GlibcHeaps(snapshot)
        self._chunks = self._heaps.chunks_at(addresses)

    def of(self, address: int, extent: range) -> Place:
        """`address` is one of those given at the start, and lies in the middle of `extent`."""
        mapping = self._snapshot.mapping_at(address) or MappedRange(extent.start, extent.stop, "")
        if loaded := next((each for each in self._loaded if address in each.span), None):
            if any(address in segment for segment in loaded.segments):
                return self._in_module(loaded, address)
            mapping = replace(mapping, name="")  # musl makes heap of what the segments leave of their pages
        if mapping.is_file:
            return Place("mapped file", f"the mapped file {os.path.basename(mapping.name)}", file=mapping.name)
        if mapping.is_shared_memory:
            name = mapping.name.removesuffix(" (deleted)")
            return Place("shared memory", "shared memory" if name == "/dev/zero" else f"shared memory {name}")
        chunk = self._chunks.get(address)
        if chunk is None and (stack := stack_place(self._snapshot, self._stack_around(mapping), address)):
            return _on_stack(stack)
        place = _in_heap(chunk or self._heaps.mapped_chunk(mapping, address), mapping)
        return self._with_origin(place, extent) if self._origins else place

    def _with_origin(self, place: Place, extent: range) -> Place:
        assert self._origins is not None
        last, first_freed = self._origins.history(extent.start, extent.stop)
        if last and place.kind in ("heap", "anonymous memory"):
            # The pages of a large block may have been unmapped, and be somebody else's by now.
            if last.freed_by is None:
                place = Place("live heap", "live heap")
            elif first_freed:
                place = Place("freed heap", "freed heap")
        if first_freed and place.kind == "live heap":
            return replace(place, description="live heap, in a block that reuses a freed one", origin=first_freed)
        if first_freed:
            return replace(place, origin=first_freed)
        # A block that was allocated or freed unseen has no row, or a stale one.
        if last and place.kind == ("live heap" if last.freed_by is None else "freed heap"):
            return replace(place, origin=last)
        return place

    def _in_module(self, loaded: _Loaded, address: int) -> Place:
        path = self._snapshot.file_of(loaded.first)
        module = self._modules.symbols(path)
        variable = module.name_at(address - loaded.bias) if module else None
        words = f"the data of {os.path.basename(loaded.first.name)}"
        return Place("file data", f"{words}, in {variable}" if variable else words, file=loaded.first.name)

    @cached_property
    def _loaded(self) -> list[_Loaded]:
        """Finds the programs and libraries by their headers in memory, which a core has too."""
        found: list[_Loaded] = []
        for mapping in self._snapshot.mappings:
            is_new = not found or mapping.start >= found[-1].span.stop
            if is_new and mapping.is_file and not mapping.offset and (loads := self._loads(mapping)):
                bias = mapping.start - (loads[0].address & -PAGE)
                last = self._snapshot.mapping_at(bias + loads[-1].address)
                if last and last.name == mapping.name:  # or it is only mapped to be read
                    segments = [range(bias + load.address, bias + load.address + load.size) for load in loads]
                    found.append(_Loaded(mapping, bias, segments))
        return found

    def _loads(self, mapping: MappedRange) -> list[Segment]:
        try:
            return ElfFile(self._snapshot.read(mapping.start, PAGE)).loads
        except CorruptError:
            return []


def _on_stack(stack: StackPlace) -> Place:
    if stack.kind == "arguments":
        return Place("arguments", "the arguments or the environment")
    owner = "an ended thread" if stack.thread is None else f"thread {stack.thread}"
    return Place(stack.kind, f"{stack.kind} of {owner}", stack.thread)


def _in_heap(chunk: HeapChunk | None, mapping: MappedRange) -> Place:
    kind: PlaceKind
    if chunk:
        kind = "freed heap" if chunk.is_free else "live heap"
    else:
        kind = "heap" if mapping.name == "[heap]" else "anonymous memory"
    return Place(kind, kind)
