"""What the loader calls is wiped as any other entry point is."""

import pytest
from support.building import tool
from support.key_on_stack import assert_wiped, counter, library, outcome
from zeroize_rewrite._cli import main

WORK = """
static unsigned char key[32]; long tag; static EXPAND(expand, 30000)
static void work(void) { for (int at = 0; at < 32; at++) key[at] = 0x81 + 3 * at; tag = expand(key); }
long get(void) { return tag; }
"""
HIDDEN = '__attribute__((visibility("hidden"))) void own(void) { work(); }'
WAYS = {
    "constructor": ("__attribute__((constructor)) static void own(void) { work(); }",),
    "destructor": ("__attribute__((destructor)) static void own(void) { work(); }",),
    "DT_INIT": (HIDDEN, "-Wl,-init,own"),
    "DT_FINI": (HIDDEN, "-Wl,-fini,own"),
    "exported DT_FINI": ("void own(void) { work(); }", "-Wl,-fini,own"),
    "only in the arrays": (
        "__attribute__((constructor, destructor)) static void own(void) { work(); }",
        "-nostartfiles",
    ),
}
OPENER = """#include <dlfcn.h>
long op(void) { void *file = dlopen("libmodule.so", RTLD_NOW); return file ? dlclose(file) : -1; }"""


@pytest.mark.parametrize("is_in_group", [False, True], ids=["alone", "group"])
@pytest.mark.parametrize("way", WAYS)
def test_no_key_is_left_once_the_loader_has_returned(workshop, tmp_path, way, is_in_group):
    """A group's own code runs in the place of the first constructor and the last destructor."""
    (source, *flags), stock, hard = WAYS[way], tmp_path / "stock", tmp_path / "hard"
    base = library(stock, "base", "long base(long n) { return n * 3; }")
    module = library(stock, "module", WORK + source, *flags, "-Wl,--no-as-needed", "-lbase")
    opener = library(tmp_path, "opener", OPENER)
    hard.mkdir()
    assert main([*map(str, [module, base] if is_in_group else [module]), "-o", f"{hard}/"]) == 0
    if not is_in_group:
        tool("cp", base, hard)
    before, after = (outcome(counter(workshop), opener, folder=folder) for folder in (stock, hard))
    assert before[0] == 0
    assert_wiped(before, after)


@pytest.mark.parametrize("compiler", ["gcc", "clang", "musl-gcc"])
def test_those_of_the_start_files_are_not_listed(harden, tmp_path, compiler):
    stock = library(
        tmp_path, "plain", "static EXPAND(expand, 99) long op(char *key) { return expand(key); }", compiler=compiler
    )
    exports = ["_init", "op", "_fini"] if compiler == "musl-gcc" else ["op"]  # musl's start files export theirs
    assert [entry.name for entry in harden(stock).report.entries] == exports


def test_a_programs_constructor_inside_the_boundary_is_wiped(harden, tmp_path):
    source = """
        static volatile char key = 0x5E;
        __attribute__((constructor)) void own(void) {
            volatile char copy[30000];
            for (int n = 0; n < 32; n++) copy[n] = key;
        }
        int main(void) {
            int run = 0;
            for (volatile char *at = (char *)__builtin_frame_address(0) - 40000; run < 32; at++) {
                if (at == __builtin_frame_address(0)) return !puts("gone");
                run = *at == key ? run + 1 : 0;
            }
            puts("left");
        }"""
    tool("gcc", "-O2", "-w", "-xc", "-", "-o", tmp_path / "program", input=source)
    assert (tool(tmp_path / "program"), tool(harden(tmp_path / "program", entries=("own",)).path)) == (
        "left\n",
        "gone\n",
    )
