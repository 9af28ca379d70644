"""Isolated calls that do not block signals: under the library that `run` preloads, or on the user's word."""

import signal
import subprocess

import pytest
from support.building import DRIVERS, INCLUDES, SUPPORT, header, tool
from support.processor import needs_keys
from support.running import assert_no_secret, run_both

pytestmark = needs_keys


@pytest.fixture
def wipe(workshop):
    return workshop.wipe()


@pytest.fixture
def play(workshop, harden):
    """With no options, on the stock library."""
    stock = workshop.library("ordinary")

    def make(directory):
        flags = "-O1", "-pthread", "-Wl,-z,now", *INCLUDES, f"-I{SUPPORT}"
        tool("gcc", *flags, DRIVERS / "interrupting.c", stock, "-o", directory / "interrupting")
        return directory / "interrupting"

    def play(scenario, preload="", **options):
        library = harden(stock, headers=(header("ordinary"),), **options).path if options else stock
        environment = {"LD_LIBRARY_PATH": str(library.parent), "LD_PRELOAD": str(preload)}
        command = [workshop.once("interrupting", (), make), scenario]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
        return done.stdout.strip() if done.returncode == 0 else done.returncode

    return play


@pytest.mark.parametrize("scenario", ["same_stack", "alternate_stack"])
def test_under_run_a_handler_interrupts_a_call_and_sees_nothing_of_it(play, wipe, scenario):
    assert play(scenario) == "1 1 readable"
    assert play(scenario, wipe, isolate=True) == "1 0 SEGV_PKUERR"


@pytest.mark.parametrize(
    ("scenario", "printed"), [("by_signal", "1"), ("jumping_out", "SEGV_PKUERR 2"), ("of_glibc", "0 1")]
)
def test_under_run_other_handlers_interrupt_it_too(play, wipe, scenario, printed):
    assert play(scenario, wipe, isolate=True) == printed


def test_signals_are_blocked_only_where_nothing_else_is_known(play, wipe):
    assert play("no_system_call", isolate=True) == -signal.SIGKILL
    assert play("no_system_call", wipe, isolate=True) == "3"
    assert play("no_system_call", isolate=True, signal_handlers="alternate-stack") == "3"


def test_on_the_users_word_a_handler_runs_on_its_alternate_stack(play):
    """The kernel puts the call's registers there."""
    assert play("alternate_stack", isolate=True, signal_handlers="alternate-stack") == "1 1 SEGV_PKUERR"


@pytest.mark.parametrize(
    "scenario",
    [
        "stacked_signals",
        "handler_calls_the_library",
        "alternate_stack",
        "storm",
        pytest.param("reentry_at_every_instruction", marks=pytest.mark.slow),
    ],
)
def test_under_run_a_signal_leaves_no_secret(workshop, harden, wipe, scenario):
    stock = workshop.library("signals")
    hardened = harden(stock, headers=(header("signals"),), isolate=True)
    assert_no_secret(*run_both(workshop.driver("signals"), stock, hardened.path, scenario, LD_PRELOAD=str(wipe)))
