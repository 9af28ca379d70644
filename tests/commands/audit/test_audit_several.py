"""Several libraries under one audit."""

import json
import os

import pytest
from support.building import tool
from zeroize_rewrite import InputError, Options, audit
from zeroize_rewrite._cli import main
from zeroize_rewrite._commands.audit.limits import MOST_LIBRARIES

SCALAR = Options(returns="scalar")
SECRET = (0x5EC2E7D1C0DEF00D).to_bytes(8, "little")
SOURCES = {
    "inner.c": "long inner(long a) { volatile long b[4]; b[0] = 7 * a; return b[0]; }",
    # `outer` leaves the secret deep in the stack, and only then calls the other library.
    "outer.c": """
        long inner(long);
        static __attribute__((noipa)) void spill(void) { volatile long b[4000]; b[0] = 0x5ec2e7d1c0def00d; }
        long outer(long a) { spill(); return inner(a) + 1; }
    """,
    "user.c": """
        #include <stdio.h>
        long inner(long), outer(long);
        int main(int count) { puts("ran"); return count > 1 ? inner(1) != 7 : outer(1) + inner(1) != 15; }
    """,
}


@pytest.fixture
def built(workshop):
    def make(directory):
        for name, text in SOURCES.items():
            (directory / name).write_text(text)
        link = "-L.", "-Wl,-rpath,$ORIGIN", "-Wl,-z,now"
        tool("gcc", "-O2", "-shared", "-fPIC", "inner.c", "-o", "libinner.so", cwd=directory)
        tool("gcc", "-O2", "-shared", "-fPIC", "outer.c", *link, "-linner", "-o", "libouter.so", cwd=directory)
        tool("gcc", "user.c", *link, "-louter", "-linner", "-o", "user", cwd=directory)
        return directory

    return workshop.once("several", SOURCES, make)


@pytest.fixture
def stock(built):
    return [built / "libouter.so", built / "libinner.so"]


def test_one_run_gives_an_audit_for_each(built, stock, capfd):
    outer, inner = audit(stock, [built / "user"], SCALAR)
    assert capfd.readouterr().out == "ran\n"
    assert [(each.library.path, each.exit_status) for each in (outer, inner)] == [(str(path), 0) for path in stock]
    assert (outer.entry("outer").calls, inner.entry("inner").calls, inner.verdict) == (1, 2, "residue")
    assert [each.verdict for each in audit(stock[1:], [built / "user"])] == ["residue"]


def test_a_call_into_another_library_cannot_make_a_leak_look_clean(built, stock, harden, tmp_path):
    (policy := tmp_path / "policy.toml").write_text('version = 1\n[[function]]\nmatch = "outer"\ndepth = 256\n')
    leaky = harden(stock[0], returns="scalar", policies=(policy,)).path
    assert audit(leaky, [built / "user"], SCALAR, secrets=[SECRET]).entry("outer").secrets
    outer, _ = audit([leaky, harden(stock[1], returns="scalar").path], [built / "user"], SCALAR, secrets=[SECRET])
    assert outer.verdict == "residue" and outer.entry("outer").secrets[0].whole


def test_hardened_libraries_that_call_each_other_are_clean(built, stock, harden):
    audits = audit([harden(path, returns="scalar").path for path in stock], [built / "user"], SCALAR)
    assert [each.verdict for each in audits] == ["clean", "clean"]


def test_the_command_writes_a_report_for_each_and_says_what_it_judged(built, stock, tmp_path, capfd):
    assert main(["audit", *map(str, stock), f"--report={tmp_path}/a.json", "--", str(built / "user")]) == 1
    _, verdict, *rest = capfd.readouterr().out.splitlines()
    assert verdict.startswith("residue: ")
    assert "only the calls" in rest[0] and "zeroize-rewrite search" in rest[1]
    assert any(line.startswith("  libinner: inner ") for line in rest)
    for path in stock:
        assert json.loads((tmp_path / f"a.{path.name}.json").read_text())["library"]["path"] == str(path)


def test_a_library_that_is_never_called_is_exit_2(built, stock, harden, capfd):
    libraries = [str(harden(path, returns="scalar").path) for path in stock]
    assert main(["audit", *libraries, "--", str(built / "user"), "only inner"]) == 2
    out, err = capfd.readouterr()
    assert out.splitlines()[1].startswith("incomplete") and f"never called {libraries[0]}" in err


def test_as_many_libraries_as_are_allowed_fit_one_screen(built, tmp_path, capfd, monkeypatch):
    names = [f"libn{n}.so" for n in range(MOST_LIBRARIES)]
    for n, name in enumerate(names):
        tool("gcc", "-O2", "-shared", "-fPIC", f"-Dinner=f{n}", built / "inner.c", "-o", tmp_path / name)
    calls = "".join(f"long f{n}(long); f{n}(1);" for n in range(MOST_LIBRARIES))
    source = f'#include <stdlib.h>\n#include <stdio.h>\nint main(void) {{ {calls} puts(getenv("LD_LIBRARY_PATH")); }}'
    tool("gcc", "-xc", "-", "-L.", *(f"-l:{name}" for name in names), "-o", "user", cwd=tmp_path, input=source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LD_LIBRARY_PATH", "/the/users:/own")
    assert main(["audit", *names, "--", "./user"]) == 1
    search_path, verdict, *rest = capfd.readouterr().out.splitlines()
    assert search_path.endswith(":/the/users:/own") and search_path.count("/own") == 1
    assert verdict == f"residue: {MOST_LIBRARIES} calls to {MOST_LIBRARIES} entry points left something"
    assert len(rest) < 40
    with pytest.raises(InputError, match=f"from 1 to {MOST_LIBRARIES} libraries"):
        audit([*names, built / "libinner.so"], ["./user"])


def test_two_files_for_one_name_are_refused(stock, harden, tmp_path):
    os.symlink(stock[1], tmp_path / "link.so")
    for twin in (stock[1], tmp_path / "link.so", harden(stock[1], returns="scalar").path):
        with pytest.raises(InputError, match="one library to the loader"):
            audit([stock[1], twin], ["true"])
