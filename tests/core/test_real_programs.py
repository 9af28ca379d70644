"""Programs as others build them give the stock results, and each of their calls into the boundary is clean."""

from pathlib import Path

import pytest
from support.building import sample_file, tool
from support.process_memory import secrets_left
from zeroize_analysis.elf.image import Image
from zeroize_rewrite import Options, rewrite
from zeroize_rewrite._core.manifest import read_manifest

from tools.known_answers.__main__ import SUBJECTS, wrong_answers
from tools.known_answers.questions import questions
from tools.programs.trial import PROGRAMS, harden, output_of, watch

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["argon2", "ring", "stripped_ring"])
def test_the_same_results_and_clean_calls(name, tmp_path):
    program = PROGRAMS[name]()
    report, _ = harden(program, tmp_path)
    hardened = Path(report.output.path)
    assert [entry.name for entry in report.entries if entry.grade == "uncovered"] == []
    assert output_of(program, hardened) == output_of(program, program.path)
    assert not all(call.is_clean for call in watch(program, program.path, report))
    calls = watch(program, hardened, report)
    assert len(calls) >= 8 and [call for call in calls if not call.is_clean] == []


@pytest.mark.parametrize("name", ["ring", "stripped_ring"])
def test_hand_written_assembly_survives_every_function(name, tmp_path):
    program = PROGRAMS[name]()
    rewrite(program.path, tmp_path / "copy", Options(every_function=True))
    assert output_of(program, tmp_path / "copy") == output_of(program, program.path)


def test_node_runs_its_crypto_and_tls_calls(tmp_path):
    """`python -m tools.programs node` also watches each call, which takes gdb a quarter of an hour."""
    program = PROGRAMS["node"]()
    report, _ = harden(program, tmp_path)
    assert report.entry("EVP_EncryptUpdate").trampoline and report.boundary.analysed < report.boundary.in_file / 4
    assert output_of(program, Path(report.output.path)) == output_of(program, program.path)


@pytest.mark.parametrize("flags", [[], ["-s"], ["-static"]])
def test_libsodium_linked_into_a_program(flags, tmp_path):
    stock, copy = tmp_path / "stock", tmp_path / "copy"
    tool("gcc", "-O2", sample_file("with_sodium.c"), "-l:libsodium.a", "-pthread", *flags, "-o", stock)
    report = rewrite(stock, copy)
    assert ("libsodium" in report.boundary.found_by[0]) == ("-s" not in flags)
    assert not secrets_left(copy)
    assert "-static" in flags or secrets_left(stock)  # lazy binding puts what the registers hold on the stack
    if "-s" not in flags:  # `main` waits, so what it calls must wipe for itself
        manifest = read_manifest(Image(copy.read_bytes()))
        assert not any(low <= report.entry("main").address < high for low, high in manifest.partial.inside)


@pytest.mark.parametrize("name", SUBJECTS)
def test_known_answers_on_each_processor(name, tmp_path):
    stock, asked = SUBJECTS[name].build(), [*questions()]
    for options in (Options(), Options(every_function=True)):
        rewrite(stock, tmp_path / "copy", options)
        for launcher in SUBJECTS[name].launchers.values():
            assert wrong_answers([*launcher, tmp_path / "copy"], asked) == [], (options, launcher)


def test_the_run_of_the_real_code_alone_finds_the_seventh_argument_of_rings_rsa(tmp_path, monkeypatch):
    monkeypatch.setattr("zeroize_analysis.x86_64.arguments.StackArguments.call", lambda *_, is_named: frozenset())
    monkeypatch.setattr("zeroize_analysis.x86_64.arguments.StackArguments.lose", lambda *_: None)
    monkeypatch.setattr("zeroize_rewrite._core.plan.cross_check.MOST_CODE_UNASKED", 0)
    assert len(rewrite(SUBJECTS["ring"].build(), tmp_path / "copy").real_code.corrected) == 2
    assert wrong_answers([tmp_path / "copy"], [*questions()]) == []
