"""Every strategy at every store width leaves nothing, and a weakened setting says so."""

import pytest
from support.building import header
from support.running import assert_clean, run_both
from zeroize_rewrite import InputError, Options

STRATEGIES = ["auto", "unrolled", "loop", "loop-fenced"]


@pytest.fixture
def measure(workshop, harden):
    def measure(sample, cpu=None, **options):
        stock = workshop.library(sample)
        hardened = harden(stock, headers=(header(sample),), **options)
        return hardened.report, *run_both(workshop.driver(sample), stock, hardened.path, cpu=cpu)

    return measure


@pytest.mark.parametrize("step", [8, 16, 32, 64])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_strategy_leaves_nothing(measure, strategy, step):
    for cpu in (None, "qemu64"):
        report, *runs = measure("conventions", cpu, strategy=strategy, step=step)
        assert_clean(*runs)
    assert not report.weakened


@pytest.mark.parametrize("strategy", ["auto", "unrolled", "loop-fenced"])
def test_the_fenced_return_leaves_nothing(measure, strategy):
    assert_clean(*measure("conventions", strategy=strategy, attacker="speculative")[1:])


def test_an_unfenced_loop_is_refused_against_speculation():
    with pytest.raises(InputError, match="loop-fenced"):
        Options(strategy="loop", attacker="speculative")


@pytest.mark.parametrize("part", ["stack", "general", "vector"])
def test_clear_leaves_out_only_what_it_is_told_to(measure, part):
    report, _, run = measure("conventions", clear=tuple({"stack", "general", "vector", "flags"} - {part}))
    registers = {name for call in run.calls for name in call.dirty_registers}
    left = {
        "stack": any(call.dirty_bytes for call in run.calls),
        "general": any(name.startswith("r") for name in registers),
        "vector": any(not name.startswith("r") for name in registers),
    }
    assert [name for name, is_left in left.items() if is_left] == [part]
    assert len(report.weakened) == 1
    assert part in report.weakened[0]
