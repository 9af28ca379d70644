"""--in-place, `restore` and `status`, also after a run that was killed."""

import json
import os
import shutil
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
from support import packing
from support.building import need
from support.packing import (
    SONAME,
    Item,
    binaries,
    command,
    differences,
    is_hardened,
    is_killed,
    outcomes,
    saved,
    snapshot,
)
from support.process_memory import secrets_left, waiting
from zeroize_rewrite import InputError, restore, rewrite_package
from zeroize_rewrite._commands.packages import job
from zeroize_rewrite._commands.packages.in_place import InPlace

__all__ = ["binaries", "command"]
STORE = ".zeroize-rewrite"
RECORD = "acme-1.2.dist-info/RECORD"
CHANGED = "acme/v.so", "lib/twin.so", f"lib/{SONAME}", RECORD


@pytest.fixture
def site(command, binaries):
    members = packing.with_dist_info({"acme/v.so": binaries.vendor, "acme/plain.so": binaries.plain})
    members[f"lib/{SONAME}"] = Item(binaries.vendor, {"mode": 0o2555, "uid": 70, "gid": 71})
    members["lib/twin.so"] = packing.hard_link(f"lib/{SONAME}")
    return packing.unpacked("site", members)


def outside_the_store(folder):
    return snapshot(folder, without=STORE)


def update(path, content):
    """As a package manager does."""
    saved("new", content).replace(path)


def test_only_the_content_changes_and_restore_gives_the_very_files_back(command, binaries, site):
    os.setxattr(site / "acme/v.so", "user.origin", b"acme")
    os.link(site / "acme/v.so", "in-a-shared-cache")
    before, inode = snapshot(site), (site / "acme/v.so").stat().st_ino
    assert "did not write" in command(site, "--in-place", "--dry-run") and snapshot(site) == before
    assert secrets_left(binaries.opener, site / "acme/v.so") > 0
    printed = command(site, "--in-place")
    assert "undo it with: zeroize-rewrite restore ./site" in printed and "hard link elsewhere" in printed
    assert differences(before, outside_the_store(site)) == {name: ["sha256"] for name in CHANGED}
    assert secrets_left(binaries.opener, site / "acme/v.so") == 0
    assert Path("in-a-shared-cache").read_bytes() == binaries.vendor
    assert (site / "lib/twin.so").stat().st_nlink == 2
    assert (site / STORE / "originals").stat().st_mode & 0o077 == 0
    assert "is current: 2 files" in command("status", site)
    assert "give " + str(site.absolute()) in command("restore", site / "acme/v.so", code=2)
    assert command("restore", site) == "Restored 4 files in site.\n"
    assert snapshot(site) == before and (site / "acme/v.so").stat().st_ino == inode


@pytest.mark.parametrize("kind", ["library", "wheel"])
def test_one_file(command, binaries, kind):
    path = saved("v.so", binaries.vendor) if kind == "library" else packing.wheel({"v.so": binaries.vendor})
    Path("link").symlink_to(path)
    before = snapshot(".")
    command("link", "--in-place")
    hardened = path.read_bytes()
    assert is_hardened(hardened if kind == "library" else packing.zip_member(hardened, "v.so"))
    command(path, "--in-place")
    assert path.read_bytes() == hardened and "is current: 1 file" in command("status", path)
    assert restore("link") == [path.absolute()]
    assert snapshot(".") == before


def test_a_file_that_cannot_be_hardened_is_left_alone(command, binaries):
    fips = saved("fips.so", binaries.library("-Dvendor_encrypt=FIPS_text_start").read_bytes())
    text = saved("text.so", b"INPUT(libv.so)")
    before = snapshot(".")
    assert "--ignore-integrity" in command(fips, "--in-place", code=2)
    assert "neither a package nor" in command(text, "--in-place", code=2)
    assert snapshot(".") == before


def test_another_run_starts_from_the_originals(command, site):
    before = snapshot(site)
    shutil.copytree(site, "fresh")
    command(site, "--in-place")
    command(site, "--in-place", "--signals", "always", "--drop", "acme/*", "--report", "report.json")
    assert outcomes() == {"acme/v.so": "dropped", f"lib/{SONAME}": "hardened"}
    assert set(differences(before, outside_the_store(site))) == {"lib/twin.so", f"lib/{SONAME}"}
    command("fresh", "-o", "copy", "--signals", "always", "--drop", "acme/*")
    assert (site / "lib" / SONAME).read_bytes() == Path("copy/lib", SONAME).read_bytes()
    command("status", site)
    command("restore", site)
    assert snapshot(site) == before


def test_an_update_is_noticed_and_never_undone(command, binaries, site):
    newer = binaries.library("-DVERSION=2").read_bytes()
    command(site, "--in-place")
    update(site / "acme/v.so", newer)
    update(site / "lib/libnew.so", newer)
    (site / "lib/twin.so").unlink()
    assert command("status", site, code=1).splitlines()[1:] == [
        "stale: acme/v.so has changed since it was hardened",
        "stale: lib/twin.so is gone",
        "stale: lib/libnew.so has constants of SHA-2, and is not hardened",
    ]
    shutil.copytree(site, "twin")
    assert "acme/v.so has changed since it was hardened, and stays" in command("restore", "twin")
    command(site, "--in-place")
    assert "is current: 3 files" in command("status", site)
    command("restore", site)
    for folder in (site, Path("twin")):
        assert (folder / "acme/v.so").read_bytes() == newer and (
            folder / "lib" / SONAME
        ).read_bytes() == binaries.vendor
        assert not (folder / STORE).exists() and not (folder / "lib/twin.so").exists()


def test_an_update_during_the_work_is_not_overwritten(command, binaries, site, monkeypatch):
    write = job.PackageJob.write_in_place

    def after_an_update(self, *arguments):
        update(site / "acme/v.so", binaries.plain)
        write(self, *arguments)

    monkeypatch.setattr(job.PackageJob, "write_in_place", after_an_update)
    before = snapshot(site)
    assert "acme/v.so changed while it was being hardened" in command(site, "--in-place", code=2)
    assert set(differences(before, snapshot(site))) == {"acme/v.so"}


def test_a_full_disk_changes_nothing(command, site, monkeypatch):
    def fail(source, target):
        raise OSError(28, "No space left on device")

    before = snapshot(site)
    monkeypatch.setattr(shutil, "copyfile", fail)
    assert "No space left" in command(site, "--in-place", code=2)
    assert snapshot(site) == before


def test_status_knows_a_process_that_started_before(command, binaries, site):
    module = (site / "acme/v.so").absolute()
    with waiting(binaries.opener, module) as earlier:
        command(site, "--in-place")
        assert "has loaded an earlier" in command("status", site, "--pid", earlier.pid, code=1)
    with waiting(binaries.opener, module) as later:
        assert "has loaded 1 of 2 files" in command("status", site, "--pid", later.pid)
    assert "none of the hardened" in command("status", site, "--pid", os.getpid(), code=1)


def test_a_damaged_original_is_not_put_back(command, site):
    command(site, "--in-place")
    next((site / STORE).rglob("v.so")).write_bytes(b"damaged")
    before = snapshot(site)
    assert "original of acme/v.so" in command("status", site, code=1)
    for words in (["restore", site], [site, "--in-place"]):
        assert "original of acme/v.so" in command(*words, code=2)
    assert snapshot(site) == before


def test_a_journal_cannot_reach_outside_its_folder(command, site):
    command(site, "--in-place")
    path = site / STORE / "journal.json"
    journal, victim = json.loads(path.read_text()), saved("victim", (site / "acme/v.so").read_bytes())
    (site / "up").symlink_to("..")
    entry = next(each for each in journal["replacements"] if each["names"] == ["acme/v.so"])
    entry["names"] = ["../victim", "up/victim", str(victim.absolute())]
    for text, cause in (("{", "cannot be read"), (json.dumps(journal | {"version": 2}), "install a newer")):
        path.write_text(text)
        assert cause in command("restore", site, code=2)
    path.write_text(json.dumps(journal))
    command("restore", site)
    assert is_hardened(victim.read_bytes())


class Crashes:
    """What must hold after a kill, on copies of a folder."""

    def __init__(self, command, site, *options):
        self.command, self.site, self.options = command, site, options
        self.stock = snapshot(site)
        self.copy(site, "finished")
        command("finished", "--in-place", *options)
        self.hardened = outside_the_store("finished")

    def copy(self, source, target):
        shutil.rmtree(target, ignore_errors=True)
        subprocess.run(["cp", "-a", source, target], check=True)
        return Path(target)

    def check(self, killed, earlier=None, reruns=True):
        """Returns how many files were hardened at that moment."""
        now = outside_the_store(killed)
        assert now.keys() == self.stock.keys()
        for name, facts in now.items():
            whole = [state[name] | {"same as": None} for state in (self.stock, self.hardened, earlier or self.stock)]
            assert facts | {"same as": None} in whole
        if now not in (self.stock, self.hardened, earlier):
            assert "interrupted" in self.command("status", killed, code=1)
        if reruns:
            again = self.copy(killed, "again")
            self.command(again, "--in-place", *self.options)
            assert outside_the_store(again) == self.hardened
            restore(again)
            assert snapshot(again) == self.stock
        if (killed / STORE).exists():
            restore(killed)
        assert snapshot(killed) == self.stock
        return sum(now[name].get("sha256") != self.stock[name].get("sha256") for name in now)


def commit_of(folder, finished):
    """The last part of a run alone, which is the only one that writes to the folder."""
    place = InPlace(folder)
    tree = place.tree("")
    changes = {name: Path(finished, file.name) for file in tree.files for name in file.names if name in CHANGED}
    return lambda: place.commit(tree, changes, [RECORD], {}, 0)


@pytest.mark.parametrize("work", ["hardening", "hardening again", "restoring"])
def test_a_kill_before_each_change_to_the_folder(command, site, work):
    crashes, start, earlier, seen = Crashes(command, site), site, None, set()
    if work != "hardening":
        start = crashes.copy(site, "start")
        command(start, "--in-place", *(["--signals", "always"] if work == "hardening again" else []))
        earlier = outside_the_store(start)
    for step in count():
        victim = crashes.copy(start, "victim")
        action = InPlace(victim).restore if work == "restoring" else commit_of(victim, "finished")
        if not is_killed(action, step):
            break
        seen.add(crashes.check(victim, earlier, reruns=step % 3 == 0))
    assert step > 20
    assert seen == ({4} if work == "hardening again" else {0, 1, 2, 3, 4})


@pytest.mark.slow
@pytest.mark.parametrize("call", ["rename", "link", "unlink", "mkdir", "fsync", "chown", "sendfile"])
def test_a_kill_of_the_real_command_at_each_system_call(command, site, call):
    need("strace")
    crashes = Crashes(command, site)
    for step in count(1):
        victim = crashes.copy(site, "victim")
        killing = ["strace", "-o", os.devnull, f"--trace=/^{call}", f"--inject=/^{call}:signal=KILL:when={step}"]
        run = [sys.executable, "-m", "zeroize_rewrite", victim, "--in-place"]
        code = subprocess.run([*killing, *run], capture_output=True, env=os.environ | {"TMPDIR": "."}).returncode
        if code == 0:
            break
        assert code == -signal.SIGKILL
        crashes.check(victim)
    assert step > 1


def test_the_python_api(command, site):
    before = snapshot(site)
    assert rewrite_package(site, in_place=True).in_place
    assert sorted(restore(site)) == sorted((site / name).absolute() for name in CHANGED)
    assert snapshot(site) == before
    with pytest.raises(InputError, match="not hardened in place"):
        restore(site)
