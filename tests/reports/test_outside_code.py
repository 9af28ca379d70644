"""What the report, the summary and `explain` say of code outside the file."""

import pytest
from support.building import tool
from zeroize_rewrite import rewrite
from zeroize_rewrite._cli import main
from zeroize_rewrite._console.summary import summary

DEPENDENCY = "long far_away(long a) { volatile char b[300]; b[a] = 1; return b[0]; }"
SOURCE = """
#include <stdlib.h>
#include <string.h>
long far_away(long), from_nowhere(long);
long (*backend)(long) = far_away;
long pure(long a) { return a * a; }
long clears(char *p, size_t n) { memset(p, 0, n); return n + 1; }
long allocates(size_t n) { return (long)memset(malloc(n), 1, n) + 1; }
long depends(long a) { return far_away(a) + 1; }
long guesses(long a) { return from_nowhere(a) + 1; }
long dispatches(long a) { return backend(a) + 1; }
long forwards(long (*callback)(long), long a) { return callback(a * a); }
"""


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outside")
    build = ["gcc", "-shared", "-fPIC", "-O2", "-fno-stack-protector", "-Wl,-z,now", "-xc", "-"]
    tool(*build, "-o", "libfar.so", input=DEPENDENCY, cwd=folder)
    tool(*build, "-L.", "-lfar", "-o", "libnear.so", input=SOURCE, cwd=folder)
    return folder / "libnear.so"


@pytest.fixture(scope="module")
def report(stock):
    return rewrite(stock, dry_run=True)


def test_an_assumed_entry_point_says_what_it_rests_on(report):
    def within(name):
        return f"using at most {next(each.size for each in report.allowances if each.name == name):,} bytes of stack"

    assert {entry.name: entry.rests_on for entry in report.entries if entry.name != "forwards"} == {
        "pure": None,
        "clears": f"only memset and the like (memset) {within('memset')}",
        "allocates": f"memset and the like (memset) {within('memset')}; the C library (malloc) {within('malloc')}",
        "depends": f"only another library (far_away) {within('far_away')}",
        "guesses": f"only imports that nothing is known about (from_nowhere) {within('from_nowhere')}",
        "dispatches": f"another library (far_away) {within('far_away')};"
        f" code behind a pointer, such as your callback, {within('callback')}",
    }
    assert all((entry.grade == "assumed") == bool(entry.rests_on) for entry in report.entries)
    line = (
        "6 of them can call outside code, which gets a fixed allowance of stack; for 1 that is only memset and the like"
    )
    assert line in summary([report], strict=False)


def test_an_import_behind_a_pointer_is_listed(report):
    (found,) = report.pointer_imports
    assert (found.name, found.library) == ("far_away", "libfar.so") and 300 < found.size <= found.wiped


def test_none_is_listed_where_no_wrapped_call_goes_through_a_pointer(stock, harden):
    report = harden(stock, only=["depends"]).report
    assert not report.pointer_imports and not report.deep_dependencies


def test_a_pointer_to_an_import_that_is_allowed_more_than_is_wiped(stock, harden, tmp_path):
    (tmp_path / "policy.toml").write_text("version = 1\n[allowances]\nimports = { far_away = 60000 }")
    report = harden(stock, policies=[tmp_path / "policy.toml"]).report
    (found,) = report.pointer_imports
    assert found.wiped < found.size == 60000
    assert report.entry("depends").rests_on.startswith("only what your policy declares (far_away)")


def test_explain_shows_the_hand_over_and_the_extra_stack(stock, harden, capsys):
    entry = harden(stock, extra_stack=6000).report.entry("forwards")
    assert main(["explain", str(stock), "forwards", "--extra-stack", "6000"]) == 0
    output = capsys.readouterr().out
    assert f"hands over:      {entry.hands_over}; the stack is wiped before that jump" in output
    assert f"at most {entry.extra_stack:,} bytes more than the stock call, under --extra-stack 6000" in output
    assert f"rests on:        {entry.rests_on}\n" in output
