"""Reads from the recorder's tables who allocated and who freed the block in which a secret lies."""

from collections import Counter
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from zeroize_patches.x86_64.search import layout

from zeroize_rewrite._reports.search import BlockOrigin, Caller
from zeroize_rewrite._system.sparse import used_pages

from .recording import Recording

_BLOCK = np.dtype([("start", "<u8"), ("size", "<u8"), ("allocated", "<u4"), ("freed", "<u4"), ("serial", "<u8")])
_ID_MASK = (1 << layout.ID_BITS) - 1


class BlockHistory(NamedTuple):
    last: BlockOrigin | None  # the latest block at the address
    first_freed: BlockOrigin | None  # the first block that was freed with these very bytes in it


class Origins:
    def __init__(self, recording: Recording) -> None:
        self._recording, self._files = recording, recording.files

    def history(self, start: int, end: int) -> BlockHistory:
        return BlockHistory(self._last_block(start, end), self._first_freed(start, end))

    def _last_block(self, start: int, end: int) -> BlockOrigin | None:
        starts, ends, rows = self._blocks
        middle = np.uint64((start + end) // 2)  # a match may run on past its block by chance
        # `ends` never falls, so no block before this one reaches the address.
        near = rows[np.searchsorted(ends, middle, "right") : np.searchsorted(starts, middle, "right")]
        covering = near[near["start"] + near["size"] > middle]
        if not len(covering):
            return None
        _, _, allocated, freed, _ = covering[covering["serial"].argmax()].tolist()
        return BlockOrigin(self._stack(allocated), self._stack(freed & _ID_MASK) if freed else None)

    def _first_freed(self, start: int, end: int) -> BlockOrigin | None:
        owners = Counter[int]()
        words = range(start + -start % layout.STAMP_SIZE, end - layout.STAMP_SIZE + 1, layout.STAMP_SIZE)
        for address in words:
            row = self._recording.area + layout.STAMPS_AT + layout.stamp_index(address) * layout.STAMP_SIZE
            content_hash, ids = divmod(self._files.word(row), 1 << layout.STAMP_HASH_SHIFT)
            if ids and content_hash == layout.stamp_hash(address, self._files.word(address)):
                owners[ids] += 1
        # A word of zeros in the secret may have been there long before it.
        if 2 * owners.total() <= len(words):
            return None
        ((ids, _),) = owners.most_common(1)
        return BlockOrigin(self._stack(ids >> layout.ID_BITS), self._stack(ids & _ID_MASK))

    def _stack(self, identity: int) -> list[Caller]:
        row = self._recording.area + layout.STACKS_AT + identity * layout.STACK.size
        _, *addresses = layout.STACK.unpack(self._files.read(row, layout.STACK.size))
        return [caller for caller in takewhile(bool, map(self._recording.callers.get, addresses)) if caller]

    @cached_property
    def _blocks(self) -> tuple[NDArray[np.uint64], NDArray[np.uint64], NDArray[Any]]:
        """By address: each start, the highest end so far, and the rows."""
        area, parts = self._recording.area, [np.zeros(0, _BLOCK)]
        for pages in used_pages(self._files.pagemap, area + layout.BLOCKS_AT, area + layout.STAMPS_AT):
            rows = np.frombuffer(self._files.read(pages.start, len(pages)), _BLOCK)
            parts.append(rows[rows["start"] != 0])
        rows = np.concatenate(parts)
        rows = rows[rows["start"].argsort()]
        return rows["start"].copy(), np.maximum.accumulate(rows["start"] + rows["size"]), rows
