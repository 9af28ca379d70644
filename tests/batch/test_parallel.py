"""Files that are hardened at once, in forked processes, come out as they do one by one."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import packing
from support.packing import binaries, command, outcomes
from zeroize_rewrite._batch import parallel
from zeroize_rewrite._core import pipeline as _pipeline

__all__ = ["binaries", "command"]
NAMES = ("liba.so", "libb.so", "libc1.so")


@pytest.fixture
def libraries(binaries, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 1})
    return {name: binaries.library(f"-DVERSION={n}", soname=name).read_bytes() for n, name in enumerate(NAMES)}


def both_ways(command, monkeypatch, stock, outputs, code=0):
    alone, together = outputs
    assert "at a time" not in command(*stock, "--no-cache", *alone, code=code)
    monkeypatch.setattr(parallel, "LEAST_SIZE", 0)
    return command(*stock, "--no-cache", *together, code=code)


def test_a_package_is_the_same(command, libraries, monkeypatch):
    printed = both_ways(command, monkeypatch, [packing.wheel(libraries)], (["-o", "a.whl"], ["-o", "b.whl"]))
    assert "hardening 3 files, 2 at a time" in printed and "analysing" not in printed
    assert Path("a.whl").read_bytes() == Path("b.whl").read_bytes()


def test_an_app_is_the_same_and_fills_the_cache(command, libraries, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    stock = ["app", *(packing.saved(name, content).absolute() for name, content in libraries.items())]
    printed = both_ways(command, monkeypatch, stock, (["-o", "a"], ["-o", "b"]))
    assert "hardening 3 files, 2 at a time" in printed and "analysing" not in printed
    first, second = (json.loads(Path(folder, "app.json").read_text()) for folder in "ab")
    assert first == second and len(first["copies"]) == 3
    assert [command(*stock, "-o", "c").count("from the cache") for _ in range(2)] == [0, 3]


@pytest.mark.parametrize("fault", ["raises", "is killed"])
def test_what_a_worker_fails_at_is_done_again_alone(command, libraries, monkeypatch, fault):
    parent, apply_plan = os.getpid(), _pipeline.apply_plan

    def failing(plan, image, frames):
        if image.soname == NAMES[1] and fault == "raises":
            raise _pipeline.InputError("this one cannot be")
        if image.soname == NAMES[1] and os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)
        return apply_plan(plan, image, frames)

    monkeypatch.setattr(_pipeline, "apply_plan", failing)
    monkeypatch.setattr(parallel, "LEAST_SIZE", 0)
    is_refused = fault == "raises"
    printed = command(packing.wheel(libraries), "--no-cache", "--report", "report.json", code=1 if is_refused else 0)
    assert outcomes() == dict.fromkeys(NAMES, "hardened") | ({NAMES[1]: "refused"} if is_refused else {})
    assert ("this one cannot be" in printed) == is_refused


def test_workers_end_with_a_parent_that_is_killed():
    """Or they would hold its output open, and `run` would wait for ever."""
    program = """if True:
        import os, signal, time
        from zeroize_analysis.workers import Workers
        with Workers(time.sleep, 2) as workers:
            print(len([*workers.map([0, 0])]), flush=True)
            os.kill(os.getpid(), signal.SIGKILL)"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (-signal.SIGKILL, "2\n")
