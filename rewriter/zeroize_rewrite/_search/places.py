"""Says what kind of memory an address is in."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

from zeroize_rewrite._reports.search import BlockOrigin, Caller, PlaceKind
from zeroize_rewrite._system.process import MappedRange

from .dumps import RawDump
from .frames import StackFrames
from .glibc_heap import GlibcHeaps, HeapChunk
from .loaded import LoadedModule, loaded_modules
from .modules import ModuleCache
from .origins import Origins
from .snapshot import Snapshot
from .stacks import RecordedStacks, stack_place, whole_stack


@dataclass(frozen=True)
class Place:
    kind: PlaceKind
    description: str
    thread: int | None = None
    file: str | None = None
    origin: BlockOrigin | None = None
    register: str | None = None
    frames: tuple[Caller, ...] = ()
    is_constant: bool = False  # part of a program or library that the process cannot have written


class Places:
    def __init__(
        self, snapshot: Snapshot, extents: Iterable[range], origins: Origins | None, modules: ModuleCache
    ) -> None:
        self._snapshot, self._origins, self._modules = snapshot, origins, modules
        self._stack_around = cache(partial(whole_stack, snapshot))
        self._heaps = GlibcHeaps(snapshot)
        self._recorded_stacks = RecordedStacks(snapshot)
        self._chunks = {} if isinstance(snapshot, RawDump) else self._heaps.chunks_at(map(_middle, extents))

    def of(self, extent: range) -> Place:
        """`extent` is one of those given at the start."""
        address = _middle(extent)
        if isinstance(self._snapshot, RawDump):
            return Place("dump", "the dump")
        mapping = self._snapshot.mapping_at(address) or MappedRange(extent.start, extent.stop, "")
        if loaded := next((each for each in self._loaded if address in each.span), None):
            if loaded.has(address):
                return self._in_module(loaded, address)
            mapping = replace(mapping, name="")  # musl makes heap of what the segments leave of their pages
        if mapping.is_file:
            return Place("mapped file", f"the mapped file {os.path.basename(mapping.name)}", file=mapping.name)
        if mapping.is_shared_memory:
            name = mapping.name.removesuffix(" (deleted)")
            return Place("shared memory", "shared memory" if name == "/dev/zero" else f"shared memory {name}")
        chunk = self._chunks.get(address)
        if chunk is None and (on_stack := self._on_stack(mapping, address)):
            return on_stack
        place = _in_heap(chunk or self._heaps.mapped_chunk(mapping, address), mapping)
        return self._with_origin(place, extent) if self._origins else place

    def _on_stack(self, mapping: MappedRange, address: int) -> Place | None:
        around = self._stack_around(mapping)
        recorded = self._recorded_stacks.around(address, around)
        if (stack := stack_place(self._snapshot, recorded or around, address, bool(recorded))) is None:
            return None
        if stack.kind == "arguments":
            return Place("arguments", "the arguments or the environment")
        if stack.kind == "live stack":
            frames = self._frames.live(
                next(each for each in self._snapshot.threads if each.tid == stack.thread), address
            )
        else:
            frames = self._frames.dead(address, recorded or around)
        owner = "an ended thread" if stack.thread is None else f"thread {stack.thread}"
        return Place(stack.kind, f"{stack.kind} of {owner}", stack.thread, frames=tuple(frames))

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

    def _in_module(self, loaded: LoadedModule, address: int) -> Place:
        module = self._modules.symbols(self._snapshot.code_file_of(loaded.first))
        variable = module.name_at(address - loaded.bias) if module else None
        words = f"the data of {os.path.basename(loaded.first.name)}" + (f", in {variable}" if variable else "")
        return Place("file data", words, file=loaded.first.name, is_constant=loaded.is_constant(address))

    @cached_property
    def _loaded(self) -> list[LoadedModule]:
        return loaded_modules(self._snapshot)

    @cached_property
    def _frames(self) -> StackFrames:
        return StackFrames(self._snapshot, self._loaded, self._modules)


def _middle(extent: range) -> int:
    """A copy is placed by its middle, since a match may run on into its neighbour by chance."""
    return (extent.start + extent.stop) // 2


def _in_heap(chunk: HeapChunk | None, mapping: MappedRange) -> Place:
    kind: PlaceKind
    if chunk:
        kind = "freed heap" if chunk.is_free else "live heap"
    else:
        kind = "heap" if mapping.name == "[heap]" else "anonymous memory"
    return Place(kind, kind)
