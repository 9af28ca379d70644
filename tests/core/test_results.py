"""What a library alone keeps of its result registers: by the psABI, and by the headers that were installed with it."""

import hashlib
import os
import shutil

import pytest
from support import result_registers
from support.building import tool
from support.installed import INSTALLED
from zeroize_patches.x86_64.abi import Results
from zeroize_rewrite import Options
from zeroize_rewrite._batch.cache import cache_key
from zeroize_rewrite._cli import main
from zeroize_rewrite._core.knowledge import installed_headers
from zeroize_rewrite._core.plan.analysed import analyse_library
from zeroize_rewrite._core.plan.depths import find_depths
from zeroize_rewrite._core.plan.entries import plan_entries
from zeroize_rewrite._system.development_files import find_headers
from zeroize_rewrite._system.locate import read_library

SOURCE = """
    #include <string.h>
    void set_key(void *context, const void *key) { memcpy(context, key, 32); }
    double half(int n) { return n / 2.0; }
    long wide(long n) { return n << 33; }"""
HEADER = "void set_key(void *, const void *); double half(int); long wide(long);"
FOLDER = "usr/lib/x86_64-linux-gnu"


def build(source, output, *flags, compiler="gcc"):
    output.parent.mkdir(parents=True, exist_ok=True)
    tool(compiler, "-O2", "-w", "-shared", "-fPIC", *flags, "-xc", "-", "-o", output, input=source)
    return output


def planned(library, **options):
    """The entry points by name, and the notes."""
    studied = analyse_library(library, read_library(library), Options(**options))
    entries = plan_entries(studied, find_depths(studied))
    return {entry.names[0]: entry for entry in entries}, studied.knowledge.notes


def kept(library):
    return planned(library)[0]["set_key"].kept


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def installed(tmp_path):
    """A library in a root, with its header and its link. apk lists them without checksums, so a test may edit them."""
    library = build(SOURCE, tmp_path / FOLDER / "libacme.so.1", "-Wl,-soname,libacme.so.1")
    (library.parent / "libacme.so").symlink_to(f"/{FOLDER}/libacme.so.1")
    write(tmp_path / "usr/include/acme.h", HEADER)
    list_in_apk(tmp_path, "usr/include/acme.h")
    return library


def list_in_apk(root, *headers):
    listed = "".join(f"F:{os.path.dirname(name)}\nR:{os.path.basename(name)}\n" for name in headers)
    own, development = f"F:{FOLDER}\nR:libacme.so.1", f"{listed}F:{FOLDER}\nR:libacme.so"
    write(root / "lib/apk/db/installed", f"P:acme\nV:1\n{own}\n\nP:acme-dev\nV:1\n{development}\n\n")


def list_in_dpkg(root, versions=("1.0", "1.0")):
    (root / "lib/apk/db/installed").unlink(missing_ok=True)
    files = {"libacme1": [f"{FOLDER}/libacme.so.1"], "libacme-dev": [f"{FOLDER}/libacme.so", "usr/include/acme.h"]}
    paragraphs = (f"Package: {name}\nVersion: {version}\n" for name, version in zip(files, versions, strict=True))
    write(root / "var/lib/dpkg/status", "\n".join(paragraphs))
    for name, paths in files.items():
        write(root / f"var/lib/dpkg/info/{name}:amd64.list", "".join(f"/{path}\n" for path in paths))
        digest = hashlib.md5((root / paths[-1]).read_bytes()).hexdigest()
        write(root / f"var/lib/dpkg/info/{name}:amd64.md5sums", f"{digest}  {paths[-1]}\n")


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_no_more_than_the_psabi_returns_is_kept(compiler, tmp_path):
    source = result_registers.generate(0).library + SOURCE
    source += "int foreign(int (*call)(void), int n) { return n ? call() : 0; }"
    entries, _ = planned(build(source, tmp_path / "libt.so", compiler=compiler))
    results = {name: entry.spec.clearing.results for name, entry in entries.items()}
    # Four floats leave a vector unread in xmm1, as the half of a wide one from clang would be.
    assert {each.xmm1 for name, each in results.items() if (compiler, name) != ("clang", "f_floats")} == {8}
    assert {name: each.x87 for name, each in results.items() if each.x87} == {"f_extended": 1, "f_complex": 2}


def test_an_x87_result_from_elsewhere_is_kept(tmp_path):
    source = """
        long double other(int);
        __attribute__((noinline)) static long double inner(int n) { return n * 1.5L; }
        long double imported(int n) { return other(n); }
        long double by_pointer(long double (*call)(void)) { return call() * 2; }
        __thread volatile int count;
        long double counted(int n) { long double value = other(n); count++; return value; }
        long double own(int n) { return inner(n); }
        int dropped(int n) { return inner(n) > 3; }"""
    entries, _ = planned(build(source, tmp_path / "libt.so", "-mtls-dialect=gnu2"))
    counts = {name: entry.spec.clearing.results.x87 for name, entry in entries.items()}
    assert counts == {"imported": 2, "by_pointer": 2, "counted": 2, "own": 1, "dropped": 0}


def test_clang_without_avx_still_returns_a_wide_vector_in_two_registers(tmp_path):
    source = "typedef long v __attribute__((vector_size(32))); v twice(v *p) { return *p + *p; }"
    entries, _ = planned(build(source, tmp_path / "libt.so", compiler="clang"))
    assert entries["twice"].spec.clearing.results.xmm1 == 16


def test_installed_headers_settle_the_results(installed, tmp_path):
    assert kept(shutil.copy(installed, tmp_path / "libalone.so")) == ("xmm0", "xmm1")
    entries, notes = planned(installed)
    results = {name: entry.spec.clearing.results for name, entry in entries.items()}
    assert results == {"set_key": Results(), "half": Results(xmm0=8), "wide": Results(rax=8)}
    assert (entries["set_key"].kept, entries["set_key"].results_from, notes) == ((), "header acme.h", [])


def test_one_header_may_need_another(installed, tmp_path):
    headers = {
        "usr/include/acme-2/acme.h": "#define ACME\n#include <parts/keys.h>",
        "usr/include/acme-2/parts/keys.h": f"#ifndef ACME\n#error\n#endif\nsize_t size;{HEADER}",
        "usr/include/acme-2/broken.h": "unknown_t other(void); void set_key(void);",
    }
    for name, text in headers.items():
        write(tmp_path / name, text)
    list_in_apk(tmp_path, *headers)
    assert kept(installed) == ()


USES_ITS_RESULT = "long count(long *p) { return *p += 3; } double scale(double *p) { return *p *= 3; }"


def assert_results_stay(library):
    results = {name: entry.spec.clearing.results for name, entry in planned(library)[0].items()}
    assert results["count"].rax == 8 and results["scale"].xmm0 >= 8


def test_a_header_that_no_package_database_lists_is_not_used(tmp_path):
    """It is that of an older version, and the code looks the same whether or not it returns the value."""
    write(tmp_path / "opt/include/acme.h", "void count(long *); void scale(double *);")
    assert_results_stay(build(USES_ITS_RESULT, tmp_path / "opt/lib/libacme.so"))


@pytest.mark.parametrize(
    "header",
    [
        "#ifdef X\nlong count(long *);\n#else\nvoid count(long *);\n#endif",
        "#define own count\n#ifdef X\nlong own(long *);\n#else\nvoid own(long *);\n#endif",
        "#ifdef X\nlong\n#else\nvoid\n#endif\ncount(long *);",
        "#ifdef X\ntypedef double real;\n#else\ntypedef int real;\n#endif\ntypedef real v; v scale(double *);",
        "#ifdef X\n#define STATUS long\n#else\n#define STATUS void\n#endif\nSTATUS count(long *);",
    ],
)
def test_a_result_that_a_macro_chooses_is_kept(header, installed, tmp_path):
    write(tmp_path / "usr/include/acme.h", f"{header}\n{HEADER}")
    assert_results_stay(build(SOURCE + USES_ITS_RESULT, installed))
    assert kept(installed) == ()


def test_a_vector_that_clang_returns_in_four_registers_is_not_cut(tmp_path):
    source = """
        typedef long v __attribute__((vector_size(64)));
        v twice(v *p) { return *p + *p; }
        v used(v *p) { return *p += *p; }
        void clears(void) { __asm__("pxor %xmm0,%xmm0; pxor %xmm1,%xmm1; pxor %xmm2,%xmm2; pxor %xmm3,%xmm3"); }
        void copies(v *to, v *from) { *to = *from; }"""
    for flags, expected in ((["-g"], {"twice", "used"}), (["-g", "-mavx2"], {"twice", "used"}), ([], {"twice"})):
        entries, _ = planned(build(source, tmp_path / "libt.so", *flags, compiler="clang"))
        assert {name for name, entry in entries.items() if entry.grade == "uncovered"} == expected


def test_gccs_dwarf_may_hide_the_microsoft_convention(tmp_path):
    source = """
        struct two { double a, b; };
        __attribute__((ms_abi)) double half(double x) { return x / 2; }
        __attribute__((ms_abi)) struct two in_memory(void) { return (struct two){1, 2}; }"""
    entries, _ = planned(build(source, tmp_path / "libt.so", "-g"))
    half, in_memory = (entries[name].spec.clearing for name in ("half", "in_memory"))
    assert (half.microsoft, half.results, in_memory.microsoft, in_memory.results.rax) == (
        True,
        Results(xmm0=8),
        True,
        8,
    )


@pytest.mark.parametrize(
    "header",
    [
        "void set_key(void *, const void *); void half(int);",
        "void set_key(void *, const void *); double wide(long);",
        "void set_key(void *, const void *); real half(int);",
        f'#include "missing.h"\n{HEADER}',
        f'#include "/dev/zero"\n{HEADER}',
        f'#include "pipe"\n{HEADER}',
    ],
)
def test_a_header_that_does_not_fit_or_parse_clears_nothing(header, installed, tmp_path, monkeypatch):
    monkeypatch.setattr(installed_headers, "_MOST_SECONDS", 2)
    os.mkfifo(tmp_path / "usr/include/pipe")
    write(tmp_path / "usr/include/acme.h", header)
    entries, notes = planned(installed)
    assert {entry.results_from for entry in entries.values()} == {"inference"}
    assert "the installed headers were not used" in notes[0]


def test_a_narrower_type_in_a_header_cuts_no_result(installed, tmp_path):
    write(tmp_path / "usr/include/acme.h", "float half(int); char wide(long);")
    entries, _ = planned(installed)
    assert [entries[name].spec.clearing.results for name in ("half", "wide")] == [Results(xmm0=8), Results(rax=8)]


def test_the_result_of_a_last_callee_is_kept_whatever_the_header_says(installed, tmp_path):
    source = """
        __attribute__((noinline)) static double inner(int n) { return n / 2.0; }
        double half(int n) { return inner(n); }"""
    write(tmp_path / "usr/include/acme.h", "void half(int);")
    half = planned(build(source, installed))[0]["half"]
    assert half.kept == ("xmm0",)
    assert half.spec.clearing.results.xmm0 >= 8


def test_the_headers_of_another_version_are_not_used(installed):
    newer = shutil.copy(installed, installed.with_name("libacme.so.2"))
    assert (kept(installed), kept(newer)) == ((), ("xmm0", "xmm1"))
    installed.with_name("libacme.so").unlink()
    assert kept(installed) == ("xmm0", "xmm1")


def test_dpkg_says_which_headers_are_the_librarys(installed, tmp_path):
    write(tmp_path / "usr/include/other.h", "double set_key(void);")
    list_in_dpkg(tmp_path)
    assert find_headers(installed, None).files == (tmp_path / "usr/include/acme.h",)
    list_in_dpkg(tmp_path, ("1.0", "1.1"))
    assert find_headers(installed, None) is None
    for changed in (installed, tmp_path / "usr/include/acme.h"):
        list_in_dpkg(tmp_path)
        changed.write_bytes(changed.read_bytes() + b"\n")
        assert find_headers(installed, None) is None


def test_apk_says_so_too(installed, tmp_path):
    write(tmp_path / "usr/include/other.h", "double set_key(void);")
    assert find_headers(installed, None).files == (tmp_path / "usr/include/acme.h",)


def test_a_copy_of_an_installed_library_has_its_headers(tmp_path):
    copy = shutil.copy(INSTALLED["libsodium"].path, tmp_path / "libsodium.so.23")
    assert "sodium.h" in {path.name for path in find_headers(copy, copy.name).files}


def test_a_package_has_its_headers_inside(installed, tmp_path, capsys):
    tool("tar", "-cf", tmp_path / "acme.tar", "-C", tmp_path, "usr", "lib")
    assert main([str(tmp_path / "acme.tar"), "--add", "libacme", "--no-cache", "-o", str(tmp_path / "out.tar")]) == 0
    assert "every entry point is covered, but only `app` wipes" in capsys.readouterr().out.splitlines()[0]


def test_a_profile_spares_the_search(monkeypatch):
    monkeypatch.delattr(installed_headers, "find_headers")
    path = INSTALLED["libsodium"].path
    assert installed_headers.useful_headers(path, read_library(path)) is None


def test_the_cache_key_follows_the_headers(installed, tmp_path):
    keys = [cache_key(installed, {}, Options(), None, None, False)]
    write(tmp_path / "usr/include/acme.h", "int set_key(void);")
    keys.append(cache_key(installed, {}, Options(), None, None, False))
    (tmp_path / "usr/include/acme.h").unlink()
    assert len({*keys, cache_key(installed, {}, Options(), None, None, False)} - {None}) == 3
