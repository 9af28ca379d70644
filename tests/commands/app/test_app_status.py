"""`status` looks at a process's children, and at the dependencies that a copy was made for."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from support.building import sample_file, tool
from support.packing import SONAME, binaries, command
from support.process_memory import waiting
from zeroize_rewrite._batch import status

__all__ = ["binaries", "command"]
# `parent COMMAND...` loads the vendor's library, and runs the command as its child beside one that has ended.
PARENT = """
#include <sys/wait.h>
#include <unistd.h>
int main(int count, char **words) {
    if (!fork()) _exit(0);
    int child = fork(), status;
    if (!child) _exit(execvp(words[1], words + 1));
    return waitpid(child, &status, 0) != child || status;
}"""
WAITS = "sh", "-c", "echo done; read line || true"


@pytest.fixture
def family(command, binaries):
    """`parent` and `main`, which both need the vendor's library beside them, hardened into out/."""
    shutil.copy(binaries.library(), SONAME)
    for name, source in (("parent", PARENT), ("main", '#include "app_main.c"')):
        shutil.copy(binaries.compile(source, "-Wl,--no-as-needed,-rpath,$ORIGIN", binaries.library()), name)
    command("app", "./parent", "./main", "-o", "out")


def status_with_child(command, *child, code):
    with waiting("out/run", "./parent", *child) as parent:
        return command("status", "out", "--pid", parent.pid, code=code)


@pytest.mark.parametrize(
    "child", [["./main"], ["env", "-i", "./main"], WAITS], ids=["with-the-copy", "empty-environment", "needs-no-copy"]
)
def test_a_protected_child_is_accepted(family, command, child):
    assert "child" not in status_with_child(command, *child, code=0).replace(str(Path.cwd()), "")


@pytest.mark.parametrize("between", [[], ["./parent"]], ids=["child", "grandchild"])
def test_a_child_that_is_left_alone_is_named(family, command, between):
    printed = status_with_child(command, *between, "env", "-i", "ZEROIZE_REWRITE_LEAVE_ALONE=1", "./main", code=1)
    assert "(main) has not loaded the heap wipe" in printed
    assert f"(main) has loaded the stock {Path(SONAME).resolve()}" in printed
    assert "it has" not in printed and "(parent)" not in printed


def test_a_child_that_runs_the_stock_program_is_named(family, command):
    tool("gcc", "-O2", "-s", "-pthread", sample_file("program.c"), sample_file("chacha20.c"), "-o", "main")
    command("app", "./parent", "./main", "-o", "out")
    with waiting("./parent", "./main", "direct") as parent:
        printed = command("status", "out", "--pid", parent.pid, code=1)
    assert f"(main) has loaded the stock {Path('main').resolve()}" in printed


def test_crypto_that_only_a_child_has_loaded_is_named(family, command, binaries):
    module = binaries.library("-DVERSION=2", soname="module.so")
    assert f"{module} has constants of SHA-2, and has no copy" in status_with_child(command, "./main", module, code=1)


def test_a_child_that_cannot_be_read_is_named(family, command, monkeypatch):
    read_mappings = status.read_mappings

    def only_the_parent(pid):
        if pid != parent.pid:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return read_mappings(pid)

    monkeypatch.setattr(status, "read_mappings", only_the_parent)
    with waiting("out/run", "./parent", "./main") as parent:
        assert "cannot be read: Permission denied" in command("status", "out", "--pid", parent.pid, code=1)


def test_a_child_from_before_the_hardening_in_place_is_named(family, command):
    Path("site").mkdir()
    module = Path(shutil.copy(SONAME, "site/module.so")).absolute()
    with waiting("./parent", "./main", module) as parent:
        command("site", "--in-place")
        assert "(main) has loaded an earlier" in command("status", "site", "--pid", parent.pid, code=1)


def install_helper(binaries, path, stack_bytes):
    source = f'#include "secret.h"\nint helper(void) {{ LEAK({stack_bytes}); return 0; }}'
    shutil.copy(binaries.library(soname="libhelper.so", source=source), path)


@pytest.mark.parametrize("place", ["lib", os.fsdecode(b"caf\xe9")], ids=["plain", "not-utf-8"])
def test_a_dependency_that_has_changed_makes_the_copy_stale(command, binaries, place):
    Path(place).mkdir()
    helper, vendor = Path(place, "libhelper.so"), Path(place, SONAME)
    install_helper(binaries, helper, 64)
    shutil.copy(binaries.library("-DHELPER", helper.absolute(), "-Wl,-rpath,$ORIGIN"), vendor)
    command("app", vendor, "-o", "out")
    install_helper(binaries, helper, 64)
    command("status", "out")
    install_helper(binaries, helper, 65536)
    assert f"libhelper.so has changed, and was analysed to harden {SONAME}" in command("status", "out", code=1)
    command("app", vendor, "-o", "out")
    command("status", "out")
    helper.unlink()
    assert "libhelper.so is gone" in command("status", "out", code=1)


def test_a_lost_report_is_not_taken_for_unchanged_dependencies(family, command):
    next(Path("out/reports").iterdir()).write_text("{")
    assert "its dependencies cannot be checked" in command("status", "out", code=1)


def test_an_allocator_that_an_update_brings_is_noted(family, command, binaries):
    shutil.copy(binaries.compile("void _mi_malloc_generic(void) {} int main(void) {}"), "parent")
    assert "mimalloc, inside parent" in command("status", "out")
