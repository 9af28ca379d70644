"""A library that commit 6cc031e hardened. The archive holds samples/depth.c, stock and after `--returns scalar`."""

import tarfile
from pathlib import Path

import pytest
from zeroize_rewrite import InputError, Options, VerificationError, audit, rewrite, verify

ARCHIVE = Path(__file__).with_name("released") / "format-1.tar.xz"


@pytest.fixture
def pair(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        for folder in ("stock", "hardened"):
            (tmp_path / folder).mkdir()
            (tmp_path / folder / "libdepth.so").write_bytes(archive.extractfile(f"{folder}/libdepth.so").read())
    return tmp_path / "stock/libdepth.so", tmp_path / "hardened/libdepth.so"


def test_verify_runs_its_real_code_and_advises_hardening_again(pair):
    result = verify(*pair, only=["recursive", "shallow", "allocates"])
    assert [(body.calls > 0, body.stock_left_residue) for body in result.bodies] == [(True, True)] * 3
    assert any("harden the stock file again" in note for note in result.notes)


def test_verify_still_notices_changed_code(pair):
    data = bytearray(pair[1].read_bytes())
    data[0x1100] ^= 1
    pair[1].write_bytes(data)
    with pytest.raises(VerificationError):
        verify(*pair)


def test_audit_watches_it_and_advises_hardening_again(workshop, pair, monkeypatch):
    monkeypatch.setenv("UNMEASURED", "1")
    command, options = [workshop.driver("depth"), "recursion", "alloca", "variadic"], Options(returns="scalar")
    before, after = (audit(library, command, options, window=1 << 20) for library in pair)
    assert (before.entry("variadic").verdict, after.entry("variadic").verdict) == ("residue", "clean")
    assert (after.hardened, after.entry("recursive").verdict) == (True, "clean")
    assert any("harden the stock file again" in note for note in after.notes)


def test_it_is_not_hardened_twice(pair):
    with pytest.raises(InputError, match="already hardened"):
        rewrite(pair[1], dry_run=True)
