"""A symbol's name is any bytes. It has one spelling, which can be printed and turned back into those bytes."""

import json

import pytest
from support.building import tool
from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import decode_name, encode_name
from zeroize_rewrite import rewrite

SPELLINGS = {
    b"plain": "plain",
    "clé_鍵".encode(): "clé_鍵",
    b"cl\xe9": r"cl\xe9",
    rb"cl\xe9": r"cl\x5cxe9",
    b"back\\\xff": r"back\\xff",
}


@pytest.mark.parametrize(("raw", "name"), SPELLINGS.items(), ids=ascii)
def test_a_name_turns_back_into_its_bytes(raw, name):
    assert (decode_name(raw), encode_name(name)) == (name, raw)


@pytest.mark.parametrize("raw", ["clé_鍵".encode(), b"cl\xe9"], ids=ascii)
def test_the_reader_the_cross_check_and_the_report_spell_a_name_alike(tmp_path, raw):
    source, library, name = tmp_path / "lib.s", tmp_path / "lib.so", SPELLINGS[raw]
    code = b".globl NAME; .type NAME, @function; NAME: push %rax; call NAME_import@PLT; pop %rdx; ret\n"
    source.write_bytes(code.replace(b"NAME", raw))
    tool("gcc", "-shared", "-nostdlib", "-Wl,-z,noexecstack", source, "-o", library)
    assert {symbol.name for symbol in Image(library.read_bytes()).symbols} == {"", name, f"{name}_import"}
    report = rewrite(library, tmp_path / "hardened.so")
    assert not report.cross_check.not_run and not report.cross_check.adopted
    assert [(entry["name"], entry["grade"]) for entry in json.loads(report.to_json())["entries"]] == [(name, "assumed")]
