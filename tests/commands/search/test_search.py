"""Searching real processes, cores and commands."""

import ctypes.util
import os
import random
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from elftools.elf.elffile import ELFFile
from support.building import need, tool
from support.keeping import KEY, build_keeper, gdb_core, kernel_core, running, searched
from zeroize_rewrite import InputError, search
from zeroize_rewrite._cli import main

from tools.fetch import debian_unstable_package

PLACES = {
    "live_stack": "live stack",
    "dead_stack": "dead stack",
    "thread_live_stack": "live stack",
    "thread_dead_stack": "dead stack",
    "ended_thread": "dead stack",
    "global": "file data",
    "live_heap": "live heap",
    "large_block": "live heap",
    "cached_block": "freed heap",
    "fast_block": "freed heap",
    "binned_block": "freed heap",
    "thread_live_heap": "live heap",
    "thread_freed_heap": "freed heap",
    "thread_full_heap": "freed heap",
    "thread_second_heap": "freed heap",
    "vector_register": "register",
    "across_mappings": "anonymous memory",
    "no_access": "anonymous memory",
    "paged_out": "anonymous memory",
    "shared": "shared memory",
}
FROM_GDB = ("ended_thread", "thread_freed_heap", "fast_block", "global", "vector_register", "no_access")
WAYS = [(way, name) for way in ("live", "kernel", "command") for name in PLACES] + [
    ("gcore", name) for name in FROM_GDB
]
NOT_DUMPED = ("not_dumped", "not_dumped_heap", "not_dumped_stack")


@pytest.fixture
def keeper(workshop):
    return build_keeper(workshop)


def functions(stack):
    return [caller.function for caller in stack]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(("way", "scenario"), WAYS)
def test_the_one_copy_is_found_in_its_place(keeper, tmp_path, way, scenario):
    result = searched(way, [*keeper, scenario], tmp_path)
    (find,), (process,) = result.finds, result.processes
    assert (result.verdict, result.unsearched) == ("found", [])
    assert (find.place, find.whole, find.size, find.pid) == (PLACES[scenario], True, 32, process.pid)
    if scenario in ("live_stack", "dead_stack"):
        assert find.thread == process.pid
    elif scenario.endswith(("_stack", "_register")):
        assert find.thread not in (None, process.pid)
    else:
        assert find.thread is None
    assert find.file == (keeper[0] if scenario == "global" else None)
    assert find.register == ("ymm9" if scenario == "vector_register" else None)


@pytest.mark.parametrize("way", ["live", "kernel", "gcore", "command"])
def test_a_thousand_random_secrets_are_not_found(keeper, tmp_path, way):
    generator = random.Random(4)
    secrets = [generator.randbytes(32) for _ in range(1000 if way == "live" else 10)]
    assert searched(way, [*keeper, "thread_freed_heap"], tmp_path, secrets=secrets).verdict == "nothing found"


@pytest.mark.parametrize("way", ["live", "kernel", "command"])
def test_a_general_register_holds_a_piece(keeper, tmp_path, way):
    (find,) = searched(way, [*keeper, "general_register"], tmp_path).finds
    assert (find.register, find.size, find.whole) == ("r14", 8, False)


@pytest.mark.parametrize("way", ["live", "command"])
@pytest.mark.parametrize("scenario", [*NOT_DUMPED, "mapped_file", "sparse", "ended_main"])
def test_a_process_shows_more_than_a_core(keeper, tmp_path, way, scenario):
    result = searched(way, [*keeper, scenario], tmp_path)
    assert [find.whole for find in result.finds] == [True] and not result.unsearched
    assert result.processes[0].bytes_searched < 16 << 20  # `sparse` maps a tebibyte


@pytest.mark.parametrize("way", ["kernel", "gcore"])
@pytest.mark.parametrize("scenario", NOT_DUMPED)
def test_what_a_core_leaves_out_is_not_nothing(keeper, tmp_path, way, scenario):
    result = searched(way, [*keeper, scenario], tmp_path)
    assert result.verdict == "incomplete" and "MADV_DONTDUMP" in result.unsearched[0].reason


def test_gcore_can_be_told_to_leave_nothing_out(keeper, tmp_path):
    assert search(core=gdb_core([*keeper, "not_dumped"], tmp_path, "-a"), secrets=[KEY]).verdict == "found"


def test_a_core_names_the_mapped_file_that_it_leaves_out(keeper, tmp_path):
    assert any(keeper[1] in note for note in searched("kernel", [*keeper, "mapped_file"], tmp_path).notes)


@pytest.mark.parametrize("way", ["live", "kernel", "command"])
def test_memory_that_cannot_be_read_is_not_nothing(keeper, tmp_path, way):
    with running([*keeper, "secret_memory"]):  # or the test is skipped
        result = searched(way, [*keeper, "secret_memory"], tmp_path)
    assert (result.verdict, [gap.size for gap in result.unsearched]) == ("incomplete", [4096])


def test_a_spread_word_needs_a_second_one_outside_stacks_and_registers(keeper, tmp_path):
    def sizes(content, scenario):
        (tmp_path / "spread").write_bytes(content)
        return [find.size for find in searched("live", [keeper[0], tmp_path / "spread", scenario], tmp_path).finds]

    assert sizes(KEY[:4] * 4 + KEY[8:12] * 4, "live_heap") == [8]
    assert [sizes(KEY[:4] * 8, place) for place in ("live_heap", "dead_stack", "vector_register")] == [[], [4], [4]]


# ---- A running process goes on unharmed


def test_a_waiting_call_is_not_interrupted(keeper):
    with running([*keeper, "epoll"]) as process:
        wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_SLEEPING)
        assert search(pid=process.pid, secrets=[KEY]).verdict == "nothing found"
        process.stdin.close()
        assert process.wait() == 0


def test_a_stopped_process_stays_stopped(keeper):
    with running([*keeper, "thread_live_heap"]) as process:
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        assert search(pid=process.pid, secrets=[KEY]).verdict == "found"
        wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        process.send_signal(signal.SIGCONT)
        process.stdin.close()
        assert process.wait() == 0


def test_untouched_pages_stay_untouched(keeper):
    with running([*keeper, "sparse"]) as process:

        def resident():
            return [line for line in Path(f"/proc/{process.pid}/status").read_text().splitlines() if "RssAnon" in line]

        before = resident()
        search(pid=process.pid, secrets=[KEY])
        assert resident() == before


# ---- Commands


@pytest.mark.parametrize(
    ("scenario", "place", "freed_by"),
    [
        ("live_heap", "live heap", None),
        ("large_block", "live heap", None),
        ("cached_block", "freed heap", "discard"),
        ("reused_block", "live heap", "discard"),
        ("twice_freed_block", "freed heap", "discard"),
        ("moved_block", "freed heap", "enlarge"),
        ("child", "freed heap", "discard"),
        ("churn", "freed heap", "discard"),
    ],
)
def test_the_block_that_was_given_the_secret_is_blamed(keeper, scenario, place, freed_by):
    result = search(command=[*keeper, scenario, "exit"], secrets=[KEY])
    (find,) = (find for find in result.finds if find.place == place)
    assert result.exit_status == 0
    assert functions(find.origin.allocated_by)[:2] == ["obtain", "main"]
    assert (find.origin.freed_by and functions(find.origin.freed_by)[:2]) == (freed_by and [freed_by, "main"])
    assert ("zeroize-rewrite app" in find.remedy) == bool(freed_by)


@pytest.mark.parametrize(
    "build", [("gcc",), ("gcc", "-static"), ("clang", "-no-pie", "-fno-omit-frame-pointer")], ids=str
)
def test_a_stdio_buffer_names_fclose(workshop, build):
    (find,) = search(command=[*build_keeper(workshop, *build), "stdio", "exit"], secrets=[KEY]).finds
    assert find.place == "freed heap"
    assert {"fclose", "main"} <= set(functions(find.origin.freed_by))


@pytest.mark.parametrize("allocator", ["musl", "jemalloc", "tcmalloc_minimal"])
def test_other_allocators_are_recorded_too(workshop, allocator):
    if allocator == "musl":
        command = build_keeper(workshop, "musl-gcc")
    elif library := ctypes.util.find_library(allocator):
        command = ["env", f"LD_PRELOAD={library}", *build_keeper(workshop)]
    else:
        pytest.skip(f"{allocator} is not installed")
    (find,) = search(command=[*command, "cached_block", "exit"], secrets=[KEY]).finds
    assert (find.place, find.origin.allocated_by[0].function, find.origin.freed_by[0].function) == (
        "freed heap",
        "obtain",
        "discard",
    )


def test_a_library_that_took_the_place_of_another_is_named_after_it_has_gone(keeper, tmp_path):
    plugins = [tmp_path / "first.so", tmp_path / "second.so"]
    for padding, plugin in enumerate(plugins):
        source = f'void *malloc(unsigned long); void *entry(void) {{ asm(".nops {padding}"); return malloc(99); }}'
        tool("gcc", "-shared", "-fPIC", "-xc", "-", "-o", plugin, input=source)
    (find,) = search(command=[*keeper, "plugins", *plugins], secrets=[KEY]).finds
    assert (find.origin.allocated_by[0].function, find.origin.allocated_by[0].file) == ("entry", str(plugins[1]))


def test_a_program_without_symbols_says_why_it_has_no_origin(workshop):
    result = search(command=[*build_keeper(workshop, "gcc", "-static", "-s"), "cached_block", "exit"], secrets=[KEY])
    assert [find.origin for find in result.finds] == [None] and "symbols for malloc" in result.notes[0]


def test_recording_neither_hides_nor_moves_residue(tmp_path):
    need("setarch")
    key = tmp_path / "key.pem"
    tool("openssl", "genpkey", "-algorithm", "rsa", "-out", key)
    command = ["setarch", "-R", "openssl", "pkey", "-in", key, "-noout"]
    with_origins, without = (search(command=command, keys=[key], origins=on).finds for on in (True, False))
    assert len(without) > 6 and any(find.origin for find in with_origins) and not any(find.origin for find in without)

    def residue(finds):
        """By the next word, since a random neighbour may lengthen a piece by a byte."""
        return [(f.secret, f.form, f.place, f.register or (f.address + 7) // 8) for f in finds]

    assert residue(with_origins) == residue(without)


def test_a_launcher_and_its_children_are_followed(keeper, tmp_path):
    (tmp_path / "run").write_text('#!/bin/sh\n"$@" && LD_BIND_NOW=1 exec "$@"\n')
    (tmp_path / "run").chmod(0o755)
    result = search(command=[tmp_path / "run", *keeper, "cached_block", "exit"], secrets=[KEY])
    assert [process.program for process in result.processes] == [keeper[0]] * 2
    assert [(find.pid, find.origin.freed_by[0].function) for find in result.finds] == [
        (process.pid, "discard") for process in result.processes
    ]


def test_a_thread_may_exec(keeper):
    script = (
        f"import os, threading, time; threading.Timer(0, os.execv, {keeper[0], [*keeper, 'global', 'exit']}).start()"
    )
    result = search(command=[sys.executable, "-S", "-c", f"{script}; time.sleep(60)"], secrets=[KEY], origins=False)
    assert (result.exit_status, [find.place for find in result.finds]) == (0, ["file data"])


def test_a_command_that_is_killed_is_searched_first(keeper, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = search(command=[*keeper, "crash"], secrets=[KEY])
    assert (result.exit_status, result.verdict) == (-signal.SIGTRAP, "found")


def test_a_failed_command_proves_nothing():
    result = search(command=["sh", "-c", "exit 3"], secrets=[KEY])
    assert (result.exit_status, result.verdict) == (3, "incomplete")


def test_after_searches_a_running_command_and_ends_it(keeper):
    script = 'trap "" TERM; sleep 600 | "$@"'
    result = search(command=["sh", "-c", script, "sh", *keeper, "thread_freed_heap"], secrets=[KEY], after=1.5)
    assert [process.moment for process in result.processes] == ["running"] * 3
    assert (result.exit_status, [find.place for find in result.finds]) == (None, ["freed heap"])
    for process in result.processes:
        assert not psutil.pid_exists(process.pid) or psutil.Process(process.pid).status() == psutil.STATUS_ZOMBIE


def test_a_child_that_outlives_the_command_is_searched_and_goes_on(keeper):
    command = [
        sys.executable,
        "-m",
        "zeroize_rewrite",
        "search",
        "--secret",
        KEY.hex(),
        "--",
        *keeper,
        "daemon",
        "exit",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.wait() == 1
        process.stdin.close()
        output = process.stdout.read()
    assert "left running" in output and output.endswith("went on\n")


def test_a_script_in_the_background_is_let_go_between_its_commands(tmp_path):
    script = '(for n in $(seq 300); do /bin/true || exit; done; touch "$0") & sleep 0.2'
    result = search(command=["sh", "-c", script, tmp_path / "done"], secrets=[KEY])
    assert result.verdict == "nothing found"
    wait_until((tmp_path / "done").exists)


def test_the_command_starts_as_it_would_on_its_own(capfd, monkeypatch):
    monkeypatch.setenv("LANG", "C")
    monkeypatch.setenv("odd-name", "a=b")
    for command in (["env"], ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"], ["ls", "/proc/self/fd"]):
        subprocess.run(command, env=os.environ, close_fds=False)
        expected = capfd.readouterr()
        search(command=command, secrets=[KEY])
        assert capfd.readouterr() == expected


def test_other_children_of_the_caller_are_left_alone():
    with subprocess.Popen(["sh", "-c", "exit 7"]) as other:
        search(command=["sleep", "0.1"], secrets=[KEY])
        assert other.wait() == 7


def test_a_secret_in_the_environment_is_placed_there():
    (find,) = search(command=["env", f"KEY={KEY.hex()}", "true"], secrets=[KEY]).finds[-1:]
    assert (find.place, find.form) == ("arguments", "hex text")


def test_a_key_log_is_read_when_the_command_is_searched(tmp_path):
    certificate, log = tmp_path / "server.pem", tmp_path / "log"
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=localhost"
    certificate.write_text(tool("openssl", *request.split(), "-keyout", "-"))
    script = """if True:
        import os, ssl, sys
        server, client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        server.load_cert_chain(sys.argv[1])
        client.check_hostname, client.verify_mode, client.keylog_filename = False, ssl.CERT_NONE, sys.argv[2]
        up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
        ends = client.wrap_bio(down, up), server.wrap_bio(up, down, server_side=True)
        for end in ends * 2:
            try: end.do_handshake()
            except ssl.SSLWantReadError: pass
        os._exit(0)"""
    result = search(command=[sys.executable, "-c", script, certificate, log], keylogs=[log], origins=False)
    forms = {find.form for find in result.finds if find.secret.endswith("SERVER_TRAFFIC_SECRET_0")}
    assert len(result.secrets) == 5
    assert {"as given", "TLS traffic key", "AES round keys of the TLS traffic key"} <= forms


# ---- Damaged cores


def test_a_core_that_is_cut_short_is_not_nothing(keeper, tmp_path):
    core = kernel_core([*keeper, "dead_stack"], tmp_path)
    os.truncate(core, core.stat().st_size // 2)
    result = search(core=core, secrets=[KEY])
    assert result.verdict == "incomplete" and "cut short" in result.unsearched[0].reason


def test_a_damaged_core_gives_a_result_or_a_message(keeper, tmp_path):
    core = gdb_core([*keeper, "cached_block"], tmp_path)
    sound, generator, outcomes = core.read_bytes(), random.Random(5), set()
    notes = struct.unpack_from("<Q", sound, 64 + 8)[0]
    for _ in range(60):
        damaged = bytearray(sound)
        for _ in range(3):
            at = generator.choice([generator.randrange(1200), generator.randrange(notes, len(sound))])
            damaged[at : at + 4] = generator.choice([b"\xff" * 4, bytes(4), generator.randbytes(4)])
        core.write_bytes(damaged)
        try:
            outcomes.add(search(core=core, secrets=[KEY]).verdict)
        except InputError:
            outcomes.add("refused")
    assert {"found", "refused"} <= outcomes


# ---- What else an evaluator would try


def test_a_short_third_is_found_with_a_word_on_chance(keeper, tmp_path):
    (tmp_path / "piece").write_bytes(bytes(3) + KEY[11:16] + bytes(24))
    (find,) = searched("live", [keeper[0], tmp_path / "piece", "live_heap"], tmp_path, secrets=[KEY[:16]]).finds
    assert (find.size, find.place) == (5, "live heap") and find.chance.startswith("by chance, up to 1 in")
    assert searched("live", [*keeper, "live_heap"], tmp_path).finds[0].chance is None


@pytest.mark.parametrize("way", ["live", "gcore", "command"])
@pytest.mark.parametrize(
    ("scenario", "function"),
    [("dead_stack", "leave_on_stack"), ("thread_live_stack", "in_thread"), ("live_stack", "main")],
)
def test_a_find_on_a_stack_names_its_frame(keeper, tmp_path, way, scenario, function):
    (find,) = searched(way, [*keeper, scenario], tmp_path).finds
    assert (find.frames[0].function, find.frames[0].file) == (function, keeper[0])


def test_children_are_searched_on_request(keeper):
    with running(["sh", "-c", '"$@"; true', "sh", *keeper, "global"]) as shell:
        alone, together = (search(pid=shell.pid, secrets=[KEY], children=on) for on in (False, True))
    assert alone.verdict == "nothing found" and "--children" in alone.notes[0]
    assert (together.verdict, len(together.processes)) == ("found", 2)


@pytest.mark.parametrize("start", [b"\x01", Path(sys.executable).read_bytes()[:4096]], ids=["machine", "process"])
def test_a_raw_dump_gives_offsets(tmp_path, start):
    dump = tmp_path / "dump"
    with dump.open("wb") as file:
        file.write(start)
        file.seek((1 << 36) + 3)
        file.write(KEY[:11])
    (find,) = search(core=dump, secrets=[KEY]).finds
    assert (find.place, find.address, find.size) == ("dump", (1 << 36) + 3, 11)
    assert search(core=dump, secrets=[KEY[::2]]).verdict == "nothing found"


@pytest.mark.parametrize("scenario", ["thread_live_stack", "ended_thread"])
def test_a_core_with_a_blanked_stack_is_not_nothing(keeper, tmp_path, scenario):
    core = gdb_core([*keeper, scenario], tmp_path)
    (find,) = search(core=core, secrets=[KEY]).finds
    with core.open("r+b") as file:
        stack = next(s for s in ELFFile(file).iter_segments() if 0 <= find.address - s["p_vaddr"] < s["p_memsz"])
        file.seek(stack["p_offset"])
        file.write(bytes(stack["p_filesz"]))
    result = search(core=core, secrets=[KEY])
    assert result.verdict == "incomplete" and "only zeros" in result.unsearched[0].reason


def test_the_advice_under_run_is_not_to_use_run(keeper, tmp_path):
    main(["app", keeper[0], "-o", str(tmp_path)])
    (find,) = search(command=[tmp_path / "run", *keeper, "live_stack", "exit"], secrets=[KEY]).finds
    assert "--add" in find.remedy and "zeroize-rewrite app" not in find.remedy


@pytest.mark.slow
@pytest.mark.parametrize("scenario", [name for name in PLACES if "register" not in name])
def test_the_places_under_the_newest_glibc(keeper, tmp_path, scenario):
    libraries = debian_unstable_package("libc6") / "usr/lib/x86_64-linux-gnu"
    loader = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries]
    assert [find.place for find in searched("live", [*loader, *keeper, scenario], tmp_path).finds] == [PLACES[scenario]]
