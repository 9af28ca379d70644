"""What a linker may put in a file is understood, refused or named, and what is ordinary is not refused."""

import struct

import pytest
from support.building import tool
from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import DT, PT, RELA, SEGMENT, R
from zeroize_rewrite import InputError, Options, rewrite

DEPTH = 12000
BOUNDS = range(DEPTH + 16, DEPTH + 64)  # two return addresses, and padding that varies with the compiler
DEEP = f"""
    __attribute__((noinline)) long deep(long n) {{ volatile char frame[{DEPTH}]; frame[n] = 1; return frame[0]; }}"""
CALLS_IT = "long op(long n) { return deep(n) + 1; }"
THROUGH_POINTER = f"static {DEEP} long (*volatile way)(long) = deep; long op(long n) {{ return way(n) + 1; }}"


@pytest.fixture
def build(tmp_path):
    def build(source, *flags, compiler="gcc"):
        tool(compiler, "-O2", "-shared", "-fPIC", "-xc", "-", *flags, "-o", tmp_path / "lib.so", input=source)
        return tmp_path / "lib.so"

    return build


def overwrite(path, address, content):
    data = bytearray(path.read_bytes())
    start = Image(bytes(data)).offset(address)
    data[start : start + len(content)] = content
    path.write_bytes(data)


def retag(path, old, new):
    image = Image(path.read_bytes())
    index = [tag for tag, _ in image.dynamic].index(old)
    overwrite(path, image.segment(PT.DYNAMIC).address + 16 * index, struct.pack("<q", new))


def grades(path):
    return {entry.name: entry.grade for entry in rewrite(path, dry_run=True).entries}


@pytest.mark.parametrize("base", [0x40000000, 0x3E7A800000])
def test_a_library_may_be_linked_at_a_high_address(build, base):
    report = rewrite(build(f"static {DEEP} {CALLS_IT}", f"-Wl,-Ttext-segment={base:#x}"), dry_run=True)
    assert report.entry("op").trampoline > base
    assert report.entry("op").bound in BOUNDS


@pytest.mark.parametrize("flag", ["-fplt", "-fno-plt"])
def test_the_addend_of_a_slot_is_ignored_as_the_loader_ignores_it(build, flag):
    path = build(f"{DEEP} {CALLS_IT} long shallow(long n) {{ return n; }}", flag, "-Wl,-z,now")
    image = Image(path.read_bytes())
    at = {symbol.name: symbol.value for symbol in image.symbols}
    (slot,) = (r for r in image.relocations.values() if image.symbols[r.symbol].name == "deep")
    overwrite(path, slot.record + RELA.size - 8, struct.pack("<q", at["shallow"] - at["deep"]))
    assert rewrite(path, dry_run=True).entry("op").bound in BOUNDS


@pytest.mark.parametrize(
    "packing", ["--pack-dyn-relocs=android", "--pack-dyn-relocs=relr,--use-android-relr-tags"], ids=["rela", "relr"]
)
def test_relocations_that_are_packed_for_android_are_refused(build, packing):
    with pytest.raises(InputError, match="packed in Android's"):
        rewrite(build(THROUGH_POINTER, "-fuse-ld=lld", f"-Wl,{packing}", compiler="clang"), dry_run=True)


def test_a_relocation_of_an_unknown_type_is_refused(build):
    path = build(THROUGH_POINTER)
    cell, relocation = next((c, r) for c, r in Image(path.read_bytes()).relocations.items() if r.type == R.RELATIVE)
    overwrite(path, relocation.record + 8, struct.pack("<I", 38))
    with pytest.raises(InputError, match=f"relocation at {cell:#x} has type 38"):
        rewrite(path, dry_run=True)


@pytest.mark.parametrize("linker", ["bfd", "gold", "lld", "mold"])
def test_nothing_that_a_linker_usually_writes_is_unknown(build, linker):
    source = f"{THROUGH_POINTER} __thread int local; int *get(void) {{ return &local; }}"
    path = build(source, f"-fuse-ld={linker}", "-mtls-dialect=gnu2", "-Wl,-Bsymbolic,-rpath,/opt,--hash-style=both")
    assert not [note for note in rewrite(path, dry_run=True).notes if "taken" in note]


def test_an_unknown_tag_is_named(build):
    path = build(THROUGH_POINTER)
    retag(path, DT.FINI, 0x6123_4567)
    assert any("tag 0x61234567" in note for note in rewrite(path, dry_run=True).notes)


def test_a_filter_is_named(build):
    assert any("filter" in note for note in rewrite(build(THROUGH_POINTER, "-Wl,-f,libother.so"), dry_run=True).notes)


def test_an_unknown_segment_is_named(build):
    path = build(THROUGH_POINTER)
    image = Image(path.read_bytes())
    index = image.segments.index(image.segment(PT.STACK))
    overwrite(path, image.segment_table + index * SEGMENT.size, struct.pack("<I", 0x6123_4567))
    assert any("type 0x61234567" in note for note in rewrite(path, dry_run=True).notes)


def test_an_exported_function_outside_the_code_is_named(build):
    path = build(DEEP + '__asm__(".data; .globl stray; .type stray, @function; stray: ret; .text");')
    assert any(note.startswith("stray at 0x") for note in rewrite(path, dry_run=True).notes)


def test_an_exported_resolver_is_no_gap(build):
    found = grades(build(f'static {DEEP} __attribute__((target_clones("avx2", "default"))) {CALLS_IT}'))
    assert {"op", "op.resolver"} <= found.keys()
    assert "uncovered" not in found.values()


def test_a_resolver_whose_choice_is_unknown_is_a_gap(build):
    source = """void *find(void); static void *choose(void) { return find(); }
        long op(long) __attribute__((ifunc("choose")));"""
    assert grades(build(source, "-w"))["op"] == "uncovered"


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_the_large_code_model_is_covered(build, compiler):
    entry = rewrite(build(f"static {DEEP} {CALLS_IT}", "-mcmodel=large", compiler=compiler), dry_run=True).entry("op")
    assert entry.trampoline and entry.bound in BOUNDS


def test_a_pointer_that_the_large_code_model_computes_is_named(build):
    path = build(f"static {DEEP} void *get(void) {{ return deep; }}", "-mcmodel=large")
    assert "large code model" in rewrite(path, dry_run=True).entry("deep").reason


@pytest.mark.parametrize("is_stripped", [False, True])
def test_a_function_with_buffers_on_safe_stacks_second_stack_is_a_gap(tmp_path, is_stripped):
    source = f"{DEEP} {CALLS_IT} int main(int n) {{ return op(n); }}"
    tool("clang", "-O2", "-w", "-fsanitize=safe-stack", "-xc", "-", "-o", tmp_path / "main", input=source)
    (address,) = (
        hex(each.value) for each in Image((tmp_path / "main").read_bytes()).local_symbols if each.name == "deep"
    )
    if is_stripped:
        tool("strip", tmp_path / "main")
    (entry,) = rewrite(tmp_path / "main", options=Options(entries=[address]), dry_run=True).entries
    assert entry.grade == "uncovered" and "safe-stack" in entry.reason
