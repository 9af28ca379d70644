"""Every public name, argument, flag, exit code and report field of version 0.1.0. Add to this; never take away."""

import json
import shutil
from pathlib import Path

import pytest
import zeroize_rewrite
from support.building import tool
from zeroize_rewrite import (
    Audit,
    InputError,
    Options,
    Report,
    Verification,
    VerificationError,
    ZeroizeError,
    audit,
    rewrite,
    verify,
)
from zeroize_rewrite._cli import main

SECRET = bytes.fromhex("0df0dec0d1e7c25e")
FILES = {
    "acme.c": """
        #include <string.h>
        int keep(const char *key) { volatile long copy[8]; copy[7] = *(long *)key; return copy[7] != 0; }
        int look_up(const unsigned char *key) { static volatile char table[256]; return table[*key]; }
        long measure(const char *text) { return strlen(text) + 1; }
        long left_out(long a) { return 3 * a; }
        static __attribute__((used)) long hidden(long a) { return 5 * a; }
    """,
    "user.c": "int keep(); int main(void) { long key = 0x5ec2e7d1c0def00d; return !keep(&key); }",
    "acme.h": "#include <acme_types.h>\nresult keep(const char *key);",
    "include/acme_types.h": "typedef RESULT result;",
    "policy.toml": 'version = 1\n[[call]]\nfunction = "look_up"\narguments = [{ size = 8, secret = true }]',
}
HEADER = {"headers": ["acme.h"], "include_dirs": ["include"], "defines": ["RESULT=int"]}
HEADER_FLAGS = ["--header", "acme.h", "-I", "include", "-D", "RESULT=int"]
STOCK, HARDENED = "./libacme.so", "ready/libacme.so"

# A type, or the fields of a record, or a list of one of those. In a list, at least one item has to fit.
FILE = {"path": str, "sha256": str, "size": int}
REPORT = {
    "format": str,
    "version": int,
    "tool_version": str,
    "input": FILE,
    "output": FILE,
    "written": bool,
    "weakened": [str],
    "notes": [str],
    "assumptions": [str],
    "dependencies": dict,
    "extra_stack": int,
    "verified_runs": int,
    "settings": {
        "signals": str,
        "strategy": str,
        "step": int,
        "clear": [str],
        "attacker": str,
        "isolate": bool,
        "protection_keys": str,
        "wipe_heap": bool,
        "profile": str | None,
        "policies": [str],
        "headers": [str],
    },
    "allowances": [{"name": str, "size": int, "source": str}],
    "changes": [{"address": int, "size": int, "purpose": str}],
    "entries": [
        {
            "name": str,
            "aliases": list,
            "kind": str,
            "address": int,
            "trampoline": int,
            "grade": str,
            "reason": str,
            "remedy": str | None,
            "tracked": bool,
            "bound": int,
            "reserve": int,
            "path": [{"function": str, "size": int}],
            "stack_arguments": int,
            "results_from": str,
            "kept": list,
            "allowances": dict,
            "isolated": bool,
            "not_isolated": str | None,
            "wipes_heap": bool,
        }
    ],
}
AUDIT = {
    "format": str,
    "version": int,
    "tool_version": str,
    "library": FILE,
    "hardened": bool,
    "program": str,
    "exit_status": int,
    "verdict": str,
    "registers_seen": str,
    "window": int,
    "secrets": int,
    "notes": list,
    "entries": [
        {
            "name": str,
            "aliases": list,
            "kind": str,
            "address": int,
            "wrapped": bool,
            "verdict": str,
            "calls": int,
            "dirty_calls": int,
            "nested_calls": int,
            "unobserved": dict,
            "depth": int,
            "bound": int,
            "stack_bytes": int,
            "residue": [{"start": int, "end": int}],
            "registers": list,
            "possible_results": list,
            "secrets": [{"secret": int, "words": int, "of_words": int, "whole": bool, "depth": int, "registers": list}],
        }
    ],
}
VERIFICATION = {
    "trampolines": int,
    "runs": int,
    "notes": list,
    "bodies": [
        {
            "name": str,
            "kind": str,
            "given": bool,
            "calls": int,
            "depth": int,
            "stock_left_residue": bool,
            "not_checked": str | None,
        }
    ],
    "timings": [
        {
            "name": str,
            "secrets_declared": bool,
            "calls": int,
            "not_checked": str | None,
            "wipe_follows": bool,
            "dependences": [{"address": int, "kind": str, "place": str, "instruction": str}],
        }
    ],
}


def misfits(value, shape, path=""):
    """Where `value`, an object or its JSON, departs from `shape`."""
    if isinstance(shape, dict):
        fields = {name: value[name] if isinstance(value, dict) else getattr(value, name) for name in shape}
        return [found for name in shape for found in misfits(fields[name], shape[name], f"{path}.{name}")]
    if isinstance(shape, list):
        return min((misfits(item, shape[0], f"{path}[]") for item in value), key=len, default=[path])
    return [] if isinstance(value, shape) else [path]


@pytest.fixture(autouse=True)
def folder(workshop, tmp_path, monkeypatch):
    def make(directory):
        (directory / "include").mkdir()
        for name, text in FILES.items():
            (directory / name).write_text(text)
        tool("gcc", "-O2", "-shared", "-fPIC", "acme.c", "-o", "libacme.so", cwd=directory)
        tool("gcc", "user.c", "-L.", "-lacme", "-o", "user", cwd=directory)
        rewrite(directory / STOCK, directory / HARDENED, Options(returns="scalar"))
        return directory

    shutil.copytree(workshop.once("released", FILES, make), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def read(path):
    return json.loads(Path(path).read_text())


def test_names():
    errors = {"InputError", "VerificationError", "ZeroizeError"}
    assert {"Audit", "Options", "Report", "Verification", "audit", "rewrite", "verify"} | errors <= {
        *zeroize_rewrite.__all__
    }
    assert issubclass(InputError, ZeroizeError) and issubclass(VerificationError, ZeroizeError)


def test_rewrite_takes_every_option_and_its_flags_say_the_same():
    how = {"signals": "ignore", "strategy": "loop-fenced", "step": 16, "clear": ["general", "stack"]}
    how |= {"attacker": "speculative", "isolate": True, "protection_keys": "off", "wipe_heap": True}
    scope = {"only": ["keep", "measure", "le*", "hidden"], "skip": ["left_out"], "entries": ["hidden"]}
    options = Options(**how, **scope, **HEADER, returns="scalar", policies=["policy.toml"], ignore_integrity=True)
    Path("libacme.chk").write_text("a checksum")
    messages = []
    report = rewrite(library=STOCK, output="api.so", options=options, dry_run=False, progress=messages.append)
    assert isinstance(report, Report) and messages and all(isinstance(message, str) for message in messages)
    assert misfits(report, REPORT) == misfits(json.loads(report.to_json()), REPORT) == []
    assert (report.format, report.version, report.written) == ("zeroize-rewrite/rewrite", 1, True)
    assert {name: getattr(report.settings, name) for name in how} == how
    assert [report.entry(name).grade for name in ("look_up", "left_out")] == ["waived", "waived"]
    assert "acme.h" in report.entry("keep").results_from and report.entry("hidden").kind == "table"

    flags = "--signals ignore --strategy loop-fenced --step 16 --clear stack,general --attacker speculative --isolate"
    flags += " --protection-keys off --wipe-heap --only keep --only measure --only le* --only hidden --skip left_out"
    flags += " --entry hidden --returns scalar --policy policy.toml --ignore-integrity"
    words = [*flags.split(), *HEADER_FLAGS]
    assert main([STOCK, *words, "--output", "api.so", "--report", "r.json", "--report", "r.html"]) == 1
    assert read("r.json") == json.loads(report.to_json())
    assert Path("r.html").read_text().startswith("<!doctype html>")
    assert main(["explain", STOCK, "keep", *words]) == 0
    with pytest.raises(InputError, match="integrity"):
        rewrite(STOCK)


@pytest.mark.parametrize(
    "settings",
    [
        {"signals": "detect", "strategy": "auto", "step": 32, "attacker": "sequential", "protection_keys": "use"},
        {"signals": "always", "strategy": "unrolled", "step": 64, "protection_keys": "require"},
        {"strategy": "loop", "step": 8},
    ],
    ids=str,
)
def test_the_other_values_of_the_options(settings):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    assert main([STOCK, "--dry-run", "--report=r.json", "--clear=vector", "--clear=flags", *flags]) == 0
    assert (settings | {"clear": ["flags", "vector"]}).items() <= read("r.json")["settings"].items()


def test_where_a_rewrite_goes_and_its_exit_codes():
    assert not rewrite(STOCK, dry_run=True).written and not Path("hardened").exists()
    assert rewrite(Path(STOCK), None, None).output.path == "hardened/libacme.so"
    shutil.copy(STOCK, "libtwin.so")
    assert main([STOCK, "./libtwin.so", "-o", "both"]) == 0
    assert sorted(path.name for path in Path("both").iterdir()) == ["libacme.so", "libtwin.so"]
    assert main([STOCK, "--strict"]) == 1
    assert main(["acme.c"]) == 2


def test_verify(capsys):
    messages = []
    result = verify(
        stock=STOCK,
        hardened=HARDENED,
        only=["look_up"],
        policies=["policy.toml"],
        **HEADER,
        constant_time=True,
        time_limit=60,
        progress=messages.append,
    )
    assert isinstance(result, Verification) and messages and misfits(result, VERIFICATION) == []
    assert result.body("look_up").given and result.timing("look_up").dependences[0].kind == "address"
    assert verify(STOCK, HARDENED, only=["keep"]).timings is None

    words = ["verify", STOCK, HARDENED, "--only", "look_up", "--policy", "policy.toml", *HEADER_FLAGS]
    assert main([*words, "--time-limit", "60", "-v"]) == 0
    assert main([*words, "--constant-time", "--verbose"]) == 1
    assert "secret address" in capsys.readouterr().out


def test_a_broken_contract_is_exit_3():
    report = rewrite(STOCK, "broken.so", Options(returns="scalar"))
    damaged = bytearray(Path("broken.so").read_bytes())
    segments = [line.split() for line in tool("readelf", "-lW", "broken.so").splitlines() if "LOAD" in line]
    trampoline = report.entry("keep").trampoline
    offset, address = max((int(s[1], 16), int(s[2], 16)) for s in segments if int(s[2], 16) <= trampoline)
    damaged[trampoline - address + offset] = 0xC3  # ret
    Path("broken.so").write_bytes(damaged)
    with pytest.raises(VerificationError):
        verify(STOCK, "broken.so")
    assert main(["verify", STOCK, "broken.so"]) == 3


def test_audit():
    messages = []
    options = Options(**HEADER, entries=["hidden"], policies=["policy.toml"], returns="scalar")
    result = audit(
        library=STOCK, command=["./user"], options=options, secrets=[SECRET], window=65536, progress=messages.append
    )
    assert isinstance(result, Audit) and messages
    assert misfits(result, AUDIT) == misfits(json.loads(result.to_json()), AUDIT) == []
    assert (result.format, result.version, result.window) == ("zeroize-rewrite/audit", 1, 65536)
    assert (result.verdict, result.entry("keep").secrets[0].whole) == ("residue", True)
    assert audit(Path(HARDENED), [Path("user").absolute()], None).verdict == "clean"

    Path("secret").write_text(SECRET.hex())
    words = [*HEADER_FLAGS, "--entry", "hidden", "--policy", "policy.toml", "--returns", "scalar", "--window", "65536"]
    words += ["--secret", SECRET.hex(), "--secret", "@secret", "--report", "a.json", "--report", "a.html"]
    assert main(["audit", STOCK, *words, "--", "./user"]) == 1
    assert (misfits(read("a.json"), AUDIT), read("a.json")["secrets"], Path("a.html").exists()) == ([], 2, True)
    assert main(["audit", HARDENED, "--", "./user"]) == 0
    assert main(["audit", HARDENED, "--", "true"]) == 2


def test_demo_help_and_version(capsys):
    assert main(["demo", "--sample"]) == 0
    for command in ([], ["verify"], ["audit"], ["explain"], ["demo"]):
        for flag in ("-h", "--help"):
            capsys.readouterr()
            assert main([*command, flag]) == 0
            assert capsys.readouterr().out.startswith(" ".join(["usage: zeroize-rewrite", *command]))
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"{rewrite(STOCK, dry_run=True).tool_version}\n"
