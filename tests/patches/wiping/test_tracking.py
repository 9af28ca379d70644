"""Calls with no static bound leave nothing, and the wipe never touches memory that is not theirs."""

import os
import shutil

import pytest
from support.building import DRIVERS, GCC, MUSL, Toolchain, header
from support.running import assert_clean, assert_no_secret, assert_stack_clean, run, run_both, scenarios, uncovered
from zeroize_rewrite._cli import main

LIBCS = [pytest.param(GCC, id="glibc"), pytest.param(MUSL, id="musl")]
SC_MINSIGSTKSZ = 249  # glibc's sysconf name for the size of a signal frame on this processor
SPARE_STACK = 8192 + 2 * os.sysconf(SC_MINSIGSTKSZ)
# A page for each abandoned call, thread or load would come to 4 MiB and more.
STEADY_KIB = 1024


@pytest.fixture
def harden_depth(workshop, harden):
    def harden_depth(toolchain=GCC):
        stock = workshop.library("depth", toolchain)
        # The header cannot declare the functions behind the tables.
        return stock, harden(stock, headers=(header("depth"),), returns="scalar")

    return harden_depth


@pytest.mark.parametrize("scenario", scenarios("depth"))
@pytest.mark.parametrize("toolchain", LIBCS)
def test_nothing_is_left(workshop, harden_depth, toolchain, scenario):
    stock, hardened = harden_depth(toolchain)
    before, after = run_both(workshop.driver("depth", toolchain), stock, hardened.path, scenario)
    assert_clean(before, after)
    if "secret" in before.figures:
        assert before.figures["secret"] > after.figures["secret"] == 0
    if "growth_kib" in before.figures:
        assert after.figures["growth_kib"] < STEADY_KIB


def test_only_calls_without_a_bound_are_tracked(harden_depth):
    report = harden_depth()[1].report
    tracked = {"recursive": True, "mutually_recursive": True, "allocates": True, "rarely_deep": True, "shallow": False}
    assert {name: report.entry(name).tracked for name in tracked} == tracked
    assert report.entry("recursive").grade in {"tracked", "assumed"}
    assert uncovered(report) == {}


def test_functions_behind_tables_are_entry_points(workshop, harden):
    report = harden(workshop.library("depth", Toolchain(stripped=False))).report
    tables = {entry.name for entry in report.entries if entry.kind == "table" and entry.grade != "uncovered"}
    assert tables >= {"listed_sign", "listed_derive", "listed_wrap", "filled_sign"}


@pytest.mark.parametrize("sample", ["depth", "conventions"])
def test_a_call_needs_little_more_stack_than_before(workshop, harden, sample):
    """This is also what keeps a rare 200 KB path from making the usual one wipe 200 KB."""
    stock = workshop.library(sample)
    before, after = run_both(workshop.driver(sample), stock, harden(stock, distrust_hints=False).path)
    extra = [(old.name, new.depth - old.depth) for old, new in zip(before.calls, after.calls, strict=True)]
    assert [(name, size) for name, size in extra if size > SPARE_STACK] == []


@pytest.mark.parametrize("scenario", scenarios("fibres"))
def test_fibres_are_wiped_and_their_neighbours_are_not(workshop, harden_depth, scenario):
    stock, hardened = harden_depth()
    before, after = run_both(workshop.program(DRIVERS / "fibres.c", stock), stock, hardened.path, scenario)
    assert before.figures["secret"] > before.figures["damaged"] == 0
    assert after.figures == {"damaged": 0, "secret": 0}


@pytest.mark.parametrize("scenario", scenarios("loader"))
@pytest.mark.parametrize("toolchain", LIBCS)
def test_under_dlopen(workshop, harden_depth, tmp_path, toolchain, scenario):
    stock, hardened = harden_depth(toolchain)
    copies = []
    for library, directory in ((stock, tmp_path / "stock"), (hardened.path, tmp_path / "hardened")):
        directory.mkdir()
        for n in range(40 if scenario == "many_copies" else 0):
            shutil.copy(library, directory / f"{library.name}.{n}")
        copies.append(shutil.copy(library, directory / library.name))
    before, after = run_both(workshop.program(DRIVERS / "loader.c", compiler=toolchain.compiler), *copies, scenario)
    assert_clean(before, after)
    if "growth_kib" in before.figures:
        assert after.figures["growth_kib"] < STEADY_KIB


@pytest.fixture
def lazy(workshop):
    """A lazily bound library whose lazily bound dependency lies where its RUNPATH says."""
    dependency = workshop.library("dependency")
    stock = workshop.library("lazy", GCC, dependency, f"-Wl,-z,lazy,-rpath,{dependency.parent}")
    return workshop.program(DRIVERS / "lazy.c", stock), stock, dependency


@pytest.mark.parametrize("scenario", ["libc", "own_export", "dependency"])
def test_what_lazy_binding_spills_is_wiped(harden, lazy, scenario):
    driver, stock, _ = lazy
    before, after = run_both(driver, stock, harden(stock, headers=(header("lazy"),)).path, scenario)
    assert before.calls[0].secret_on_stack > run(driver, stock, scenario, LD_BIND_NOW="1").calls[0].secret_on_stack
    assert_clean(before, after)


@pytest.mark.parametrize("signals", ["detect", "ignore"])  # the tripwire would hide some faults
@pytest.mark.parametrize("scenario", ["call", "frameless_call", "jump"])
def test_what_binding_a_frameless_function_spills_is_wiped(harden, lazy, scenario, signals):
    driver, stock, _ = lazy
    before, after = run_both(driver, stock, harden(stock, signals=signals).path, scenario)
    assert before.calls[0].secret_on_stack > run(driver, stock, scenario, LD_BIND_NOW="1").calls[0].secret_on_stack
    assert_stack_clean(before, after)


def test_the_depth_of_a_dependency_counts(harden, lazy):
    driver, stock, _ = lazy
    assert_clean(*run_both(driver, stock, harden(stock, headers=(header("lazy"),)).path, "deep_dependency"))


def test_a_library_and_its_dependency_are_hardened_in_one_command(lazy, tmp_path):
    driver, stock, dependency = lazy
    assert main([str(stock), str(dependency), "-o", str(tmp_path), "--returns", "scalar"]) == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == [dependency.name, stock.name]
    assert_no_secret(*run_both(driver, stock, tmp_path / stock.name))
