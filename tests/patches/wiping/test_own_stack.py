"""A call keeps all that it needs on its own stack, and takes little more of that than before."""

import pytest
from elftools.elf.elffile import ELFFile
from support.building import DRIVERS, INCLUDES, Toolchain, header, sample_file, tool
from support.installed import INSTALLED
from support.running import assert_clean, assert_no_secret, run_both, scenarios, uncovered
from zeroize_rewrite import InputError, Options, rewrite
from zeroize_rewrite._cli import main

OPTIMISED = "-O2"


@pytest.fixture
def events(workshop, harden):
    def events(scenario, **options):
        stock = workshop.library("events")
        driver = workshop.program(DRIVERS / "events.c", stock, OPTIMISED, "-fomit-frame-pointer")
        return run_both(driver, stock, harden(stock, **options).path, scenario)

    return events


@pytest.mark.parametrize("options", [{}, {"headers": (header("events"),)}], ids=["unknown", "declared"])
def test_tail_calls_between_library_and_callback_take_no_stack(events, options):
    assert events("endless_tail_calls", **options)[1].output.endswith(": 7\n")


def test_arguments_that_were_never_counted_reach_a_callback(workshop, harden, events):
    before, after = events("forwarded_arguments")
    assert after.output.endswith(": 861\n")
    assert before.calls[0].secret_on_stack > after.calls[0].secret_on_stack == 0
    assert "arguments are unknown" in harden(workshop.library("events")).report.entry("dispatch_eight").hands_over


def test_with_a_declaration_the_frame_stays_until_the_callback_returns(workshop, harden, events):
    options = {"headers": (header("events"),)}
    assert_clean(*events("forwarded_arguments", **options))
    assert harden(workshop.library("events"), **options).report.entry("dispatch_eight").hands_over is None


def test_a_collector_finds_what_the_caller_keeps_in_registers(events):
    assert [run.figures["seen"] for run in events("collector")] == [5, 5]


def test_many_open_calls_need_no_system_call(events):
    assert [run.figures["status"] for run in events("no_system_calls", isolate=False)] == [0, 0]


@pytest.mark.parametrize("options", [{}, {"skip": ("notify",)}], ids=["wrapped", "waived"])
def test_a_hint_from_an_unmapped_frame_is_not_followed(events, options):
    assert events("shrunken_stack", **options)[1].output.count(": 10100") == 3


def test_an_exception_passes_under_a_private_unwinder(workshop, harden, tmp_path):
    """The plug-in's own copy of libgcc's unwinder lies next to the process's, whose functions must not be called."""
    stock, plugin = workshop.library("events"), tmp_path / "libplugin.so"
    source = """#include "events.h"
        extern "C" int attempt() { try { notify(3, [] { throw 7; }); } catch (int code) { return code; } return 0; }"""
    private = "-static-libstdc++", "-static-libgcc", "-Wl,--exclude-libs,ALL,--gc-sections"
    tool("g++", "-shared", "-fPIC", *INCLUDES, "-xc++", "-", "-xnone", stock, *private, "-o", plugin, input=source)
    main = '#include <stdio.h>\nint attempt(void); int main(void) { return printf("%d", attempt()) < 0; }'
    link = "-Wl,--no-as-needed", "-lm", plugin, "-lgcc_s", stock
    tool("gcc", "-xc", "-", "-xnone", *link, "-o", tmp_path / "main", input=main)
    assert tool(tmp_path / "main", env={"LD_LIBRARY_PATH": str(harden(stock).path.parent)}) == "7"


def test_exports_of_other_conventions_are_left_uncovered(workshop, harden):
    reasons = uncovered(harden(workshop.library("other_conventions")).report)
    odd = {"saves_nothing", "jumps_to_saves_nothing", "argument_in_rbp", "argument_in_r11", "__regcall3__pair"}
    assert reasons.keys() == odd
    assert all("another calling convention" in reason for reason in reasons.values())


def extra_depths(workshop, harden, sample, bind_now="", **options):
    stock = workshop.library(sample)
    hardened = harden(stock, headers=(header(sample),), returns="scalar", **options)
    # Where the stock call is interrupted or called into again, its own use of the stack says too little.
    names = [name for name in scenarios(sample) if "reentry" not in name and name != "through_libc"]
    before, after = run_both(workshop.driver(sample), stock, hardened.path, *names, LD_BIND_NOW=bind_now)
    extra = max(new.depth - old.depth for old, new in zip(before.calls, after.calls, strict=True))
    return hardened.report, extra, (before, after)


@pytest.mark.parametrize("sample", ["depth", "conventions"])
def test_no_call_touches_more_than_the_report_says(workshop, harden, sample):
    # Under --distrust-hints the report counts a recursion once; tests/test_misled_marks.py checks that figure.
    report, extra, _ = extra_depths(workshop, harden, sample, distrust_hints=False)
    assert 0 < extra <= report.extra_stack
    assert report.weakened == []


def test_only_the_path_that_calls_a_deep_import_pays_for_it(tmp_path, capsys):
    source = """#include <stdio.h>
        int parse(const char *text) { long double n = 0; if (*text) sscanf(text, "%Lf", &n); return n; }"""
    tool("gcc", "-shared", "-fPIC", "-O2", "-Wl,-z,now", "-xc", "-", "-o", tmp_path / "a.so", input=source)
    report = rewrite(tmp_path / "a.so", dry_run=True)
    assert report.usual_extra_stack < 7000 < 20_000 < report.extra_stack
    main([str(tmp_path / "a.so"), "--dry-run"])
    assert f"and {report.usual_extra_stack:,} unless it calls __isoc99_sscanf" in capsys.readouterr().out


SMALL_STACK = """
    #include <stdio.h>
    #include <string.h>
    long op(const char *);
    static struct { unsigned char neighbour[32768], stack[16384]; } memory __attribute__((aligned(16)));
    static void call(void) { op("%x"); }
    int main(void) {
        memset(&memory, 0x77, sizeof memory);
        void *top = &memory + 1, *function = call;
        asm volatile("mov %%rsp, %%rbx; mov %0, %%rsp; call *%1; mov %%rbx, %%rsp" : "+a"(top), "+c"(function)
                     : : "rbx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11", "memory");
        size_t kept = 0;
        while (((unsigned char *)&memory)[kept] == 0x77) kept++;
        printf("%zu", sizeof memory - kept);
    }"""


@pytest.mark.parametrize("compiler", ["gcc", "musl-gcc"])
@pytest.mark.parametrize(
    ("frame", "call"),
    [
        (1500, 'sscanf("2a", "%x", frame)'),
        (1500, 'sscanf("2a", format, frame)'),
        (1500, 'sscanf("%Lf 2a", "%%Lf %[^%Lf]", frame)'),
        (1500, "snprintf(frame, 9, format, 42)"),
        (3600, "sysconf(_SC_PAGESIZE)"),
        (500, "realpath(0, frame)"),
    ],
)
def test_a_call_of_4_kib_runs_on_a_stack_of_16(tmp_path, compiler, frame, call):
    source = f"""#include <stdio.h>\n#include <stdlib.h>\n#include <unistd.h>
        long op(const char *format) {{
            char frame[{frame}] = "";
            asm("" : : "r"(frame) : "memory");
            return !{call};
        }}"""
    stock, program, flags = tmp_path / "libop.so", tmp_path / "main", ("-O2", "-w", "-Wl,-z,now", "-xc", "-")
    tool(compiler, "-shared", "-fPIC", *flags, "-o", stock, input=source)
    tool(compiler, *flags, f"-L{tmp_path}", "-lop", "-o", program, input=SMALL_STACK)
    rewrite(stock, tmp_path / "hardened" / stock.name)
    before, after = (int(tool(program, env={"LD_LIBRARY_PATH": tmp_path / each})) for each in (".", "hardened"))
    assert before <= 4096 or compiler == "musl-gcc"
    assert before < after <= (16384 if before <= 4096 else before + 12288)


@pytest.mark.parametrize("limit", [512, 2048, 6000])
@pytest.mark.parametrize("sample", ["depth", "conventions"])
def test_a_limit_is_kept_and_what_it_weakens_is_named(workshop, harden, sample, limit):
    options = {"extra_stack": limit, "distrust_hints": False} | ({} if limit > 512 else {"isolate": False})
    report, extra, runs = extra_depths(workshop, harden, sample, **options)
    assert extra <= report.extra_stack <= limit
    assert (report.settings.extra_stack, report.settings.signals) == (limit, "detect" if limit == 6000 else "ignore")
    assert any("signal" in text for text in report.weakened)
    assert uncovered(report) == {}
    if limit == 2048:  # with AVX-512, lazy binding alone takes 3 KiB
        assert any("lazy binding" in text for text in report.weakened)
        *_, runs = extra_depths(workshop, harden, sample, bind_now="1", **options)
    if limit > 512:
        assert_no_secret(*runs)


@pytest.mark.parametrize("limit", [511, 0, -1, "4096", 4096.0])
def test_an_impossible_limit_is_refused(limit):
    with pytest.raises(InputError, match="at least 512"):
        Options(extra_stack=limit)


@pytest.mark.parametrize("linker", ["bfd", "gold", "lld", "mold"])
def test_new_function_slots_are_read_only(workshop, harden, linker):
    stock = workshop.library("events", Toolchain(linker=linker, flags="-O2 -Wl,-z,relro,-z,now"))
    with harden(stock, wipe_heap=True, isolate=True).path.open("rb") as file:
        elf = ELFFile(file)
        (relro,), (dynamic,) = elf.iter_segments("PT_GNU_RELRO"), elf.iter_segments("PT_DYNAMIC")
        tables = dynamic.get_relocation_tables().values()
        slots = [each["r_offset"] for table in tables for each in table.iter_relocations() if each["r_info_type"] == 7]
        read_only = range(relro["p_vaddr"], (relro["p_vaddr"] + relro["p_memsz"]) // 4096 * 4096)
    assert len(slots) >= 8
    assert [slot for slot in slots if slot not in read_only] == []


@pytest.mark.slow
def test_libcrypto_runs_on_the_smallest_thread(tmp_path):
    program, stock = tmp_path / "smallest", INSTALLED["libcrypto"].path
    tool("gcc", "-O2", sample_file("smallest_thread.c"), "-lcrypto", "-pthread", "-Wl,-z,now", "-o", program)
    rewrite(stock, tmp_path / stock.name)
    assert tool(program, env={"LD_LIBRARY_PATH": str(tmp_path)}) == tool(program)
