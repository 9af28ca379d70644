"""Verification rejects added code that is broken on purpose, and files that were changed afterwards."""

from dataclasses import replace

import pytest
from support.breaks import BREAKS, break_emitter, sample_for
from support.building import compile_library
from zeroize_analysis.elf.image import Image
from zeroize_patches.specs import RspWrite
from zeroize_patches.x86_64.wiping import detours, registers, trampolines
from zeroize_rewrite import InputError, Options, VerificationError, rewrite, verify
from zeroize_rewrite._cli import main


@pytest.fixture
def small(workshop):
    return workshop.library("small")


@pytest.mark.parametrize("name", BREAKS)
def test_broken_code_is_rejected_and_nothing_is_written(workshop, monkeypatch, tmp_path, name):
    *change, options, complaint = BREAKS[name]
    break_emitter(monkeypatch, *change)
    with pytest.raises(VerificationError, match=complaint):
        rewrite(workshop.library(sample_for(name)), tmp_path / "out.so", Options(**options))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("position", [0, 3, 5, 7])
def test_one_broken_trampoline_among_its_like_is_rejected(tmp_path, monkeypatch, position):
    """Only a few of each shape are emulated, so the broken one must count as a shape of its own."""
    source = tmp_path / "alike.c"
    bodies = (f"int f{n}(int a) {{ volatile char b[{400 + 4 * n}]; b[0] = a + {n}; return b[399]; }}" for n in range(8))
    source.write_text("\n".join(bodies))
    library = compile_library(source, tmp_path / "libalike.so")
    victim = rewrite(library, dry_run=True).entry(f"f{position}").address
    emit = trampolines.wiping

    def wiping(name, entry, settings):
        text = emit(name, entry, settings)
        return text.replace("call @0x", "xor edi, edi\ncall @0x") if entry.real == victim else text

    monkeypatch.setattr(trampolines, "wiping", wiping)
    with pytest.raises(VerificationError, match=f"f{position} .* rdi is lost"):
        rewrite(library, dry_run=True)


def test_a_detour_that_reserves_too_little_is_rejected(workshop, monkeypatch):
    emit = detours.detour

    def shallow(detour, *rest):
        steps = (
            replace(step, action=RspWrite(8, True)) if isinstance(step.action, RspWrite) else step
            for step in detour.instructions
        )
        return emit(detour._replace(instructions=tuple(steps)), *rest)

    monkeypatch.setattr(detours, "detour", shallow)
    with pytest.raises(VerificationError, match="the detour for"):
        rewrite(workshop.library("depth"), options=Options(signals="ignore"), dry_run=True)


def test_a_failed_verification_exits_with_3(small, monkeypatch, tmp_path):
    monkeypatch.setattr(
        registers, "finish", lambda *given, emit=registers.finish: emit(*given).replace("xor edi, edi", "")
    )
    assert main([str(small), "-o", str(tmp_path / "out.so"), "--report", str(tmp_path / "report.json")]) == 3
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("place", ["trampoline", "address"])
def test_verify_rejects_a_file_changed_afterwards(small, harden, tmp_path, monkeypatch, place):
    monkeypatch.setattr("zeroize_rewrite._commands.verify.run.prove_library", lambda *arguments: None)  # tested apart
    hardened = harden(small)
    verify(small, hardened.path)
    data = bytearray(hardened.path.read_bytes())
    data[Image(bytes(data)).offset(getattr(hardened.report.entry("length"), place))] = 0xC3
    (tmp_path / "changed.so").write_bytes(data)
    with pytest.raises(VerificationError):
        verify(small, tmp_path / "changed.so")


def test_verify_needs_the_right_pair(workshop, small, harden):
    with pytest.raises(InputError, match="not hardened"):
        verify(harden(small).path, small)
    with pytest.raises(InputError, match="another file"):
        verify(workshop.library("depth"), harden(small).path)
