"""`verify --constant-time`."""

import re

import pytest
from support.building import GCC, Toolchain
from support.installed import INSTALLED
from zeroize_patches.x86_64.wiping import trampolines
from zeroize_rewrite import Options, rewrite, verify
from zeroize_rewrite._cli import main

KINDS = {
    "constant": [],
    "secret_branch": ["branch"],
    "secret_index": ["address"],
    "branch_then_index": ["branch", "address"],
    "secret_comparison": ["import"],
    "secret_depth": ["address"],
}
# `je` over a `nop`, on a bit of the key that the function left in rax.
LEAKY = "test al, 1\n.bytes 740190"


@pytest.fixture(autouse=True)
def without_the_proof(monkeypatch):
    """It has tests of its own, and would catch some faults before the check that is tested here."""
    monkeypatch.setattr("zeroize_rewrite._commands.verify.run.prove_library", lambda *arguments: None)


@pytest.fixture
def policy(tmp_path):
    arguments = "[{ size = 32 }, { size = 32, secret = true }, { size = 32 }]"
    calls = "".join(f'[[call]]\nfunction = "{name}"\narguments = {arguments}\n' for name in KINDS)
    (tmp_path / "calls.toml").write_text(f"version = 1\n{calls}")
    return tmp_path / "calls.toml"


def command(capsys, *words):
    code = main(["verify", "--constant-time", *map(str, words)])
    return code, "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("toolchain", "options"),
    [(GCC, {}), (Toolchain("clang", flags="-O1"), {"strategy": "loop"}), (GCC, {"isolate": True})],
    ids=["gcc", "clang", "isolated"],
)
def test_each_dependence_is_named_and_nothing_else(workshop, harden, policy, toolchain, options):
    stock = workshop.library("timing", toolchain)
    result = verify(stock, harden(stock, **options).path, policies=[policy], constant_time=True)
    assert {t.name: [*dict.fromkeys(d.kind for d in t.dependences)] for t in result.timings} == KINDS
    for timing in result.timings:
        assert timing.calls == 1 and timing.secrets_declared
        assert timing.wipe_follows == (timing.name == "secret_depth")
        assert all(each.place.startswith(f"{timing.name}+0x") for each in timing.dependences)
    (branch,), (lookup,), (call,) = (
        result.timing(name).dependences for name in ("secret_branch", "secret_index", "secret_comparison")
    )
    assert re.match(r"jn?e ", branch.instruction)
    assert re.match(r"mov\w* \w+, byte ptr \[\w+ \+ \w+\]", lookup.instruction)
    assert call.instruction in ("memcmp", "bcmp")


def test_exit_codes(workshop, harden, policy, capsys):
    stock = workshop.library("timing")
    both = stock, harden(stock).path, "--policy", policy
    code, output = command(capsys, *both, "--only", "constant")
    assert code == 0 and "no dependence seen in the vendor's code: constant" in output
    code, output = command(capsys, *both)
    assert code == 1 and "hardening added no dependence" in output
    assert re.search(r"vendor's secret branch at 0x\w+ \(secret_branch\+0x\w+\): j", output)


def test_without_a_given_call_every_buffer_is_secret(workshop, harden, capsys):
    stock = workshop.library("timing")
    code, output = command(capsys, stock, harden(stock).path, "--only", "constant")
    assert code == 1 and "every buffer counted as secret" in output and "secret address" in output


def test_comparing_nothing_is_no_pass(workshop, harden, capsys):
    stock = workshop.library("emulated")
    code, output = command(capsys, stock, harden(stock).path, "--only", "deep", "--only", "three_operands")
    assert code == 2 and "could compare no call" in output and "added no dependence" not in output


@pytest.mark.parametrize("function", ["constant", "secret_index"])
def test_a_dependence_in_the_added_code_fails(workshop, policy, tmp_path, monkeypatch, capsys, function):
    trim, stock = trampolines.trim_integers, workshop.library("timing")
    monkeypatch.setattr(trampolines, "trim_integers", lambda *given: f"{LEAKY}\n{trim(*given)}")
    hardened = rewrite(stock, tmp_path / stock.name, Options(only=[function])).output.path
    assert verify(stock, hardened, policies=[policy]).body(function).calls
    code, output = command(capsys, stock, hardened, "--policy", policy)
    assert code == 3 and f"{function}: hardening added a secret-dependent branch" in output


def test_libsodium_passes(harden):
    sodium = INSTALLED["libsodium"].path
    names = ["crypto_stream_chacha20_xor", "crypto_onetimeauth_poly1305", "crypto_scalarmult_curve25519"]
    result = verify(sodium, harden(sodium).path, only=names, constant_time=True, time_limit=3600)
    for timing in map(result.timing, names):
        assert (timing.calls, timing.secrets_declared, timing.dependences, timing.not_checked) == (2, True, [], None)
