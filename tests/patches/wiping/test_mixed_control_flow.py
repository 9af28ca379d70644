"""Generated programs mix tail calls, re-entry, longjmp, exceptions, moving fibres, copied stacks, fork and signals."""

import pytest
from support import control_flow
from support.building import DRIVERS, GCC, Toolchain, compile_library
from support.running import run_both, uncovered
from zeroize_patches.specs import WrapStrategy
from zeroize_rewrite._core.manifest import read_manifest
from zeroize_rewrite._system.locate import read_library

UNWINDERS = {
    "libgcc_s.so.1": (),
    "libunwind.so.1": ("-Wl,--no-as-needed", "-l:libc++abi.so.1", "-l:libunwind.so.1"),
    "libunwind.so.8": ("-Wl,--no-as-needed", "-l:libunwind.so.8"),
}
TOOLCHAINS = [GCC, Toolchain("clang", "lld"), Toolchain(flags="-Os -fno-plt"), Toolchain(flags="-O2 -Wl,-z,now")]
SEEDS = [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 80))]


def generated(workshop, seed):
    def make(directory):
        (directory / "mixed.c").write_text(control_flow.library(seed))
        toolchain = TOOLCHAINS[seed % len(TOOLCHAINS)]
        return compile_library(directory / "mixed.c", directory / "libmixed.so", toolchain)

    return workshop.once("mixed", seed, make)


def test_the_libraries_need_every_kind_of_trampoline(workshop, harden):
    paths = (harden(generated(workshop, seed), returns="scalar").path for seed in range(4))
    strategies = {entry.strategy for path in paths for _, entry in read_manifest(read_library(path)).entries}
    assert strategies >= {WrapStrategy.TRACKED_FRAME, WrapStrategy.FORWARDING_FRAME, WrapStrategy.PATCH_EXITS}


def figures_once_hardened(workshop, harden, seed, unwinder, **options):
    stock = generated(workshop, seed)
    hardened = harden(stock, returns="scalar", **options)
    assert uncovered(hardened.report) == {}
    driver = workshop.program(DRIVERS / "mixed.cpp", generated(workshop, 0), "-O2", *UNWINDERS[unwinder])
    before, after = run_both(driver, stock, hardened.path, SCRIPTS="30")
    assert unwinder in before.output
    assert "never_taken" not in before.figures
    assert before.figures["dirty"] > before.figures["returned"] / 2 > 100
    assert before.figures["dirty_after_throw"] > 0
    return after.figures


@pytest.mark.parametrize("unwinder", UNWINDERS)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("distrust", [False, True], ids=["default", "distrust"])
def test_the_output_is_the_same_and_each_call_that_returns_is_clean(workshop, harden, seed, unwinder, distrust):
    figures = figures_once_hardened(workshop, harden, seed, unwinder, distrust_hints=distrust)
    assert (figures["dirty"], figures["dirty_after_throw"]) == (0, 0)
