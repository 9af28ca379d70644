"""`app` and packages harden the dependencies that crypto reaches and cannot wipe after, and no others."""

import shutil
from pathlib import Path

import pytest
from support.building import tool
from support.key_on_stack import COUNTER, assert_wiped, counter, library, outcome
from zeroize_rewrite import rewrite_package
from zeroize_rewrite._cli import main
from zeroize_rewrite._reports.app import read_record


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """libcipher calls libsmall and libmiddle, and libmiddle hands over to libfar. Nothing calls libunused."""
    folder = tmp_path_factory.mktemp("chain") / "stock"
    library(folder, "far", "EXPAND(far, 20000)")
    library(folder, "small", "EXPAND(small, 500)")
    library(folder, "unused", "EXPAND(unused, 20000)")
    library(folder, "middle", "long far(), (*table[])() = {far}; long middle(char *k) { return table[0](k); }", "-lfar")
    source = "long small(), middle(); long op(char *key) { return small(key) + middle(key); }"
    library(folder, "cipher", source, "-Wl,--no-as-needed", "-lsmall", "-lmiddle", "-lunused")
    return folder


def test_app_follows_the_chain(stock, workshop, tmp_path):
    command = counter(workshop), stock / "libcipher.so"
    assert main(["app", *map(str, command), "--add", "libcipher", "--no-cache", "-o", str(tmp_path / "app")]) == 0
    reasons = {Path(copy.stock).name: copy.reason for copy in read_record(tmp_path / "app").copies}
    assert reasons.keys() == {"libcipher.so", "libmiddle.so", "libfar.so"}
    assert reasons["libfar.so"] == "functions that libmiddle.so calls and cannot wipe after (far)"
    assert_wiped(outcome(*command), outcome(tmp_path / "app" / "run", *command))
    assert main(["status", str(tmp_path / "app")]) == 0


@pytest.mark.parametrize("is_host", [False, True])
def test_app_hardens_a_library_that_is_called_without_being_linked_unless_it_is_the_host(is_host, stock, tmp_path):
    cipher = library(tmp_path, "cipher", "long far(); long op(char *key) { return far(key) + 1; }")
    linked = [stock / "libfar.so"] if is_host else [stock / "libfar.so", cipher]
    program, folders = tmp_path / "program", f"-Wl,--no-as-needed,-rpath,{tmp_path}:{stock}"
    tool("gcc", "-Wl,-z,now", "-xc", "-", "-xnone", folders, *linked, "-o", program, input=COUNTER)
    assert main(["app", str(program), "--add", str(cipher), "--no-cache", "-o", str(tmp_path / "app")]) == 0
    assert len(read_record(tmp_path / "app").copies) == (1 if is_host else 2)
    if not is_host:
        assert_wiped(outcome(program, cipher), outcome(tmp_path / "app" / "run", program, cipher))


def test_a_package_follows_the_chain(stock, workshop, tmp_path):
    report = rewrite_package(stock, tmp_path / "copy", add=["libcipher"], cache=False)
    assert not report.gaps
    assert {member.path for member in report.members} == {"libcipher.so", "libmiddle.so", "libfar.so"}
    assert_wiped(*(outcome(counter(workshop), folder / "libcipher.so") for folder in (stock, tmp_path / "copy")))


@pytest.mark.parametrize("is_called", [False, True])
def test_what_cannot_be_wrapped_in_a_dependency_is_a_gap_only_if_crypto_calls_it(is_called, tmp_path):
    switches = """__asm__(".globl odd; .type odd, @function; odd: mov (%rdi), %rsp; ret");"""
    branches = "static EXPAND(deep, 20000) long far(char *key) { return key ? deep(key) + 1 : 0; }"
    library(tmp_path, "far", branches + switches)
    calls = "far(key) + odd(key)" if is_called else "far(key) + 1"
    library(tmp_path, "cipher", f"long far(), odd(); long op(char *key) {{ return {calls}; }}", "-lfar")
    report = rewrite_package(tmp_path, add=["libcipher"], cache=False, dry_run=True)
    assert report.members[1].report.entry("odd").grade == ("uncovered" if is_called else "waived")
    assert bool(report.gaps) == is_called


def test_a_dropped_dependency_is_the_users_choice(stock):
    report = rewrite_package(stock, add=["libcipher"], drop=["libmiddle"], cache=False, dry_run=True)
    assert not report.gaps
    cipher, middle = report.members
    assert (cipher.report.deep_dependencies[0].settled, middle.outcome) == ("dropped", "dropped")


def test_a_dependency_outside_the_package_is_a_gap_unless_the_command_hardens_it(stock, tmp_path, capsys):
    folders = [tmp_path / "one", tmp_path / "other"]
    for folder, name in zip(folders, ("libmiddle.so", "libfar.so"), strict=True):
        folder.mkdir()
        shutil.copy(stock / name, folder)
    common = "--add", "lib*", "--no-cache", "--dry-run"
    assert main([str(folders[0]), *common]) == 1
    assert "its dependency libfar.so is not hardened" in capsys.readouterr().out
    assert main([*map(str, folders), *common]) == 0
