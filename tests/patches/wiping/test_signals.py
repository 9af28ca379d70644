"""The kernel saves every register on the stack when a signal arrives. That copy is wiped too."""

import pytest
from support.building import GCC, MUSL, header
from support.running import HANG_SECONDS, OLD_PROCESSORS, assert_clean, assert_no_secret, run_both

WIPING = ["detect", "always"]


@pytest.fixture
def runs(workshop, harden):
    def runs(scenario, signals="detect", toolchain=GCC, cpu=None, seconds=HANG_SECONDS, **options):
        stock = workshop.library("signals", toolchain)
        hardened = harden(stock, headers=(header("signals"),), signals=signals, **options)
        return run_both(workshop.driver("signals", toolchain), stock, hardened.path, scenario, cpu=cpu, seconds=seconds)

    return runs


@pytest.mark.parametrize("signals", WIPING)
@pytest.mark.parametrize("cpu", [None, *OLD_PROCESSORS])
def test_the_signal_frame_and_the_handler_s_are_wiped(runs, signals, cpu):
    assert_clean(*runs("one_signal", signals, cpu=cpu))


@pytest.mark.parametrize("signals", WIPING)
def test_frames_that_are_stacked_are_all_wiped(runs, signals):
    before, after = runs("stacked_signals", signals)
    assert before.calls[0].depth > 2 * runs("one_signal")[0].calls[0].depth
    assert_clean(before, after)


def test_under_musl(runs):
    assert_clean(*runs("one_signal", toolchain=MUSL))


@pytest.mark.parametrize("signals", [*WIPING, "ignore"])
def test_a_call_with_no_signal_is_clean(runs, signals):
    assert_clean(*runs("once_each", signals))


def test_ignoring_signals_leaves_their_frame(runs):
    _, after = runs("one_signal", "ignore", isolate=False)
    assert after.calls[0].secret_on_stack


@pytest.mark.parametrize("signals", WIPING)
@pytest.mark.parametrize("scenario", ["every_instruction", "reentry_at_every_instruction"])
def test_a_signal_at_any_instruction_leaves_no_secret(runs, scenario, signals):
    """One that arrives after the wipe leaves a frame, but the registers in it are clear by then."""
    # Each store of each wipe traps, which is slow in a virtual machine, and `--distrust-hints` wipes at every mark.
    before, after = runs(scenario, signals, seconds=10 * HANG_SECONDS)
    assert after.figures["signals"] > before.figures["signals"] > 100
    assert_no_secret(before, after)


@pytest.mark.parametrize("signals", WIPING)
def test_a_handler_may_call_the_library(runs, signals):
    assert_no_secret(*runs("handler_calls_the_library", signals))


def test_a_handler_on_an_alternate_stack_damages_nothing(runs):
    before, after = runs("alternate_stack")
    assert after.figures["damaged"] == 0
    assert_clean(before, after)


def test_a_storm_of_signals_whose_handler_calls_the_library(runs):
    assert_clean(*runs("storm"))
