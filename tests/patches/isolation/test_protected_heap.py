"""--isolate-heap: what a library allocates lies under its key, and programs behave as before."""

import os
import signal
import subprocess

import pytest
from support.building import DRIVERS, INCLUDES, SUPPORT, header, tool
from support.processor import needs_keys
from zeroize_rewrite import InputError, verify
from zeroize_rewrite._system.locate import search

POLICY = """version = 1
[[function]]
match = "describe"
readable_results = true
[[function]]
match = "stays"
isolate = false
[[function]]
match = "*"
most_stack_bytes = 64
"""


@pytest.fixture
def stock(workshop):
    return workshop.library("vault")


@pytest.fixture
def hardened(workshop, stock, harden):
    def make(directory):
        (directory / "policy.toml").write_text(POLICY)
        return directory / "policy.toml"

    return harden(
        stock, isolate_heap=True, headers=(header("vault"),), policies=(workshop.once("vault", "toml", make),)
    )


@pytest.fixture
def driver(workshop):
    def driver(*flags):
        def make(directory):
            common = "-O1", "-fno-builtin", "-pthread", *INCLUDES, f"-I{SUPPORT}"
            tool("gcc", *common, *flags, DRIVERS / "vault.c", "-o", directory / "vault")
            return directory / "vault"

        return workshop.once("vault-driver", flags, make)

    return driver


@pytest.fixture
def play(driver):
    return lambda library, scenario, *flags, **env: tool(driver(*flags), library, scenario, env=os.environ | env)


@needs_keys
def test_the_program_cannot_read_a_block_however_it_was_allocated(stock, hardened, play):
    assert play(stock, "read").splitlines() == ["1 1 readable"] * 27
    assert play(hardened.path, "read").splitlines() == ["1 1 SEGV_PKUERR"] * 27


@pytest.mark.parametrize("scenario", ["results", "too_large", "threads", "own_thread", "closed"])
def test_the_output_is_the_same(stock, hardened, play, scenario):
    assert play(hardened.path, scenario) == play(stock, scenario) != ""


@pytest.mark.parametrize("flags", ["-Wl,-z,lazy", "-Wl,-z,now,-z,relro -fno-plt", "-fno-pie -no-pie"])
def test_a_block_is_freed_on_either_side(stock, hardened, play, flags):
    assert play(hardened.path, "crossing", *flags.split()) == play(stock, "crossing", *flags.split()) == "1\n1\n7424\n"


def test_a_block_is_freed_on_either_side_under_another_allocator(hardened, play):
    assert play(hardened.path, "crossing", LD_PRELOAD=str(search("libjemalloc.so.2"))) == "1\n1\n7424\n"


def test_a_freed_block_is_wiped(stock, hardened, play):
    assert (play(stock, "wiped"), play(hardened.path, "wiped")) == ("0 0\n", "1 1\n")


def test_a_second_free_ends_with_a_message(hardened, driver):
    done = subprocess.run([driver(), hardened.path, "twice"], capture_output=True, text=True)
    assert (done.returncode, "freed twice" in done.stderr) == (-signal.SIGABRT, True)


def test_blocks_are_locked_and_left_out_of_core_dumps_in_a_child_too(stock, hardened, play):
    assert play(stock, "flags") == "parent\nchild\n"
    assert play(hardened.path, "flags") == "parent dd lo\nchild dd lo\n"


def test_the_report_says_which_entry_points_protect(hardened):
    entries = {name: hardened.report.entry(name) for name in ("make_key", "describe", "stays")}
    found = {name: (entry.isolated, entry.protects_heap) for name, entry in entries.items()}
    assert found == {"make_key": (True, True), "describe": (True, False), "stays": (False, False)}
    assert any("readable_results" in note for note in hardened.report.notes)


@pytest.mark.slow
def test_verify_accepts_it(stock, hardened):
    assert verify(stock, hardened.path, only=("use_key", "stays", "describe")).body("stays").calls > 0


def test_an_entry_point_that_could_not_open_the_key_is_refused_by_name(workshop, harden):
    with pytest.raises(InputError, match=r"under --isolate-heap \w+ could not reach the heap: .*most_stack_bytes"):
        harden(workshop.library("depth"), isolate_heap=True)
