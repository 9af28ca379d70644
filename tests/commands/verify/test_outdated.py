"""Libraries that commit 6cc031e hardened in format 1 and ff46629 in format 2, each in an archive with its stock file.

One is the sample depth.c after `--returns scalar`, and the other resizes.c with `--isolate --wipe-heap` as well.
"""

import tarfile

import pytest
from support.building import ROOT, tool
from zeroize_analysis.elf.image import Image
from zeroize_rewrite import InputError, Options, VerificationError, audit, rewrite, verify
from zeroize_rewrite._core.manifest import read_manifest

RELEASED = ROOT / "tests/released"


def unpack(archive_name, name, directory):
    with tarfile.open(RELEASED / archive_name) as archive:
        for folder in ("stock", "hardened"):
            (directory / folder).mkdir()
            (directory / folder / name).write_bytes(archive.extractfile(f"{folder}/{name}").read())
    return directory / "stock" / name, directory / "hardened" / name


@pytest.fixture(params=["format-1", "format-2-pair"])
def archive(request):
    return request.param


@pytest.fixture
def pair(archive, tmp_path):
    return unpack(f"{archive}.tar.xz", "libdepth.so", tmp_path)


def test_one_with_a_private_stack_and_a_wiped_heap_passes_verify_and_audit(archive, tmp_path):
    stock, hardened = unpack(f"{archive}-options.tar.xz", "libresizes.so", tmp_path)
    assert verify(stock, hardened).body("resize").calls > 0
    main = "char *resize(void); int main(void) { return *resize() != 10; }"
    tool("gcc", "-xc", "-", "-xnone", hardened, "-Wl,-z,now", "-o", tmp_path / "main", input=main)
    assert audit(hardened, [tmp_path / "main"], Options(returns="scalar")).entry("resize").verdict == "clean"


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


@pytest.mark.parametrize(("part", "complaint"), [("code", "added code has changed"), ("tables", "unwind tables have")])
def test_verify_notices_changed_added_bytes_in_format_2(tmp_path, part, complaint):
    stock, hardened = unpack("format-2-pair.tar.xz", "libdepth.so", tmp_path)
    image = Image(hardened.read_bytes())
    manifest, data = read_manifest(image), bytearray(image.data)
    data[image.offset(manifest.code + 64 if part == "code" else manifest.added.unwind_index[0] - 16)] ^= 1
    hardened.write_bytes(data)
    with pytest.raises(VerificationError, match=complaint):
        verify(stock, hardened)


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
