"""Our readers of ELF and of unwind tables, against pyelftools."""

import pytest
from elftools.dwarf.callframe import FDE
from elftools.elf.elffile import ELFFile
from support.building import Toolchain
from support.installed import INSTALLED
from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.unwind import LazyUnwindTables, UnwindTables

RSP = 7


@pytest.fixture(params=["libsodium", "bfd", "lld"])
def both(request, workshop):
    if request.param in INSTALLED:
        path = INSTALLED[request.param].path
    else:
        packing = {"bfd": "-Wl,-z,pack-relative-relocs", "lld": "-Wl,--pack-dyn-relocs=relr"}[request.param]
        path = workshop.library("unwinding", Toolchain(linker=request.param), packing)
    with path.open("rb") as file:
        yield Image(path.read_bytes()), ELFFile(file)


def test_symbols_and_relocations(both):
    image, elf = both
    symbols = elf.get_section_by_name(".dynsym").iter_symbols()
    assert [(s.name, s.value, s.size) for s in image.symbols] == [
        (s.name, s["st_value"], s["st_size"]) for s in symbols
    ]
    plain, packed = (
        [relocation for section in elf.iter_sections(kind) for relocation in section.iter_relocations()]
        for kind in ("SHT_RELA", "SHT_RELR")
    )
    assert image.relocations.keys() == {relocation["r_offset"] for relocation in plain + packed}
    for expected in plain:
        found = image.relocations[expected["r_offset"]]
        assert found[:3] == (expected["r_info_type"], expected["r_info_sym"], expected["r_addend"])


def test_the_depth_in_each_row_of_the_unwind_tables(both):
    image, elf = both
    frames = UnwindTables(image)
    entries = [entry for entry in elf.get_dwarf_info(follow_links=False).EH_CFI_entries() if isinstance(entry, FDE)]
    assert len(frames.all) == len(entries) > 0
    for entry in entries:
        frame = frames.at(entry["initial_location"])
        assert frame.end - frame.start == entry["address_range"]
        for address, rule in {row["pc"]: row["cfa"] for row in entry.get_decoded().table}.items():
            assert frame.row(address).depth == (rule.offset if rule.reg == RSP else None)


def test_a_lazy_lookup_finds_the_same_frames(both):
    image, _ = both
    frames, lazy = UnwindTables(image), LazyUnwindTables(image)
    places = [0, *(address for frame in frames.all[::37] for address in (frame.start, frame.end - 1, frame.end))]
    assert [lazy.at(address) for address in places] == [frames.at(address) for address in places]
