"""Cuts object files into the pieces that the assembler links into a file; x86_64/embedded.py says how they are used.

build.py runs it as a file, in place of the linker: `pieces.py OUTPUT STACK SOURCE=OBJECT...`. Whatever could not be
linked later is refused here, so that it fails the build and never a user's rewrite.
"""

import io
import json
import sys
from dataclasses import asdict, dataclass, field
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from elftools.dwarf.callframe import FDE, CallFrameInfo
from elftools.dwarf.structs import DWARFStructs
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile
from elftools.elf.relocation import Relocation, RelocationSection
from elftools.elf.sections import Section, Symbol, SymbolTableSection

_RELATIVE, _THROUGH_GOT = (2, 4), (9, 41, 42)  # R_X86_64_PC32 and PLT32; GOTPCREL and its two relaxable forms
_RSP = 7  # in DWARF
_FDE_START_AT, _FDE_RULES_AT = 8, 17  # with the CIE "zR", which is the one that cfi.py writes too
# The psABI's relaxations: `call *` and `jmp *` through the GOT become direct, and a load of the address becomes `lea`.
_DIRECT_BRANCHES = {b"\xff\x15": b"\x67\xe8", b"\xff\x25": b"\x90\xe9"}
_MOV, _LEA = 0x8B, 0x8D


@dataclass
class _Piece:
    """One section. embedded.Piece is what reads it back."""

    source: str
    align: int
    size: int
    content: str | None  # in hex; None for variables
    labels: dict[str, int] = field(default_factory=dict)
    functions: list[tuple[str, int, str]] = field(default_factory=list)  # label, size, unwind rules in hex
    references: list[tuple[int, str, int]] = field(default_factory=list)  # field, label, addend
    stack: int = 0


class _Object:
    def __init__(self, source: str, path: Path) -> None:
        self._source, self._elf = source, ELFFile(io.BytesIO(path.read_bytes()))
        self._sections = list(self._elf.iter_sections())
        table = next(section for section in self._sections if isinstance(section, SymbolTableSection))
        self._symbols = list(table.iter_symbols())
        self._relocations = {
            each["sh_info"]: list(each.iter_relocations())
            for each in self._sections
            if isinstance(each, RelocationSection)
        }

    def pieces(self) -> list[_Piece]:
        pieces = {
            index: self._piece(index, section)
            for index, section in enumerate(self._sections)
            if section["sh_flags"] & SH_FLAGS.SHF_ALLOC and not section.name.startswith((".eh_frame", ".note"))
        }
        for symbol in self._symbols:
            if symbol["st_shndx"] in pieces:
                pieces[symbol["st_shndx"]].labels[self._label(symbol)] = symbol["st_value"]
        records = self._unwind_records()
        for symbol in sorted(self._symbols, key=lambda symbol: symbol["st_value"]):
            if symbol["st_info"]["type"] == "STT_FUNC" and symbol["st_shndx"] in pieces:
                piece, place = pieces[symbol["st_shndx"]], (symbol["st_shndx"], symbol["st_value"])
                if place not in records:
                    sys.exit(f"{self._source}: {symbol.name} has no unwind rules")
                record, rules = records[place]
                piece.functions.append((self._label(symbol), record["address_range"], rules.hex()))
                piece.stack = max(piece.stack, self._frame_size(symbol, record))
        return [piece for piece in pieces.values() if piece.size]

    def _label(self, symbol: Symbol) -> str:
        if symbol["st_info"]["bind"] != "STB_LOCAL":
            return str(symbol.name)
        name = symbol.name or f"section{symbol['st_shndx']}"
        return ".".join([*Path(self._source).with_suffix("").parts, name])

    def _piece(self, index: int, section: Section) -> _Piece:
        piece = _Piece(self._source, section["sh_addralign"], section["sh_size"], None)
        is_zeros = section["sh_type"] == "SHT_NOBITS"
        if section["sh_flags"] & SH_FLAGS.SHF_TLS or (section["sh_flags"] & SH_FLAGS.SHF_WRITE and not is_zeros):
            sys.exit(f"{self._source}: {section.name} is thread-local, holds a pointer or does not start as zero")
        if not is_zeros:
            content = bytearray(section.data())
            piece.references = [self._reference(each, content) for each in self._relocations.get(index, ())]
            piece.content = content.hex()
        return piece

    def _reference(self, relocation: Relocation, code: bytearray) -> tuple[int, str, int]:
        at, kind, symbol = relocation["r_offset"], relocation["r_info_type"], self._symbols[relocation["r_info_sym"]]
        label, opcode = self._label(symbol), bytes(code[at - 2 : at])
        is_import = (symbol["st_info"]["bind"], symbol["st_shndx"]) == ("STB_WEAK", "SHN_UNDEF")
        if kind in _THROUGH_GOT and is_import:
            label = f"slot.{label}"
        elif kind in _THROUGH_GOT and opcode in _DIRECT_BRANCHES:
            code[at - 2 : at] = _DIRECT_BRANCHES[opcode]
        elif kind in _THROUGH_GOT and opcode[0] == _MOV:
            code[at - 2] = _LEA
        elif kind not in _RELATIVE or is_import:
            sys.exit(f"{self._source}: cannot link a reference to {label}; declare it hidden, or weak for an import")
        return at, label, relocation["r_addend"]

    def _unwind_records(self) -> dict[tuple[int, int], tuple[FDE, bytes]]:
        """Each FDE and its rules, by the section and offset of its code."""
        index = next((n for n, section in enumerate(self._sections) if section.name == ".eh_frame"), None)
        if index is None:
            return {}
        data, starts = self._sections[index].data(), {}
        for relocation in self._relocations[index]:
            symbol = self._symbols[relocation["r_info_sym"]]
            starts[relocation["r_offset"]] = symbol["st_shndx"], symbol["st_value"] + relocation["r_addend"]
        structs = DWARFStructs(little_endian=True, dwarf_format=32, address_size=8)
        entries = CallFrameInfo(io.BytesIO(data), len(data), 0, structs, for_eh_frame=True).get_entries()
        records = [each for each in entries if isinstance(each, FDE)]
        if any(each.cie and each.cie["augmentation"] != b"zR" for each in records):
            sys.exit(f"{self._source}: it has a personality routine or a signal frame")
        return {
            starts[each.offset + _FDE_START_AT]: (each, data[each.offset :][_FDE_RULES_AT : 4 + each["length"]])
            for each in records
        }

    def _frame_size(self, symbol: Symbol, record: FDE) -> int:
        """With the return address. There is no red zone, so the unwind rules tell all of it."""
        rules = [row["cfa"] for row in record.get_decoded().table]
        if any(rule.reg != _RSP for rule in rules):
            sys.exit(f"{self._source}: the frame of {symbol.name} has no fixed size")
        return max(int(rule.offset) for rule in rules)


def _add_callees_stack(pieces: list[_Piece]) -> None:
    """A function whose address is taken counts as called."""
    owners = {label: index for index, piece in enumerate(pieces) if piece.functions for label in piece.labels}
    callees = {
        index: {owners[label] for _, label, _ in piece.references if label in owners}
        for index, piece in enumerate(pieces)
    }
    try:
        for index in TopologicalSorter(callees).static_order():
            pieces[index].stack += max((pieces[callee].stack for callee in callees[index]), default=0)
    except CycleError as cycle:
        sys.exit(f"{pieces[cycle.args[1][0]].functions[0][0]} is recursive, so its stack has no bound")


def main(output: str, most_stack: str, *objects: str) -> None:
    pairs = (each.partition("=") for each in objects)
    pieces = [piece for source, _, path in pairs for piece in _Object(source, Path(path)).pieces()]
    _add_callees_stack(pieces)
    sources: dict[str, str] = {}
    for piece in pieces:
        if piece.functions and piece.stack > int(most_stack):
            sys.exit(f"{piece.functions[0][0]} takes {piece.stack} bytes of stack, and may take {most_stack}")
        for label in piece.labels:
            if sources.setdefault(label, piece.source) != piece.source:
                sys.exit(f"{label} is defined in both {sources[label]} and {piece.source}")
    Path(output).write_text(json.dumps([asdict(piece) for piece in pieces]))


if __name__ == "__main__":
    main(*sys.argv[1:])
