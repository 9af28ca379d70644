"""An archive or a self-extracting program is examined, or is a gap. It never passes as free of crypto."""

import base64
import bz2
import gzip
import lzma
import os
import random
import struct
import subprocess
import tarfile
import zlib
from pathlib import Path

import pytest
import rpm_rs
from support import packing
from support.packing import binaries, command, is_hardened, outcomes, read_report, saved, tar, zipped

__all__ = ["binaries", "command"]
REPORT = "--report", "report.json"
NOISE = random.Random(0).randbytes(40_000)


def shell(line, library):
    """The line packs the folder `source` into the file `made`."""
    work = Path(f"work-{len(os.listdir())}")
    packing.unpacked(work / "source", {"v.so": library})
    subprocess.run(line, shell=True, check=True, cwd=work, capture_output=True)
    return (work / "made").read_bytes()


def pyinstaller(stub, members, kind=b"b"):
    data = table = b""
    for name, content in members.items():
        stored, padded = zlib.compress(content), name.encode().ljust(46, b"\0")
        table += struct.pack(">IIII?c", 64, len(data), len(stored), len(content), True, kind) + padded
        data += stored
    cookie = struct.pack(">8sIIII64s", b"MEI\f\v\n\v\x0e", len(data + table) + 88, len(data), len(table), 311, b"")
    return stub + data + table + cookie


def an_rpm(library):
    builder = rpm_rs.PackageBuilder("acme", "1", "MIT", "x86_64")
    builder.with_file_contents(library, rpm_rs.FileOptions.new("/v.so"))
    return builder.build().to_bytes()


def by(line):
    return lambda library, stub: shell(line, library)


OPENED = {
    "a.tar": lambda library, stub: tar({"v.so": library}),
    "old.tar": by("tar --format=v7 -cf made source"),
    "no-ending": lambda library, stub: lzma.compress(tar({"v.so": library})),
    "a.zip": lambda library, stub: zipped({"v.so": library}),
    "a.jmod": lambda library, stub: b"JM\1\0" + zipped({"v.so": library}),
    "a.jar": lambda library, stub: zipped({"v.so.gz": gzip.compress(library)}),
    "a.deb": by(
        "mkdir -m755 source/DEBIAN; printf 'Package: ab\\nVersion: 1\\nArchitecture: all\\n' > source/DEBIAN/control;"
        "dpkg-deb -b source made"
    ),
    "a.rpm": lambda library, stub: an_rpm(library),
    "a.a": by("ar rc made source/v.so"),
    "a.cpio.gz": by("find source | cpio -oH newc | gzip > made"),
    "initrd": by("(echo source | cpio -oH newc; find source | cpio -oH crc | zstd) > made"),
    "a.conda": lambda library, stub: zipped({"pkg-a.tar.zst": shell("tar --zstd -cf made source", library)}),
    "a.apk": lambda library, stub: (
        gzip.compress(tar({".PKGINFO": b"a"})[:1024]) + gzip.compress(tar({"v.so": library}))
    ),
    "v.so.bz2": lambda library, stub: bz2.compress(library),
    "v.so.lzma": lambda library, stub: lzma.compress(library, lzma.FORMAT_ALONE),
    "makeself.run": by("makeself source made label true"),
    "zipapp": lambda library, stub: b"#!/usr/bin/python3\n" + zipped({"v.so": library}),
    "with-zip": lambda library, stub: stub + zipped({"v.so": library}),
    "with-tar": lambda library, stub: stub + gzip.compress(tar({"v.so": library})),
    "one-file": lambda library, stub: pyinstaller(stub, {"a.txt": NOISE, "v.so": library}),
}
UNOPENED = {
    "squashfs": by("mksquashfs source made -processors 1"),
    "7z archive": by("7z a made.7z source && mv made.7z made"),
    "ISO image": by("genisoimage -o made source"),
    "lz4": by("lz4 source/v.so made"),
    "old format": by("find source | cpio -oH odc > made"),
    "cpio archive": by("find source | cpio -o > made"),
    "encoded files": by("shar source > made"),
    "script with encoded": lambda library, stub: b"#!/bin/sh\nbase64 -d <<X\n" + base64.encodebytes(library),
    "script with packed": lambda library, stub: b"#!/bin/sh\nexit\n" + library,
    "RAR": lambda library, stub: b"Rar!\x1a\x07\1\0" + NOISE,
    "cabinet": lambda library, stub: b"MSCF\0\0\0\0" + NOISE,
    "asar": lambda library, stub: b"\4\0\0\0" + bytes(12) + b'{"files":{}}' + library,
    "AppImage": lambda library, stub: stub[:8] + b"AI\2" + stub[11:] + NOISE,
    "UPX": lambda library, stub: stub + b"UPX!" + bytes(32),
    "program with packed": lambda library, stub: stub + NOISE,
    "not a tar or zip": lambda library, stub: stub + gzip.compress(NOISE) + gzip.compress(library),
    "damaged": lambda library, stub: gzip.compress(tar({"a": NOISE, "v.so": library}))[:20_000],
}


@pytest.fixture
def stub(binaries):
    return binaries.compile("int main(void) { return 0; }").read_bytes()


def test_each_kind_that_is_opened_is_a_gap_only_if_it_holds_crypto(command, binaries, stub):
    stock = packing.unpacked("in", {name: make(binaries.vendor, stub) for name, make in OPENED.items()})
    command(stock, "-o", "out", *REPORT, code=1)
    assert outcomes() == dict.fromkeys(OPENED, "refused")
    assert all("has crypto in" in gap and "v.so" in gap and "read" not in gap for gap in read_report()["gaps"])
    assert packing.snapshot("out") == packing.snapshot(stock)
    harmless = packing.unpacked("plain", {name: make(binaries.plain, stub) for name, make in OPENED.items()})
    assert "no crypto was found in its 22 native files" in command(harmless)


def test_each_kind_that_is_not_opened_is_a_named_gap(command, binaries, stub):
    members = {f"{number:02}": make(binaries.vendor, stub) for number, make in enumerate(UNOPENED.values())}
    command(packing.unpacked("in", members), *REPORT, code=1)
    for what, gap in zip(UNOPENED, read_report()["gaps"], strict=True):
        assert what in gap and "was not examined" in gap
    command(saved("a.tar", tar({"inner.zip": zipped(members)})), code=1)
    assert "was dropped" in command("in", "-o", "out", "--drop", "*")


def test_an_archive_without_a_mark_is_known_by_its_name(command):
    members = dict.fromkeys(("a.tar.br", "a.tar.gz.gpg", "libv.so.1.br", "a.js.br", "a.tar.gz.sig"), NOISE)
    members |= {"README.rpm": b"Read me.\n", "empty.tar": tar({}), "empty.zip": zipped({})}
    command(packing.unpacked("in", members), *REPORT, code=1)
    assert list(outcomes()) == ["a.tar.br", "a.tar.gz.gpg", "libv.so.1.br"]


def test_data_files_are_no_gap(command, binaries, stub):
    members = {
        "usr/share/man/a.1.gz": gzip.compress(b".TH A 1\n"),
        "usr/share/doc/examples.tar.xz": lzma.compress(tar({"run.sh": b"#!/bin/sh\n", "a.png": NOISE})),
        "var/lib/apt/lists/Packages.lz4": b"\x04\x22\x4d\x18" + NOISE,
        "a.docx": zipped({"a.xml": b"<a/>"}),
        "empty.gz": gzip.compress(b""),
        "words": b"BZh is how bzip2 starts, and hsqs how squashfs does\n",
        "table.bin": b"\x5d\0\0" + NOISE,
        "noise.bin": NOISE.replace(b"\0", b"a", 9),
        "a.phar": b"#!/usr/bin/php\n\0\0\1" + b"<?php echo 1;\n" * 5000,
        "bytecode": stub + b"\1\0\0\0" * 20_000,
        "one-folder": pyinstaller(stub, {"PYZ": NOISE}, b"z"),
        "arm.tar": tar({"v.so": binaries.for_arm()}),
        "liba.a": shell("echo 'int a;' | gcc -xc -c - -o a.o; ar rc made a.o", b""),
    }
    assert "static libraries stay as they are" in command(packing.unpacked("in", members))


def test_a_member_can_be_dropped_or_hardened_beforehand(command, binaries):
    stock = packing.unpacked("in", {"a.tar": tar({"lib/v.so": binaries.vendor})})
    command(stock, "--drop", "a.tar!/lib/v.so", *REPORT)
    assert outcomes() == {"a.tar": "dropped"}
    command("in/a.tar", "-o", "ready/a.tar")
    command("ready", *REPORT)
    assert outcomes() == {"a.tar": "already hardened"}


def test_limits_end_the_search_and_not_the_command(command, binaries):
    deep = binaries.vendor
    for _ in range(10):
        deep = gzip.compress(deep)
    header = tarfile.TarInfo("huge")
    header.size = 9 << 30
    members = {
        "deep": deep,
        "outside.tar": tar({"../../escaped": b"x"}),
        "v.so": binaries.vendor,
        "huge": header.tobuf(),
    }
    printed = command(packing.unpacked("in", members), *REPORT, code=1)
    assert "limit of 8 archives" in printed and "limit of 8 GiB" in printed
    assert outcomes() == {"deep": "refused", "v.so": "hardened", "huge": "refused"}


def test_damage_gives_no_traceback(command, binaries, stub):
    chance, members = random.Random(1), {}
    for name, make in OPENED.items():
        content = make(binaries.plain, stub)
        for number in range(15):
            damaged = bytearray(content[: chance.choice([len(content), chance.randrange(200, len(content))])])
            for _ in range(3):
                damaged[chance.choice([chance.randrange(-200, 200), chance.randrange(len(damaged))])] ^= 1 << number % 8
            members[f"{number}/{name}"] = bytes(damaged)
    command(packing.unpacked("in", members), "--dry-run", code=1)


def test_a_packed_file_on_its_own_is_refused_with_advice(command, binaries, stub):
    for name, advice in (("one-file", "--onedir"), ("makeself.run", "give the folder"), ("with-zip", "crypto in v.so")):
        assert advice in command(saved(name, OPENED[name](binaries.vendor, stub)), code=2)
    for what in ("squashfs", "AppImage", "UPX"):
        assert what in command(saved("file", UNOPENED[what](binaries.vendor, stub)), code=2)
    assert not Path("hardened").exists()


def test_a_library_with_crypto_appended_is_hardened_and_has_a_gap(command, binaries):
    appended = zipped({"inner.so": binaries.vendor})
    assert "crypto in inner.so" in command(saved("v.so", binaries.vendor + appended), "-o", "out.so", code=1)
    copy = Path("out.so").read_bytes()
    assert is_hardened(copy) and copy.endswith(appended)
    command(saved("w.so", binaries.vendor + zipped({"a.txt": b"a"})), "-o", "out.so", *REPORT)
    assert read_report()["format"] == "zeroize-rewrite/rewrite"


def test_status_sees_packed_crypto_that_came_later(command, binaries):
    stock = packing.unpacked("in", {"v.so": binaries.vendor, "a.gz": gzip.compress(binaries.vendor)})
    command(stock, "--in-place", code=1)
    command("status", stock)
    saved("in/b.tar", tar({"v.so": binaries.vendor}))
    assert "b.tar has crypto in v.so" in command("status", stock, code=1)


def test_an_image_in_the_dir_form_is_refused(command):
    stock = packing.unpacked("in", {"version": b"Directory Transport Version: 1.1\n", "manifest.json": b"{}"})
    assert "skopeo copy dir:" in command(stock, code=2)


def test_app_names_what_a_program_unpacks(command, binaries, stub):
    library = saved("v.so", binaries.vendor).absolute()
    for name in ("one-file", "makeself.run", "with-zip"):
        program = saved(name, OPENED[name](binaries.vendor, stub)).absolute()
        assert "what it unpacks was not examined" in command("app", program, library, "-o", f"{name}.app", code=1)
    command("app", saved("data", stub + zipped({"a.txt": b"a"})).absolute(), library, "-o", "data.app")
