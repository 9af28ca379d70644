"""The loader's tables: where they are, and what they hold once imports are added."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import DT, PT, RELA, SYMBOL, R, encode_name
from zeroize_analysis.errors import CorruptError

_WEAK_NOTYPE = 0x20
_UNVERSIONED = 1


@dataclass
class Table:
    """Something that only the headers point to, so that it can move."""

    address: int
    size: int
    align: int
    content: bytes
    tag: int | None = None  # or else it is a segment: a note, or the interpreter's name
    size_tag: int | None = None
    new_address: int = 0


class Tables:
    def __init__(self, image: Image) -> None:
        self._image = image
        tags, count = image.tags, len(image.symbols)
        rela_size = tags.get(DT.RELASZ, 0)
        if 0 <= tags.get(DT.JMPREL, -1) - tags.get(DT.RELA, 0) < rela_size:  # some linkers count both in DT_RELASZ
            rela_size = tags[DT.JMPREL] - tags[DT.RELA]
        sizes = {
            DT.SYMTAB: (count * SYMBOL.size, 8, None),
            DT.STRTAB: (tags.get(DT.STRSZ, 0), 1, DT.STRSZ),
            DT.VERSYM: (2 * count, 2, None),
            DT.RELA: (rela_size, 8, DT.RELASZ),
            DT.JMPREL: (tags.get(DT.PLTRELSZ, 0), 8, DT.PLTRELSZ),
            DT.RELR: (tags.get(DT.RELRSZ, 0), 8, DT.RELRSZ),
            DT.HASH: (self._hash_size(), 8, None),
            DT.GNU_HASH: (self._gnu_hash_size(), 8, None),
            DT.VERDEF: (self._chain_size(DT.VERDEF, "<12xII", "<4xI"), 8, None),
            DT.VERNEED: (self._chain_size(DT.VERNEED, "<8xII", "<12xI"), 8, None),
        }
        self.by_tag = {
            tag: Table(tags[tag], size, align, image.read(tags[tag], size), tag, size_tag)
            for tag, (size, align, size_tag) in sizes.items()
            if tag in tags and size
        }
        segments = [s for s in image.segments if s.type in (PT.NOTE, PT.INTERP) and s.size and image.load_at(s.address)]
        pieces = [Table(s.address, s.size, max(s.align, 1), image.read(s.address, s.size)) for s in segments]
        self.all = sorted([*self.by_tag.values(), *pieces], key=lambda table: table.address)
        for before, after in zip(self.all, self.all[1:], strict=False):
            if before.address + before.size > after.address:
                raise CorruptError(f"the loader's tables overlap at {after.address:#x}")
        self._inserted_at, self._inserted = count, 0

    def symbol_address(self, index: int) -> int:
        return self.by_tag[DT.SYMTAB].new_address + self._renumbered(index) * SYMBOL.size

    def moved(self, address: int) -> int:
        """Where a byte of a table that did not gain rows before it is now."""
        table = next((table for table in self.all if 0 <= address - table.address < table.size), None)
        return address - table.address + table.new_address if table else address

    def add_imports(self, names: Sequence[str], first_slot: int) -> None:
        """Bind one slot to each name. A new import is weak, so the library needs nothing that it did not need."""
        image, tables = self._image, self.by_tag
        known = {symbol.name: index for index, symbol in enumerate(image.symbols) if not symbol.version}
        new = [name for name in names if name not in known]
        # The GNU hash table covers the last symbols, and these must not be among them.
        if DT.GNU_HASH in tables:
            self._inserted_at = min(self._inserted_at, struct.unpack_from("<I", tables[DT.GNU_HASH].content, 4)[0])
        self._inserted, at, rows = len(new), self._inserted_at, b""
        for name in new:
            rows += SYMBOL.pack(len(tables[DT.STRTAB].content), _WEAK_NOTYPE, 0, 0, 0, 0)
            tables[DT.STRTAB].content += encode_name(name) + b"\0"
        _insert(tables[DT.SYMTAB], at * SYMBOL.size, rows)
        if DT.VERSYM in tables:
            _insert(tables[DT.VERSYM], 2 * at, struct.pack("<H", _UNVERSIONED) * len(new))
        for table in (tables[tag] for tag in (DT.RELA, DT.JMPREL) if tag in tables):
            records = RELA.iter_unpack(table.content[: table.size // RELA.size * RELA.size])
            table.content = b"".join(RELA.pack(a, kind, self._renumbered(symbol), b) for a, kind, symbol, b in records)
        # Not GLOB_DAT, which gives an executable's PLT stub where that has taken the function's address.
        for slot, name in enumerate(names):
            index = at + new.index(name) if name in new else self._renumbered(known[name])
            tables[DT.RELA].content += RELA.pack(first_slot + 8 * slot, R.JUMP_SLOT, index, 0)
        self._renumber_hashes()

    def _renumbered(self, index: int) -> int:
        return index + self._inserted if index >= self._inserted_at else index

    def _renumber_hashes(self) -> None:
        if table := self.by_tag.get(DT.GNU_HASH):
            words = list(struct.unpack(f"<{table.size // 4}I", table.content))
            for at in (1, *range(4 + 2 * words[2], 4 + 2 * words[2] + words[0])):
                words[at] = self._renumbered(words[at])
            table.content = struct.pack(f"<{len(words)}I", *words)
        if table := self.by_tag.get(DT.HASH):
            bucket_count, count, *words = struct.unpack(f"<{table.size // 4}I", table.content)
            words, at = [self._renumbered(min(word, count - 1)) for word in words], bucket_count + self._inserted_at
            words[at:at] = [0] * self._inserted
            table.content = struct.pack(f"<{len(words) + 2}I", bucket_count, count + self._inserted, *words)

    def _hash_size(self) -> int:
        return 8 + 4 * sum(self._image.unpack("<II", self._image.tags[DT.HASH])) if DT.HASH in self._image.tags else 0

    def _gnu_hash_size(self) -> int:
        if DT.GNU_HASH not in self._image.tags:
            return 0
        start = self._image.tags[DT.GNU_HASH]
        bucket_count, first, bloom_words, _ = self._image.unpack("<IIII", start)
        buckets = self._image.unpack(f"<{bucket_count}I", start + 16 + 8 * bloom_words)
        if not first or max(buckets, default=0) >= len(self._image.symbols):
            raise CorruptError("the hash table does not fit the symbols")
        chained = len(self._image.symbols) - first if any(buckets) else 0
        return int(16 + 8 * bloom_words + 4 * bucket_count + 4 * chained)

    def _chain_size(self, tag: int, record: str, auxiliary: str) -> int:
        """Version tables are lists of lists, linked by offsets."""
        start = end = at = self._image.tags.get(tag, 0)
        while at:
            inner_step, step = self._image.unpack(record, at)
            inner, end = at, max(end, at + struct.calcsize(record))
            while inner_step:
                inner += inner_step
                end, (inner_step,) = max(end, inner + struct.calcsize(auxiliary)), self._image.unpack(auxiliary, inner)
            at = at + step if step else 0
        return end - start


def _insert(table: Table, offset: int, content: bytes) -> None:
    table.content = table.content[:offset] + content + table.content[offset:]
