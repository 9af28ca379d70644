"""Finding a library's DWARF where gdb would look for it on disk."""

import os
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from elftools.dwarf.dwarfinfo import DWARFInfo
from elftools.elf.elffile import ELFFile

from zeroize_rewrite._errors import InputError

DEBUG_ROOT = Path("/usr/lib/debug")
MAX_SECTION_BYTES = 1 << 30  # sections are held in memory, and a compressed one can claim any size
_NOTE_HEADER = 16  # three words and "GNU\0"


def find_debug_file(library: Path, files: ExitStack) -> ELFFile | None:
    """Finds the DWARF in the library itself, or in a separate file that is proven to belong to it."""
    elf = _open(library, files)
    if _has_dwarf(elf):
        return elf
    if build_id := _build_id(elf):
        path = _path_by_build_id(build_id)
        if os.path.isfile(path) and _build_id(found := _open(path, files)) == build_id and _has_dwarf(found):
            return found
    if link := section_bytes(elf, ".gnu_debuglink"):
        for path in _linked_paths(library, Path(os.fsdecode(link.partition(b"\0")[0])).name):
            if os.path.isfile(path) and _crc(path) == int.from_bytes(link[-4:], "little"):
                found = _open(path, files)
                return found if _has_dwarf(found) else None
    return None


def load_dwarf(elf: ELFFile, files: ExitStack) -> DWARFInfo:
    dwarf = _dwarf(elf)
    if link := section_bytes(elf, ".gnu_debugaltlink"):  # dwz moves what several files share into one more
        name, _, build_id = link.partition(b"\0")
        beside = Path(elf.stream.name).resolve().parent / os.fsdecode(name)
        for path in (beside, _path_by_build_id(build_id)):
            if os.path.isfile(path) and _build_id(shared := _open(path, files)) == build_id:
                dwarf.supplementary_dwarfinfo = _dwarf(shared)
                return dwarf
        raise InputError(f"the DWARF in {elf.stream.name!r} needs {os.fsdecode(name)!r}, which was not found")
    return dwarf


def section_bytes(elf: ELFFile, name: str) -> bytes:
    section = elf.get_section_by_name(name)
    if section is None or section["sh_type"] == "SHT_NOBITS":
        return b""
    if section.data_size > MAX_SECTION_BYTES:
        raise ValueError(f"{name} is larger than the limit of {MAX_SECTION_BYTES >> 30} GiB")
    return bytes(section.data())


def _dwarf(elf: ELFFile) -> DWARFInfo:
    if sum(section.data_size for section in elf.iter_sections() if section.name != ".bss") > MAX_SECTION_BYTES:
        raise ValueError(f"its sections are larger than the limit of {MAX_SECTION_BYTES >> 30} GiB")
    return elf.get_dwarf_info(relocate_dwarf_sections=False, follow_links=False)


def _open(path: Path, files: ExitStack) -> ELFFile:
    return ELFFile(files.enter_context(path.open("rb")))


def _has_dwarf(elf: ELFFile) -> bool:
    return elf.has_section(".debug_info") or elf.has_section(".zdebug_info")


def _build_id(elf: ELFFile) -> bytes:
    return section_bytes(elf, ".note.gnu.build-id")[_NOTE_HEADER:]


def _path_by_build_id(build_id: bytes) -> Path:
    return DEBUG_ROOT / ".build-id" / build_id[:1].hex() / f"{build_id[1:].hex()}.debug"


def _linked_paths(library: Path, name: str) -> Iterator[Path]:
    for directory in dict.fromkeys((library.absolute().parent, library.resolve().parent)):
        yield directory / name
        yield directory / ".debug" / name
        yield DEBUG_ROOT / directory.relative_to("/") / name


def _crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc
