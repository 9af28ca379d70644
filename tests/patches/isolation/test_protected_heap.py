"""--isolate-heap: what a library allocates lies under its key, and programs behave as before."""

import os
import shutil
import signal
import subprocess
import tarfile
from pathlib import Path

import pytest
from support.building import DRIVERS, GCC, INCLUDES, SUPPORT, header, tool
from support.kernel import run_under_qemu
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
# Commit ff46629 hardened samples/isolation/vault.cpp as the fixture below does.
RELEASED = Path(__file__).parents[2] / "released/shared-heap.tar.xz"
SHARING = """
import ctypes, sys
files = [ctypes.CDLL(path) for path in sys.argv[1:]]
for file in files:
    file.make_key.restype = ctypes.c_void_p
for maker, dropper in (files, files[::-1]):
    key = maker.make_key(0, 400)
    dropper.drop(ctypes.c_void_p(key))
    print(maker.holds_nothing(ctypes.c_void_p(key), 400), dropper.make_key(0, 400) == key, maker.grows_a_string())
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


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["read", "results", "own_thread", "crossing", "threads"])
def test_with_keys_under_qemu(stock, hardened, driver, play, tmp_path, scenario):
    expected = play(stock, scenario).replace("readable", "SEGV_PKUERR")
    assert run_under_qemu(tmp_path, [driver(), hardened.path, scenario]) == expected


@pytest.mark.parametrize("order", [1, -1], ids=["it founds", "it joins"])
@pytest.mark.parametrize("at_once", [False, True])
def test_a_released_library_shares_the_heap(hardened, tmp_path, order, at_once):
    with tarfile.open(RELEASED) as archive:
        archive.extractall(tmp_path, filter="data")
    files = [str(tmp_path / "libreleased.so"), str(hardened.path)][::order]
    command, preloads = ["/usr/bin/python3", "-c", SHARING, *files], " ".join(files[::-1]) if at_once else ""
    done = subprocess.run(command, env={"LD_PRELOAD": preloads}, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("1 True 7424\n" * 2, "")


def test_a_hook_is_not_taken_for_an_allocator_that_can_measure(workshop, hardened, tmp_path):
    allocator, second = workshop.library("bump_allocator", GCC, "-fno-builtin"), shutil.copy(hardened.path, tmp_path)
    preloads = {"LD_PRELOAD": f"{allocator} {hardened.path} {second}"}
    done = subprocess.run(["/bin/true"], env=preloads, capture_output=True, text=True, check=True)
    assert done.stderr.count("freed without being wiped") == 2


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
