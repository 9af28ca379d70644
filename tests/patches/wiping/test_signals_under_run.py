"""`app`'s copy lays no tripwire while the library that `run` preloads wipes the frames of signals."""

import subprocess

import pytest
from support.building import header
from support.running import HANG_SECONDS, assert_clean, assert_no_secret, run
from zeroize_patches.x86_64.wiping import tripwire
from zeroize_rewrite import Options, verify
from zeroize_rewrite._batch.heap_wipe import WIPE, wipe_module
from zeroize_rewrite._batch.system_calls import SystemCall, raw_system_calls
from zeroize_rewrite._core.pipeline import prepare
from zeroize_rewrite._progress import SILENT
from zeroize_rewrite._system.linking import read_linking


@pytest.fixture
def copy(workshop):
    def make(directory):
        options = Options(headers=(header("signals"),))
        (outcome,) = prepare([stock], None, options, True, SILENT, is_for_run=True)
        (directory / WIPE).write_bytes(wipe_module())
        (directory / stock.name).write_bytes(outcome.hardened.data)
        return directory / stock.name

    stock = workshop.library("signals")
    return workshop.once("for-run", stock, make)


@pytest.fixture
def runs(workshop, copy):
    def runs(scenario, is_under_run=True):
        driver, preload = workshop.driver("signals"), {"LD_PRELOAD": str(copy.with_name(WIPE))} if is_under_run else {}
        before = run(driver, workshop.library("signals"), scenario, seconds=10 * HANG_SECONDS)
        return before, run(driver, copy, scenario, seconds=10 * HANG_SECONDS, **preload)

    return runs


def test_a_call_is_clean_and_touches_no_tripwire(runs):
    before, after = runs("once_each")
    assert_clean(before, after)
    _, alone = runs("once_each", is_under_run=False)
    assert alone.calls[-1].depth - after.calls[-1].depth > tripwire.SPAN // 2


@pytest.mark.parametrize("scenario", ["one_signal", "stacked_signals", "handler_calls_the_library"])
def test_a_signal_leaves_no_secret(runs, scenario):
    assert_no_secret(*runs(scenario))


def test_nor_when_the_promise_is_withdrawn_during_the_call(runs):
    """`run` cannot wipe the frame of a single step."""
    assert_no_secret(*runs("every_instruction"))


@pytest.mark.parametrize("scenario", ["one_signal", "stacked_signals"])
def test_without_run_the_copy_sees_to_signals_itself(runs, scenario):
    assert_clean(*runs(scenario, is_under_run=False))


def test_the_copy_is_verified_and_proved(workshop, copy):
    proof = verify(workshop.library("signals"), copy).proof
    assert proof.proved["trampolines"]


@pytest.mark.parametrize(("number", "hides"), [(13, True), (39, False)])
def test_a_raw_sigaction_keeps_the_tripwire(tmp_path, number, hides):
    source = f'int main(void) {{ __asm__ volatile("syscall" :: "a"({number}L), "D"(0) : "rcx", "r11"); }}'
    subprocess.run(["cc", "-O2", "-xc", "-", "-o", tmp_path / "raw"], input=source, text=True, check=True)
    assert (SystemCall.SIGACTION in raw_system_calls(read_linking(tmp_path / "raw"))) == hides
