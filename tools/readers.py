"""`python -m tools.readers LIBRARY` times the analysis's own readers against pyelftools and LIEF, in CPU time."""

import argparse
import io
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import lief
from elftools.dwarf.callframe import FDE
from elftools.elf.elffile import ELFFile
from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.unwind import UnwindTables

_REPEATS = 3


def _seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(_REPEATS):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def _tables_by_pyelftools(data: bytes) -> object:
    dynamic = next(ELFFile(io.BytesIO(data)).iter_segments("PT_DYNAMIC"))
    tables = dynamic.get_relocation_tables().values()  # type: ignore[attr-defined]
    return list(dynamic.iter_symbols()), [list(table.iter_relocations()) for table in tables]  # type: ignore[attr-defined]


def _tables_by_lief(data: bytes) -> object:
    binary = lief.ELF.parse(data)
    assert binary is not None
    symbols = [(symbol.name, symbol.value, symbol.size) for symbol in binary.dynamic_symbols]
    return symbols, [(relocation.address, relocation.type, relocation.addend) for relocation in binary.relocations]


def _frames_by_pyelftools(data: bytes) -> object:
    entries = ELFFile(io.BytesIO(data)).get_dwarf_info(follow_links=False).EH_CFI_entries()
    return [entry.get_decoded() for entry in entries if isinstance(entry, FDE)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path)
    data = parser.parse_args().library.read_bytes()
    image = Image(data)
    tables, frames = _seconds(lambda: Image(data)), _seconds(lambda: UnwindTables(image))
    print(f"ours: symbols and relocations {tables:.3f} s, unwind tables {frames:.3f} s")
    for name, other, ours in (
        ("symbols and relocations, pyelftools", _tables_by_pyelftools, tables),
        ("symbols and relocations, LIEF", _tables_by_lief, tables),
        ("unwind tables, pyelftools", _frames_by_pyelftools, frames),
    ):
        print(f"{name}: {_seconds(partial(other, data)) / ours:.1f} times ours")


if __name__ == "__main__":
    main()
