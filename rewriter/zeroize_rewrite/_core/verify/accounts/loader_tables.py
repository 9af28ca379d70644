"""The loader's tables say what the stock file's say, but for the added imports and what now leads to added code."""

import struct

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import DT, DYNAMIC, PT, RELA, SYMBOL, R, encode_name

from zeroize_rewrite._core.manifest import Manifest
from zeroize_rewrite._core.manifest.model import Change
from zeroize_rewrite._core.patch.tables import Tables
from zeroize_rewrite._core.verify.breach import BreachError

from .ledger import Ledger

_WEAK_IMPORT = 0x20, 0, 0, 0, 0
_UNVERSIONED = struct.pack("<H", 1)
_HOOKS = (DT.INIT, DT.FINI)


class LoaderTables:
    def __init__(self, stock: Image, hardened: Image, manifest: Manifest) -> None:
        self._stock, self._hardened, self._manifest = stock, hardened, manifest
        self.old, self.new = Tables(stock), Tables(hardened)
        if self.old.by_tag.keys() != self.new.by_tag.keys():
            raise BreachError("it does not have the loader's tables that the stock file has")
        self._inserted = len(hardened.symbols) - len(stock.symbols)
        rows = enumerate(SYMBOL.iter_unpack(self.new.by_tag[DT.SYMTAB].content if stock.dynamic else b""))
        self._first_inserted = next((n for n, row in rows if row[0] >= len(stock.strings)), len(stock.symbols))

    def check(self, ledger: Ledger) -> list[Change]:
        """Gives the exports and the tags that lead somewhere new."""
        changes = [*self._exports(), *self._tags(ledger)] if self._stock.dynamic else []
        for tag, table in self.new.by_tag.items():
            if tag != DT.SYMTAB and table.content != self._expected(tag):
                raise BreachError(f"the loader's table DT_{tag.name} has changed")
        for table in self.new.all:
            ledger.explain(table.address, table.size)
        return changes

    def _renumbered(self, index: int) -> int:
        return index + self._inserted if index >= self._first_inserted else index

    def _new_names(self) -> list[str]:
        return [symbol.name for symbol in self._hardened.symbols[self._first_inserted :][: self._inserted]]

    def _exports(self) -> list[Change]:
        old, new = ([*SYMBOL.iter_unpack(tables.by_tag[DT.SYMTAB].content)] for tables in (self.old, self.new))
        name_at = len(self._stock.strings)
        for name, row in zip(self._new_names(), new[self._first_inserted :], strict=False):
            if row != (name_at, *_WEAK_IMPORT) or name not in self._manifest.added.imports:
                raise BreachError(f"the added symbol {name} is not a weak import that the manifest lists")
            name_at += len(encode_name(name)) + 1
        del new[self._first_inserted : self._first_inserted + self._inserted]
        changes, wrapped_functions = [], self._manifest.wrapped_functions
        for index, (before, after) in enumerate(zip(old, new, strict=False)):
            if before == after:
                continue
            *_, section, address, size = after
            if before[:3] != after[:3] or wrapped_functions.get(address) != before[4]:
                raise BreachError(f"the export {self._stock.symbols[index].full_name} does not lead where it should")
            changes.append(Change("export", index, (section, address, size)))
        if len(old) != len(new):
            raise BreachError("it has lost symbols")
        return changes

    def _tags(self, ledger: Ledger) -> list[Change]:
        """A table's address and size are right if the table that they describe is."""
        of_tables = {tag for table in self.old.all for tag in (table.tag, table.size_tag)}
        old, new = self._stock.dynamic, self._hardened.dynamic
        if [tag for tag, _ in old] != [tag for tag, _ in new]:
            raise BreachError("its dynamic section does not have the stock file's tags")
        dynamic, changes = self._stock.segment(PT.DYNAMIC), []
        assert dynamic is not None
        for row, ((tag, before), (_, after)) in enumerate(zip(old, new, strict=True)):
            is_hook = tag in _HOOKS and before != after and after >= self._manifest.code
            if is_hook:
                changes.append(Change("tag", tag, (after,)))
            if is_hook or tag in of_tables:
                ledger.explain(dynamic.address + row * DYNAMIC.size + 8, 8)
        return changes

    def _expected(self, tag: DT) -> bytes:
        content, at, count = self.old.by_tag[tag].content, self._first_inserted, self._inserted
        match tag:
            case DT.STRTAB:
                return content + b"".join(encode_name(name) + b"\0" for name in self._new_names())
            case DT.VERSYM:
                return content[: 2 * at] + _UNVERSIONED * count + content[2 * at :]
            case DT.RELA:
                return self._relocations(content) + self._slots()
            case DT.JMPREL:
                return self._relocations(content)
            case DT.GNU_HASH:
                bucket_count, first, bloom_words, shift = struct.unpack_from("<4I", content)
                start, end = 16 + 8 * bloom_words, 16 + 8 * bloom_words + 4 * bucket_count
                header = struct.pack("<4I", bucket_count, first + count, bloom_words, shift)
                return header + content[16:start] + self._indexes(content[start:end]) + content[end:]
            case DT.HASH:
                bucket_count, symbol_count = struct.unpack_from("<II", content)
                cut = 8 + 4 * (bucket_count + at)
                header = struct.pack("<II", bucket_count, symbol_count + count)
                return header + self._indexes(content[8:cut]) + bytes(4 * count) + self._indexes(content[cut:])
        return content

    def _indexes(self, content: bytes) -> bytes:
        return b"".join(struct.pack("<I", self._renumbered(index)) for (index,) in struct.iter_unpack("<I", content))

    def _relocations(self, content: bytes) -> bytes:
        """Where each relative one leads is checked as a pointer, so that packed ones are too."""
        rows = []
        for cell, kind, symbol, addend in RELA.iter_unpack(content[: len(content) // RELA.size * RELA.size]):
            now = self._hardened.relocations.get(cell)
            if kind == R.RELATIVE and now and self._stock.relocations[cell].addend == addend:
                addend = now.addend
            rows.append(RELA.pack(cell, kind, self._renumbered(symbol), addend))
        return b"".join(rows) + content[len(rows) * RELA.size :]

    def _slots(self) -> bytes:
        added = self._manifest.added
        indexes = {symbol.name: n for n, symbol in enumerate(self._hardened.symbols) if not symbol.version}
        return b"".join(
            RELA.pack(added.first_slot + 8 * n, R.JUMP_SLOT, indexes.get(name, 0), 0)
            for n, name in enumerate(added.imports)
        )
