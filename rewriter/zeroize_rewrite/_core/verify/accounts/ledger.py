"""Which loaded bytes differ from the stock file's, and which of those have been explained."""

import numpy as np
from zeroize_analysis.elf.image import Image

from zeroize_rewrite._core.verify.breach import BreachError


class Ledger:
    """By address. Where the stock file loads nothing, it counts as zero."""

    def __init__(self, stock: Image, hardened: Image) -> None:
        self._stock, self._loads = stock, [load for load in hardened.loads if load.file_size]
        self._content, self._differs, self._explained = [], [], []
        for load in self._loads:
            content = np.frombuffer(hardened.data, np.uint8, load.file_size, load.offset)
            before = np.zeros_like(content)
            for old in stock.loads:
                start = max(old.address, load.address)
                size = min(old.address + old.file_size, load.address + load.file_size) - start
                if size > 0:
                    before[start - load.address :][:size] = np.frombuffer(stock.read(start, size), np.uint8)
            self._content.append(content)
            self._differs.append(content != before)
            self._explained.append(np.zeros(load.file_size, bool))

    def explain(self, address: int, size: int) -> None:
        for index, part in self._parts(address, size):
            self._explained[index][part] = True

    def may_be_blank(self, address: int, size: int) -> None:
        """For bytes that nothing reads any more, which `strip` sets to zero."""
        for index, part in self._parts(address, size):
            if not self._content[index][part][~self._explained[index][part]].any():
                self._explained[index][part] = True

    def unexplained(self, address: int, size: int) -> list[int]:
        found = []
        for index, part in self._parts(address, size):
            offsets = np.flatnonzero(self._differs[index][part] & ~self._explained[index][part])
            found += (offsets + self._loads[index].address + part.start).tolist()
        return found

    def close(self) -> None:
        for load in self._loads:
            if left := self.unexplained(load.address, load.file_size):
                section = self._stock.section_name_at(left[0])
                where = f"{left[0]:#x}, in {section}," if section else f"{left[0]:#x}"
                raise BreachError(f"the byte at {where} is neither the stock file's nor part of a listed change")

    def _parts(self, address: int, size: int) -> list[tuple[int, slice]]:
        return [
            (index, slice(max(address - load.address, 0), address + size - load.address))
            for index, load in enumerate(self._loads)
            if address < load.address + load.file_size and load.address < address + size
        ]
