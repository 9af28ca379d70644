"""`app` claims the whole heap only where every allocator's blocks reach the heap wipe."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support.building import need, tool
from support.packing import SYSTEM, binaries, command
from support.process_memory import secrets_left, waiting
from zeroize_rewrite._batch.allocators import allocators_in
from zeroize_rewrite._core.knowledge.allocators import allocator_profiles
from zeroize_rewrite._system.linking import read_linking

__all__ = ["binaries", "command"]
WHOLE_PROCESS = "freed memory is wiped in the whole process"
SHARED = {"jemalloc": "libjemalloc.so.2", "mimalloc": "libmimalloc.so.2", "tcmalloc": "libtcmalloc_minimal.so.4"}
RELEASES_A_SECRET = """
#include <unistd.h>
#include "secret.h"
void *%(allocate)s(unsigned long, int); void %(release)s(void *, int);
int main(void) {
    unsigned long *volatile block = %(allocate)s(512, 0), *volatile neighbour = %(allocate)s(512, 0);
    secret_to_memory(block, 64);
    %(release)s(block, 0);
    char byte;
    return !neighbour || write(1, "done\\n", 5) != 5 || read(0, &byte, 1);
}"""
IDLE = "int main(void) { return 0; }"


@pytest.fixture
def app(command, binaries):
    """Builds a program beside a library with crypto, runs `app` on both, and gives the program and the gaps."""

    def app(source, *flags, code, options=None):
        main = binaries.compile(source, "-fno-builtin", "-w", "-Wl,--no-as-needed", *flags)
        printed = command(
            "app",
            main,
            binaries.library(),
            *(("--drop", main.name) if options is None else options),
            "-o",
            "out",
            code=code,
        )
        assert (WHOLE_PROCESS in printed) == (code == 0)
        return main, json.loads(Path("out/app.json").read_text())["gaps"]

    return app


def releasing(allocate, release):
    return RELEASES_A_SECRET % {"allocate": allocate, "release": release}


def gaps_of(*paths):
    return list(allocators_in(read_linking(Path(path)) for path in paths).gaps())


def variables_of(*paths):
    return {each.name: each.value for _, each in allocators_in(map(read_linking, paths)).variables()}


def exporting(binaries, *names):
    return binaries.library(soname="libruntime.so", source="".join(f"void {name}(void) {{}}" for name in names))


def test_an_allocator_inside_a_program_may_be_given_a_block_with_a_guard_page(app):
    source = """
        #include <sys/mman.h>
        #include <unistd.h>
        #include "secret.h"
        void *mallocx(unsigned long, int), dallocx(void *, int);
        int main(void) {
            char *volatile block = mallocx(5 * 4096, 12), byte;
            secret_to_memory((void *)(block + 4096), 64);
            if (mprotect(block, 4096, PROT_NONE)) return 1;
            dallocx(block, 0);
            return write(1, "done\\n", 5) != 5 || read(0, &byte, 1);
        }"""
    main, _ = app(source, "-l:libjemalloc_pic.a", "-lm", "-Wl,--exclude-libs,ALL,--gc-sections", code=0, options=())
    assert secrets_left(main) > 0
    assert secrets_left("out/run", main) == 0


def test_a_stripped_jemalloc_inside_a_program_is_a_gap_whose_advice_works(app):
    hidden = "-s", "-l:libjemalloc_pic.a", "-lm", "-Wl,--exclude-libs,ALL,--gc-sections"
    main, (gap,) = app(releasing("mallocx", "dallocx"), *hidden, code=1)
    assert "jemalloc, inside out" in gap and "MALLOC_CONF=junk:free" in gap
    assert secrets_left("out/run", main) > 0
    assert secrets_left("out/run", main, env={"MALLOC_CONF": "junk:free"}) == 0


@pytest.mark.parametrize("name", SHARED)
def test_an_allocator_inside_a_stripped_library_is_a_gap(command, name):
    shutil.copy(Path("/", SYSTEM, SHARED[name]), "libengine.so")
    tool("patchelf", "--set-soname", "libengine.so", "libengine.so")
    (gap,) = gaps_of("libengine.so")
    assert f"{name}, inside libengine.so" in gap


def test_a_local_symbol_shows_an_allocator(binaries):
    main = binaries.compile(f"__attribute__((used)) static void _mi_malloc_generic(void) {{}} {IDLE}")
    assert "mimalloc, inside out" in gaps_of(main)[0]


@pytest.mark.parametrize("name", SHARED)
def test_a_shared_allocator_is_wiped(app, name):
    main, _ = app(releasing("malloc", "free"), f"-l:{SHARED[name]}", code=0)
    assert secrets_left(main) > 0
    assert secrets_left("out/run", main) == 0


@pytest.mark.parametrize(
    ("name", "allocate", "release"),
    [("jemalloc", "mallocx", "dallocx"), ("mimalloc", "mi_malloc", "mi_free"), ("tcmalloc", "tc_malloc", "tc_free")],
)
def test_a_shared_allocator_that_is_called_by_its_own_names_gets_a_copy(app, name, allocate, release):
    program = releasing(allocate, release), f"-l:{SHARED[name]}"
    main, (gap,) = app(*program, options=("--drop", SHARED[name]), code=1)
    assert f"{name}, called by out" in gap
    assert secrets_left("out/run", main) > 0
    app(*program, code=0)
    assert secrets_left("out/run", main) == 0


def test_a_weak_import_is_enough_for_a_copy(app):
    source = releasing("mallocx", "dallocx") + "\n#pragma weak dallocx"
    main, _ = app(source, f"-l:{SHARED['jemalloc']}", code=0)
    assert secrets_left(main) > 0 == secrets_left("out/run", main)


def test_a_heap_that_is_destroyed_whole_stays_a_gap(app):
    _, (gap,) = app(releasing("mi_malloc", "mi_heap_destroy"), f"-l:{SHARED['mimalloc']}", code=1)
    assert "mi_heap_destroy is called by out" in gap


@pytest.mark.parametrize("exports", [(), ("-Wl,--exclude-libs,ALL",)])
def test_a_jemalloc_with_symbols_inside_a_program_is_wiped(app, command, binaries, exports):
    program = releasing("mallocx", "dallocx"), "-l:libjemalloc_pic.a", "-lm", *exports
    main, _ = app(*program, options=(), code=0)
    assert secrets_left(main) > 0 == secrets_left("out/run", main)
    server = Path(shutil.copy(main, "server")).resolve()  # the library's file has the program's name
    command("app", server, binaries.library(), "-o", "folder")
    with waiting("folder/run", server) as process:
        assert "gap" not in command("status", "folder", "--pid", process.pid)
    assert "jemalloc, inside out" in app(*program, code=1)[1][0]


def test_a_program_that_is_hardened_already_is_judged_by_its_manifest(command, binaries):
    main = binaries.compile(releasing("mallocx", "dallocx"), "-w", "-l:libjemalloc_pic.a", "-lm")
    command(main, "--wipe-allocators", "-o", "wiping")
    Path("free.toml").write_text('version = 1\n[[release]]\nfunction = "free"\nsize = 8')
    command(main, "--policy", "free.toml", "-o", "other")
    assert not gaps_of("wiping") and "jemalloc, inside other" in gaps_of("other")[0]


def test_a_policy_names_the_pool_of_a_program_without_crypto(command, binaries):
    source = (
        releasing("take", "give")
        + """
    static unsigned long blocks[2][64], taken, given;
    __attribute__((noipa)) void *take(unsigned long size, int flags) { return blocks[taken++]; }
    __attribute__((noipa)) void give(void *block, int flags) { given++; }"""
    )
    Path("pools.toml").write_text('version = 1\n[[release]]\nfunction = "give"\nsize = 512')
    main = binaries.compile(source, "-w")
    command("app", main, "--add", main.name, "--policy", "pools.toml", "-o", "out")
    assert secrets_left(main) > 0 == secrets_left("out/run", main)


def test_a_program_that_only_knows_of_allocators_has_no_gap(app):
    source = """
    #include <dlfcn.h>
    #include <stdio.h>
    void *TCMallocInternalFree;
    void dallocx(void *, int) __attribute__((weak));
    void mi_free(void *block) { ((void (*)(void *))dlsym(RTLD_NEXT, "mi_free"))(block); }
    int main(void) {
        TCMallocInternalFree = dlsym(dlopen("libtcmalloc.so.4", RTLD_NOW), "TCMallocInternalFree");
        return !dallocx + puts("try jemalloc with MALLOC_CONF") + puts("skip lines with mimalloc: error: ");
    }"""
    app(source, "-D_GNU_SOURCE", "-rdynamic", code=0)


@pytest.mark.parametrize(
    ("export", "advice"),
    [("pool_head_buffer", "-dMno-cache"), ("AllocSetContextCreateInternal", "close a connection"), ("JVM_GC", "PKCS")],
)
def test_a_run_time_with_pools_is_a_gap(app, binaries, export, advice):
    runtime = binaries.compile(f"void {export}(void) {{}}", "-shared")
    _, (gap,) = app(IDLE, runtime, code=1)
    assert advice in gap


@pytest.mark.slow
def test_haproxy_hands_its_buffers_to_free(command):
    need("haproxy")
    haproxy = shutil.which("haproxy")
    command("app", haproxy, "--drop", "lib*", "-o", "out")

    def caches(*launcher):
        shown = subprocess.run([*launcher, haproxy, "-dMhelp"], capture_output=True, text=True).stdout
        return "|* cache" in shown

    assert caches() and not caches("out/run")


def test_the_java_launcher_stands_for_the_machine_that_it_opens(binaries):
    java = binaries.compile("int JLI_Launch(); int main() { return JLI_Launch(); }", exporting(binaries, "JLI_Launch"))
    assert "the Java heap, called by out" in gaps_of(java)[0]


def test_a_stripped_go_program_is_a_gap():
    need("umoci")
    assert "the Go heap" in gaps_of(shutil.which("umoci"))[0]


def test_php_is_made_to_use_malloc_unless_the_user_says_otherwise(app):
    app(f"void _efree(void) {{}} {IDLE}", "-rdynamic", code=0)
    shown = "out/run", "sh", "-c", "echo $USE_ZEND_ALLOC $USE_TRACKED_ALLOC"
    assert tool(*shown, env={"PATH": os.defpath}) == "0 1\n"
    assert tool(*shown, env={"PATH": os.defpath, "USE_ZEND_ALLOC": "1"}) == "1 1\n"


def test_only_the_mimalloc_that_python_brings_is_excused(binaries):
    newer = exporting(binaries, "Py_Initialize", "Py_GetConstant", "_mi_malloc_generic")
    assert (gaps_of(newer), variables_of(newer)) == ([], {"PYTHONMALLOC": "malloc"})
    assert "mimalloc" in gaps_of(exporting(binaries, "Py_Initialize", "_mi_malloc_generic"))[0]
    assert "mimalloc" in gaps_of(newer, exporting(binaries, "PyInit_module", "_mi_malloc_generic"))[0]


def test_a_free_threaded_python_gets_no_variable(binaries):
    python = exporting(binaries, "Py_Initialize", "Py_GetConstant", "_Py_MergeZeroLocalRefcount", "_mi_malloc_generic")
    (gap,) = gaps_of(python)
    assert "free-threaded" in gap and not variables_of(python, exporting(binaries, "_Py_Dealloc"))


def test_a_file_with_damaged_section_headers_is_still_recognised(command, binaries):
    content = exporting(binaries, "JVM_GC").read_bytes()
    Path("damaged.so").write_bytes(content[:40] + (1 << 40).to_bytes(8, "little") + content[48:])  # e_shoff
    assert "the Java heap" in gaps_of("damaged.so")[0]


def test_profiles_refer_only_to_profiles():
    names = {each.name for each in allocator_profiles()}
    assert all(names.issuperset(each.bundles + each.overrides) for each in allocator_profiles())
