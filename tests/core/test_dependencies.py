"""A library alone wipes below a dependency that has a small bound, and names any other as a gap."""

import pytest
from support.key_on_stack import assert_wiped, counter, library, outcome
from zeroize_rewrite import Options, Report, rewrite
from zeroize_rewrite._cli import main
from zeroize_rewrite._reports.envelope import read_report

CALLS = "long kdf(const unsigned char *, int); long op(const unsigned char *key) { return kdf(key, 32) + 1; }"
BRANCHES = "static EXPAND(expand, %d) long kdf(const unsigned char *key, int n) { return n ? expand(key) + 1 : 0; }"
THROUGH_TABLE = """long kdf(const unsigned char *); long (*table[])(const unsigned char *) = {kdf};
    long op(const unsigned char *key) { return table[0](key)%s; }"""
IFUNC = """static EXPAND(small, 100) static EXPAND(large, %d) int is_large = 1;
    static void *choose(void) { return *(volatile int *)&is_large ? large : small; }
    long kdf(const unsigned char *) __attribute__((ifunc("choose")));"""

# The dependency's source, and the library's.
SMALL = {
    "a deep branch": (BRANCHES % 7000, CALLS),
    "a tail jump": (BRANCHES % 7000, CALLS.replace(" + 1", "")),
    "a large frame on every path": ("EXPAND(kdf, 30000)", CALLS),
    "a table": ("EXPAND(kdf, 4000)", THROUGH_TABLE % " + 1"),
    "an IFUNC": (IFUNC.replace("= 1;", '__attribute__((visibility("hidden"))) = 1;') % 7900, CALLS),
    "a table of its own": (
        """static EXPAND(expand, 5000) __attribute__((visibility("hidden"))) long (*pointer)() = expand;
        long kdf(const unsigned char *key) { return pointer(key) + 1; }""",
        CALLS,
    ),
}
DEEP = {
    "a deep branch": (BRANCHES % 20000, CALLS),
    "a table": ("EXPAND(kdf, 20000)", THROUGH_TABLE % " + 1"),
    "a hand-over": ("EXPAND(kdf, 200)", THROUGH_TABLE % ""),
    "recursion": (
        "static EXPAND(expand, 100) long kdf(const unsigned char *key, int n) {"
        " volatile char frame[700]; frame[0] = n; return (n ? kdf(key, n - 1) : expand(key)) * 3 + frame[0]; }",
        CALLS,
    ),
    "a table of its own": (
        """static EXPAND(expand, 20000) __attribute__((visibility("hidden"))) long (*pointer)() = expand;
        long kdf(const unsigned char *key) { return pointer(key) + 1; }""",
        CALLS,
    ),
    "a pointer in its data": (
        "static EXPAND(expand, 20000) long (*const methods[])() = {expand};",
        "extern long (*const methods[])(); long op(const unsigned char *key) { return methods[0](key) + 1; }",
    ),
    "a pointer that it returns": (
        "static EXPAND(expand, 20000) void *method(void) { return expand; }",
        "long (*method(void))(); long op(const unsigned char *key) { return method()(key) + 1; }",
    ),
}


def pair(folder, sources):
    return library(folder, "kdf", sources[0]), library(folder, "user", sources[1], "-lkdf")


@pytest.mark.parametrize("case", SMALL)
def test_a_small_bound_is_wiped(case, workshop, tmp_path):
    _, user = pair(tmp_path, SMALL[case])
    assert main([str(user), "-o", f"{tmp_path}/out/"]) == 0
    after = outcome(counter(workshop), tmp_path / "out" / user.name, folder=tmp_path)
    assert_wiped(outcome(counter(workshop), user), after)


@pytest.mark.parametrize("case", DEEP)
def test_any_other_is_a_gap_that_the_remedy_closes(case, workshop, tmp_path, capsys):
    dependency, user = pair(tmp_path, DEEP[case])
    assert main([str(user), "--dry-run"]) == 1
    output = capsys.readouterr().out
    assert "with gaps (exit 1): libkdf.so not hardened" in output and "in the same command" in output
    assert main([str(user), str(dependency), "-o", f"{tmp_path}/out/"]) == 0
    assert_wiped(outcome(counter(workshop), user), outcome(counter(workshop), tmp_path / "out" / user.name))


def test_the_deepest_path_that_is_allowed_for_fits_a_small_stack(workshop, tmp_path):
    own_frame = "long kdf(); long op(char *key) { volatile char a[3900]; a[0] = 0; return kdf(key, a[0]) + a[0]; }"
    _, user = pair(tmp_path, (BRANCHES % 8400, own_frame))
    assert not rewrite(user, tmp_path / "copy.so").deep_dependencies
    assert (
        outcome(counter(workshop), user)[2]
        <= 4096
        < 12000
        < outcome(counter(workshop), tmp_path / "copy.so")[2]
        < 16384
    )


def test_only_what_a_wrapped_call_reaches_counts(tmp_path):
    _, user = pair(tmp_path, (BRANCHES % 20000, CALLS + "long other(long n) { return n * n; }"))
    assert not rewrite(user, options=Options(only=["other"]), dry_run=True).deep_dependencies
    (found,) = rewrite(user, dry_run=True).deep_dependencies
    assert (found.name, found.functions, found.settled) == ("libkdf.so", ["kdf"], None)
    assert found.reason.startswith("the call at 0x") and "may take 20,0" in found.reason


def test_a_dependency_that_is_already_hardened_is_no_gap_unless_it_skips_the_function(tmp_path):
    dependency, user = pair(tmp_path, (BRANCHES % 20000 + "long other(long n) { return n * n; }", CALLS))
    stock = dependency.rename(tmp_path / "stock.so")
    rewrite(stock, dependency)
    assert not rewrite(user, dry_run=True).deep_dependencies
    rewrite(stock, dependency, Options(skip=["kdf"]))
    assert rewrite(user, dry_run=True).deep_dependencies


def test_a_further_library_leaves_a_dependency_without_a_bound(tmp_path):
    library(tmp_path, "far", "EXPAND(far, 20000)")
    library(tmp_path, "kdf", "long far(); long kdf(char *key) { return far(key) + 1; }", "-lfar")
    (found,) = rewrite(library(tmp_path, "user", CALLS, "-lkdf"), dry_run=True).deep_dependencies
    assert "a call to far in a further library" in found.reason


def test_a_dependency_that_is_not_found_is_a_gap_until_a_policy_gives_its_depth(tmp_path, capsys):
    dependency, user = pair(tmp_path, (BRANCHES % 100, CALLS))
    dependency.unlink()
    assert main([str(user), "--dry-run"]) == 1
    assert "can reach kdf, and the library was not analysed: it was not found" in capsys.readouterr().out
    (tmp_path / "policy.toml").write_text("version = 1\n[allowances]\nimports = { kdf = 300 }")
    assert main([str(user), "--dry-run", "--policy", str(tmp_path / "policy.toml")]) == 0


def test_a_compilers_run_time_is_no_gap(tmp_path):
    library(tmp_path, "unwind", BRANCHES % 20000)
    assert not rewrite(library(tmp_path, "user", CALLS, "-lunwind"), dry_run=True).deep_dependencies


def test_the_evidence_pack_says_what_the_reports_say(tmp_path):
    dependency, user = pair(tmp_path, DEEP["a deep branch"])
    for file in (user, dependency):
        main([str(file), "-o", f"{tmp_path}/out/", "--report", f"{file}.json"])
    assert read_report(tmp_path / f"{user.name}.json", [Report], "")[0].deep_dependencies
    assert main(["evidence", f"{user}.json", "-o", f"{tmp_path}/alone.json"]) == 1
    assert "The dependency libkdf.so is not hardened" in (tmp_path / "alone.json").read_text()
    main(["evidence", f"{user}.json", f"{dependency}.json", "-o", f"{tmp_path}/both.json"])
    both = (tmp_path / "both.json").read_text()
    assert "is not hardened" not in both and "The hardened copy of libkdf.so is loaded too" in both
