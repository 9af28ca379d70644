"""Which functions a pointer in the image can lead to, and which addresses get out.

A stripped file has no object boundaries. So an address that gets out exposes everything after it, up to the end of
its exported object or its section.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Mapping

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import DT, TLS, R
from zeroize_analysis.x86_64.summary import AddressUses
from zeroize_analysis.x86_64.values import Address, Pointer

Pointee = int | str | None  # an address in the image, an import, or anything
_WORD = 8


class Pointers:
    def __init__(
        self,
        image: Image,
        uses: AddressUses,
        called: Collection[Pointer],
        choices: Mapping[int, Collection[Pointer | None]],
    ) -> None:
        """`called` are the pointers that calls go through, and `choices` what each IFUNC resolver returns."""
        self._image, self._uses, self._choices = image, uses, choices
        self._stored: defaultdict[int, set[Pointee]] = defaultdict(set)
        data = [s for s in image.symbols if s.defined and s.is_global and s.type != TLS and not image.is_code(s.value)]
        ends = {s.address + s.size for s in image.sections if s.address} | {s.value + s.size for s in data if s.size}
        # The C run time's handle for this file is one word that points at itself.
        ends |= {cell + _WORD for cell in image.relocations if self._is_handle(cell)}
        self._ends = sorted({image.start, *ends, image.end})
        self._followed: set[int] = set()  # cells on the way to a call
        self._edges: list[int] = []
        self.leaked: set[Pointee] = {symbol.value for symbol in data}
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

    def _is_handle(self, cell: int) -> bool:
        return self._image.pointer_at(cell) == cell != self._image.pointer_at(cell + _WORD)

    def _is_fixed(self, cell: int) -> bool:
        return self._image.is_constant(cell) or self._image.is_slot(cell)

    def _content(self, cell: int) -> set[Pointee]:
        found = set(self._stored.get(cell, ()))
        relocation = self._image.relocations.get(cell)
        if relocation is None:
            return found
        symbol = self._image.symbols[relocation.symbol]
        if (resolver := self._image.resolver_at(cell)) is not None:
            found |= self._chosen(resolver)
        elif relocation.symbol and not symbol.defined and relocation.type != R.TLSDESC:
            found.add(symbol.name)
        else:
            found.add(self._image.pointer_at(cell))
        return found

    def _chosen(self, resolver: int) -> set[Pointee]:
        found: set[Pointee] = set()
        for choice in self._choices.get(resolver) or [None]:
            found |= choice.choices if isinstance(choice, Address) else {None}
        return found

    def _apply_stores(self) -> None:
        for store in self._uses.stores:
            content = self.resolve(store.value) if store.value else {None}
            for base in self.resolve(store.base):
                if isinstance(base, int):
                    start = base + store.offset
                    for cell in (start, *range(start & -_WORD, start + store.size, _WORD)):
                        self._stored[cell] |= content
                else:
                    self.leaked |= content

    def _spread_leaks(self) -> None:
        self._edges = sorted({*self._ends, *(pointee for pointee in self.leaked if isinstance(pointee, int))})
        for cell in self._image.relocations.keys() | self._stored.keys():
            if not self._is_loaders(cell) and (cell not in self._followed or self._is_exposed(cell)):
                self.leaked |= self._content(cell)
        for value in self._uses.leaked:
            self.leaked |= self.resolve(value)
        for value in self._uses.stepped_back:
            for place in self.resolve(value):
                if isinstance(place, int) and not self._image.is_code(place):
                    self.leaked.add(self._ends[max(bisect_left(self._ends, place) - 1, 0)])

    def _is_exposed(self, cell: int) -> bool:
        index = bisect_right(self._edges, cell)
        return index > 0 and self._edges[index - 1] in self.leaked

    def _is_loaders(self, cell: int) -> bool:
        """Constructors, GOT slots and a tracer's lists get out only if the code loads them."""
        tags = self._image.tags
        arrays = ((DT.INIT_ARRAY, DT.INIT_ARRAYSZ), (DT.FINI_ARRAY, DT.FINI_ARRAYSZ))
        in_array = any(0 <= cell - tags.get(start, 0) < tags.get(size, 0) for start, size in arrays)
        return in_array or self._image.is_listing(cell) or self._image.is_slot(cell)
