"""Input that cannot be hardened ends with exit 2, one line that names the cause, and no file."""

import os
import re
import shutil
import struct

import pytest
from support.building import GCC, INCLUDES, compile_library, sample_file, tool
from zeroize_rewrite import InputError, rewrite
from zeroize_rewrite._cli import main

SIZE_LIMIT = 256 << 20
# Offsets in the ELF header, and in a program header.
CLASS, BYTE_ORDER, TYPE, MACHINE, PROGRAM_HEADERS, PROGRAM_HEADER_COUNT = 4, 5, 16, 18, 32, 56
FIRST_SEGMENT, SEGMENT_OFFSET, SEGMENT_FILE_SIZE = 64, 8, 32
AARCH64, CORE = 183, 4
DAMAGED = "truncated|inconsistent|corrupt|damaged"


@pytest.fixture
def library(workshop, tmp_path):
    (tmp_path / "in").mkdir()
    return shutil.copy(workshop.library("small"), tmp_path / "in" / "libsmall.so")


@pytest.fixture
def refused(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def files():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}

    def refused(cause, *arguments):
        before = files()
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        assert (status, out) == (2, "")
        (line,) = err.splitlines()
        # The path holds the test's name, which would match anything.
        assert re.search(cause, line.replace(str(tmp_path), ""), re.IGNORECASE), line
        assert files() == before

    return refused


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(b"", "empty|not an? ELF", id="empty"),
        pytest.param(b"hello\n", "not an? ELF", id="text"),
        pytest.param(b"MZ" + bytes(range(256)), "not an? ELF|Windows", id="windows"),
        pytest.param(b"/* GNU ld script */\nGROUP ( libsmall.so.1 )\n", "linker script", id="ld-script"),
        pytest.param(b"INPUT(libsmall.so.1 -lm)\n", "linker script", id="bare-ld-script"),
        pytest.param(b"\xef\xbb\xbfINPUT(libsmall.so.1)\r\n", "linker script", id="ld-script-with-bom"),
        pytest.param(b"\x7fELF", DAMAGED, id="magic-only"),
    ],
)
def test_what_is_not_a_library(refused, library, content, cause):
    library.write_bytes(content)
    refused(cause, library)


@pytest.mark.parametrize("share", [0.002, 0.01, 0.1, 0.5, 0.8])
def test_a_truncated_library(refused, library, share):
    os.truncate(library, int(library.stat().st_size * share))
    refused(DAMAGED, library)


@pytest.mark.parametrize(
    ("offset", "value", "cause"),
    [
        pytest.param(MACHINE, struct.pack("<H", AARCH64), "x86-64", id="aarch64"),
        pytest.param(CLASS, b"\x01", "x86-64|32-bit", id="32-bit"),
        pytest.param(BYTE_ORDER, b"\x02", "x86-64|endian", id="big-endian"),
        pytest.param(TYPE, struct.pack("<H", CORE), "core|not a shared", id="core"),
        pytest.param(PROGRAM_HEADERS, struct.pack("<Q", 1 << 40), DAMAGED, id="headers-past-the-end"),
        pytest.param(PROGRAM_HEADER_COUNT, bytes(2), f"{DAMAGED}|segment|dynamic", id="no-segments"),
        pytest.param(FIRST_SEGMENT + SEGMENT_OFFSET, struct.pack("<Q", 1 << 40), DAMAGED, id="segment-past-the-end"),
        pytest.param(FIRST_SEGMENT + SEGMENT_FILE_SIZE, struct.pack("<Q", 1 << 62), DAMAGED, id="huge-segment"),
    ],
)
def test_a_foreign_or_inconsistent_header(refused, library, offset, value, cause):
    with library.open("r+b") as file:
        file.seek(offset)
        file.write(value)
    refused(cause, library)


@pytest.mark.parametrize("kind", ["-static", "-static-pie"])
def test_a_static_program_that_is_stripped(refused, library, kind):
    tool("gcc", "-xc", "-", kind, "-s", "-o", library, input="int main(void) { return 0; }")
    refused("harden it before it is stripped", library)


def test_an_object_file_and_an_archive(refused, tmp_path):
    tool("gcc", "-c", *INCLUDES, sample_file("small.c"), "-o", "small.o")
    tool("ar", "rc", "libsmall.a", "small.o")
    refused("object|relocatable", tmp_path / "small.o")
    refused("archive.*link your program or library, then harden that", tmp_path / "libsmall.a")


def test_a_separate_debug_file(refused, library):
    tool("objcopy", "--only-keep-debug", library)
    refused(f"debug|dynamic|{DAMAGED}", library)


def test_what_is_not_a_file(refused, tmp_path):
    os.mkfifo(tmp_path / "pipe.so")
    (tmp_path / "folder.so").mkdir()
    refused("no such|not found|cannot find|does not exist", tmp_path / "missing.so")
    refused("directory|not a (regular )?file", tmp_path / "folder.so")
    refused("not a (regular )?file", tmp_path / "pipe.so")


def test_a_file_past_the_size_limit(refused, library):
    os.truncate(library, SIZE_LIMIT + 1)
    refused("256 MiB", library)


@pytest.mark.parametrize("stripped", [False, True])
def test_a_library_that_is_already_hardened(refused, library, workshop, harden, stripped):
    shutil.copy(harden(workshop.library("small")).path, library)
    if stripped:
        tool("strip", library)
    refused("already hardened", library)


@pytest.mark.parametrize("way", ["path", "directory", "symlink", "hardlink"])
def test_an_output_that_is_the_input(refused, library, tmp_path, way):
    (tmp_path / "symlink.so").symlink_to(library)
    (tmp_path / "hardlink.so").hardlink_to(library)
    output = {"path": library, "directory": library.parent}.get(way, tmp_path / f"{way}.so")
    refused("input", library, "-o", output)


def test_a_report_that_is_the_input(refused, library, tmp_path):
    (tmp_path / "report.json").symlink_to(library)
    refused("input", library, "--report", tmp_path / "report.json")


@pytest.mark.parametrize("option", ["-o", "--report"])
def test_an_output_that_cannot_be_written(refused, library, tmp_path, option):
    (tmp_path / "plain").touch()
    refused("writ|not a directory", library, option, tmp_path / "plain" / "out.json")


@pytest.mark.parametrize("name", ["libsmall.chk", "libsmall.so.hmac", ".libsmall.so.hmac"])
def test_a_library_with_a_checksum_beside_it(refused, library, name):
    (library.parent / name).write_text("00" * 32)
    refused("--ignore-integrity", library)


@pytest.mark.parametrize("mark", ["FIPS_text_start", "BORINGSSL_bcm_text_start", "wolfCrypt_FIPS_first"])
def test_a_library_with_fips_marks(refused, library, mark):
    compile_library(sample_file("small.c"), library, GCC, f"-Dlength={mark}")
    refused("--ignore-integrity", library)


def test_the_user_may_insist(library, tmp_path):
    library.with_suffix(".chk").write_text("00" * 32)
    assert main([str(library), "-o", str(tmp_path / "out.so"), "--ignore-integrity"]) == 0
    assert (tmp_path / "out.so").read_bytes().startswith(b"\x7fELF")


def test_a_path_with_a_line_break_still_gives_one_line(refused, tmp_path):
    odd = tmp_path / "two\nlines\x1b[2J.so"
    odd.write_text("hello")
    refused(r"^[^\x1b]*not an? ELF[^\x1b]*$", odd)


def test_the_api_raises_input_error(library, tmp_path):
    library.write_text("hello")
    with pytest.raises(InputError, match="ELF"):
        rewrite(library, tmp_path / "out.so")
    assert not (tmp_path / "out.so").exists()
