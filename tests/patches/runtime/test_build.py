"""The run-time's C gives the same binary anywhere, and a stale one is never used."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.building import tool
from zeroize_patches import runtime
from zeroize_patches.runtime import build


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    folder = Path(shutil.copytree(build.SOURCES, tmp_path / "it's elsewhere", ignore=shutil.ignore_patterns("built")))
    monkeypatch.setattr(build, "SOURCES", folder)
    monkeypatch.setattr(build, "__file__", str(folder / "build.py"))
    return folder


def follow_the_advice():
    with pytest.raises(runtime.NotBuiltError) as refusal:
        runtime.binary("launcher")
    tool(*shlex.split(str(refusal.value).partition("run: ")[2]), env={"HOME": "/dev/null"})


def test_another_checkout_gives_the_same_bytes(request):
    here = runtime.binary("launcher")
    request.getfixturevalue("checkout")
    follow_the_advice()
    assert runtime.binary("launcher") == here


@pytest.mark.slow
def test_a_change_to_any_source_needs_a_new_build(checkout):
    follow_the_advice()
    for name, comment in (("text.c", "//"), ("launcher/files.h", "//"), ("build.py", "#")):
        with (checkout / name).open("a") as source:
            source.write(f"{comment}\n")
        follow_the_advice()
        assert set(checkout.glob("built/*")) == {build.binary_path(each.name) for each in build.targets()}


def test_a_warning_fails_the_build(checkout):
    (checkout / "extra.c").write_text("static int unused;\n")
    done = subprocess.run([sys.executable, checkout / "build.py"], capture_output=True, text=True)
    assert (done.returncode, "unused" in done.stderr, list(checkout.glob("built/*"))) == (1, True, [])


def test_a_missing_compiler_is_named(checkout):
    done = subprocess.run([sys.executable, "-S", "-E", checkout / "build.py"], capture_output=True, text=True)
    assert (done.returncode, "pip install" in done.stderr) == (1, True)


@pytest.mark.parametrize("name", [each.name for each in build.targets() if each.kind == "program"])
def test_a_program_needs_no_loader_and_no_vector_register(name):
    path = build.binary_path(name)
    assert not re.search("INTERP|DYNAMIC|RWE", tool("readelf", "-lW", path))
    code = tool("objdump", "-d", path)
    assert "syscall" in code and not re.search(r"%([xyz]?mm\d|st)", code)
