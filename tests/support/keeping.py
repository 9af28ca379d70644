"""Runs samples/commands/keeper.c, and searches it in each of the ways that there are."""

import contextlib
import random
import resource
import signal
import subprocess
from pathlib import Path

import pytest
from zeroize_rewrite import search

from support.building import sample_file, tool

KEY = random.Random(1).randbytes(32)
UNSUPPORTED = 77


def build_keeper(workshop, compiler="gcc", *flags):
    """The program, and the file that holds KEY."""

    def make(directory):
        (directory / "key").write_bytes(KEY)
        tool(compiler, "-O1", "-pthread", "-Wl,-z,now", sample_file("keeper.c"), *flags, "-o", directory / "keeper")
        return [str(directory / "keeper"), str(directory / "key")]

    return workshop.once("keeper", (compiler, flags), make)


@contextlib.contextmanager
def running(command, **keywords):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **keywords) as process:
        try:
            if process.stdout.readline() != b"ready\n":
                assert process.wait() == UNSUPPORTED
                pytest.skip("this machine cannot run the scenario")
            yield process
        finally:
            process.kill()


def kernel_core(command, folder):
    pattern = Path("/proc/sys/kernel/core_pattern").read_text()
    _, most = resource.getrlimit(resource.RLIMIT_CORE)
    if not pattern.startswith("core") or most != resource.RLIM_INFINITY:
        pytest.skip("this machine does not write cores to the current folder")
    with running(command, cwd=folder) as process:
        resource.prlimit(process.pid, resource.RLIMIT_CORE, (most, most))
        process.send_signal(signal.SIGABRT)
        process.wait()
    (core,) = folder.glob("core*")
    return core


def gdb_core(command, folder, *options):
    with running(command) as process:
        tool("gcore", *options, "-o", folder / "core", str(process.pid))
    return folder / f"core.{process.pid}"


def searched(way, command, folder, **keywords):
    """`way` is live, kernel, gcore or command."""
    keywords = keywords or {"secrets": [KEY]}
    if way == "command":
        return search(command=[*command, "exit"], **keywords)
    if way == "live":
        with running(command) as process:
            return search(pid=process.pid, **keywords)
    return search(core={"kernel": kernel_core, "gcore": gdb_core}[way](command, folder), **keywords)
