"""`explain`."""

import re

import pytest
from support.building import Toolchain
from zeroize_rewrite._cli import main


@pytest.fixture
def stock(workshop):
    return workshop.library("emulated", Toolchain(stripped=False))


@pytest.fixture
def explain(capsys):
    def explain(*words, code=0):
        assert main(["explain", *map(str, words)]) == code
        captured = capsys.readouterr()
        return captured.err if code else captured.out

    return explain


def test_it_agrees_with_the_report(stock, harden, explain):
    entry, output = harden(stock).report.entry("deep_for_one_key"), explain(stock, "deep_for_one_key")
    assert f"{entry.grade}: {entry.reason}" in output
    frames = re.findall(r"^ +([\d,]+) +([\d,]+)  (\S+)$", output, re.MULTILINE)
    assert [name.partition(".")[0] for _, _, name in frames] == ["deep_for_one_key", "deeper"]
    assert [size for size, _, _ in frames] == [f"{frame.size:,}" for frame in entry.path]
    assert frames[-1][1] == f"{entry.bound:,}"
    assert re.search(rf"^entry_{entry.address:x}:\n +{entry.trampoline:x}  \w", output, re.MULTILINE)
    assert re.search(rf"call {entry.address:#x} +; deep_for_one_key \(the real function\)", output)
    assert re.search(r"jmp 0x\w+ +; (finish|leave)_", output)


def test_options_change_the_answer(stock, explain, tmp_path):
    output = explain(stock, "unknown_import")
    assert re.search(r"kept registers: +rax", output) and "settle it with" in output
    assert "strtoul: table of the C library" in output
    policy = tmp_path / "policy.toml"
    policy.write_text("version = 1\n[allowances]\nimports = { strtoul = 3000 }")
    output = explain(stock, "unknown_import", "--returns", "scalar", "--policy", policy)
    assert "none but results" in output and "3,000  strtoul: policy" in output
    output = explain(stock, "deep", "--skip", "deep")
    assert "waived: left out by --skip" in output and "trampoline" not in output


def test_recursion_by_address(stock, harden, explain):
    output = explain(stock, hex(harden(stock).report.entry("deep_in_recursion").address))
    assert (
        output.startswith("deep_in_recursion at") and "because of recursion" in output and "no static bound" in output
    )


@pytest.mark.parametrize(
    ("symbol", "message"),
    [
        ("eigth", "did you mean 'eighth'?"),
        ("malloc", "imported from another library"),
        ("deep*", "is a glob"),
        ("deeper", "not an entry point"),
        ("0x1", "not the start of a function"),
        ("0xzz", "matches nothing"),
    ],
)
def test_a_wrong_symbol(stock, explain, symbol, message):
    assert message in explain(stock, symbol, code=2)


def test_a_hardened_library(stock, harden, explain):
    hardened = harden(stock)
    error = explain(hardened.path, "deep", code=2)
    assert "explain the stock library" in error and hardened.report.input.sha256 in error
