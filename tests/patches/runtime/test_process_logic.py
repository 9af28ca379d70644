"""The parts of the preloaded library that stand alone, each against a model or another reader."""

import ctypes
import mmap
import random
import re
from ctypes import c_bool, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path

import pytest
from elftools.dwarf.callframe import FDE
from elftools.elf.elffile import ELFFile
from support.building import GCC, Toolchain, compile_library, sample_file, tool
from zeroize_patches.runtime.build import SOURCES, binary_path
from zeroize_patches.specs import RUN_DESCRIPTORS, RUN_WIPES
from zeroize_patches.x86_64 import domains
from zeroize_patches.x86_64.wiping import leaving
from zeroize_rewrite._batch.heap_wipe import PROCESS_WIDE, wipe_module

PAGE = 4096
FILES = "text.c symbols/symbols.c process/pages.c unwind_rules/unwind_rules.c heap/blocks.c heap/*.S"
GLUE = """
#include "symbols/symbols.h"
extern int vector_level, detect_vector_level(void);
void limit_level(int most) {
    int level = detect_vector_level();
    vector_level = level < most ? level : most;
}
void *look_up(struct link_map *file, const char *name, enum version version) {
    struct symbol_table table = read_symbol_table(file->l_addr, file->l_ld);
    Elf64_Sym *symbol = find_symbol(&table, name, gnu_hash(name), version);
    return symbol ? address_of(&table, symbol) : 0;
}
"""


class Rule(ctypes.Structure):
    _fields_ = (("base", c_uint32), ("offset", c_uint32), ("rbp", c_uint32), ("start", c_uint64), ("end", c_uint64))


@pytest.fixture
def c(workshop, tmp_path):
    """A copy for each test, since the record of protected pages is global."""

    def make(directory):
        (directory / "glue.c").write_text(GLUE)
        flags = "-O1", "-D_GNU_SOURCE", "-ffreestanding", "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"
        sources = [path for pattern in FILES.split() for path in SOURCES.glob(pattern)]
        tool("clang", "-shared", "-fPIC", *flags, f"-I{SOURCES}", *sources, "glue.c", "-o", "logic.so", cwd=directory)
        return (directory / "logic.so").read_bytes()

    (tmp_path / "logic.so").write_bytes(workshop.once("process_logic", (), make))
    library = ctypes.CDLL(str(tmp_path / "logic.so"))
    for name, result, *arguments in (
        ("look_up", c_void_p, c_void_p, c_char_p, c_uint32),
        ("set_protected", None, c_uint64, c_size_t, c_bool),
        ("above_protected", c_uint64, c_uint64, c_uint64),
        ("read_unwind_rule", Rule, c_uint64, c_uint64),
        ("zero_block", None, c_uint64, c_size_t),
    ):
        getattr(library, name).restype, getattr(library, name).argtypes = result, arguments
    return library


def address_of(memory):
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


@pytest.mark.parametrize("seed", range(4))
def test_protected_pages_are_remembered(c, seed):
    chance, changes = random.Random(seed), []

    def page():
        """Near a place where the tree has a border at every level."""
        return (3 << 28) + chance.choice((-1, 1)) * chance.getrandbits(chance.choice((3, 7, 13, 21, 29)))

    def is_protected(number):
        return next((state for low, high, state in reversed(changes) if low <= number < high), False)

    for _ in range(150):
        low, high = sorted((page(), page()))
        changes.append((low, high, chance.random() < 0.5))
        c.set_protected(low * PAGE, max((high - low) * PAGE - chance.randrange(PAGE), 0), changes[-1][2])
        low, high = sorted((page(), page()))
        borders = {high, *(border for change in changes for border in change[:2] if low < border <= high)}
        expected = max((border for border in borders if border > low and is_protected(border - 1)), default=low)
        assert c.above_protected(low * PAGE, high * PAGE) == expected * PAGE


def test_with_no_node_left_the_kernel_is_asked(c):
    for region in range(3000):
        c.set_protected(region << 32, PAGE, True)
    start = address_of(memory := mmap.mmap(-1, 3 * PAGE))
    memory.write(b"\1" * 3 * PAGE)
    assert ctypes.CDLL(None).mprotect(c_void_p(start + PAGE), PAGE, mmap.PROT_READ) == 0
    c.set_protected(start + PAGE, PAGE, True)
    c.zero_block(start + 8, 3 * PAGE - 16)
    assert memory[:] == b"\1" * 8 + bytes(PAGE - 8) + b"\1" * PAGE + bytes(PAGE - 8) + b"\1" * 8


@pytest.mark.parametrize("level", range(1, 5), ids=["sse2", "avx", "avx512", "fast-avx512"])
def test_a_block_is_zeroed_and_nothing_beside_it(c, level):
    c.limit_level(level)
    chance, start = random.Random(0), address_of(memory := mmap.mmap(-1, 5 * PAGE))
    for size in (*range(300), *(chance.randrange(3 * PAGE) for _ in range(500))):
        at = chance.randrange(1, PAGE + 9)
        memory[:] = b"\1" * at + bytes(size) + b"\1" * (5 * PAGE - at - size)
        expected = memory[:]
        for place in (0, size - 1, chance.randrange(size)) if size else ():
            memory[at + place] = 1
            c.zero_block(start + at, size)
            assert memory[:] == expected


def test_symbols_are_found_as_the_loader_finds_them(c):
    libc = ctypes.CDLL("libc.so.6")
    libc.dlvsym.restype, libc.dlvsym.argtypes = c_void_p, (c_void_p, c_char_p, c_char_p)
    for name in ("free", "memcpy", "pthread_cond_wait", "realpath"):  # an IFUNC, and some with two versions
        assert c.look_up(libc._handle, name.encode(), 0) == ctypes.cast(getattr(libc, name), c_void_p).value
    assert c.look_up(libc._handle, b"realpath", 1) == libc.dlvsym(libc._handle, b"realpath", b"GLIBC_2.2.5")
    assert [c.look_up(libc._handle, name, 0) for name in (b"fre", b"frees", b"_dl_argv", b"")] == [None] * 4


@pytest.mark.parametrize("style", ["gnu", "sysv"])
def test_in_either_kind_of_hash_table(c, workshop, style):
    plugin = ctypes.CDLL(str(workshop.library("plugin", GCC, f"-Wl,--hash-style={style}")))
    for name in ("call_back", "use_variable", "free_secret"):
        assert c.look_up(plugin._handle, name.encode(), 0) == ctypes.cast(getattr(plugin, name), c_void_p).value
    assert c.look_up(plugin._handle, b"malloc", 0) is None


@pytest.mark.parametrize("toolchain", [GCC, Toolchain(flags="-O0"), Toolchain("clang", "lld")], ids=str)
@pytest.mark.parametrize("sample", ["unwinding.cpp", "depth.c"])
def test_unwind_rules_are_read_as_pyelftools_reads_them(c, tmp_path, toolchain, sample):
    path = compile_library(sample_file(sample), tmp_path / "libsample.so", toolchain)
    with path.open("rb") as file:
        elf, image, compared = ELFFile(file), mmap.mmap(-1, 1 << 20), 0
        for segment in elf.iter_segments("PT_LOAD"):
            image[segment["p_vaddr"] : segment["p_vaddr"] + segment["p_filesz"]] = segment.data()
        base = address_of(image)
        index = base + next(elf.iter_segments("PT_GNU_EH_FRAME"))["p_vaddr"]
        for record in (each for each in elf.get_dwarf_info().EH_CFI_entries() if isinstance(each, FDE)):
            end = record["initial_location"] + record["address_range"]
            for row in {row["pc"]: row for row in record.get_decoded().table if row["pc"] < end}.values():
                rule, kind = c.read_unwind_rule(index, base + row["pc"]), {7: 1, 6: 2}.get(row["cfa"].reg, 0)
                assert rule.base == kind
                if kind:
                    rbp = 0 if 6 not in row else -row[6].arg if row[6].type == "OFFSET" else 1
                    assert (rule.offset, rule.rbp, rule.end - base) == (row["cfa"].offset, rbp, end)
                    compared += 1
    assert compared > 20 and c.read_unwind_rule(index, base).base == c.read_unwind_rule(index, index).base == 0


def test_a_domain_has_the_layout_that_isolation_gives_it():
    fields = re.findall(r"#define DOMAIN_(\w+) (\d+)", (SOURCES / "process/offsets.h").read_text())
    assert len(fields) > 10 and {name: int(value) for name, value in fields} == {
        name: getattr(domains, name) for name, _ in fields
    }


def test_a_copy_reads_the_table_of_descriptors_as_the_module_keeps_it():
    offsets = (SOURCES / "process/offsets.h").read_text()
    assert f"MOST_DESCRIPTORS (1 << {leaving.MOST_DESCRIPTORS.bit_length() - 1})" in offsets
    assert f"NONBLOCKING_SOCKET {leaving.NONBLOCKING_SOCKET}\n" in offsets


def test_the_module_exports_what_others_look_for_and_needs_no_version():
    symbols = tool("nm", "-D", binary_path("process"))
    assert {PROCESS_WIDE, domains.WATCH, RUN_WIPES, RUN_DESCRIPTORS} <= set(symbols.split())
    assert not re.search(r" [Uw] \w+@", symbols)


@pytest.mark.parametrize("needs_libpthread", [False, True])
def test_its_one_dependency_can_be_left_out(tmp_path, needs_libpthread):
    Path(tmp_path, "wipe.so").write_bytes(wipe_module(needs_libpthread))
    named = re.findall(r"\((\w+)\).*\[(.*)\]", tool("readelf", "-d", tmp_path / "wipe.so"))
    assert named == [("NEEDED", "libpthread.so.0")] * needs_libpthread
