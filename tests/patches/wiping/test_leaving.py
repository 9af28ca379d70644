"""A call wipes what it has used before it waits, or leaves by another way than a return."""

import re

import pytest
from support.building import GCC, ROOT, Toolchain
from support.key_on_stack import assert_wiped, counter, library, outcome
from support.running import run_both
from zeroize_patches.x86_64.embedded import stack_taken
from zeroize_rewrite._cli import main
from zeroize_rewrite._core.plan.leaving_imports import LEAVING

WAITS = """fixed_depth marks after_signal after_abandoned_call around_abandoned_call around_inner_call inner_call
    without_frame below_alloca last_jump after_longjmp_inside context stream never_returns exit
    after_call_with_coroutine fixed_after_call_with_coroutine after_error_passed_on"""
LEAVES = "longjmp_to_caller short_longjmp_to_caller longjmp_after_abandoned_call longjmp_that_comes_back"
SLOW = pytest.mark.slow
TOO_LARGE_TO_LIST = Toolchain(flags="-O2 -Wl,-z,max-page-size=0x100000")  # so the walk reads its unwind tables


@pytest.fixture
def leaving(workshop, harden):
    def leaving(scenario, toolchain=GCC, cpu=None, **options):
        stock = workshop.library("leaving", toolchain)
        hardened = harden(stock, **{"returns": "scalar", "isolate": False} | options)
        runs = run_both(workshop.driver("leaving"), stock, hardened.path, scenario, cpu=cpu)
        return [run.figures["secret"] for run in runs]

    return leaving


@pytest.mark.parametrize("scenario", [*WAITS.split(), *LEAVES.split()])
@pytest.mark.parametrize(
    "how",
    [
        {},
        {"distrust_hints": True},
        {"toolchain": TOO_LARGE_TO_LIST},
        pytest.param({"toolchain": Toolchain("clang", "lld", "-O2 -fno-plt")}, marks=SLOW),
        pytest.param({"toolchain": Toolchain(flags="-O0 -fcf-protection")}, marks=SLOW),
        pytest.param({"signals": "always"}, marks=SLOW),
    ],
    ids=["default", "distrust", "parsed", "clang", "unoptimised", "always"],
)
def test_nothing_is_left_at_that_moment(leaving, scenario, how):
    before, after = leaving(scenario, **how)
    assert before > after == 0


@pytest.mark.parametrize("scenario", ["longjmp_by_copy", "carved_coroutine", "carved_by_helper"])
@pytest.mark.parametrize("how", [{}, {"toolchain": TOO_LARGE_TO_LIST}, {"isolate": True}])
def test_frames_that_are_still_needed_stay(leaving, scenario, how):
    """The two runs behave alike, and the frames that are surely left go."""
    before, after = leaving(scenario, **how)
    assert after < before or before == 0


def test_only_a_file_that_may_leave_a_coroutine_is_named_for_it(workshop, harden, tmp_path):
    passing_on = """#include <setjmp.h>
        static jmp_buf outer, inner;
        __attribute__((noipa)) static void middle(int (*work)(void)) { if (setjmp(inner)) longjmp(outer, 1); work(); }
        int call(int (*work)(void)) { if (setjmp(outer)) return 1; work(); return 0; }
        void tries(int (*work)(void)) { middle(work); }"""
    named = harden(workshop.library("leaving"), returns="scalar", isolate=False).report
    assert any("coroutine" in text for text in named.limits) and any("coroutine" in text for text in named.notes)
    assert not any("coroutine" in text for text in harden(library(tmp_path, "errors", passing_on)).report.limits)


def test_the_walk_keeps_to_the_stack_that_is_wiped_after_it():
    """The build cannot add these up, since the assembly chooses the second."""
    source = (ROOT / "patches/zeroize_patches/runtime/leaving/open_call.c").read_text()
    steps = max(stack_taken("leaving", name) for name in ("listed_step", "parsed_step"))
    assert stack_taken("leaving", "leave_frames") + steps <= int(re.search(r"OWN_STACK = (\d+)", source)[1])


def test_an_entry_point_that_waits_for_ever_is_covered(workshop, harden):
    report = harden(workshop.library("leaving"), returns="scalar", isolate=False).report
    assert report.entry("serves_for_ever").grade == "assumed"
    assert not report.weakened


def test_a_file_without_unwind_tables_is_weakened_and_behaves_as_before(workshop, harden):
    stock = workshop.library("leaving", Toolchain(flags="-O2 -fno-asynchronous-unwind-tables"))
    hardened = harden(stock, returns="scalar", isolate=False)
    run_both(workshop.driver("leaving"), stock, hardened.path, "marks", "longjmp_to_caller")
    assert "the unwind rules of" in hardened.report.weakened[0]


def test_run_knows_no_wait_that_a_hardened_file_does_not():
    lists = (ROOT / "patches/zeroize_patches/runtime/process/exports.h").read_text()
    waits = re.findall(r"#define (?:WAITS|VERSIONED_WAITS|STREAM_READS)\(X\)((?:.*\\\n)*.*)", lists)
    counts = {name: int(count) for name, count in re.findall(r"X\((\w+), (\d)", "".join(waits))}
    assert len(counts) > 70
    assert {name: LEAVING.get(name) for name in counts} == counts


INNER = """#include <setjmp.h>
#include <unistd.h>
static EXPAND(expand, 9000)
long derive(const unsigned char *key) { return expand(key) + 1; }
long receive(void) { return usleep(1) + 1; }
void fail(jmp_buf to) { longjmp(to, 3); }
"""
OUTER = """#include <setjmp.h>
long derive(const unsigned char *), receive(void); void fail(jmp_buf);
static EXPAND(expand, 20000)
long waits(const unsigned char *key, jmp_buf to) { long sum = expand(key) + derive(key); return sum + receive(); }
long jumps(const unsigned char *key, jmp_buf to) { long sum = expand(key) + derive(key); fail(to); return sum; }
"""
# Its `usleep` never comes back, so the stack stays as it was during the wait.
HOST = """#include <setjmp.h>
static jmp_buf to;
int usleep(int time) { longjmp(to, 3); }
long CALLED(const unsigned char *, jmp_buf);
long op(const unsigned char *key) { return setjmp(to) ?: CALLED(key, to); }
"""


@pytest.mark.parametrize("name", ["waits", "jumps"])
def test_a_member_of_a_group_wipes_for_the_member_that_called_it(workshop, tmp_path, name):
    def make(directory):
        inner = library(directory / "stock", "inner", INNER)
        outer = library(directory / "stock", "outer", OUTER, "-linner")
        assert main([str(outer), str(inner), "-o", f"{directory}/hard/"]) == 0
        return directory / "stock", directory / "hard"

    folders = workshop.once("waiting group", (), make)
    host = library(tmp_path, "host", HOST, f"-DCALLED={name}", f"-L{folders[0]}", "-louter")
    command = "/usr/bin/env", f"LD_PRELOAD={host}", counter(workshop), host
    assert_wiped(*(outcome(*command, folder=folder) for folder in folders))


def test_a_frameless_function_may_end_by_jumping_to_a_wait(workshop, harden, tmp_path):
    source = r"""__attribute__((visibility("hidden"))) EXPAND(fill, 900)
        __asm__(".globl op; .type op, @function; op: .cfi_startproc; push %rdi; .cfi_adjust_cfa_offset 8; call fill;"
                "pop %rsi; .cfi_adjust_cfa_offset -8; movzbl 32(%rsi), %edx; mov 8(%rsp,%rdx,8), %rcx;"
                "mov $1, %edi; jmp write@plt; .cfi_endproc; .size op, . - op");"""
    stock = library(tmp_path, "says", source)
    hardened = harden(stock)
    assert hardened.report.entry("op").stack_arguments is None
    assert_wiped(*(outcome(counter(workshop), path) for path in (stock, hardened.path)))
