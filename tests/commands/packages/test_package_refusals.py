"""A package that cannot be trusted or read ends with exit 2, one line that names the cause, and no file."""

import gzip
import lzma
import os
import random
import re
import stat
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest
from support import packing
from support.building import tool
from support.packing import Item, binaries, command, hard_link, saved, snapshot, symlink, tar, zipped
from zeroize_rewrite._cli import main
from zeroize_rewrite._commands.packages import limits

__all__ = ["binaries", "command"]
OUTSIDE, DAMAGED = "leads outside the folder", "truncated or damaged"


@pytest.fixture
def refused(command, tmp_path, monkeypatch):
    """The temporary folder is watched too, so a member that left its stage would show."""
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))

    def refused(cause, *words):
        before = snapshot(tmp_path)
        (line,) = command(*words, code=2).splitlines()
        assert re.search(cause, line.replace(str(tmp_path), "")), line
        assert snapshot(tmp_path) == before

    return refused


@pytest.mark.parametrize("pack", [tar, zipped])
@pytest.mark.parametrize("name", ["../../escaped", "a/../../../escaped", "{}/escaped", "..\\escaped"])
def test_a_name_that_leaves_the_folder(refused, tmp_path, pack, name):
    refused(OUTSIDE, saved("package", pack({name.format(tmp_path): b"x"})))


@pytest.mark.parametrize("target", ["{}", "../..", "inner/../../.."])
def test_a_member_behind_a_link_that_leaves_the_folder(refused, tmp_path, target):
    refused(OUTSIDE, saved("a.tar", tar({"link": symlink(target.format(tmp_path)), "link/escaped": b"x"})))


def test_a_link_that_is_turned_outwards_later(refused, tmp_path):
    members = [("a/x", b""), ("b", symlink("a")), ("b/y", b""), ("a", symlink(str(tmp_path))), ("b/escaped", b"")]
    refused(OUTSIDE, saved("a.tar", tar(members)))


def test_a_hard_link_that_leaves_the_folder(refused, tmp_path):
    victim = saved("victim", b"private").absolute()
    refused(OUTSIDE, saved("a.tar", tar({"link": hard_link(str(victim))})))
    refused(OUTSIDE, saved("a.tar", tar({"up": symlink(str(tmp_path)), "link": hard_link("up/victim")})))
    refused("hard link to absent", saved("a.tar", tar({"link": hard_link("absent")})))


def test_a_file_does_not_write_through_a_link_of_its_name(command):
    victim = saved("victim", b"private").absolute()
    command(saved("a.tar", tar([("name", symlink(str(victim))), ("name", b"new")])))
    assert victim.read_bytes() == b"private"


def test_an_outward_link_in_an_npm_tarball_or_a_zip(refused):
    members = {"package/package.json": b'{"name": "a", "version": "1"}', "package/key": symlink("../../key")}
    refused(OUTSIDE, saved("a.tgz", gzip.compress(tar(members))))
    with zipfile.ZipFile("a.zip", "w") as archive:
        link = zipfile.ZipInfo("key")
        link.external_attr = (stat.S_IFLNK | 0o777) << 16
        archive.writestr(link, "/etc/passwd")
    refused(OUTSIDE, "a.zip")


def test_an_inner_archive_that_leaves_its_folder(refused, binaries):
    inner = zipped({"v.so": binaries.vendor, "../x": b""})
    refused(f"lib/a.jar: .*{OUTSIDE}", saved("a.war", zipped({"lib/a.jar": inner})))


def test_a_size_past_the_limit_is_refused_by_its_header_alone(refused):
    header = tarfile.TarInfo("huge")
    header.size = 9 << 30
    refused("limit of 8 GiB", saved("a.tgz", gzip.compress(header.tobuf() + bytes(4096))))
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("huge", b"")
        archive.getinfo("huge").file_size = 9 << 30
    refused("limit of 8 GiB", "a.zip")
    header.type = tarfile.XHDTYPE
    refused("a header claims", saved("a.tar", header.tobuf(tarfile.GNU_FORMAT) + bytes(4096)))


def test_the_limit_counts_inner_archives_and_padding_and_can_be_raised(refused, command, binaries):
    inner = zipped({"v.so": binaries.plain, "zeros": bytes(600_000)})
    stock = saved("a.war", zipped({"a.jar": inner, "b.jar": inner}))
    refused("b.jar: .*limit of 0.001 GiB", stock, "--max-gib", "0.001")
    refused("limit", saved("a.tgz", gzip.compress(tar({"a": b""}) + bytes(2 << 20))), "--max-gib", "0.001")
    command(stock, "--max-gib", "0.002")


def test_too_many_members_or_folders(refused, monkeypatch):
    refused("deeper than the limit", saved("a.tar", tar({"a/" * 300 + "b": b""})))
    monkeypatch.setattr(limits, "MOST_MEMBERS", 10)
    refused("limit of 10 members", saved("a.tar", tar({str(n): b"" for n in range(11)})))


def test_members_that_contradict_each_other(refused, command, binaries):
    refused("cannot be unpacked", saved("a.tar", tar({"a": b"", "a/b": b""})))
    refused("cannot be unpacked", saved("a.tar", tar({"a": symlink("a"), "a/b": b""})))
    with pytest.warns(UserWarning, match="Duplicate"):
        stock = saved("a.zip", zipped([("v.so", binaries.plain), ("v.so", binaries.vendor)]))
    assert "two different members named v.so" in command(stock, code=2)
    with pytest.warns(UserWarning, match="Duplicate"):
        stock = saved("a.zip", zipped([("LICENSE", b"1"), ("LICENSE", b"2"), ("v.so", binaries.vendor)]))
    command(stock, "-o", "out.zip")
    copy = zipfile.ZipFile("out.zip")
    assert [copy.read(member) for member in copy.infolist()[:2]] == [b"1", b"2"]


@pytest.fixture
def packages(command, binaries):
    members = {"a.txt": random.Random(0).randbytes(3000), "plain.so": binaries.plain, "z": Item(b"z")}
    return {
        "tar": tar(members).rstrip(b"\0"),
        "tgz": gzip.compress(tar(members)),
        "txz": lzma.compress(tar(members)),
        "zip": zipped(members | {"z": b"z"}),
        "deb": packing.deb(members, "zstd").read_bytes(),
    }


def test_a_truncated_package(refused, packages):
    for name, content in packages.items():
        for size in (700, len(content) // 2, len(content) - 5):
            refused(DAMAGED, saved(f"a.{name}", content[:size]))


def test_a_damaged_header_does_not_pass_for_the_end(refused):
    content = bytearray(tar({"a": b"", "b": b"hidden"}))
    content[512] ^= 1
    refused("header at byte 512", saved("a.tar", content))


def test_damage_anywhere_gives_no_traceback(packages):
    chance = random.Random(1)
    for name, content in packages.items():
        for _ in range(25):
            damaged = bytearray(content)
            for _ in range(3):
                near_an_end = chance.randrange(-200, 200)
                damaged[chance.choice([near_an_end, chance.randrange(len(content))])] = chance.randrange(256)
            assert main([str(saved(f"a.{name}", damaged)), "--dry-run"]) in (0, 1, 2)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (tar({".PKGINFO": b""}), "Alpine"),
        (tar({"info/index.json": b""}), "conda"),
        (zipped({"AndroidManifest.xml": b""}), "Android"),
    ],
    ids=["apk", "conda", "android"],
)
def test_a_kind_whose_checksums_would_not_be_renewed(refused, content, cause):
    refused(cause, saved("package", content))


def test_a_zip_that_cannot_be_read(refused):
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a", b"a")
    refused("another method than deflate", "a.zip")
    tool("zip", "-qP", "password", "b.zip", saved("b", b"b"))
    refused("encrypted", "b.zip")


def test_bad_usage(refused, binaries):
    stock, library = packing.wheel({"v.so": binaries.vendor}), saved("v.so", binaries.vendor)
    folder = packing.unpacked("folder", {"v.so": binaries.vendor})
    os.mkdir("other")
    twin = saved(f"other/{stock}", stock.read_bytes())
    refused("an input", stock, "-o", stock)
    refused("an input", stock, "-o", ".")
    refused("within the input", folder, "-o", folder / "out")
    refused("within the input", ".")
    refused("not an empty folder", folder, "-o", "other")
    refused("cannot be written", folder, "-o", library / "out")
    refused("two of the packages", stock, twin)
    refused("a command of its own", stock, library)
    refused("no such file", stock, "absent.whl")
    refused("--drop is for a package", library, "--drop", "x")
    refused("leave out -o", stock, "--in-place", "-o", "out")
    refused("lies in another", folder, folder / "v.so", "--in-place")
    refused("--root absent", stock, "--root", "absent")
    refused("--max-gib", stock, "--max-gib", "nan")
    refused("empty", stock, "-o", "")
    refused("not hardened in place", "restore", folder)
    refused("not hardened in place", "status", stock)
    assert not Path("hardened").exists()
