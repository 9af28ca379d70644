"""On the real libsodium, no call goes deeper than its bound, and hardened calls leave nothing."""

from pathlib import Path

import pytest
from support.building import DRIVERS, tool
from support.running import OLD_PROCESSORS, assert_none, run, run_both, scenarios, uncovered
from support.sodium_sweep import write_sweep

STOCK = Path("/usr/lib/x86_64-linux-gnu/libsodium.so.23")
LINK = "-lsodium", "-w"  # the sweep calls deprecated functions too


@pytest.fixture
def hardened(harden):
    return harden(STOCK)


@pytest.fixture
def sweep(workshop):
    exports = set(tool("nm", "--dynamic", "--defined-only", "--just-symbols", STOCK).split())
    source = workshop.once("sweep", STOCK, lambda directory: write_sweep(directory / "sweep.c", exports))
    return workshop.program(source, *LINK)


def assert_within_bounds(calls, report):
    """Returns the names of the functions that have a bound."""
    bounds = {call.name: report.entry(call.name).bound for call in calls}
    bounds = {name: bound for name, bound in bounds.items() if bound is not None}
    too_deep = [(call.name, call.depth, bounds[call.name]) for call in calls if call.depth > bounds.get(call.name, 1e9)]
    assert_none(too_deep, "go past their bound (name, depth, bound)")
    return set(bounds)


def assert_wrapped_calls_clean(calls, report):
    wrapped = [call for call in calls if report.entry(call.name).grade not in {"untouched", "waived"}]
    assert_none([call for call in wrapped if not call.clean], "are not clean")


# libsodium picks its code by the processor: the native run takes argon2's AVX-512 path where there is one.
@pytest.mark.parametrize("cpu", [None, *OLD_PROCESSORS])
@pytest.mark.parametrize("scenario", scenarios("sodium"))
def test_real_operations(workshop, hardened, scenario, cpu):
    driver = workshop.program(DRIVERS / "sodium.c", *LINK)
    before, after = run_both(driver, STOCK, hardened.path, scenario, cpu=cpu)
    assert_none([call for call in before.calls if call.clean], "prove nothing, as the stock library passes")
    assert_none([call for call in after.calls if not call.clean], "are not clean")
    assert assert_within_bounds(before.calls, hardened.report)


def test_no_export_goes_past_its_bound(sweep, hardened):
    bounded = assert_within_bounds(run(sweep, STOCK).calls, hardened.report)
    assert len(bounded) > 250
    assert {"crypto_pwhash", "crypto_stream_chacha20_xor", "crypto_scalarmult", "crypto_sign_detached"} <= bounded


def test_every_export_is_clean(sweep, hardened):
    before, after = run_both(sweep, STOCK, hardened.path)
    assert sum(not call.clean for call in before.calls) > 250
    assert_wrapped_calls_clean(after.calls, hardened.report)


def test_untouched_exports_write_nothing_to_the_stack(sweep, hardened):
    untouched = [call for call in run(sweep, STOCK).calls if hardened.report.entry(call.name).grade == "untouched"]
    assert len(untouched) > 200
    assert_none([call for call in untouched if not call.clean], "are graded untouched but leave something")


def test_nothing_is_uncovered(hardened):
    assert uncovered(hardened.report) == {}
