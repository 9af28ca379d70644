"""What a rewrite prints: a verdict, one screen, and advice that fits the kind of file."""

from pathlib import Path

import pytest
from msgspec.structs import replace
from support.building import tool
from zeroize_analysis.elf.image import Image
from zeroize_rewrite._cli import main
from zeroize_rewrite._commands.rewrite.advice import how_to_load
from zeroize_rewrite._console.shorten import readable
from zeroize_rewrite._console.summary import summary
from zeroize_rewrite._reports.limits import DEEP_POINTER
from zeroize_rewrite._reports.model import BoundaryFacts, PointerImport

MOST_LINES, MOST_BYTES = 40, 4096
CLOSING_LINES, CLOSING_BYTES = 6, 900  # what the command adds to a summary


def assert_one_screen(lines, lines_to_spare=0, bytes_to_spare=0):
    assert len(lines) <= MOST_LINES - lines_to_spare
    assert len("\n".join(lines).encode()) <= MOST_BYTES - bytes_to_spare


@pytest.fixture
def report(workshop, harden):
    return replace(harden(workshop.library("small"), returns="scalar").report, limits=[], left_to_run=[])


def crowded(report, name):
    """10,000 entry points with long names, dozens of different troubles and long notes."""
    names = [f"_ZN4acme{len(str(n)) + 40}{'method' * 6}long{n}Ev" for n in range(10000)]
    plain = report.entry("length")
    entries = [replace(plain, name=name, kept=["rax"], remedy="--header FILE") for name in names]
    for n in range(0, 600, 2):
        reason = f"trouble {n % 50} at {n:#x}"
        entries[n] = replace(entries[n], grade="uncovered", trampoline=None, kept=[], reason=reason, remedy="a waive")
    notes = [f"{name} has note {n}: {', '.join(names)}" for n in range(9)]
    return replace(report, input=replace(report.input, path=name), entries=entries, notes=notes)


def test_the_verdict_comes_first(report):
    verdict, *rest = summary([report], strict=False)
    assert verdict == "Hardened libsmall.so: every entry point is covered."
    assert f"stack: a hardened call touches at most {report.extra_stack:,} bytes more than the stock one" in rest


@pytest.mark.parametrize(
    ("change", "ending"),
    [
        ({"grade": "waived", "trampoline": None}, ": every entry point is covered except 1 waived."),
        ({"kept": ["rdx"]}, ", but some result registers are not cleared."),
        ({"hands_over": "a jump at 0x1000"}, ", but some calls hand over to code that is not wiped after."),
        ({"grade": "uncovered", "trampoline": None}, ", with gaps (exit 1): 1 entry point uncovered."),
        ({"not_isolated": "it is variadic"}, ", with gaps (exit 1): 1 entry point not isolated."),
    ],
)
def test_the_verdict_hides_no_gap(report, change, ending):
    changed = replace(report, entries=[replace(report.entries[0], **change), *report.entries[1:]])
    assert next(summary([changed], strict=False)).endswith(ending)
    assert next(summary([report, changed], strict=False)).endswith(ending)


def test_the_verdict_names_every_limit_that_applies(report):
    boundary = BoundaryFacts(found_by=["AES"], functions=1, analysed=1, in_file=9, every_function=False, left_out={})
    limited = replace(
        report,
        entries=[replace(report.entry("length"), kept=["rdx"], hands_over="a jump at 0x1000")],
        weakened=["--clear leaves the flags as they are"],
        boundary=boundary,
        pointer_imports=[PointerImport("printf", None, size=6144, wiped=1024)],
    )
    verdict, *rest = summary([limited], strict=False)
    assert all(limit in verdict for limit in ("weakened", "result registers", "hand over", "2 more limits below"))
    assert rest[:2] == ["limit: code outside the boundary does not wipe", f"limit: {DEEP_POINTER}"]
    assert any(line.startswith("may hand over") and line.endswith(": length") for line in rest)


def test_a_gap_hides_no_limit(report):
    entries = [replace(report.entries[0], grade="uncovered", trampoline=None), replace(report.entries[1], kept=["rdx"])]
    assert (
        list(summary([replace(report, entries=entries)], strict=False))[1]
        == "limits: some result registers are not cleared"
    )


def test_the_verdict_names_a_free_that_is_not_wiped(tmp_path, capsys):
    source = "void free(void *); void (*releaser)(void *) = free; void drop(void *block) { releaser(block); }"
    tool("gcc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libdrop.so", input=source)
    assert main([str(tmp_path / "libdrop.so"), "--wipe-heap", "--dry-run"]) == 0
    assert "limit: a block that is released through a pointer is not wiped" in capsys.readouterr().out.splitlines()


@pytest.mark.parametrize("libraries", [1, 30])
def test_a_crowded_report_fits_one_screen(report, libraries):
    first = crowded(report, "lib0.so")
    reports = [replace(first, input=replace(first.input, path=f"lib{n}.so")) for n in range(libraries)]
    lines = list(summary(reports, strict=True))
    assert_one_screen(lines, CLOSING_LINES, CLOSING_BYTES)
    assert f"{300 * libraries:,} entry points uncovered" in lines[0]
    assert "acme::methodmethod" in "".join(lines) and "_ZN" not in "".join(lines)


@pytest.mark.slow
def test_the_summary_of_gnutls_fits_one_screen(tmp_path, capsys):
    assert main(["libgnutls.so.30", "-o", f"{tmp_path}/", "--strict"]) == 1
    assert_one_screen(capsys.readouterr().out.splitlines())


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("crypto_sign", "crypto_sign"),
        ("_ZN4acme4signEPKhm", "acme::sign(unsigned char const*, unsigned long)"),
        ("_ZN4acme4signEv@ACME_1", "acme::sign()@ACME_1"),
        ("_ZN4core3ptr13drop_in_place17h1234567890abcdefE", "core::ptr::drop_in_place"),
        ("_RNvCs15kBYyAo9fc_4acme4sign.llvm.123", "acme::sign"),
        ("_ZN3cut", "_ZN3cut"),
    ],
)
def test_names_are_shown_as_in_the_source(name, shown):
    assert readable(name) == shown


def test_a_name_that_doubles_with_each_part_is_left_mangled():
    def name(parts):
        return "_Z1f1aIiE" + "".join(f"S_IS{n}_S{n}_E" for n in "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ"[:parts])

    assert readable(name(2)) == "f(a<int>, a<a<int>, a<int>>, a<a<a<int>, a<int>>, a<a<int>, a<int>>>)"
    assert readable(name(36)).startswith("_Z1f1a")


def build(folder, name, exports, *flags):
    source = "".join(f"long {export}(long a) {{ return a + {n}; }}" for n, export in enumerate(exports.split()))
    tool("gcc", "-shared", "-fPIC", "-xc", "-", *flags, "-o", folder / name, input=source)
    return folder / name


@pytest.mark.parametrize(
    ("name", "exports", "expected"),
    [
        ("libacme.so.1", "sign", ["run LD_LIBRARY_PATH=/out your-program"]),
        ("_acme.abi3.so", "PyInit__acme", ["Python loads a module by its path"]),
        ("acme.node", "sign", ["Node loads an addon by its path"]),
        ("libacme.so", "napi_register_module_v1", ["Node loads an addon by its path"]),
        ("libacme.so", "Java_Acme_sign", ["-Djava.library.path=/out"]),
        ("libacme.so", "C_GetFunctionList", ["give /out/libacme.so as the PKCS#11 module"]),
        ("libacme.so.0", "C_GetFunctionList", ["PKCS#11", "LD_LIBRARY_PATH=/out"]),
        ("acme.so", "OSSL_provider_init", ["module = /out/acme.so"]),
        ("acme.so", "bind_engine", ["dynamic_path = /out/acme.so"]),
        ("libacme-0123abcd.so.1", "sign", ["by RPATH"]),
        ("mod_acme.so", "sign", ["point its host at /out/mod_acme.so"]),
    ],
)
def test_the_advice_fits_the_kind_of_file(tmp_path, name, exports, expected):
    stock = build(tmp_path, name, exports, f"-Wl,-soname,{name}")
    ways = list(how_to_load(stock, Path("/out", name), Image(stock.read_bytes())))
    assert all(text in way for text, way in zip(expected, ways, strict=True))
    assert any("LD_LIBRARY_PATH" in way for way in ways) == any("LD_LIBRARY_PATH" in text for text in expected)


def test_the_advice_for_a_copy_that_the_loader_would_not_find(workshop):
    stock = workshop.library("small")
    (way,) = how_to_load(stock, Path("/a:b/out.so"), Image(stock.read_bytes()))
    assert way.startswith("name the copy libsmall.so, then move it") and "/a:b" not in way


def test_the_advised_command_loads_the_copy(workshop, tmp_path, capsys):
    stock, folder = workshop.library("small"), tmp_path / "it's $here"
    tool("gcc", "-xc", "-", "-xnone", "-Wl,--no-as-needed", stock, "-o", tmp_path / "user", input="int main(){}")
    module = build(tmp_path, "_acme.so", "PyInit__acme")
    assert main([str(stock), str(module), "-o", str(folder)]) == 0
    ways = dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines() if line.startswith("to use"))
    assert ways["to use _acme.so"].startswith("Python")
    command = ways["to use libsmall.so"].removeprefix("run ").replace("your-program", "ldd user")
    assert f"{folder}/libsmall.so" in tool("sh", "-c", command, cwd=tmp_path)
