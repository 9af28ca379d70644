"""Every loaded byte of a hardened file is the stock file's, or is explained by the manifest."""

import random
import struct

import pytest
from core.test_elf_tools import LINKED_BY, edited_copy
from support.building import Toolchain
from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import SEGMENT
from zeroize_rewrite import Options, VerificationError, ZeroizeError, rewrite, verify
from zeroize_rewrite._core.manifest import read_manifest
from zeroize_rewrite._core.patch import apply, edits, redirect
from zeroize_rewrite._core.verify.accounts.whole_file import account_for_bytes

PACKED = Toolchain(linker="lld", flags="-O2 -fno-plt -Wl,--pack-dyn-relocs=relr,--hash-style=both,-z,now")


def loaded_offsets(data):
    return [at for load in Image(data).loads for at in range(load.offset, load.offset + load.file_size)]


def survivors(stock, hardened, bits, directory, monkeypatch):
    """The flips that `verify` accepts. Only the accounting may object, so the later checks are cut off."""

    class Accepted(Exception):
        pass

    def accept(*arguments):
        raise Accepted

    monkeypatch.setattr("zeroize_rewrite._core.verify.trampolines._Schedule", accept)
    data, changed, passed = hardened.read_bytes(), directory / "changed.so", []
    with pytest.raises(Accepted):
        verify(stock, hardened)
    for offset, bit in bits:
        changed.write_bytes(data[:offset] + bytes([data[offset] ^ 1 << bit]) + data[offset + 1 :])
        try:
            verify(stock, changed)
        except ZeroizeError:
            continue
        except Accepted:
            passed.append((hex(offset), bit))
    return passed


@pytest.mark.parametrize(("sample", "toolchain"), [("unwinding", Toolchain()), ("linkage", PACKED)], ids=str)
def test_verify_rejects_500_flipped_bits(workshop, harden, tmp_path, monkeypatch, sample, toolchain):
    stock = workshop.library(sample, toolchain)
    hardened, chance = harden(stock, wipe_heap=True).path, random.Random(13)
    bits = [(at, chance.randrange(8)) for at in chance.sample(loaded_offsets(hardened.read_bytes()), 500)]
    assert survivors(stock, hardened, bits, tmp_path, monkeypatch) == []


def test_verify_rejects_a_flip_in_each_byte_of_the_headers(workshop, harden, tmp_path, monkeypatch):
    stock = workshop.library("linkage")
    hardened, chance = harden(stock).path, random.Random(13)
    image = Image(hardened.read_bytes())
    bits = [(at, chance.randrange(8)) for at in range(image.segment_table + len(image.segments) * SEGMENT.size)]
    assert survivors(stock, hardened, bits, tmp_path, monkeypatch) == []


@pytest.mark.slow
@pytest.mark.parametrize("toolchain", [*LINKED_BY, pytest.param(PACKED, id="packed")])
def test_verify_rejects_a_flip_in_each_loaded_byte(workshop, harden, tmp_path, monkeypatch, toolchain):
    stock = workshop.library("linkage", toolchain)
    hardened, chance = harden(stock, wipe_heap=True).path, random.Random(13)
    bits = [(at, chance.randrange(8)) for at in loaded_offsets(hardened.read_bytes())]
    assert survivors(stock, hardened, bits, tmp_path, monkeypatch) == []


@pytest.mark.parametrize("edit", ["strip", "strip-unneeded", "eu-strip", "objcopy", "debuglink", "no-section-headers"])
@pytest.mark.parametrize("toolchain", LINKED_BY)
def test_a_stripped_copy_is_accounted_for(workshop, harden, tmp_path, toolchain, edit):
    stock = workshop.library("linkage", toolchain)
    stripped = Image(edited_copy(harden(stock).path, tmp_path, edit).read_bytes())
    account_for_bytes(Image(stock.read_bytes()), stripped, read_manifest(stripped))


def test_a_copy_with_another_search_path_is_rejected(workshop, harden, tmp_path):
    stock = workshop.library("linkage")
    with pytest.raises(VerificationError):
        verify(stock, edited_copy(harden(stock).path, tmp_path, "patchelf"))


def test_a_rewrite_notices_a_call_that_it_led_astray(workshop, monkeypatch):
    put = edits.Edits.put

    def astray(self, address, content, purpose):
        if purpose == "call" and len(content) == 4:
            content = struct.pack("<i", struct.unpack("<i", content)[0] + 1)
        put(self, address, content, purpose)

    monkeypatch.setattr(edits.Edits, "put", astray)
    with pytest.raises(VerificationError, match="does not lead to added code for its old target"):
        rewrite(workshop.library("depth"), dry_run=True)


def test_a_rewrite_notices_a_call_that_it_left_alone(workshop, monkeypatch):
    put = edits.Edits.put
    monkeypatch.setattr(edits.Edits, "put", lambda self, *edit: None if edit[2] == "call" else put(self, *edit))
    with pytest.raises(VerificationError, match="not those that the manifest lists"):
        rewrite(workshop.library("depth"), dry_run=True)


def test_a_rewrite_notices_a_call_to_the_stub_of_another_function(workshop, monkeypatch):
    first = []

    def all_to_one(editor, site, size, target):
        first.append(target)
        redirect.retarget(editor, site, size, first[0])

    monkeypatch.setattr(apply, "retarget", all_to_one)
    with pytest.raises(VerificationError, match="does not lead to added code for its old target"):
        rewrite(workshop.library("depth"), options=Options(), dry_run=True)
