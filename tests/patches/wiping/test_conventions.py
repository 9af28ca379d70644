"""Every way of passing arguments and results, and every kind of export, works as before and leaves nothing."""

import shutil
from dataclasses import replace

import pytest
from support.building import DRIVERS, Toolchain, compile_library, header, sample_file, tool
from support.running import (
    OLD_PROCESSORS,
    assert_clean,
    assert_no_secret,
    assert_stack_clean,
    run,
    run_both,
    scenarios,
    uncovered,
)
from zeroize_rewrite._cli import main

SAMPLES_WITH_HEADERS = ("conventions", "linkage", "handwritten")
EACH_SCENARIO = [(sample, name) for sample in SAMPLES_WITH_HEADERS for name in scenarios(sample)]
WITH_DWARF = Toolchain(flags="-O2 -g", stripped=False)


@pytest.mark.parametrize(("sample", "scenario"), EACH_SCENARIO)
def test_with_no_knowledge_only_result_registers_are_left(workshop, harden, sample, scenario):
    stock = workshop.library(sample)
    assert_stack_clean(*run_both(workshop.driver(sample), stock, harden(stock).path, scenario))


@pytest.mark.parametrize(("sample", "scenario"), EACH_SCENARIO)
def test_with_the_header_nothing_is_left(workshop, harden, sample, scenario):
    stock = workshop.library(sample)
    hardened = harden(stock, headers=(header(sample),))
    assert_clean(*run_both(workshop.driver(sample), stock, hardened.path, scenario))


@pytest.mark.parametrize("cpu", OLD_PROCESSORS)
@pytest.mark.parametrize("sample", SAMPLES_WITH_HEADERS)
def test_one_output_serves_older_processors(workshop, harden, sample, cpu):
    stock, driver = workshop.library(sample), workshop.driver(sample)
    assert_stack_clean(*run_both(driver, stock, harden(stock).path, cpu=cpu))
    assert_clean(*run_both(driver, stock, harden(stock, headers=(header(sample),)).path, cpu=cpu))


@pytest.mark.parametrize("sample", SAMPLES_WITH_HEADERS)
def test_every_function_is_covered(workshop, harden, sample):
    stock = workshop.library(sample)
    expected = {"table_in_text"} if sample == "handwritten" else set()  # data, but its symbol does not say so
    for hardened in (harden(stock), harden(stock, headers=(header(sample),))):
        assert uncovered(hardened.report).keys() == expected


def test_every_register_left_with_a_secret_is_reported_as_kept(workshop, harden):
    stock = workshop.library("conventions")
    hardened = harden(stock)
    left = [call for call in run(workshop.driver("conventions"), hardened.path).calls if call.secret_in_registers]
    assert left, "without a header, a leftover in rdx cannot be told from half of a result"
    for call in left:
        kept = {name.replace("ymm", "xmm").replace("zmm", "xmm") for name in hardened.report.entry(call.name).kept}
        assert set(call.dirty_registers) <= kept, call


def test_the_report_sizes_stack_arguments(workshop, harden):
    report = harden(workshop.library("conventions"), headers=(header("conventions"),)).report
    sizes = {"returns_int": 0, "seven_arguments": 8, "forty_arguments": 272, "through_tail_call": 32}
    sizes |= {"eleven_doubles": 24, "struct_after_registers": 16, "escaping_struct": 320}
    assert {name: report.entry(name).stack_arguments for name in sizes} == sizes


def test_grades_say_what_is_known(workshop, harden):
    report = harden(workshop.library("conventions"), headers=(header("conventions"),)).report
    grades = {"constant": "untouched", "returns_int": "bounded", "calls_back": "assumed", "sets_errno": "assumed"}
    assert {name: report.entry(name).grade for name in grades} == grades
    assert report.entry("calls_back").allowances
    assert report.entry("returns_nothing").kept == []


def assert_clean_by_dwarf(driver, stock, hardened):
    # DWARF omits an `int : 0` between two floats, with which gcc before 12 returns them in a general register.
    doubtful = "returns_three_floats"
    before, after = run_both(driver, stock, hardened.path)
    assert_stack_clean(before, after)
    assert_clean(before, replace(after, calls=[call for call in after.calls if call.name != doubtful]))
    (call,) = (call for call in after.calls if call.name == doubtful)
    assert set(call.dirty_registers) <= set(hardened.report.entry(doubtful).kept)


def test_embedded_dwarf_does_the_work_of_a_header(workshop, harden):
    stock = workshop.library("conventions", WITH_DWARF)
    assert_clean_by_dwarf(workshop.driver("conventions"), stock, harden(stock))


def test_dwarf_is_found_by_debuglink(workshop, harden, tmp_path):
    stock = tmp_path / "libconventions.so"
    shutil.copy(workshop.library("conventions", WITH_DWARF), stock)
    tool("objcopy", "--only-keep-debug", stock, "conventions.debug", cwd=tmp_path)
    tool("objcopy", "--strip-all", "--add-gnu-debuglink=conventions.debug", stock, cwd=tmp_path)
    assert_clean_by_dwarf(workshop.driver("conventions"), stock, harden(stock))


def test_returns_scalar_clears_all_but_rax(workshop, harden):
    stock = workshop.library("linkage")
    assert_clean(*run_both(workshop.driver("linkage"), stock, harden(stock, returns="scalar").path))


def test_narrow_results_are_trimmed(workshop, harden):
    stock = workshop.library("handwritten")
    hardened = harden(stock, headers=(header("handwritten"),))
    runs = run_both(workshop.driver("handwritten"), stock, hardened.path, "narrow_results")
    before, after = ([call.rax for call in one.calls[:3]] for one in runs)
    assert all(rax >> 32 for rax in before)
    assert after == [0xFFFFFFFB, 0x8005, 5]


def test_the_flags_are_constant(workshop, harden):
    stock = workshop.library("handwritten")
    before, after = run_both(workshop.driver("handwritten"), stock, harden(stock).path, "flags")
    assert len({call.flags for call in before.calls}) == 3
    assert len({call.flags for call in after.calls}) == 1


def test_aliases_share_one_entry(workshop, harden):
    entry = harden(workshop.library("linkage")).report.entry("original")
    assert {entry.name, *entry.aliases} == {"original", "alias"}


def test_pointers_compare_as_before_in_a_program_that_is_not_position_independent(workshop, harden):
    """There the address of an export is the program's own PLT entry."""
    stock = workshop.library("linkage")
    driver = workshop.program(DRIVERS / "linkage.c", stock, "-fno-pie", "-no-pie")
    before, _ = run_both(driver, stock, harden(stock).path, "pointer_identity", "ifunc")
    assert "first == address_in_code(): 1" in before.output


@pytest.mark.parametrize("flags", ["-O2", "-O2 -Wl,-z,now", "-O2 -fno-plt"])
def test_interposition_reaches_the_calls_inside_the_library(workshop, harden, flags):
    stock = workshop.library("linkage", Toolchain(flags=flags))
    preload = str(workshop.library("interposer"))
    before, _ = run_both(workshop.driver("linkage"), stock, harden(stock).path, "interposition", LD_PRELOAD=preload)
    assert "(calls_interposable, R_WORD)(1): 2014" in before.output


@pytest.mark.parametrize("scenario", scenarios("unwinding"))
def test_the_unwinder_passes_through(workshop, harden, scenario):
    stock = workshop.library("unwinding")
    before, _ = run_both(workshop.driver("unwinding"), stock, harden(stock).path, scenario)
    assert before.output.count("\n") > 1


@pytest.mark.parametrize("scenario", ["exceptions", "exceptions_from_callbacks"])
def test_an_exception_wipes_as_it_leaves(workshop, harden, scenario):
    stock = workshop.library("unwinding")
    assert_no_secret(*run_both(workshop.driver("unwinding"), stock, harden(stock).path, scenario))


@pytest.mark.parametrize("scenario", ["caught_inside", "many_exceptions", "classes"])
def test_cpp_calls_that_return_leave_a_clean_stack(workshop, harden, scenario):
    stock = workshop.library("unwinding")
    assert_stack_clean(*run_both(workshop.driver("unwinding"), stock, harden(stock).path, scenario))


@pytest.mark.parametrize("scenario", scenarios("unwrappable"))
def test_what_cannot_be_wrapped_still_works(workshop, harden, scenario):
    stock = workshop.library("unwrappable")
    before, after = run_both(workshop.driver("unwrappable"), stock, harden(stock).path, scenario)
    if before.calls:
        assert_stack_clean(before, after)


def test_what_cannot_be_wrapped_is_named(workshop, harden, tmp_path, capsys):
    stock = workshop.library("unwrappable")
    named = uncovered(harden(stock).report)
    expected = {"return_address", "jumps_to_setjmp", "jumps_to_vfork", "save_point", "on_other_stack", "switch_stacks"}
    assert set(named) - {"resume_point"} == expected  # which never returns, so it may also count as untouched
    assert all(named.values())

    assert main([str(stock), "-o", str(tmp_path / stock.name)]) == 1
    printed = "".join(capsys.readouterr())
    assert [name for name in expected if name not in printed] == []
    assert (tmp_path / stock.name).exists()


def test_rewriting_never_runs_the_input(harden, tmp_path):
    marker = tmp_path / "it-ran"
    stock = compile_library(
        sample_file("announces.c"), tmp_path / "libannounces.so", Toolchain(), f'-DMARKER="{marker}"'
    )
    hardened = harden(stock)
    assert not marker.exists()
    tool("env", f"LD_PRELOAD={hardened.path}", "true")
    assert marker.exists()
