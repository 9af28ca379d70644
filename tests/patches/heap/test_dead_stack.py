"""The library that `run` preloads wipes the dead stack at a wait, a longjmp or a signal, and nothing that is live."""

from functools import partial

import pytest
from support.preloading import player_of
from support.process_memory import waiting

WAYS = """epoll_wait epoll_pwait poll ppoll select pselect accept read readv recv recvfrom sleep nanosleep sigwait
    waitpid sem_wait barrier condition clockwait join futex fgets getc fscanf mutex timed_mutex file_lock write send
    reader_lock writer_lock lock_being_read"""
CHANGES = "ioctl", "alias", "dup2", "close", "fclose", "raw-close", "fcntl", "closefrom", "raw-ioctl", "by-a-child"
CHANGES += "socket-by-a-child", "sent-away"
FIRST_THREAD, OTHER_THREAD, FIBRE, UNKNOWN_STACK, INNER_FIBRE = range(5)
FORTIFIED = "-O2", "-D_FORTIFY_SOURCE=2"


@pytest.fixture
def over(workshop):
    return partial(player_of, workshop, "dead_stack")


@pytest.mark.parametrize("way", WAYS.split())
def test_each_way_to_wait_wipes_the_stack_and_the_registers(over, way):
    over().is_wiped("waits", FIRST_THREAD, WAY=way)


@pytest.mark.parametrize("way", ["poll", "ppoll", "read", "recv", "recvfrom", "fgets"])
def test_so_does_its_checked_form(over, way):
    over("glibc", *FORTIFIED).is_wiped("waits", OTHER_THREAD, WAY=way)


@pytest.mark.parametrize("place", [FIRST_THREAD, OTHER_THREAD])
@pytest.mark.parametrize(
    "build", [("musl",), ("jemalloc",), ("glibc", "-O0"), ("glibc", "-no-pie", "-fno-pie")], ids=str
)
def test_a_wait_wipes_in_any_build(over, build, place):
    for way in ("read", "getc", "mutex", "reader_lock", "lock_being_read"):
        over(*build).is_wiped("waits", place, WAY=way)


@pytest.mark.parametrize("way", ["changed_read", "changed_write"])
@pytest.mark.parametrize("change", range(len(CHANGES)), ids=CHANGES)
def test_a_descriptor_that_can_block_again_gets_the_wipe(over, change, way):
    over().is_wiped("waits", FIRST_THREAD, change, WAY=way)


@pytest.mark.parametrize("place", [FIBRE, INNER_FIBRE])
def test_a_wait_on_a_fibre_wipes_its_stack(over, place):
    over().is_wiped("naps", place)


@pytest.mark.parametrize("libc", ["glibc", "musl"])
def test_the_walk_passes_a_library_that_was_opened_later(workshop, over, libc):
    over(libc).is_wiped("through_plugin", PLUGIN=str(workshop.plugin(libc)))


@pytest.mark.parametrize("scenario", ["near_the_limit", "guard_in_stack 0", "guard_in_stack 1"])
def test_the_wipe_stops_where_the_stack_does(over, scenario):
    over().is_wiped(*scenario.split())


@pytest.mark.parametrize(
    ("build", "place"),
    [
        *((("glibc",), place) for place in (FIRST_THREAD, OTHER_THREAD, FIBRE)),
        (("glibc", *FORTIFIED), FIRST_THREAD),
        (("glibc", "-O0"), FIRST_THREAD),
        (("musl",), FIRST_THREAD),
    ],
    ids=str,
)
def test_longjmp_wipes_the_frames_that_it_leaves(over, build, place):
    over(*build).is_wiped("jump", place)


def test_longjmp_works_on_any_stack(over):
    over().behaves("jump", UNKNOWN_STACK)


@pytest.mark.parametrize("is_alternate", [0, 1])
@pytest.mark.parametrize("place", [FIRST_THREAD, OTHER_THREAD, FIBRE])
@pytest.mark.parametrize("scenario", ["signal_spills", "signal_with_secret", "signal_jumps_out"])
def test_a_signal_leaves_no_secret(over, scenario, place, is_alternate):
    over().is_wiped(scenario, place, is_alternate)


@pytest.mark.parametrize("libc", ["glibc", "musl"])
def test_a_signal_on_an_unknown_stack_leaves_no_interrupted_register(over, libc):
    over(libc).is_wiped("signal_spills", UNKNOWN_STACK, 0)


@pytest.mark.parametrize("event", range(4), ids=["raw-sigaction", "out-of-thunks", "cancel", "no-room-to-resume"])
def test_the_promise_to_wipe_signal_frames_ends_for_good(over, event):
    with waiting(over().program, "flag", event, env=over().wiped):
        pass


@pytest.mark.parametrize("flags", ["-O0", "-O2", "-O2 -fno-omit-frame-pointer -fstack-clash-protection"])
@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 40))])
def test_no_live_byte_changes_with_stacks_inside_stacks(workshop, flags, seed):
    player_of(workshop, "nested_stacks", "glibc", "-U_FORTIFY_SOURCE", *flags.split()).behaves("random", seed)


@pytest.mark.parametrize("flags", ["-O0", "-O2"])
@pytest.mark.parametrize("scenario", ["carved", "shared_fibre 0", "shared_fibre 1"])
def test_coroutines_below_the_running_frames_live_on(workshop, flags, scenario):
    player_of(workshop, "nested_stacks", "glibc", "-U_FORTIFY_SOURCE", flags).behaves(*scenario.split())
