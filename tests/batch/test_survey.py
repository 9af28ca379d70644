"""Which files hold crypto."""

import struct

import pytest
from support.building import tool
from zeroize_rewrite._app.files import find_file
from zeroize_rewrite._batch.survey import crypto_in
from zeroize_rewrite._core.knowledge.signs import SearchedBytes, signs


@pytest.fixture
def verdict(tmp_path):
    def verdict(assembly):
        source = f".intel_syntax noprefix\n{assembly}\n"
        tool("gcc", "-shared", "-nostdlib", "-xassembler", "-", "-o", tmp_path / "a.so", input=source)
        return crypto_in(find_file(str(tmp_path / "a.so")))

    return verdict


def algorithms(content):
    searched = SearchedBytes(content)
    return {sign.name for sign in signs().algorithm if sign.is_in(searched, searched)}


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("aesenc xmm0, xmm1", "AES instructions"),
        ("aesdeclast xmm9, [r8]", "AES instructions"),
        ("vaesenc ymm0, ymm1, ymm12", "AES instructions"),
        ("vaesenc zmm20, zmm1, zmm2", "AES instructions"),
        ("sha256rnds2 xmm1, xmm2", "SHA instructions"),
        ("pclmulqdq xmm0, xmm1, 0", None),
        ("movabs rax, 0xc1dc380f66cb380f", None),  # the opcodes, as data
    ],
)
def test_instructions(verdict, instruction, expected):
    assert verdict(f".rept 5\n{instruction}\n.endr") == expected


def test_constants_as_immediates(verdict):
    words = struct.unpack("<4I", b"expand 32-byte k")
    assert verdict("\n".join(f"mov eax, {word}" for word in words)) == "constants of ChaCha or Salsa"
    assert verdict('.data\n.ascii "expand 3 lines, write keys as 32-byte words"') is None


@pytest.mark.parametrize("name", ["libz.so.1", "libm.so.6", "libstdc++.so.6", "libzstd.so.1", "libpcre2-8.so.0"])
def test_ordinary_libraries_hold_none(name):
    assert crypto_in(find_file(name)) is None


def test_a_profile_or_an_export_is_enough(monkeypatch):
    assert crypto_in(find_file("libsodium.so")) == "the exports of the libsodium profile"
    assert crypto_in(find_file("libgmp.so")) == "the exports of the gmp profile"
    monkeypatch.setattr("zeroize_rewrite._batch.survey.find_profile", lambda *_: None)
    assert crypto_in(find_file("libgmp.so")) == "modular exponentiation"


def test_each_constant_is_right():
    """They are in real libraries. Those of the newest algorithms are worked out here."""

    def roots(root, bits, modulus):
        return [pow(root, int(f"{n:0{bits}b}"[::-1], 2), modulus) for n in range(8)]

    def montgomery(values, bits, modulus):
        return [((value << bits) + modulus // 2) % modulus - modulus // 2 for value in values]

    kem, dsa = roots(17, 7, 3329), roots(1753, 8, 8380417)
    for table in (kem, montgomery(kem, 16, 3329)):
        assert algorithms(struct.pack("<8h", *table)) == {"ML-KEM"}
    for table in (dsa, montgomery(dsa, 32, 8380417)):
        assert algorithms(struct.pack("<8i", *table)) == {"ML-DSA"}
    found = algorithms(find_file("libcrypto.so").path.read_bytes()) | {"ML-KEM", "ML-DSA"}
    assert found == {sign.name for sign in signs().algorithm if not sign.exports}


@pytest.mark.parametrize("offset", range(4))
@pytest.mark.parametrize("order", "<>")
def test_words_are_found_in_either_order_at_any_offset(order, offset):
    words = 0x428A2F98, 0x71374491, 0xB5C0FBCF, 0xE9B5DBA5
    assert algorithms(bytes(offset) + struct.pack(f"{order}4I", *words)) == {"SHA-2"}
    assert algorithms(bytes(offset) + struct.pack(f"{order}3I", *words[:3])) == algorithms(bytes(offset)) == set()
