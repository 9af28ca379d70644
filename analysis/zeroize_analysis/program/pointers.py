"""Which functions a pointer in the image can lead to, and which addresses get out.

A stripped file has no object boundaries. So an address that gets out exposes everything after it, up to the end of
its symbol or section, or to the start of a table that is only ever reached through followed pointers.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable

from zeroize_analysis.elf.image import DT, OBJECT, Image, R
from zeroize_analysis.x86_64.summary import AddressUses
from zeroize_analysis.x86_64.values import Address, Pointer

Pointee = int | str | None  # an address in the image, an import, or anything


class Pointers:
    def __init__(self, image: Image, uses: AddressUses, called: Iterable[Pointer]) -> None:
        self._image, self._uses = image, uses
        self._stored: defaultdict[int, set[Pointee]] = defaultdict(set)
        self._sized = {s.value: s.value + s.size for s in image.symbols if s.defined and s.type == OBJECT and s.size}
        self._ends = [s.address + s.size for s in image.sections if s.address] + [image.end]
        # The C run time's handle for this file is one word that points at itself.
        handles = [cell for cell in image.relocations if image.pointer_at(cell) == cell != image.pointer_at(cell + 8)]
        self._ends += [cell + 8 for cell in handles]
        self._followed: set[int] = set()
        self._edges: list[int] = []
        self.leaked: set[Pointee] = set(self._sized)
        called = list(called)
        size = -1
        while size != (size := self._size()):
            self._apply_stores()
            for value in called:
                self.resolve(value, follow=True)
        size = -1
        while size != (size := self._size()):
            self._spread_leaks()
            self._apply_stores()

    def resolve(self, value: Pointer, follow: bool = False) -> set[Pointee]:
        if isinstance(value, Address):
            return set(value.choices)
        found: set[Pointee] = set()
        for base in self.resolve(value.pointer, follow):
            if not isinstance(base, int):
                found.add(None)
                continue
            cell = base + value.offset
            if follow:
                self._followed.add(cell)
            found |= self._content(cell)
            if self._is_exposed(cell) and not self._is_fixed(cell):
                found.add(None)
        return found

    def _size(self) -> int:
        return len(self.leaked) + len(self._followed) + sum(map(len, self._stored.values()))

    def _is_fixed(self, cell: int) -> bool:
        relocation = self._image.relocations.get(cell)
        return self._image.is_constant(cell) or (relocation is not None and relocation.type == R.GLOB_DAT)

    def _content(self, cell: int) -> set[Pointee]:
        found = set(self._stored.get(cell, ()))
        if relocation := self._image.relocations.get(cell):
            symbol, target = self._image.symbols[relocation.symbol], self._image.pointer_at(cell)
            imported = relocation.symbol and not symbol.defined and relocation.type != R.TLSDESC
            found.add(target if target is not None else symbol.name if imported else None)
        return found

    def _apply_stores(self) -> None:
        for store in self._uses.stores:
            content = self.resolve(store.value) if store.value else {None}
            for base in self.resolve(store.base):
                if isinstance(base, int):
                    start = base + store.offset
                    for cell in range(start & -8, start + store.size, 8):
                        self._stored[cell] |= content
                else:
                    self.leaked |= content

    def _spread_leaks(self) -> None:
        cells = self._image.relocations.keys() | self._stored.keys()
        tables = {target for cell in self._followed for target in self._content(cell) if isinstance(target, int)}
        addresses = {pointee for pointee in self.leaked if isinstance(pointee, int)}
        self._edges = sorted({*addresses, *tables, *self._sized.values(), *self._ends})
        for cell in cells:
            if not self._is_loaders(cell) and (cell not in self._followed or self._is_exposed(cell)):
                self.leaked |= self._content(cell)
        for value in self._uses.leaked:
            self.leaked |= self.resolve(value)

    def _is_exposed(self, cell: int) -> bool:
        index = bisect_right(self._edges, cell)
        return index > 0 and self._edges[index - 1] in self.leaked

    def _is_loaders(self, cell: int) -> bool:
        """Constructors and GOT slots get out only if the code loads them."""
        tags, relocation = self._image.tags, self._image.relocations.get(cell)
        arrays = ((DT.INIT_ARRAY, DT.INIT_ARRAYSZ), (DT.FINI_ARRAY, DT.FINI_ARRAYSZ))
        in_array = any(0 <= cell - tags.get(start, 0) < tags.get(size, 0) for start, size in arrays)
        return in_array or (relocation is not None and relocation.type in (R.JUMP_SLOT, R.GLOB_DAT))
