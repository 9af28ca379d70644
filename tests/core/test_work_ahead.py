"""Work that begins in another process gives what it would give in this one."""

import os
import signal
import subprocess
import time

import psutil
import pytest
from zeroize_analysis.workers import ahead
from zeroize_rewrite._core.options import Options
from zeroize_rewrite._core.pipeline import prepare
from zeroize_rewrite._core.plan import c_library
from zeroize_rewrite._progress import SILENT


@pytest.mark.parametrize("forks", [False, True])
def test_it_forks_only_when_asked(forks):
    with ahead(os.getpid, forks) as result:
        assert (result() != os.getpid()) == forks


def test_an_error_is_raised_here_and_nothing_is_printed(capfd):
    with ahead(lambda: int("one"), forks=True) as result, pytest.raises(ValueError, match="one"):
        result()
    assert capfd.readouterr() == ("", "")


def test_work_that_is_killed_is_done_again():
    parent = os.getpid()

    def work():
        if os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)
        return os.getpid()

    with ahead(work, forks=True) as result:
        assert result() == parent


def test_work_that_nobody_waits_for_ends():
    before = {*psutil.Process().children()}
    with ahead(lambda: time.sleep(600), forks=True):
        (child,) = {*psutil.Process().children()} - before
    assert not child.is_running()


def test_the_c_library_is_analysed_once_and_the_copy_is_the_same(tmp_path, monkeypatch):
    source, library = tmp_path / "length.c", tmp_path / "liblength.so"
    source.write_text("#include <string.h>\nsize_t length(const char *text) { return strlen(text) + 1; }\n")
    subprocess.run(["gcc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
    log, analyse = tmp_path / "log", c_library.CLibrary._analyse

    def logged(self, entries):
        with log.open("a") as file:
            print(os.getpid(), file=file)
        return analyse(self, entries)

    def hardened(processes):
        (outcome,) = prepare([library], None, Options(), True, SILENT, (), processes)
        return outcome.hardened.data, outcome.report

    monkeypatch.setattr(c_library.CLibrary, "_analyse", logged)
    c_library._c_library.cache_clear()
    first, second = hardened(2), hardened(2)
    (analyst,) = log.read_text().split()
    assert int(analyst) != os.getpid()
    c_library._c_library.cache_clear()
    assert first == second == hardened(1)
