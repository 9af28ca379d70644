"""--isolate and --wipe-heap, against a reader in another thread, of freed memory, and of a core file."""

import itertools
import os
import signal
import struct
import subprocess

import pytest
from elftools.elf.elffile import ELFFile
from support.building import DRIVERS, GCC, INCLUDES, header, need, tool
from support.kernel import run_under_qemu, run_with_keys
from support.processor import needs_keys
from support.running import run_both

SECRET = struct.pack("<Q", 0x5EC2E7D1C0DEF00D)
BOTH = {"isolate": True, "wipe_heap": True}
PROTECTED = ["other thread: SEGV_PKUERR", "result 58", "outside a call: SEGV_PKUERR", "signal: 1 1"]


@pytest.fixture
def extra_options():
    """These tests compare the options with each other."""
    return {}


@pytest.fixture
def stock(workshop):
    return workshop.library("stronger")


@pytest.fixture
def driver(workshop):
    def make(directory):
        tool("gcc", "-O1", "-g", "-pthread", *INCLUDES, DRIVERS / "stronger.c", "-o", directory / "stronger")
        return directory / "stronger"

    return workshop.once("stronger-driver", (), make)


@pytest.fixture
def play(driver):
    return lambda scenario, library, *numbers: tool(driver, scenario, library, *map(str, numbers)).splitlines()


@pytest.mark.parametrize("keys", ["use", "off"])
def test_another_thread_finds_nothing_on_the_callers_stack(stock, harden, play, keys):
    for exposed in (stock, harden(stock).path):
        found, result = play("spy", exposed)
        assert (int(found.split()[1]) >= 32, result) == (True, "result 58")
    assert play("spy", harden(stock, isolate=True, protection_keys=keys).path) == ["found 0", "result 58"]


@needs_keys
def test_protection_keys_shut_the_private_stack(stock, harden, play):
    assert play("keys", stock)[0] == "other thread: readable"
    assert play("keys", harden(stock, **BOTH).path) == PROTECTED


def test_protection_keys_shut_the_private_stack_under_qemu(stock, harden, driver, tmp_path):
    library = harden(stock, **BOTH, protection_keys="require").path
    assert run_under_qemu(tmp_path, [driver, "keys", library]).splitlines() == PROTECTED


def test_required_keys_fail_at_load_where_there_are_none(stock, harden, driver):
    need("qemu-x86_64")
    library = harden(stock, isolate=True, protection_keys="require").path
    done = subprocess.run(["qemu-x86_64", "-cpu", "qemu64", driver, "spy", library], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (-signal.SIGABRT, "")
    assert "require a memory protection key" in done.stderr


def test_a_seccomp_filter_costs_only_the_key(stock, harden, driver, tmp_path):
    tool("gcc", DRIVERS / "filtered.c", "-o", tmp_path / "filtered")
    using, requiring = (harden(stock, **BOTH, protection_keys=keys).path for keys in ("use", "require"))
    runs = [(verdict, using) for verdict in ("allow", "kill", "trap", "refuse")] + [("kill", requiring)]
    command = [tmp_path / "filtered", driver, "keys", *itertools.chain(*runs)]
    allowed, *filtered, required = run_with_keys(tmp_path, command).split("--\n")[1:]
    assert allowed.splitlines() == [*PROTECTED, "status 0"]
    for printed in filtered:
        message, *lines = printed.splitlines()
        assert "isolated without one" in message and "SystemCallFilter=@pkey" in message
        assert (lines[:2], lines[-1]) == (["other thread: readable", "result 58"], "status 0")
    message, status = required.splitlines()
    assert "require a memory protection key, which a seccomp filter" in message
    assert status == f"status {signal.SIGABRT:d}"


def test_a_filter_that_comes_after_the_load_costs_only_the_key(stock, harden, driver, tmp_path):
    message, *lines = run_with_keys(tmp_path, [driver, "late-filter", harden(stock, **BOTH).path]).splitlines()
    assert "a new seccomp filter" in message and lines == ["nested 1", "closed"]


def test_the_first_call_maps_nothing(stock, harden, play):
    assert play("no-mapping", harden(stock, isolate=True).path) == []


def test_ended_threads_and_dlclose_leave_no_mapping(stock, harden, play):
    library = harden(stock, **BOTH).path
    assert play("threads", library, 10_000) == ["gained 0"]
    assert play("unload", library) == play("unload", stock)


def test_a_child_process_keeps_its_private_stack(stock, harden, play):
    assert play("fork", harden(stock, **BOTH).path) == ["child 1"]


def test_no_memory_ends_with_a_message_and_no_call(stock, harden, driver):
    done = subprocess.run([driver, "exhausted", harden(stock, **BOTH).path], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (-signal.SIGABRT, "")
    assert done.stderr == "zeroize-rewrite: out of memory for a private stack\n"


@pytest.mark.parametrize("length", ["length = 3001", "length_argument = 2"])
def test_a_secret_output_appears_only_once_it_is_final(stock, harden, play, tmp_path, length):
    policy = tmp_path / "policy.toml"
    policy.write_text(f'version = 1\n[[function]]\nmatch = "derive"\nsecret_outputs = [{{argument = 1, {length}}}]')
    hardened = harden(stock, policies=(policy,), headers=(header("stronger"),))
    assert [entry.name for entry in hardened.report.entries if entry.isolated] == ["derive"]
    assert play("output", stock, 3001) == ["meanwhile 11", "1 22 22 99"]
    assert play("output", hardened.path, 3001) == ["meanwhile 99", "1 22 22 99"]


@pytest.mark.parametrize("sample", ["conventions", "linkage", "unwinding", "handwritten", "depth"])
def test_the_samples_behave_as_before(workshop, harden, sample):
    stock = workshop.library(sample)
    hardened = harden(stock, headers=(header(sample),), **BOTH)
    assert sum(entry.isolated for entry in hardened.report.entries) > 3
    _, run = run_both(workshop.driver(sample), stock, hardened.path)
    assert run.calls


def test_arguments_that_cannot_be_counted_are_named(workshop, harden):
    report = harden(workshop.library("depth"), isolate=True).report
    exposed = [entry for entry in report.entries if entry.not_isolated]
    assert exposed
    assert all(entry.stack_arguments is None and not entry.isolated and entry.trampoline for entry in exposed)


@pytest.mark.parametrize(
    "call",
    [
        ("free", 64),
        ("free", 5000),
        ("resize", 512, 9000),
        ("resize", 4096, 3000),
        ("resize", 4096, 64),
        ("resize", 512, 0),
    ],
)
def test_freed_blocks_hold_no_secret(stock, harden, play, call):
    scenario, *sizes = call
    *behaviour, found = play(scenario, stock, *sizes)
    assert found != "found 0"
    assert play(scenario, harden(stock, wipe_heap=True).path, *sizes) == [*behaviour, "found 0"]


@pytest.mark.parametrize("form", range(4))
def test_deleted_blocks_hold_no_secret(workshop, harden, play, form):
    stock = workshop.library("deletes")
    assert play("delete", stock, form) != ["found 0"]
    assert play("delete", harden(stock, wipe_heap=True).path, form) == ["found 0"]


def test_a_policy_chooses_where_the_heap_is_wiped(stock, harden, play, tmp_path):
    policy = tmp_path / "policy.toml"
    policy.write_text('version = 1\n[[function]]\nmatch = "free_secret"\nwipe_heap = true')
    library = harden(stock, policies=(policy,)).path
    assert play("free", library, 512) == ["found 0"]
    assert play("resize", library, 512, 9000)[-1] != "found 0"


def test_a_replaced_allocator_is_left_alone_with_a_warning(workshop, stock, harden, driver):
    environment = os.environ | {"LD_PRELOAD": str(workshop.library("bump_allocator", GCC, "-fno-builtin"))}
    command = [driver, "release", harden(stock, wipe_heap=True).path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert done.stdout == "intact 1\n"
    assert "freed without being wiped" in done.stderr


def test_a_core_file_taken_during_a_call_holds_no_secret(stock, harden, driver, tmp_path):
    def in_core(library):
        script = "-ex", "break dump_core", "-ex", "run", "-ex", f"gcore {tmp_path}/core"
        tool("gdb", "-batch", "-nx", *script, "--args", driver, "core", library)
        with (tmp_path / "core").open("rb") as file:
            loads = ELFFile(file).iter_segments("PT_LOAD")
            return sum(load.data().count(SECRET * 2) for load in loads)

    assert in_core(stock) > in_core(harden(stock, wipe_heap=True).path) > 0
    assert in_core(harden(stock, isolate=True).path) > 0
    assert in_core(harden(stock, **BOTH).path) == 0
