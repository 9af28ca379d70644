"""The installed tool needs no compiler, and opens the folders that the release has written."""

import os
import shutil
import site
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from support.building import ROOT, tool
from support.packing import SONAME, binaries, command
from support.process_memory import waiting

__all__ = ["binaries", "command"]
RELEASED_IN = "/opt/vendor"


def assert_uses_a_copy(*words):
    with waiting(*words) as process:
        assert "/copies/" in Path(f"/proc/{process.pid}/maps").read_text()


def test_a_folder_from_the_release(command):
    with tarfile.open(ROOT / "tests/released/app-1.tar.xz") as archive:
        archive.extractall(filter="tar")
    for path in ("out/app.json", *Path("out/reports").iterdir()):
        Path(path).write_text(Path(path).read_text().replace(RELEASED_IN, str(Path.cwd())))
    assert "is current" in command("status", "out")
    Path("out/loader/x86_64/zeroize-wipe.so").unlink()
    assert "zeroize-wipe.so is missing" in command("status", "out", code=1)
    command("app", "./main", "-o", "out")
    assert_uses_a_copy("out/run", "./main")
    assert [len(list(Path("out", name).iterdir())) for name in ("copies", "reports")] == [1, 1]
    Path("out/loader/x86_64/zeroize-wipe.so").unlink()
    assert "zeroize-wipe.so is missing" in command("status", "out", code=1)


@pytest.mark.slow
def test_an_install_from_git_runs_app_with_no_compiler(binaries, tmp_path, monkeypatch):
    """pip builds the wheel in an environment of its own, which it then throws away."""
    monkeypatch.chdir(tmp_path)
    bare = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    tool(sys.executable, "-m", "venv", "--without-pip", "venv")
    pip = sys.executable, "-m", "pip", "--python", "venv/bin/python"
    tool(*pip, "install", "--no-deps", f"git+{ROOT.as_uri()}", env=bare)
    (packages,) = Path("venv/lib").glob("python*/site-packages")
    for dependency in Path(site.getsitepackages()[0]).iterdir():
        if not any(word in dependency.name for word in ("zeroize", "ziglang", "clang_", "__pycache__")):
            (packages / dependency.name).symlink_to(dependency)
    assert subprocess.run(["venv/bin/python", "-c", "import ziglang"], env=bare, capture_output=True).returncode
    shutil.copy(binaries.library(), SONAME)
    shutil.copy(
        binaries.compile('#include "app_main.c"', "-Wl,--no-as-needed,-rpath,$ORIGIN", binaries.library()), "main"
    )
    no_tools = {"PATH": str(tmp_path / "venv/bin"), "HOME": str(tmp_path)}
    assert tool("venv/bin/zeroize-rewrite", "app", "./main", "-o", "out", env=no_tools).startswith("Hardened 1 library")
    assert_uses_a_copy("out/run", "./main")
