"""Files that other tools have edited can be hardened, and hardened files suit the usual tools."""

import re
import shutil
import struct
import sys

import pytest
from elftools.elf.constants import P_FLAGS
from elftools.elf.elffile import ELFFile
from support.building import DRIVERS, GCC, Toolchain, header, need, tool
from support.running import assert_no_secret, assert_stack_clean, run, run_both
from zeroize_analysis.elf.image import Image
from zeroize_rewrite import Options, VerificationError, rewrite, verify
from zeroize_rewrite._core.manifest import read_manifest
from zeroize_rewrite._core.verify.accounts.whole_file import account_for_bytes

LINKED_BY = [pytest.param(Toolchain(linker=name), id=name) for name in ("bfd", "gold", "lld", "mold")]
CET = Toolchain(flags="-O2 -fcf-protection=full -Wl,-z,ibt,-z,shstk,-z,now")
LONG_PATH = "$ORIGIN/../" + "vendored.libs/" * 400  # makes patchelf move the tables to a new segment


def remove_section_headers(path):
    """As sstrip does: the file ends with its last segment."""
    with path.open("r+b") as file:
        end = max(segment["p_offset"] + segment["p_filesz"] for segment in ELFFile(file).iter_segments())
        file.truncate(end)
        for offset, field in ((0x28, struct.pack("<Q", 0)), (0x3C, struct.pack("<HH", 0, 0))):
            file.seek(offset)
            file.write(field)


def vendor_like_auditwheel(path):
    tool("patchelf", "--set-soname", f"{path.stem}-1a2b3c4d.so", path)
    tool("patchelf", "--force-rpath", "--set-rpath", "$ORIGIN/../package.libs", path)
    tool("patchelf", "--add-needed", "libm.so.6", path)


def split_debug_information(path):
    tool("objcopy", "--only-keep-debug", path, f"{path}.debug")
    tool("objcopy", "--strip-debug", f"--add-gnu-debuglink={path}.debug", path)


EDITS = {
    "strip": lambda path: tool("strip", path),
    "strip-unneeded": lambda path: tool("strip", "--strip-unneeded", "-R", ".comment", path),
    "eu-strip": lambda path: tool("eu-strip", path),
    "objcopy": lambda path: tool("objcopy", path),
    "debuglink": split_debug_information,
    "patchelf": lambda path: tool("patchelf", "--set-rpath", LONG_PATH, path),
    "auditwheel": vendor_like_auditwheel,
    "no-section-headers": remove_section_headers,
}


def edited_copy(library, directory, edit):
    copy = directory / library.name
    shutil.copy(library, copy)
    EDITS[edit](copy)
    return copy


@pytest.mark.parametrize("edit", ["patchelf", "auditwheel", "no-section-headers"])
@pytest.mark.parametrize("sample", ["linkage", "unwinding"])
def test_an_edited_input_is_hardened(workshop, harden, tmp_path, sample, edit):
    stock = edited_copy(workshop.library(sample), tmp_path, edit)
    assert_no_secret(*run_both(workshop.driver(sample), stock, harden(stock, headers=(header(sample),)).path))


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("toolchain", LINKED_BY)
@pytest.mark.parametrize("sample", ["linkage", "unwinding"])
def test_the_output_survives_editing(workshop, harden, tmp_path, sample, toolchain, edit):
    stock = workshop.library(sample, toolchain)
    edited = edited_copy(harden(stock, headers=(header(sample),)).path, tmp_path, edit)
    assert_no_secret(*run_both(workshop.driver(sample), stock, edited))


@pytest.mark.parametrize("linker", ["bfd", "gold", "lld", "mold"])
def test_programs_link_against_the_output(workshop, harden, linker):
    need(f"ld.{linker}")
    stock = workshop.library("linkage")
    hardened = harden(stock).path
    driver = workshop.program(DRIVERS / "linkage.c", hardened, f"-fuse-ld={linker}")
    assert_stack_clean(*run_both(driver, stock, hardened))


def test_ldconfig_finds_the_soname(workshop, harden, tmp_path):
    shutil.copy(harden(workshop.library("linkage")).path, tmp_path / "liblinkage.so.1.2")
    tool("/sbin/ldconfig", "-n", tmp_path)  # -n: this directory alone, and no cache
    assert (tmp_path / "liblinkage.so").resolve().name == "liblinkage.so.1.2"


def complaints(library):
    """With the numbers left out, since sections and symbols may be renumbered."""
    printed = tool("sh", "-c", 'eu-elflint --gnu-ld --quiet "$0"; readelf --all --wide "$0" 2>&1 >/dev/null', library)
    return {re.sub(r"\[ ?\d+\]|\b\d+\b", "N", line) for line in printed.splitlines()}


@pytest.mark.parametrize("toolchain", LINKED_BY)
@pytest.mark.parametrize("sample", ["linkage", "unwinding"])
def test_elflint_and_readelf_find_nothing_new(workshop, harden, sample, toolchain):
    need("eu-elflint")
    stock = workshop.library(sample, toolchain)
    assert complaints(harden(stock).path) - complaints(stock) == set()


def interface(library):
    """What a program or a package manager sees: names with their versions and kinds, and dependencies."""
    listing = tool("readelf", "--dyn-syms", "--wide", library).replace("<OS specific>: 10", "IFUNC")
    rows = (line.split() for line in listing.splitlines()[3:])
    # A weak import asks nothing of the system, and the trampolines have some for the unwinder.
    symbols = {(*row[3:6], row[6] == "UND", *row[7:8]) for row in rows if row[4:7:2] != ["WEAK", "UND"]}
    dynamic = re.findall(r"\((?:NEEDED|SONAME|TEXTREL|FLAGS|FLAGS_1)\).*", tool("readelf", "--dynamic", library))
    return {*symbols, *dynamic}


@pytest.mark.parametrize("toolchain", LINKED_BY)
def test_symbols_versions_and_dependencies_stay(workshop, harden, toolchain):
    stock = workshop.library("linkage", toolchain)
    assert interface(harden(stock).path) ^ interface(stock) == set()


@pytest.mark.parametrize("toolchain", LINKED_BY)
def test_code_and_data_stay_in_place_and_no_segment_is_writable_and_executable(workshop, harden, toolchain):
    stock = workshop.library("linkage", toolchain)
    with stock.open("rb") as old, harden(stock).path.open("rb") as new:
        before, after = ELFFile(old), ELFFile(new)
        for name in (".text", ".data", ".bss", ".tdata", ".got"):
            assert after.get_section_by_name(name)["sh_addr"] == before.get_section_by_name(name)["sh_addr"]
        both = P_FLAGS.PF_W | P_FLAGS.PF_X
        assert [segment.header for segment in after.iter_segments() if segment["p_flags"] & both == both] == []
        assert len(list(after.iter_segments("PT_GNU_STACK"))) == 1


def test_the_same_input_gives_the_same_bytes_and_is_not_changed(workshop, tmp_path):
    stock = workshop.library("depth")
    original = stock.read_bytes()
    rewrite(stock, tmp_path / "first.so", options=Options())
    tool("env", "PYTHONHASHSEED=1", sys.executable, "-m", "zeroize_rewrite", stock, "-o", tmp_path / "second.so")
    assert (tmp_path / "first.so").read_bytes() == (tmp_path / "second.so").read_bytes()
    assert stock.read_bytes() == original


def test_cet_marks_are_kept_and_honoured(workshop, harden):
    plain, stock = workshop.library("signals"), workshop.library("signals", CET)
    hardened = harden(stock, protection_keys="off").path  # the driver's handler reads the call's stack
    assert "IBT, SHSTK" in tool("readelf", "--notes", hardened)

    driver = workshop.program(DRIVERS / "control_flow.c", plain)
    assert run(driver, plain).figures["unmarked"], "the check must notice a library built without CET"
    before, after = run_both(driver, stock, hardened)
    assert after.figures["returns"] > before.figures["returns"]
    assert [(one.figures["unpaired"], one.figures["unmarked"]) for one in (before, after)] == [(0, 0), (0, 0)]


VALGRIND_SCENARIOS = {
    "conventions": ("stack_arguments", "tail_calls", "structs", "integer_results", "callbacks", "variadics"),
    "depth": ("recursion", "alloca", "variadic", "tables", "hole", "rare_path", "reentry"),
    "unwinding": ("exceptions", "exceptions_from_callbacks", "backtraces", "longjmps"),
    "signals": ("one_signal", "handler_calls_the_library"),
}


@pytest.mark.parametrize("sample", VALGRIND_SCENARIOS)
def test_valgrind_is_quiet(workshop, harden, extra_options, sample):
    stock = workshop.library(sample)
    under = "valgrind", "--quiet", "--error-exitcode=9"
    names = VALGRIND_SCENARIOS[sample]
    # docs/isolation.md names this warning, about the request that finds where a variadic call's stack ends.
    warning = "sigprocmask: unknown 'how' field -1" if "isolate" in extra_options and sample == "conventions" else None
    run_both(workshop.driver(sample), stock, harden(stock).path, *names, under=under, warning=warning, UNMEASURED="1")


def gdb(driver, library, scenario, *commands):
    setup = f"set environment LD_LIBRARY_PATH={library.parent}", "set environment UNMEASURED=1"
    script = [word for command in (*setup, "set breakpoint pending on", *commands) for word in ("-ex", command)]
    return tool("gdb", "-nx", "-batch", "-iex", "set debuginfod enabled off", *script, "--args", driver, scenario)


@pytest.mark.parametrize("stripped", [False, True])
def test_gdb_backtraces_pass_through(workshop, harden, stripped):
    """Stops in a callback under a bounded, a recursive and a variadic export."""
    stock = workshop.library("unwinding", Toolchain(stripped=stripped))
    commands = "break take_backtrace", "run", "bt", "continue", "bt", "continue", "bt"
    traces = gdb(workshop.driver("unwinding"), harden(stock).path, "backtraces", *commands).split("\n#0 ")[1:]
    assert len(traces) == 3
    for trace in traces:
        assert "passes_through" in trace
        assert re.search(r"scenario_backtraces .*\bmain \(", trace, re.DOTALL), trace
        assert stripped or "??" not in trace
    assert re.search(
        r" in passes_through .*\n(.* in zeroize\.isolated_.*\n)?.* in (zeroize\.)?passes_through ", traces[0]
    ), traces[0]


@pytest.mark.parametrize("export", ["brief", "brief_recursion", "brief_variadic"])
def test_gdb_finds_the_caller_from_every_instruction(workshop, harden, tmp_path, export):
    """What a profiler or a crash needs: the unwind rules hold all the way through a trampoline."""
    script = tmp_path / "step.gdb"
    script.write_text(
        f'break prepare_call if $_streq(name, "{export}")\nrun\ndelete\n'
        "tbreak *function\ncontinue\n"
        "set $caller = *(void **) $rsp\n"
        "while $pc != $caller\n  echo STEP\\n\n  bt\n  stepi\nend\n"
    )
    hardened = harden(workshop.library("signals")).path
    steps = gdb(workshop.driver("signals"), hardened, "once_each", f"source {script}").split("STEP\n")[1:]
    assert len(steps) > 50
    assert [step for step in steps if " main (" not in step][:3] == []


KEY_USER = """
    #include <stdio.h>
    #include <string.h>
    __attribute__((noinline)) long op(long n) { volatile char frame[900]; frame[n] = 7; return frame[n]; }
    int main(void) {
        char end[8] = "";
        FILE *self = fopen("/proc/self/exe", "r");
        fseek(self, -7, SEEK_END), fread(end, 1, 7, self);
        printf("%ld %d", op(5), !strcmp(end, "PAYLOAD"));
    }"""


def code_first(tmp_path):
    """The layout of `ld --rosegment`, from a linker that may be too old for that option."""
    (tmp_path / "first.ld").write_text("SECTIONS { .text : { *(.text .text.*) } } INSERT BEFORE .gnu.hash;")
    return f"-Wl,-z,noseparate-code,-T,{tmp_path / 'first.ld'}"


def assert_accounted_for(stock, hardened):
    image = Image(hardened.read_bytes())
    account_for_bytes(Image(stock.read_bytes()), image, read_manifest(image))


@pytest.mark.parametrize("edit", ["strip", "eu-strip", "objcopy", "debuglink"])
@pytest.mark.parametrize("sample", ["linkage", "unwinding"])
def test_code_right_behind_the_program_headers(workshop, tmp_path, sample, edit):
    stock = workshop.library(sample, GCC, workshop.once("code-first", (), code_first))
    hardened = tmp_path / "hardened" / stock.name
    rewrite(stock, hardened, options=Options(headers=[header(sample)]))
    assert Image(hardened.read_bytes()).segment_table != Image(stock.read_bytes()).segment_table
    assert complaints(hardened) - complaints(stock) == set()
    edited = edited_copy(hardened, tmp_path, edit)
    assert_accounted_for(stock, edited)
    assert_no_secret(*run_both(workshop.driver(sample), stock, edited))


@pytest.mark.parametrize("edit", ["strip", "eu-strip"])
@pytest.mark.parametrize("kind", ["-pie", "-no-pie", "-static"])
def test_a_program_whose_headers_have_moved_can_be_stripped(tmp_path, kind, edit):
    stock, hardened = tmp_path / "stock", tmp_path / "hardened"
    layout = [] if kind == "-static" else [code_first(tmp_path)]
    tool("gcc", "-O2", "-w", kind, *layout, "-xc", "-", "-o", stock, input=KEY_USER)
    rewrite(stock, hardened, options=Options(entries=["op"]))
    EDITS[edit](hardened)
    assert_accounted_for(stock, hardened)
    assert tool(hardened) == "7 0"


@pytest.mark.parametrize("has_sections", [True, False])
def test_a_payload_stays_at_the_end_and_at_its_offset(tmp_path, has_sections):
    stock, hardened, payload = tmp_path / "stock", tmp_path / "hardened", b"\1" * 5000 + b"PAYLOAD"
    tool("gcc", "-O2", "-w", "-rdynamic", "-xc", "-", "-o", stock, input=KEY_USER)
    if not has_sections:
        remove_section_headers(stock)
    offset = stock.stat().st_size
    stock.write_bytes(stock.read_bytes() + payload)
    rewrite(stock, hardened, options=Options(entries=["op", "main"]))
    assert tool(hardened) == tool(stock) == "7 1"
    assert hardened.read_bytes()[offset:].startswith(payload)
    hardened.write_bytes(hardened.read_bytes()[: -len(payload)])
    with pytest.raises(VerificationError, match="does not end with the 5,007 bytes"):
        verify(stock, hardened)
