"""A copy wipes at the release functions of an allocator inside it, and at those that a policy names."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from support.building import tool
from support.packing import SYSTEM, binaries, command
from zeroize_analysis.elf.image import Image
from zeroize_patches.x86_64 import release_wipes
from zeroize_rewrite._core.manifest import read_manifest
from zeroize_rewrite._core.verify.breach import BreachError
from zeroize_rewrite._core.verify.release_wipes import release_runs

__all__ = ["binaries", "command"]
WAYS = '#include "own_allocator.c"'
FLAGS = "-fno-builtin", "-w"
STATIC = {"jemalloc": "-l:libjemalloc_pic.a", "tcmalloc": "-l:libtcmalloc_minimal.a"}
SHARED = {"jemalloc": "libjemalloc.so.2", "mimalloc": "libmimalloc.so.2", "tcmalloc": "libtcmalloc_minimal.so.4"}
POOLS = """version = 1
[[release]]
function = "fixed_put"
size = 272
[[release]]
function = "sized_put"
argument = 2
size_argument = 3
[[release]]
function = "measured_put"
size_function = "block_size"
keep = 16
"""
# It has mimalloc's names, and no more.
LIKE_MIMALLOC = """
#define KEPT __attribute__((noipa))
long slow, *list;
KEPT void _mi_malloc_generic(void) {}
KEPT void _mi_free_generic(long *block) { slow += *block; }
KEPT void mi_heap_destroy(void) { list = 0; }
static inline void release(long *b) { if (b[1]) _mi_free_generic(b); else *b = (long)list, list = b; }
KEPT void mi_free(long *block) { release(block); }
KEPT long %s(long *block) { return 16; }
long block[2];
int main(void) { mi_free(block); %s; return 0; }
"""
LIKE_HAPROXY = """
#include <stdio.h>
void *pool_head_buffer;
unsigned pool_debugging = %d;
const struct { unsigned flag; const char *set, *clear; } table[] = {{1, "no-tag", "tag"}, {1024, "no-cache", "cache"}};
int main(void) { printf("%%x", pool_debugging); }
"""


def left(*command, env=None):
    return {way: int(count) for way, count in map(str.split, tool(*command, env=env).splitlines())}


def allocators():
    return json.loads(Path("report.json").read_text())["allocators"]


@pytest.fixture
def harden(command):
    def harden(stock, *options, policy=None, code=0):
        if policy:
            Path("policy.toml").write_text(policy)
            options = *options, "--policy", "policy.toml"
        return command(stock, *options, "-o", "copy", "--report", "report.json", code=code)

    return harden


@pytest.mark.parametrize("name", STATIC)
def test_every_way_of_a_linked_allocator_wipes(binaries, harden, command, name):
    stock = binaries.compile(WAYS, f"-D{name.upper()}", *FLAGS, STATIC[name], "-lstdc++", "-lm")
    harden(stock, "--wipe-allocators")
    assert all(left(stock).values())
    assert left("./copy") == dict.fromkeys(left(stock), 0)
    assert tool("./copy", "1") == "intact\n"
    command("verify", stock, "copy")


@pytest.mark.parametrize("name", SHARED)
def test_every_way_of_a_shared_allocator_wipes(binaries, harden, name):
    main = binaries.compile(WAYS, f"-D{name.upper()}", *FLAGS, f"-l:{SHARED[name]}")
    harden(Path("/", SYSTEM, SHARED[name]), "--wipe-allocators", "--boundary", "crypto")
    shutil.move("copy", SHARED[name])
    assert all(left(main).values())
    assert left(main, env={"LD_LIBRARY_PATH": "."}) == dict.fromkeys(left(main), 0)
    assert tool(main, "1", env={"LD_LIBRARY_PATH": "."}) == "intact\n"


def test_a_stripped_allocator_is_a_gap(binaries, harden):
    stock = binaries.compile(WAYS, "-DJEMALLOC", *FLAGS, "-s", STATIC["jemalloc"], "-lstdc++", "-lm")
    assert "no symbol shows its release functions" in harden(stock, "--wipe-allocators", code=1)


@pytest.mark.parametrize(
    ("measure", "also", "gap"),
    [
        ("mi_usable_size", "", None),
        ("mi_usable_size", "release(block)", "main at 0x"),
        ("mi_usable_size", "mi_heap_destroy()", "calls mi_heap_destroy"),
        ("other", "", "--undefined=mi_usable_size"),
    ],
)
def test_a_way_past_the_release_functions_is_a_gap(binaries, harden, measure, also, gap):
    harden(binaries.compile(LIKE_MIMALLOC % (measure, also)), "--wipe-allocators", code=1 if gap else 0)
    (found,) = allocators()
    assert [gap in each for each in found["gaps"]] == ([True] if gap else [])


@pytest.mark.parametrize(
    ("compiler", "flags"),
    [("gcc", "-fno-semantic-interposition"), ("gcc", "-fcf-protection -no-pie"), ("gcc", "-O0"), ("clang", "-fPIE")],
)
def test_a_policy_names_a_pool(binaries, harden, command, compiler, flags):
    stock = binaries.compile('#include "pools.c"', *flags.split(), compiler=compiler)
    harden(stock, policy=POOLS)
    (before, rest), (after, same) = (tool(each).splitlines() for each in (stock, "./copy"))
    assert (before, after, same) == ("32 32 32 32", "0 0 0 32", rest)
    assert [each["functions"] for each in allocators()] == [["fixed_put"], ["sized_put"], ["measured_put"]]
    command("verify", stock, "copy")


def test_a_pool_is_wiped_in_a_library_whose_exports_have_trampolines(binaries, harden):
    stock = binaries.library("-Dmain=library_main", soname="libpools.so", source='#include "pools.c"')
    main = binaries.compile("int library_main(int); int main(void) { library_main(1); }", stock)
    harden(stock, policy=POOLS)
    shutil.move("copy", "libpools.so")
    before = tool(main, env={"LD_LIBRARY_PATH": "", "LD_PRELOAD": str(stock)})
    assert tool(main, env={"LD_LIBRARY_PATH": "."}) == before.replace("32 32 32 32", "0 0 0 32") != before


def test_a_caller_keeps_its_vector_registers_across_the_wipe_of_an_empty_page(binaries, harden):
    source = """
    #include <stdio.h>
    char *list, block[1 << 14];
    volatile double k = 2;
    __attribute__((noinline)) void put(char *block, int size) { list = block + size, k = 2; }
    __attribute__((noipa)) double sum(double a, double b, double c, int n) {
        return put(block, n), (a * k + b) * k + c;
    }
    int main(void) { printf("%g", sum(1, 2, 4, sizeof block)); }"""
    stock = binaries.compile(source, "-fno-semantic-interposition")
    harden(stock, policy='version = 1\n[[release]]\nfunction = "put"\nsize_argument = 2')
    assert tool("./copy") == "12"


def test_pages_that_were_never_touched_stay_so(binaries, harden):
    source = """
    #include <stdio.h>
    #include <sys/mman.h>
    static long resident(void) { long pages; return fscanf(fopen("/proc/self/statm", "r"), "%*d %ld", &pages) * pages; }
    char *list;
    __attribute__((noipa)) void put(char *block, int size) { list = block + size; }
    int main(void) {
        char *block = mmap(0, 1 << 26, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        block[1 << 25] = 1;
        long before = resident();
        put(block, 1 << 26);
        printf("%d %ld", block[1 << 25], (resident() - before) / 2048);
    }"""
    stock = binaries.compile(source)
    harden(stock, policy='version = 1\n[[release]]\nfunction = "put"\nsize_argument = 2')
    assert (tool(stock), tool("./copy")) == ("1 0", "0 0")


@pytest.mark.parametrize("option", ["--wipe-heap", "--isolate"])
def test_a_pool_is_wiped_beside_the_other_options(binaries, harden, option):
    source = '#include <stdlib.h>\n#include "pools.c"\nvoid drop(void *block) { free(block); }'
    harden(binaries.compile(source), option, "--entry", "drop", policy=POOLS)
    assert tool("./copy").startswith("0 0 0 32")


@pytest.mark.parametrize("flags", ["-pie", "-no-pie"])
def test_a_switch_is_read_from_the_table_of_options(binaries, harden, command, flags):
    stock = binaries.compile(LIKE_HAPROXY % 0x11, "-rdynamic", flags)
    harden(stock, "--wipe-allocators")
    assert (tool(stock), tool("./copy")) == ("11", "411")
    copy = Path("copy").read_bytes()
    command("verify", stock, "copy")
    image = Image(copy)
    (switch,) = read_manifest(image).release_wipes.switches
    at = image.offset(switch.address)
    Path("unset").write_bytes(copy[:at] + b"\0" + copy[at + 1 :])
    assert "the switch at" in command("verify", stock, "unset", code=3)


def test_a_switch_without_a_first_value_is_a_gap(binaries, harden):
    assert "-dMno-cache" in harden(binaries.compile(LIKE_HAPROXY % 0, "-rdynamic"), "--wipe-allocators", code=1)


def test_a_size_function_may_take_the_pool(binaries, harden):
    rule = 'function = "sized_put"\nargument = 2\nsize_function = "pool_size"\nsize_function_arguments = [1]'
    harden(binaries.compile('#include "pools.c"'), policy=f"version = 1\n[[release]]\n{rule}")
    assert tool("./copy").startswith("32 0 32 32")


@pytest.mark.parametrize(
    ("source", "compiler", "gap"),
    [
        ("long n; void put(long *b, long size) { n += *b + size; } int main() { put(&n, 8); }", "gcc", "inlined"),
        (
            "long n; __attribute__((noinline)) void put(long *b, long size) { n += *b; } int main() { put(&n, 8); }",
            "clang",
            "not seen to read its argument 2",
        ),
        (
            """long n; void put(long *b, long size) { n += *b + size; }
            __attribute__((noipa)) void part(long *) __asm__("put.part.0"); void part(long *b) { n += *b; }
            int main() { part(&n); }""",
            "gcc",
            "put.part.0 at 0x",
        ),
    ],
)
def test_a_pool_that_the_compiler_has_changed_is_a_gap(binaries, harden, source, compiler, gap):
    policy = 'version = 1\n[[release]]\nfunction = "put"\nsize_argument = 2'
    assert gap in harden(binaries.compile(source, "-fPIE", compiler=compiler), policy=policy, code=1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("fixed_put", "fixed_pit", "did you mean 'fixed_put'"),
        ("block_size", "block_sise", "did you mean 'block_size'"),
        ("block_size", "measured_put", "its own size_function"),
        ("fixed_put", "0x1", "not the start of a function"),
    ],
)
def test_a_wrong_name_is_refused(binaries, harden, old, new, message):
    assert message in harden(binaries.compile('#include "pools.c"'), policy=POOLS.replace(old, new), code=2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("mov esi, 272", "mov esi, 264", "does not zero just 272 bytes"),
        ("mov esi, dword ptr", "mov rsi, qword ptr", "stops at"),
        ("mov r10, qword ptr", "mov r11, qword ptr", "r10 is not as it should be"),
        ("push 0", "push rbp", "stack is left dirty"),
        ("movups xmm7,", "movups xmm6,", "vector register"),
        ("and rsp, -16", "and rsp, -8", "misaligned"),
    ],
)
def test_a_faulty_wipe_fails_verification(binaries, harden, monkeypatch, old, new, message):
    emit = release_wipes.routines
    monkeypatch.setattr(release_wipes, "routines", lambda wipes: (each.replace(old, new) for each in emit(wipes)))
    assert message in harden(binaries.compile('#include "pools.c"'), policy=POOLS, code=3)


def test_a_manifest_that_claims_more_than_the_code_does_fails_verification(binaries, harden):
    harden(binaries.compile('#include "pools.c"'), policy=POOLS)
    image = Image(Path("copy").read_bytes())
    manifest = read_manifest(image)
    claimed = replace(manifest.release_wipes, releases=(replace(manifest.release_wipes.releases[0], size=512),))
    with pytest.raises(BreachError, match="512 bytes"):
        for _, run in release_runs(image, replace(manifest, release_wipes=claimed)):
            run()
