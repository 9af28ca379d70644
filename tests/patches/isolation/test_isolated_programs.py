"""Ordinary programs behave as before under --isolate."""

import os

import pytest
from support.building import DRIVERS, GCC, INCLUDES, Toolchain, header, tool
from support.running import run_both, scenarios
from zeroize_rewrite import InputError

# A few whole stacks of 8 MiB, and a few pages for each of the others.
MOST_GROWTH_KIB = 64 << 10
GREENLETS = """
import ctypes, greenlet, sys
library, main = ctypes.PyDLL(sys.argv[1]), greenlet.getcurrent()
waiting = [greenlet.greenlet(lambda: library.calls(ctypes.PYFUNCTYPE(ctypes.c_long)(main.switch))) for _ in range(600)]
for each in waiting:
    each.switch()
print([each.switch(n) - n for n, each in enumerate(waiting)] == [3] * 600)
"""


@pytest.fixture
def isolate(workshop, harden):
    def make(directory):
        (directory / "policy.toml").write_text('version = 1\n[[function]]\nmatch = "sums"\nmost_stack_bytes = 256')
        return directory / "policy.toml"

    def isolate(toolchain=GCC, **options):
        stock, policy = workshop.library("ordinary", toolchain), workshop.once("ordinary-policy", (), make)
        return stock, harden(stock, isolate=True, headers=(header("ordinary"),), policies=(policy,), **options)

    return isolate


@pytest.fixture
def runs(workshop, isolate):
    def runs(*names, toolchain=GCC):
        stock, hardened = isolate(toolchain)
        assert all(entry.isolated for entry in hardened.report.entries if entry.trampoline)
        driver = workshop.program(DRIVERS / "ordinary.c", workshop.library("ordinary"), "-rdynamic")
        return run_both(driver, stock, hardened.path, *names)

    return runs


@pytest.mark.parametrize("scenario", scenarios("ordinary"))
def test_the_output_is_the_same(runs, scenario):
    before, after = runs(scenario)
    assert before.output.count("\n") > 1 or after.figures


@pytest.mark.parametrize(
    "toolchain",
    [
        Toolchain("clang", flags="-O0"),
        Toolchain(flags="-Os -fno-plt -maccumulate-outgoing-args"),
        Toolchain(flags="-O2 -Wl,-Ttext-segment=0x7000000000"),
    ],
    ids=str,
)
def test_other_ways_to_pass_arguments_reach_a_callback(runs, toolchain):
    assert runs("callbacks_get_their_arguments", "variadic", toolchain=toolchain)[1].output


def test_a_child_locks_its_private_stack_again(runs):
    before, after = runs("lock_in_a_child")
    assert before.figures == {"parent": 0, "child": 0}
    assert after.figures["child"] == after.figures["parent"] > 0


def test_abandoned_calls_take_little_address_space(runs):
    assert runs("longjmps")[1].figures["growth_kib"] < MOST_GROWTH_KIB


def test_hundreds_of_greenlets_wait_in_a_callback(isolate):
    assert tool("/usr/bin/python3", "-c", GREENLETS, isolate()[1].path) == "True\n"


@pytest.mark.slow
def test_a_callback_into_go(isolate, workshop, tmp_path):
    stock, hardened = isolate()
    flags = {"CGO_CFLAGS": " ".join(INCLUDES), "CGO_LDFLAGS": f"-L{stock.parent} -lordinary"}
    tool("go", "build", "-o", tmp_path / "main", DRIVERS / "go_callback.go", env=os.environ | flags)
    for library in (stock, hardened.path):
        assert tool(tmp_path / "main", env={"LD_LIBRARY_PATH": str(library.parent)}) == "6" * 8
    under_run = {"LD_LIBRARY_PATH": str(hardened.path.parent), "LD_PRELOAD": str(workshop.wipe())}
    assert tool(tmp_path / "main", env=under_run) == "6" * 8


def test_a_call_that_cannot_leave_the_private_stack_is_named(harden, tmp_path):
    body = "push rax; call fs:[0x100]; pop rcx; ret"
    source = f".intel_syntax noprefix; .globl f; .type f, @function; f: {body}"
    tool("gcc", "-shared", "-xassembler", "-", "-o", tmp_path / "libf.so", input=source + "\n")
    notes = harden(tmp_path / "libf.so", isolate=True).report.notes
    assert any("a callback stays on the private stack" in note and "no room" in note for note in notes)


def test_too_little_extra_stack_is_refused(isolate):
    with pytest.raises(InputError, match="--isolate needs an --extra-stack of at least 2048"):
        isolate(extra_stack=1024)
