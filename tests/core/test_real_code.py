"""The run of the real code that every rewrite makes. test_stack_arguments.py has the faults of counting."""

import time

import pytest
from msgspec.structs import replace
from support.assembling import assemble, export
from support.building import header, tool
from support.key_on_stack import library
from zeroize_analysis.facts import RegisterEffects
from zeroize_analysis.program.pipeline import analyse
from zeroize_analysis.x86_64.decode import WATCHED
from zeroize_rewrite import Options, VerificationError, rewrite, verify
from zeroize_rewrite._cli import main
from zeroize_rewrite._core.plan import analysed, cross_check, leftovers
from zeroize_rewrite._core.verify import real_code


@pytest.fixture
def sabotage(monkeypatch):
    """Gives every function these facts, and keeps angr from putting them right."""

    def sabotage(**facts):
        def faulty(*arguments, **keywords):
            program = analyse(*arguments, **keywords)
            return replace(program, functions={at: replace(each, **facts) for at, each in program.functions.items()})

        monkeypatch.setattr(analysed, "analyse", faulty)
        monkeypatch.setattr(cross_check, "MOST_CODE_UNASKED", 0)

    return sabotage


def build(tmp_path, source, *flags):
    tool("gcc", "-O2", "-shared", "-fPIC", "-w", *flags, "-xc", "-", "-o", tmp_path / "libf.so", input=source)
    return tmp_path / "libf.so"


def test_the_summary_says_how_many_ran(workshop, capsys):
    assert main([str(workshop.library("emulated")), "--dry-run"]) == 0
    run = rewrite(workshop.library("emulated"), dry_run=True).real_code
    assert run.inferred == run.tried > run.returned > 0 and not run.corrected
    assert (
        f"real code: {run.tried} of {run.inferred} entry points ran, and {run.returned} returned"
        in capsys.readouterr().out
    )


def test_what_a_header_declares_is_not_run(workshop, harden):
    stock = workshop.library("conventions")
    assert (
        harden(stock, headers=(header("conventions"),)).report.real_code.inferred
        < 5
        < len(harden(stock).report.entries)
    )


def test_a_result_that_was_wrongly_cleared_is_kept_after_all(tmp_path, sabotage):
    sabotage(register_effects=RegisterEffects(0, 0, WATCHED))
    report = rewrite(build(tmp_path, "double half(double n) { return n / 2; }"), dry_run=True)
    assert "the result in" in report.real_code.corrected[0] and "xmm0" in report.entry("half").kept


def test_a_function_that_was_wrongly_taken_never_to_return_is_wrapped_after_all(tmp_path, sabotage):
    sabotage(returns=False)
    report = rewrite(build(tmp_path, "long twice(long n) { return 2 * n; }"), dry_run=True)
    assert "it returns" in report.real_code.corrected[0] and report.entry("twice").trampoline


def test_hand_written_code_runs_first_and_the_budget_does_not_read_the_clock(tmp_path, monkeypatch):
    compiled = (export(f"f{n}", f"lea eax, [rdi+{n}]; ret") for n in range(40))
    stock = assemble(tmp_path / "libf.so", *compiled, export("by_hand", "mov r11, rsp; mov eax, edi; ret"))
    order, check = [], real_code.Bodies.check
    monkeypatch.setattr(real_code.Bodies, "check", lambda self, entry: order.append(entry.name) or check(self, entry))
    monkeypatch.setattr(real_code, "_LEAST_WORK", 1_000_000)
    first = rewrite(stock, dry_run=True).real_code
    assert order[0] == "by_hand" and 1 < first.tried < first.inferred == 41
    monkeypatch.setattr(real_code.Bodies, "check", lambda self, entry: time.sleep(0.05) or check(self, entry))
    assert rewrite(stock, dry_run=True).real_code == first


def test_a_constructor_that_never_ends_is_left_out(tmp_path):
    source = """volatile int ready;
        __attribute__((constructor)) static void wait(void) { while (!ready); }
        long twice(long n) { return 2 * n; }"""
    assert rewrite(build(tmp_path, source), dry_run=True).real_code.returned == 1


def test_a_callback_that_clears_a_kept_register_is_no_difference(tmp_path):
    """As in libgcc_s, where pthread_once calls a function that has a trampoline."""
    source = """#include <pthread.h>
        static pthread_once_t once;
        static void start(void) { static pthread_key_t key; pthread_key_create(&key, 0); }
        long get(long n) { if (n) pthread_once(&once, start); return n; }"""
    stock = build(tmp_path, source)
    assert rewrite(stock, tmp_path / "copy.so").real_code.corrected == []
    assert verify(stock, tmp_path / "copy.so").body("get").calls


def test_padding_that_a_callee_left_on_the_stack_is_no_difference(tmp_path):
    source = """struct padded { char small; long large; };
        __attribute__((noinline)) void fill(long n) { long all[32]; for (int i = 0; i < 32; i++) all[i] = n; }
        __attribute__((noinline)) void give(struct padded *to) { struct padded own = {1, 2}; memcpy(to, &own, 16); }
        void op(struct padded *to) { fill(-1), give(to), fill(0); }"""
    stock = build(tmp_path, source, "-O0")
    assert rewrite(stock, dry_run=True, options=Options(every_function=True)).real_code.corrected == []


def test_an_index_that_strays_into_the_headers_is_no_difference(tmp_path):
    stock = assemble(
        tmp_path / "libf.so", export("f", "lea rax, [rip+__ehdr_start]; movzx eax, word ptr [rax+56]; ret")
    )
    assert rewrite(stock, dry_run=True, options=Options()).real_code.corrected == []


def test_a_stub_that_looks_at_a_null_lock_is_no_difference(tmp_path):
    source = "int pthread_mutex_lock(); int op(void **holder) { return pthread_mutex_lock(*holder) + 1; }"
    assert rewrite(library(tmp_path, "locks", source), tmp_path / "out.so").real_code.corrected == []


# `fill` may write vector registers and `notify` may call back, but with the numbers of a made-up call neither does.
ON_THE_WAY = """#define VECTORS "xmm0", "xmm1", "xmm2"
__attribute__((noipa)) static long fill(long kind, void *from) {
    if (kind == 123456) __asm__ volatile(".irp n, 0, 1, 2; movups (%0), %%xmm\\\\n; .endr" :: "r"(from) : VECTORS);
    return kind & 3;
}
__attribute__((noipa)) static double notify(long kind, double (*back)(void), double half) {
    return kind == 123456 ? back() + 1 : 2 * half;
}
__attribute__((noipa)) static int tell(long kind, int (*back)(void)) { return kind == 123456 ? back() + 1 : 0; }
int op(long kind, void *from, void *back) { return tell(kind + fill(kind, from), back) + 1; }
double doubled(long kind, void *from, void *back) { return notify(kind, back, fill(kind, from) + 1); }"""


def test_a_leftover_that_is_cleared_on_the_way_to_a_callback_is_no_difference(tmp_path):
    assert rewrite(library(tmp_path, "way", ON_THE_WAY), dry_run=True).real_code.corrected == []


def test_an_argument_that_is_cleared_on_the_way_is_a_difference(tmp_path, monkeypatch):
    monkeypatch.setattr(leftovers, "registers_of", lambda state: ("xmm0",))
    with pytest.raises(VerificationError, match="doubled: the result in xmm0 differs"):
        rewrite(library(tmp_path, "way", ON_THE_WAY), dry_run=True)


def test_a_declared_depth_that_is_too_small_ends_the_rewrite(workshop, tmp_path, capsys):
    (policy := tmp_path / "policy.toml").write_text('version = 1\n[[function]]\nmatch = "leaves_a_hole"\ndepth = 256\n')
    assert main([str(workshop.library("depth")), "--policy", str(policy), "--dry-run"]) == 3
    assert "Check what your policy or header says of it" in capsys.readouterr().err


def test_a_release_that_keeps_the_flags_may_wipe_all_that_its_function_reserves():
    """libnsl gives back an array's stack between a test and its branch."""
    assert all(entry.grade != "uncovered" for entry in rewrite("libnsl.so.2", dry_run=True).entries)
