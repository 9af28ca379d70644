"""An audit sees an entry into the library's code whether or not the analysis knows of it."""

import dataclasses
import json
import signal
import subprocess
import sys

import pytest
from support.building import DRIVERS, GCC, tool
from zeroize_rewrite import InputError, Options, audit
from zeroize_rewrite._cli import main
from zeroize_rewrite._commands.audit import run
from zeroize_rewrite._commands.audit.counters import NO_RETURN, NOT_JUDGED
from zeroize_rewrite._commands.audit.unlisted import THREADS, UNTRACED

SECRET = (0x5EC2E7D1C0DEF00D).to_bytes(8, "little")  # samples/secret.h
SCALAR = Options(returns="scalar")
WITH_SYMBOLS = dataclasses.replace(GCC, stripped=False)
LOADS_LATE = """
import ctypes as c, sys, threading
inside = threading.Thread(target=lambda: compiled(1, None))
first = threading.Thread(target=int)
first.start(), first.join()
library = c.CDLL(sys.argv[1])
own, distances = c.c_long.in_dll(library, "own_distance"), (c.c_long * 5).in_dll(library, "distances")
compiled = c.CFUNCTYPE(c.c_long, c.c_long, c.c_void_p)(c.addressof(own) + own.value + distances[4])
library.waits(c.CFUNCTYPE(None)(lambda: inside.start() or inside.join()))
"""


@pytest.fixture
def stock(workshop):
    return workshop.library("unlisted")


@pytest.fixture
def hardened(stock, harden):
    return harden(stock, returns="scalar").path


@pytest.fixture
def program(workshop, stock):
    def make(directory):
        tool("g++", "-O1", "-fPIC", DRIVERS / "unlisted.cpp", stock, "-pthread", "-o", "user", cwd=directory)
        return directory / "user"

    return workshop.once("unlisted-user", (), make)


def unlisted(result):
    return [entry for entry in result.entries if entry.unlisted]


def address_of(name, library):
    return next(int(line[:16], 16) for line in tool("nm", library).splitlines() if line.endswith(f" {name}"))


def test_a_function_with_no_unwind_entry_and_a_computed_address(workshop, stock, hardened, program):
    address = address_of("bare", workshop.library("unlisted", WITH_SYMBOLS))
    assert f"pc={address:016x}" not in tool("readelf", "--debug-dump=frames", stock)
    for library in (stock, hardened):
        result = audit(library, [program, "bare"], SCALAR, secrets=[SECRET])
        (entry,) = unlisted(result)
        assert (result.exit_status, result.verdict, result.guarded) == (0, "residue", True)
        assert (entry.name, entry.address, entry.calls, entry.dirty_calls) == (f"sub_{address:x}", address, 3, 3)
        assert [(seen.whole, seen.depth) for seen in entry.secrets] == [(True, 72)]
        assert f"sub_{address:x} at {address:#x}" in result.notes[0]


def test_the_probes_alone_miss_it_and_so_never_say_clean(hardened, program, capfd):
    result = audit(hardened, [program, "bare"], SCALAR, trace=False)
    assert {entry.verdict for entry in result.entries} == {"clean", "not called"}
    assert (result.exit_status, result.verdict, result.guarded, result.notes[0]) == (0, "incomplete", False, UNTRACED)
    assert main(["audit", str(hardened), "--no-trace", "--", str(program), "listed"]) == 1
    assert "only the listed entry points" in capfd.readouterr().out


def test_an_export_that_the_analysis_is_made_to_miss(stock, program, monkeypatch):
    examine = run.examine
    monkeypatch.setattr(run, "examine", lambda *words: dataclasses.replace(examine(*words), watched=[]))
    result = audit(stock, [program, "parked"])
    assert (result.exit_status, result.entry("waits").unlisted, result.entry("waits").verdict) == (0, True, "residue")


def test_it_is_named_by_its_symbol(workshop, harden, program, tmp_path, capfd):
    library = harden(workshop.library("unlisted", WITH_SYMBOLS), returns="scalar").path
    assert main(["audit", str(library), f"--report={tmp_path}/a.json", "--", str(program), "compiled"]) == 1
    assert f"compiled at {address_of('compiled', library):#x}" in capfd.readouterr().out
    entries = json.loads((tmp_path / "a.json").read_text())["entries"]
    assert [(entry["name"], entry["verdict"]) for entry in entries if entry["unlisted"]] == [("compiled", "residue")]


def test_constructors_destructors_and_resolvers_are_no_entries(hardened, program):
    result = audit(hardened, [program, "listed"], SCALAR)
    assert (result.verdict, unlisted(result)) == ("clean", [])


def test_one_that_leaves_nothing_is_clean(hardened, program):
    result = audit(hardened, [program, "tidy"], SCALAR)
    assert (result.verdict, [entry.verdict for entry in unlisted(result)]) == ("clean", ["clean"])


@pytest.mark.parametrize("scenario", ["first", "tail_jump", "handler", "in_handler", "thread", "child"])
def test_it_is_judged_wherever_the_call_comes_from(hardened, program, scenario):
    result = audit(hardened, [program, scenario], SCALAR, secrets=[SECRET])
    (entry,) = unlisted(result)
    assert (result.exit_status, entry.calls, entry.secrets[0].whole) == (0, 1, True)
    assert (THREADS in result.notes) == (scenario == "thread")


@pytest.mark.parametrize(("scenario", "reason"), [("jump", NOT_JUDGED), ("exception", NO_RETURN), ("crash", NO_RETURN)])
def test_what_cannot_be_judged_is_named_and_not_clean(hardened, program, scenario, reason):
    result = audit(hardened, [program, scenario], SCALAR)
    assert (result.exit_status, result.verdict) == (0, "incomplete")
    assert [entry.unobserved for entry in unlisted(result)] == [{reason: 1}]


def test_code_that_is_shut_under_a_thread_goes_on_unharmed(hardened, program):
    result = audit(hardened, [program, "race"], SCALAR)
    assert result.exit_status == 0 and THREADS in result.notes


def test_a_function_is_seen_while_another_thread_keeps_the_guard_down(stock, hardened, program):
    for library in (stock, hardened):
        result = audit(library, [program, "parked"], SCALAR, secrets=[SECRET])
        assert (result.exit_status, [(e.calls, e.secrets[0].whole) for e in unlisted(result)]) == (0, [(1, True)])


def test_it_is_seen_so_too_if_the_threads_came_before_the_library(hardened):
    result = audit(hardened, [sys.executable, "-I", "-S", "-c", LOADS_LATE, hardened], SCALAR, secrets=[SECRET])
    assert (result.exit_status, [(e.calls, e.secrets[0].whole) for e in unlisted(result)]) == (0, [(1, True)])


def test_a_daemon_outlives_the_audit(hardened, program):
    words = [sys.executable, "-m", "zeroize_rewrite", "audit", hardened, "--returns=scalar", "--", program, "daemon"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as auditing:
        assert auditing.wait(60) == 0
        assert auditing.communicate("", timeout=60)[0].endswith("still works\n")


def test_the_command_gets_its_signals_and_files_as_usual(hardened, capfd):
    script = "grep '^Sig[BIC]' /proc/self/status; ls /proc/self/fd; (sleep 0.2; kill -CONT $$) & kill -STOP $$; kill $$"
    usual = subprocess.run(["sh", "-c", script], close_fds=False, check=False).returncode, capfd.readouterr().out
    assert usual[0] == -signal.SIGTERM
    assert (audit(hardened, ["sh", "-c", script]).exit_status, capfd.readouterr().out) == usual


def test_a_program_that_cannot_be_started(hardened, tmp_path):
    (script := tmp_path / "script").write_text("#!/no/such/interpreter\n")
    script.chmod(0o755)
    with pytest.raises(InputError, match="cannot run it: No such file"):
        audit(hardened, [script])
