"""The library that wipes a whole process's heap and ended stacks, over each allocator."""

import os
import re
import signal
import subprocess
from functools import partial
from pathlib import Path

import pytest
from support.building import GCC, sample_file, tool
from support.preloading import ALLOCATORS, EVERYWHERE, player_of
from support.process_memory import secrets_left, waiting
from zeroize_rewrite import verify


@pytest.fixture
def wipe(workshop):
    return workshop.wipe()


@pytest.fixture
def over(workshop):
    return partial(player_of, workshop, "whole_process")


@pytest.mark.parametrize("allocator", EVERYWHERE)
@pytest.mark.parametrize(
    "scenario",
    [
        *(f"freed {size}" for size in (48, 264, 4096, 5008)),
        *(
            f"resized {sizes}"
            for sizes in ("512 9000", "520 9000", "5008 9000", "4096 2600", "5008 3000", "4096 64", "512 0")
        ),
        "regrown",
        "by_pointer",
        "sized 0",
        "sized 1",
        "from_stdio",
    ],
)
def test_a_released_block_holds_no_secret(over, allocator, scenario):
    over(allocator).is_wiped(*scenario.split())


@pytest.mark.parametrize("allocator", ["glibc", "jemalloc"])
def test_every_word_of_a_small_block_is_wiped(over, allocator):
    player = over(allocator)
    assert secrets_left(player.program, "every_size", 0, env=player.stock) > 0
    assert secrets_left(player.program, "every_size", 1, env=player.wiped) == 0


@pytest.mark.parametrize("is_locked", [0, 1])
def test_a_secret_beyond_empty_pages_is_wiped(over, is_locked):
    over().is_wiped("far_in", is_locked)


@pytest.mark.parametrize("allocator", ["glibc", *ALLOCATORS])
@pytest.mark.parametrize("form", range(4))
def test_a_deleted_block_holds_no_secret(workshop, over, allocator, form):
    over(allocator).is_wiped("plugin", form, PLUGIN=str(workshop.library("deletes")))


def test_an_executable_that_takes_the_address_of_malloc_is_wiped(workshop, over, tmp_path):
    """Its own PLT entry is then what the name stands for, in every file."""
    (tmp_path / "takes.c").write_text("#include <stdlib.h>\nlong both(void) { return (long)malloc ^ (long)free; }")
    player = over("jemalloc", "-no-pie", "-fno-pie", tmp_path / "takes.c")
    player.is_wiped("plugin", 1, PLUGIN=str(workshop.library("deletes")))


def test_glibcs_debugging_allocator_is_the_one_that_is_called(over):
    player = over("libc_malloc_debug.so.0")
    player.behaves("random_use", MALLOC_CHECK_="3")
    player.is_wiped("freed", 500, MALLOC_CHECK_="3")


@pytest.mark.parametrize("allocator", EVERYWHERE)
@pytest.mark.parametrize("scenario", ["random_use", "errors", "forking"])
def test_the_program_sees_no_difference(over, allocator, scenario):
    over(allocator).behaves(scenario)


@pytest.mark.parametrize("allocator", EVERYWHERE)
@pytest.mark.parametrize("scenario", ["growing 1", "sparse"])
def test_growth_is_linear_and_untouched_pages_stay_so(over, allocator, scenario):
    player = over(allocator)
    with waiting(player.program, *scenario.split(), int(allocator not in ALLOCATORS), env=player.wiped):
        pass


@pytest.mark.parametrize("scenario", ["growing 1", "sparse 1", "random_use", "no_room", "errors"])
def test_a_hardened_library_shares_all_that(workshop, harden, over, tmp_path, scenario):
    stock = workshop.library("whole_process", GCC, "-fno-builtin", "-Dmain=play")
    hardened = harden(stock, wipe_heap=True, only=("play",)).path
    source = "int play(int, char **); int main(int count, char **words) { return play(count, words); }"
    tool("gcc", "-xc", "-", "-xnone", hardened, f"-Wl,-rpath,{hardened.parent}", "-o", tmp_path / "main", input=source)
    for preloads in (over().stock, over().wiped):  # and it has no complaint about a `free` that wipes
        with waiting(tmp_path / "main", *scenario.split(), env=preloads):
            pass


def test_the_emulator_resizes_as_the_added_code_does(workshop, harden):
    stock = workshop.library("resizes", GCC, "-O1", "-fno-builtin")
    assert verify(stock, harden(stock, wipe_heap=True, returns="scalar").path).body("resize").calls > 0


def test_a_block_grows_where_there_is_no_room_to_move_it(over):
    over().behaves("no_room")


def test_glibc_still_catches_a_second_free(over):
    player = over()
    for preloads in (player.stock, player.wiped):
        done = subprocess.run([player.program, "twice"], env=os.environ | preloads, input=b"", capture_output=True)
        assert (done.returncode, b"double free" in done.stderr) == (-signal.SIGABRT, True)


def test_the_first_free_can_come_from_dlerror(workshop, over):
    early = workshop.library("frees_early")
    over("glibc", "-Wl,--no-as-needed", early, f"-Wl,-rpath,{early.parent}").behaves("errors")


def test_a_plugin_keeps_its_own_delete(workshop, over):
    over().behaves("plugin", PLUGIN=str(workshop.library("own_delete", GCC, "-O0")))


@pytest.mark.parametrize("place", ["program", "library"])
@pytest.mark.parametrize("scenario", ["resized 520 9000", "sized 0", "thread 0"])
def test_an_allocator_that_cannot_be_measured_is_left_alone(workshop, over, place, scenario):
    library = workshop.library("bump_allocator", GCC, "-fno-builtin")
    player = over("glibc", sample_file("bump_allocator.c")) if place == "program" else over(library)
    player.behaves(*scenario.split())


def test_two_of_them_can_be_loaded(over, wipe, tmp_path):
    (tmp_path / "again.so").write_bytes(wipe.read_bytes())
    player = over("jemalloc")
    player.wiped["LD_PRELOAD"] = f"{tmp_path}/again.so {player.wiped['LD_PRELOAD']}"
    for scenario in ("sized 1", "thread 0", "on_signal_stack 1"):
        player.is_wiped(*scenario.split())


def test_its_pointers_cannot_be_overwritten(over, wipe):
    player = over()
    with waiting(player.program, "errors", env=player.wiped) as process:
        maps = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
        fields = [line.split() for line in maps]
        base = next(int(each[0].split("-")[0], 16) for each in fields if each[-1] == str(wipe))
        table = base + int(re.search(r"<free@*\w*>:\n(?:.*\n)+?.*# (?:0x)?(\w+)", tool("objdump", "-d", wipe))[1], 16)
        modes = [mode for span, mode, *_ in fields if table in range(*(int(end, 16) for end in span.split("-")))]
        assert modes == ["r--p"]


@pytest.mark.parametrize("ending", range(5), ids=["return", "exit", "cancel", "own-stack", "c11"])
@pytest.mark.parametrize("allocator", ["glibc", "jemalloc"])
def test_an_ended_threads_stack_holds_no_secret(over, allocator, ending):
    over(allocator).is_wiped("thread", ending)


def test_threads_end_under_musl(over):
    over("musl").is_wiped("thread", 3)  # musl unmaps any other stack
    for ending in (0, 1, 2, 4):
        over("musl").behaves("thread", ending)


@pytest.mark.parametrize("in_thread", [0, 1])
@pytest.mark.parametrize("allocator", ["glibc", "musl"])
def test_a_used_signal_stack_holds_no_secret(over, allocator, in_thread):
    over(allocator).is_wiped("on_signal_stack", in_thread)


@pytest.mark.parametrize("scenario", ["queued", "storm", "made_by_signal", "full_stack"])
@pytest.mark.parametrize("allocator", ["glibc", "musl"])
def test_signals_behave_as_before(over, allocator, scenario):
    over(allocator).behaves(scenario)
