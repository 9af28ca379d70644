"""The command, and the package as users install it."""

import ast
import hashlib
import json
import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from support.building import ROOT, header, tool
from zeroize_patches import runtime
from zeroize_rewrite import InputError, Options, rewrite
from zeroize_rewrite._cli import main


@pytest.fixture
def small(workshop, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return str(workshop.library("small"))


def test_help_loads_no_engine():
    code = "import sys; from zeroize_rewrite._cli import main; main(['--help']); print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "--dry-run" in done.stdout
    assert not {"angr", "lief", "unicorn", "keystone", "capstone"} & set(done.stderr.split())


def test_every_package_that_the_source_imports_is_declared():
    def normal(name):
        return name.lower().replace("_", "-")

    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    declared = {normal(re.match(r"[\w.-]+", requirement)[0]) for requirement in requirements}
    imported = set()
    for source in ROOT.glob("*/zeroize_*/**/*.py"):
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    for_other_pythons = {"backports" if sys.version_info >= (3, 14) else "compression"}
    foreign = {
        name for name in imported - for_other_pythons - sys.stdlib_module_names if not name.startswith("zeroize_")
    }
    providers = packages_distributions()
    assert "angr" in foreign
    assert [name for name in foreign if declared.isdisjoint(map(normal, providers.get(name, [name])))] == []


def test_a_bare_name_finds_the_versioned_file(small, tmp_path, monkeypatch, capsys):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libsmall.so.9").write_text("older")
    (tmp_path / "lib/libsmall.so.23").write_bytes(Path(small).read_bytes())
    monkeypatch.setenv("LD_LIBRARY_PATH", "lib")
    assert main(["libsmall.so", "--report", "report.json"]) == 0
    report = json.loads(Path("report.json").read_text())
    assert (report["version"], report["input"]["path"]) == (1, "lib/libsmall.so.23")
    for side, path in (("input", small), ("output", "hardened/libsmall.so")):
        assert report[side]["sha256"] == hashlib.sha256(Path(path).read_bytes()).hexdigest()
    assert f"LD_LIBRARY_PATH={tmp_path}/hardened" in capsys.readouterr().out


def test_the_same_input_gives_the_same_bytes(workshop, tmp_path):
    for seed in "12":
        command = sys.executable, "-m", "zeroize_rewrite", workshop.library("unwinding"), "-o", tmp_path / seed
        tool(*command, "--wipe-heap", env=os.environ | {"PYTHONHASHSEED": seed})
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()


def test_the_report_lists_every_changed_byte(small):
    report = rewrite(small, "out.so")
    old, new = Path(small).read_bytes(), Path("out.so").read_bytes()
    listed = {at for change in report.changes for at in range(change.address, change.address + change.size)}
    first_pages = range(0x2000)  # where offsets are addresses: the loader's tables and the code
    assert {at for at in first_pages if old[at] != new[at]} <= listed
    assert {"loader's tables", "call", "added code"} <= {change.purpose for change in report.changes}


def test_a_dry_run_writes_only_the_report(small):
    assert main([small, "--dry-run", "--report", "report.json"]) == 0
    assert os.listdir() == ["report.json"]


def test_strict_fails_on_a_kept_register_or_an_allowance(small, capsys):
    assert main([small, "--strict", "--only", "fold"]) == 1
    verdict, *rest = capsys.readouterr().out.splitlines()
    assert verdict.endswith("(exit 1): 1 entry point with a kept register (--strict).")
    assert "kept registers: fold" in rest
    assert main([small, "--strict", "--only", "fold", "--returns", "scalar"]) == 0
    capsys.readouterr()
    assert main([small, "--strict", "--only", "length", "--returns", "scalar"]) == 1
    verdict, *rest = capsys.readouterr().out.splitlines()
    assert verdict.endswith("(exit 1): 1 entry point with an allowance (--strict).")
    assert "with an allowance: length" in rest
    assert main([small, "--strict", "--only", "fold", "--returns", "scalar", "--signals", "ignore"]) == 1
    assert capsys.readouterr().out.splitlines()[0].endswith("(exit 1): a weakened setting (--strict).")


def test_skip_waives_and_a_mistyped_name_is_an_error(small):
    entry = rewrite(small, options=Options(skip=["len*"]), dry_run=True).entry("length")
    assert (entry.grade, entry.trampoline) == ("waived", None)
    with pytest.raises(InputError, match="did you mean 'length'"):
        rewrite(small, options=Options(only=["lenght"]))
    assert os.listdir() == []


def test_several_libraries_go_into_one_folder(workshop, small):
    command = [small, str(workshop.library("depth")), "--header", str(header("depth")), "--skip", "length"]
    assert main([*command, "-o", "out", "--report", "out/r.json"]) == 0
    assert sorted(os.listdir("out")) == ["libdepth.so", "libsmall.so", "r.libdepth.so.json", "r.libsmall.so.json"]


def test_an_unexported_pkcs11_table_is_named_and_settled(workshop, harden):
    report = harden(workshop.library("token")).report
    assert [(report.entry(name).kind, report.entry(name).kept) for name in ("C_Initialize", "C_Sign")] == [
        ("table", [])
    ] * 2
    assert report.entry("C_Sign").trampoline not in (None, report.entry("C_Initialize").trampoline)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_runs_installed_outside_the_checkout(source, workshop, tmp_path):
    """The dependencies are borrowed from this environment; the packages themselves come only from the install."""
    pip = sys.executable, "-m", "pip", "--quiet"
    requirement = f"git+file://{ROOT}"
    if source == "wheel":
        tool(*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    tool(*pip, "install", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site", requirement)
    dependencies = next(path for path in sys.path if path.endswith("site-packages"))
    environment = os.environ | {"PYTHONPATH": f"{tmp_path / 'site'}:{dependencies}"}
    tool(sys.executable, "-S", tmp_path / "site/bin/zeroize-rewrite", "libsodium.so", cwd=tmp_path, env=environment)
    assert (tmp_path / "hardened/libsodium.so.23").exists()
    (built,) = tmp_path.glob("site/zeroize_patches/runtime/built/launcher-*")
    assert source == "git" or built.read_bytes() == runtime.binary("launcher")
    app = sys.executable, "-S", tmp_path / "site/bin/zeroize-rewrite", "app", workshop.library("small"), "--no-cache"
    tool(*app, "--add", "libsmall", "-o", "app", cwd=tmp_path, env=environment | {"PATH": ""})
    assert tool(tmp_path / "app/run", "printenv", "LD_PRELOAD").startswith(f"{tmp_path}/app/")


def test_an_emulator_that_finds_no_address_space_raises_an_error():
    """Unicorn itself would end the process with exit code 1, which reads as "written, with gaps"."""
    code = """if True:
        import mmap, resource
        from zeroize_rewrite._core.emulate.cpu import Cpu
        used = int(open("/proc/self/statm").read().split()[0]) * mmap.PAGESIZE
        for spare in range(8, 200, 8):
            resource.setrlimit(resource.RLIMIT_AS, (used + (spare << 20), resource.RLIM_INFINITY))
            try:
                Cpu()
            except (OSError, MemoryError):
                print("refused")"""
    assert "refused" in tool(sys.executable, "-c", code)


@pytest.mark.parametrize("words", [[], ["app"]])
def test_help_has_the_everyday_options_first(words, capsys):
    assert main([*words, "--help"]) == 0
    printed = capsys.readouterr().out
    places = [printed.index(f"\n  {flag} ") for flag in ("-o", "--add", "--skip", "--header", "--wipe-heap", "--step")]
    assert places == sorted(places)
