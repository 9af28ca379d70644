"""A folder that is being written survives a full disk, a kill and a second run."""

import errno
import fcntl
import json
import os
import shutil
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import pytest
from support import packing
from support.packing import SONAME, binaries, command, is_hardened, is_killed, saved, sha256, snapshot
from support.process_memory import secrets_left
from zeroize_rewrite import InputError, rewrite_package
from zeroize_rewrite._app import build, folder

__all__ = ["binaries", "command"]
APP = "app", f"./site/{SONAME}", "-o", "out"
STORE = Path("site/.zeroize-rewrite")


@pytest.fixture
def site(command, binaries):
    return packing.unpacked("site", {SONAME: binaries.vendor})


@pytest.fixture
def write_app(command, site, monkeypatch):
    """The last part of `app` alone, which is the only one that writes. old/ is from a run with other options."""
    command(*APP[:-1], "old", "--signals", "always")
    calls = []
    with monkeypatch.context() as patch:
        patch.setattr(build, "write_folder", lambda *arguments: calls.append(arguments))
        command(*APP)

    def write():
        folder.check_folder(Path("out"))
        folder.write_folder(*calls[0])

    return write


def is_disk_full(action, step, monkeypatch):
    """Runs the action with a disk that fills as the nth file is written."""
    steps, fsync = count(), os.fsync

    def failing(descriptor):
        if next(steps) >= step:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", failing)
        try:
            action()
        except (InputError, OSError) as error:
            assert "No space left" in str(error)
            return True
    return False


def files_in(path):
    return {name: facts["sha256"] for name, facts in snapshot(path).items() if "sha256" in facts}


@pytest.mark.parametrize("is_renewal", [False, True], ids=["first", "renewal"])
@pytest.mark.parametrize("fault", ["full disk", "kill"])
def test_app_is_stopped_as_it_writes(command, binaries, site, write_app, monkeypatch, fault, is_renewal):
    write_app()
    finished = snapshot("out").keys(), files_in("out")
    for step in count(step=3):
        shutil.rmtree("out")
        if is_renewal:
            shutil.copytree("old", "out", symlinks=True)
        if not (is_killed(write_app, step) if fault == "kill" else is_disk_full(write_app, step, monkeypatch)):
            break
        if is_renewal and fault == "full disk":
            assert files_in("out") == files_in("old")
        if is_renewal:
            assert secrets_left("out/run", binaries.opener, (site / SONAME).absolute()) == 0
            command("status", "out", code=int(Path("out", folder.UNFINISHED).exists()))
        write_app()
        assert (snapshot("out").keys(), files_in("out")) == finished
    assert step > 15


def test_in_place_on_a_full_disk(command, site, monkeypatch):
    before = files_in(site)
    for step in count():
        if not is_disk_full(lambda: rewrite_package(site, in_place=True), step, monkeypatch):
            break
        stock_or_hardened = files_in(site)[SONAME]
        command(site, "--in-place")
        assert stock_or_hardened in (before[SONAME], files_in(site)[SONAME])
        command("restore", site)
        assert files_in(site) == before
    assert step > 5


def test_the_next_run_removes_the_copy_that_a_killed_one_began(command, site):
    rewrite_package(site, "copies/site")  # with the cache filled, every run takes the same steps
    for step in count():
        shutil.rmtree("copies", ignore_errors=True)
        assert is_killed(lambda: rewrite_package(site, "copies/site"), step)
        if list(Path().glob("copies/.zeroize-*")):
            break
    assert not Path("copies/site").exists()
    command(site, "-o", "copies/site")
    assert os.listdir("copies") == ["site"] and is_hardened(Path("copies/site", SONAME).read_bytes())


@pytest.mark.parametrize(
    ("words", "held"), [(APP, "out"), (("site", "-o", "out/site"), "out"), (("site", "--in-place"), "site")]
)
def test_a_run_waits_for_another_that_writes_the_folder(site, words, held):
    Path(held).mkdir(exist_ok=True)
    before, descriptor = snapshot(held), os.open(held, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    with subprocess.Popen([sys.executable, "-m", "zeroize_rewrite", *words], stdout=subprocess.DEVNULL) as process:
        try:
            while f"-> FLOCK  ADVISORY  WRITE {process.pid} " not in Path("/proc/locks").read_text():
                assert process.poll() is None
                time.sleep(0.05)
            assert snapshot(held) == before
        finally:
            os.close(descriptor)
    assert process.returncode == 0 and snapshot(held) != before


def test_an_app_folder_of_version_1_opens(command, binaries, site):
    """The record has exactly the fields that version 0.1.0 wrote."""
    stock, tree = str((site / SONAME).absolute()), "copies/85d02cf945c946fe"
    command(*APP)
    next(Path("out/copies").iterdir()).rename(f"out/{tree}")
    next(Path("out/reports").iterdir()).rename(f"out/reports/{SONAME}-85d02cf945c946fe.json")
    copy = {
        "stock": stock,
        "stock_sha256": sha256(binaries.vendor),
        "reason": "constants of SHA-2",
        "copy": f"{tree}/root/{SONAME}",
        "kept": f"{tree}/stock",
        "report": f"reports/{SONAME}-85d02cf945c946fe.json",
        "copy_sha256": sha256(Path("out", tree, "root", SONAME).read_bytes()),
        "is_program": False,
    }
    record = {"format": "zeroize-rewrite/app", "version": 1, "tool_version": "0.1.0", "files": [stock]}
    record |= {"library_path": "", "copies": [copy], "left_stock": [], "gaps": ["a gap"], "notes": []}
    Path("out/app.json").write_text(json.dumps(record, indent=2))
    assert "it has 1 hardened file" in (printed := command("status", "out")) and "with 1 gap" in printed
    command(*APP)
    assert not Path("out", tree).exists()


def test_a_journal_of_version_1_opens(command, binaries, site):
    """The store is laid out as version 0.1.0 wrote it."""
    command(site / SONAME, "-o", "hardened.so")
    (STORE / "originals/373c3f47c32e54e3").mkdir(parents=True)
    (site / SONAME).rename(STORE / "originals/373c3f47c32e54e3" / SONAME)
    stock, wanted = sha256(binaries.vendor), sha256(Path("hardened.so").rename(site / SONAME).read_bytes())
    entry = {"id": "373c3f47c32e54e3", "names": [SONAME], "kept_as": SONAME, "stock": stock, "wanted": wanted}
    journal = {"format": "zeroize-rewrite/in-place", "version": 1, "state": "done", "seen": {SONAME: stock}, "gaps": 0}
    text = json.dumps(journal | {"replacements": [entry | {"earlier": None, "is_list": False}]}, indent=2)
    saved(STORE / "journal.json", text.encode("utf-16"))
    assert "cannot be read" in command("status", site, code=2)
    saved(STORE / "journal.json", text.encode())
    assert "is current: 1 file" in command("status", site)
    command("restore", site)
    assert files_in(site) == {SONAME: stock}
