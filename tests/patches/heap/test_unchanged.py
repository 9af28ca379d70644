"""A program has the same system calls, memory and stack behind the library that `run` preloads."""

import os
import re
from functools import partial

import pytest
from support.building import tool
from support.preloading import EVERYWHERE, player_of


@pytest.fixture
def over(workshop):
    return partial(player_of, workshop, "unchanged")


@pytest.mark.parametrize("place", range(3), ids=["first-thread", "other-thread", "thread-with-no-heap"])
@pytest.mark.parametrize("libc", ["glibc", "musl"])
def test_it_makes_no_system_call_of_its_own(over, tmp_path, libc, place):
    def calls(preloads):
        setting = f"LD_PRELOAD={preloads['LD_PRELOAD']}"
        tool("strace", "-fo", tmp_path / "trace", "-E", setting, over(libc).program, "traced", str(place), input="")
        names = re.findall(r"(?m)^\d+ +(\w+)\(", (tmp_path / "trace").read_text())
        return set(names[names.index("getppid") :]) | {"futex"}  # a join needs that only if it comes early

    assert calls(over(libc).wiped) == calls(over(libc).stock)


@pytest.mark.parametrize("how", range(5), ids=["none", "read-only", "syscall", "mapped-over", "opened-again"])
def test_a_block_with_a_protected_page_is_wiped_around_it(over, how):
    over().is_wiped("protected_page", how)


@pytest.mark.parametrize("is_in_heap", [0, 1])
def test_the_protected_page_may_be_the_first(over, is_in_heap):
    over().behaves("guard_first", is_in_heap)


@pytest.mark.parametrize("allocator", ["jemalloc", "tcmalloc", "mimalloc"])
def test_under_other_allocators_too(over, allocator):
    over(allocator).is_wiped("protected_page", 0)


@pytest.mark.parametrize(("libc", "is_in_heap"), [("glibc", 0), ("glibc", 1), ("musl", 0)])
def test_a_growing_block_is_held_once(over, libc, is_in_heap):
    over(libc).behaves("peak", 32, is_in_heap)


@pytest.mark.parametrize("scenario", ["large_move 0", "large_move 1", "mapping_shrinks"])
def test_what_glibc_resizes_itself_leaves_no_secret(over, scenario):
    over().is_wiped(*scenario.split())


@pytest.mark.parametrize("size", [0, 16384, 20000, 1 << 20])
@pytest.mark.parametrize("libc", ["glibc", "musl"])
def test_a_thread_has_no_less_room(over, libc, size):
    def room(preloads):
        return int(tool(over(libc).program, "print_room", str(size), env=os.environ | preloads))

    reserve = {"GLIBC_TUNABLES": "glibc.rtld.optional_static_tls=6000"}  # as `run` adds for its audit module
    assert 0 <= room(over(libc).wiped | reserve) - room(over(libc).stock) < 8192


@pytest.mark.parametrize("in_plugin", [0, 1])
@pytest.mark.parametrize("allocator", ["glibc", "jemalloc"])
def test_an_ended_threads_variables_hold_no_secret(workshop, over, allocator, in_plugin):
    over(allocator).is_wiped("thread_locals", in_plugin, PLUGIN=str(workshop.plugin()))


@pytest.mark.parametrize("scenario", ["last_destructor", "many_threads"])
@pytest.mark.parametrize("allocator", EVERYWHERE)
def test_threads_end_as_before(over, allocator, scenario):
    over(allocator).behaves(scenario)


@pytest.mark.parametrize("allocator", ["glibc", "jemalloc"])
@pytest.mark.parametrize(("is_bound_now", "env"), [(0, {}), (1, {}), (1, {"FREE_AT_LOAD": "1"})], ids=str)
def test_a_deep_bound_module_frees_no_secret(workshop, over, allocator, is_bound_now, env):
    over(allocator).is_wiped("deep_bound", is_bound_now, PLUGIN=str(workshop.plugin()), **env)


def test_an_old_program_keeps_its_kind_of_condition_variable(over):
    over().behaves("old_condition")
