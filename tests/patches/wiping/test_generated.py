"""Libraries with made-up signatures and bodies behave as before, with and without their header."""

import pytest
from support.building import Toolchain, compile_library
from support.running import assert_clean, assert_stack_clean, run_both, uncovered
from support.signatures import write_library

FUNCTIONS = 30
LEVELS = ("-O2", "-O0", "-O3", "-O1", "-Os")
SEEDS = [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 100))]


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_library(workshop, harden, tmp_path, seed):
    write_library(seed, tmp_path, FUNCTIONS)
    toolchain = Toolchain(("gcc", "clang")[seed % 2], flags=LEVELS[seed // 2 % len(LEVELS)])
    stock = compile_library(tmp_path / "generated.c", tmp_path / "libgenerated.so", toolchain)
    # One compiler for both sides: gcc and clang before 18 disagree on where an __int128 goes.
    driver = workshop.program(tmp_path / "driver.c", stock, compiler=toolchain.compiler)

    inferred = harden(stock)
    assert_stack_clean(*run_both(driver, stock, inferred.path))
    informed = harden(stock, headers=(tmp_path / "generated.h",))
    assert_clean(*run_both(driver, stock, informed.path))
    assert uncovered(inferred.report) == uncovered(informed.report) == {}
