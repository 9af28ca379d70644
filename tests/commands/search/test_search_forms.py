"""What counts as a copy of a secret, and how secrets are given."""

import base64
import codecs
import hashlib
import os
import random
import struct
import textwrap

import pytest
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import dsa, ec, ed448, ed25519, rsa, x25519
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand
from hypothesis import given, settings, strategies
from zeroize_rewrite import InputError
from zeroize_rewrite._search import matcher
from zeroize_rewrite._search.derived import aes_decryption_keys, aes_round_keys
from zeroize_rewrite._search.secret_set import MOST_BYTES, SecretSet
from zeroize_rewrite._system import sparse
from zeroize_rewrite._system.registers import GENERAL_SET, ThreadState
from zeroize_rewrite._system.secrets import read_hex_secret

KEY = random.Random(2).randbytes(32)
NOISE = random.Random(3).randbytes(4096)
PEM, DER = serialization.Encoding.PEM, serialization.Encoding.DER
PKCS8, UNENCRYPTED = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()


def sought(*values, files=(), keys=(), logs=()):
    result = SecretSet(values, files, keys, logs)
    result.read_key_logs()
    return result


def seen(secrets, content, at=1003):
    """The form and size of each hit, with `content` among noise."""
    hits = secrets.matcher.hits_in(NOISE[:at] + b"\0" + content + b"\0" + NOISE[at:])
    return [(hit.pattern.form, hit.size) for hit in hits]


def names_seen(secrets, content):
    return {secrets.secrets[hit.pattern.secret].name for hit in secrets.matcher.hits_in(content)}


def words(value, code):
    count = len(value) // struct.calcsize(code)
    return struct.pack(f"<{count}{code}", *struct.unpack(f">{count}{code}", value))


def expand_label(secret, label, size, algorithm):
    return HKDFExpand(algorithm, size, size.to_bytes(2) + bytes([len(label)]) + label + b"\0").derive(secret)


FORMS = [
    ("as given", KEY),
    ("bytes reversed", KEY[::-1]),
    ("4-byte words swapped", words(KEY, "I")),
    ("8-byte words swapped", words(KEY, "Q")),
    ("HMAC inner pad", bytes(byte ^ 0x36 for byte in KEY.ljust(64, b"\0"))),
    ("HMAC outer pad", words(bytes(byte ^ 0x5C for byte in KEY.ljust(64, b"\0")), "I")),
    ("hex text", KEY.hex().encode()),
    ("hex text", KEY.hex(":").upper().encode()),
    *(("base64 text", base64.b64encode(NOISE[:before] + KEY + b"more")) for before in range(3)),
    ("base64 text", base64.urlsafe_b64encode(KEY)),
    ("TLS traffic key", expand_label(KEY, b"tls13 key", 32, hashes.SHA256())),
]


@pytest.mark.parametrize(("form", "content"), FORMS, ids=[form for form, _ in FORMS])
def test_each_form_is_found_once_at_every_alignment(form, content):
    secrets = sought(KEY)
    assert [seen(secrets, content, at) for at in range(1000, 1008)] == [[(form, 32)]] * 8


@settings(derandomize=True, max_examples=60, deadline=None)
@given(strategies.integers(0, 17), strategies.integers(15, 32), strategies.integers(0, 64))
def test_a_piece_of_15_bytes_is_always_found(start, size, at):
    piece = KEY[start : start + size]
    assert seen(sought(KEY), piece, at) == [("as given", len(piece))]


def test_a_spread_word_is_found_at_every_alignment():
    assert all(seen(sought(KEY), KEY[4:8] * 4, at) == [("words spread across a vector", 4)] for at in range(8))


def test_an_aligned_word_counts_and_seven_bytes_do_not():
    assert seen(sought(KEY), KEY[3:11], at=7) == [("as given", 8)]
    assert not any(seen(sought(KEY), KEY[3:10], at) for at in range(8))


@pytest.mark.parametrize("size", range(4, 16))
def test_a_short_secret_is_found_whole(size):
    assert all(seen(sought(KEY[:size]), KEY[:size], at) == [("as given", size)] for at in range(8))


@pytest.mark.parametrize("secret", [KEY, KEY[:10], KEY[:5]])
def test_a_copy_across_two_blocks_is_one_copy(secret):
    secrets = sought(secret)
    for before in range(len(secret) + 1):
        (hit,) = secrets.matcher.hits_in(bytes(matcher._BLOCK - before) + secret + bytes(64))
        assert (hit.start, hit.size) == (matcher._BLOCK - before, len(secret))


def test_the_aes_schedule_is_that_of_fips_197():
    last_words = {
        "2b7e151628aed2a6abf7158809cf4f3c": "b6630ca6",
        "8e73b0f7da0e6452c810f32b809079e562f8ead2522c6b7b": "01002202",
        "603deb1015ca71be2b73aef0857d77811f352c073b6108d72d9810a30914dff4": "706c631e",
    }
    assert {key: aes_round_keys(bytes.fromhex(key))[-4:].hex() for key in last_words} == last_words
    assert aes_decryption_keys(aes_round_keys(bytes(range(16))))[:16].hex() == "13aa29be9c8faff6f770f58000f7bf03"


def test_one_round_key_gives_the_key_away():
    schedule = aes_round_keys(KEY)
    for content in (schedule[-16:], words(schedule[-16:], "I"), aes_decryption_keys(schedule)[32:48]):
        assert seen(sought(KEY), content) == [("AES round keys", 16)]
    assert seen(sought(hashlib.sha256(KEY).digest() + KEY), schedule[-16:]) == [("AES round keys", 16)]  # XTS


def test_a_long_hmac_key_is_found_by_its_hash():
    key = KEY * 2 + KEY[::-1]
    assert seen(sought(key), bytes(b ^ 0x36 for b in hashlib.sha256(key).digest())) == [("HMAC inner pad", 32)]


def test_the_plain_parts_of_a_secret_match_nothing():
    secret = KEY[:8] + bytes(16) + bytes(range(1, 25)) + b"\xff" * 16 + b"abcd" * 6
    tables = (
        bytes(64) + bytes(range(256)) + b"\xff" * 64 + b"6" * 64 + b"\\" * 64 + b"abcd" * 16 + b"0" * 64 + b"A" * 64
    )
    assert not seen(sought(secret), tables + bytes(range(256)).hex().encode())
    assert seen(sought(secret), secret) == [("as given", len(secret))]


def test_a_regular_secret_counts_only_whole_and_says_so():
    secrets = sought(b"B" * 32)
    assert (seen(secrets, b"B" * 31), seen(secrets, b"B" * 32)) == ([], [("as given", 32)])
    assert "may match by chance" in secrets.notes()[0]


def test_a_word_of_a_passphrase_is_not_a_piece():
    secrets = sought(b"my password is correct horse")
    assert not any(seen(secrets, b"your password was", at) for at in range(8))
    assert seen(secrets, "my password is correct horse".encode("utf-16-le")) == [("UTF-16 text", 28)]


def test_a_long_secret_that_repeats_itself_is_one_copy():
    for secret in (KEY[:12] * 1000, b"abcd" * 3000):
        assert seen(sought(secret), secret) == [("as given", 12000)]


def test_a_flood_of_copies_is_cut_off():
    assert len(sought(KEY).matcher.hits_in(KEY * 100_000)) == matcher.MOST_COPIES


@pytest.mark.parametrize(
    "typed",
    [
        "c0ffee01",
        "0xC0FFEE01",
        "0XC0FFEE01",
        "c0:ff:ee:01",
        " c0 ff\r\n ee\t01\n",
        "0xc0, 0xff, 0xee, 0x01",
        r"\xc0\xff\xee\x01",
    ],
)
def test_hex_as_people_type_it(typed, tmp_path):
    (tmp_path / "typed").write_text("\ufeff" + typed)
    assert read_hex_secret(typed, 1, 4).hex() == read_hex_secret(f"@{tmp_path}/typed", 1, 4).hex() == "c0ffee01"


@pytest.mark.parametrize(
    ("content", "values"),
    [
        (KEY + b"\n", [KEY + b"\n"]),
        (codecs.BOM_UTF8 + b"correct horse \r\n \r\n", [b"correct horse"]),
        ("gr\u00fc\u00dfe aus K\u00f6ln\n".encode(), ["gr\u00fc\u00dfe aus K\u00f6ln".encode()]),
        (KEY.hex().encode() + b"\n", [KEY.hex().encode(), KEY]),
        (base64.b64encode(KEY) + b"\n", [base64.b64encode(KEY), KEY]),
    ],
)
def test_a_secret_file_as_people_save_it(content, values, tmp_path):
    (tmp_path / "secret").write_bytes(content)
    assert [secret.value for secret in sought(files=[tmp_path / "secret"]).secrets] == values


KEYS = {
    "rsa": lambda: rsa.generate_private_key(65537, 2048),
    "dsa": lambda: dsa.generate_private_key(1024),
    "p521": lambda: ec.generate_private_key(ec.SECP521R1()),
    "ed25519": ed25519.Ed25519PrivateKey.generate,
    "ed448": ed448.Ed448PrivateKey.generate,
    "x25519": x25519.X25519PrivateKey.generate,
}


@pytest.mark.filterwarnings("ignore:DSA is deprecated")
@pytest.mark.parametrize("kind", KEYS)
def test_the_private_parts_of_a_key_count_and_the_public_ones_do_not(kind, tmp_path):
    key, path = KEYS[kind](), tmp_path / "key"
    pem, der = (key.private_bytes(encoding, PKCS8, UNENCRYPTED) for encoding in (PEM, DER))
    public = [key.public_key().public_bytes(e, serialization.PublicFormat.SubjectPublicKeyInfo) for e in (PEM, DER)]
    pasted = codecs.BOM_UTF8 + public[0] + textwrap.indent(pem.decode(), "  ").replace("\n", "\r\n").encode()
    for content in (pem, der, pasted):
        path.write_bytes(content)
        for secrets in (sought(keys=[path]), sought(files=[path])):
            stored = {secret.name for secret in secrets.secrets if "expanded" not in secret.name}
            assert len(stored) == (6 if kind == "rsa" else 1)
            assert names_seen(secrets, der) == names_seen(secrets, pem) == stored
            assert not names_seen(secrets, b"".join(public) + public[1][::-1] + pem.splitlines()[0])


def test_ed25519_as_openssh_and_libsodium_keep_it(tmp_path):
    key = ed25519.Ed25519PrivateKey.from_private_bytes(KEY)
    public = key.public_key().public_bytes_raw()
    (tmp_path / "id").write_bytes(key.private_bytes(PEM, serialization.PrivateFormat.OpenSSH, UNENCRYPTED))
    for secrets in (sought(keys=[tmp_path / "id"]), sought(KEY + public)):
        assert not seen(secrets, public)
        assert seen(secrets, KEY) == seen(secrets, hashlib.sha512(KEY).digest()[32:]) == [("as given", 32)]


def test_a_key_log_gives_secrets_and_their_traffic_keys(tmp_path):
    secret, master, nonce = (random.Random(size).randbytes(size)[:48] for size in (48, 49, 32))
    log = tmp_path / "log"
    lines = ["# comment", f"SERVER_TRAFFIC_SECRET_0 {nonce.hex()} {secret.hex().upper()} ", "", "cut sho"]
    log.write_text("\ufeff" + "\r\n".join([*lines, f"CLIENT_RANDOM {nonce.hex()} {master.hex()}"]))
    secrets, key = sought(logs=[log]), expand_label(secret, b"tls13 key", 32, hashes.SHA384())
    assert [s.name for s in secrets.secrets] == [f"{log}:2 SERVER_TRAFFIC_SECRET_0", f"{log}:5 CLIENT_RANDOM"]
    assert seen(secrets, key) == [("TLS traffic key", 32)]
    assert seen(secrets, aes_round_keys(key)[64:96]) == [("AES round keys of the TLS traffic key", 32)]
    assert not seen(secrets, nonce)
    assert [note.split()[0] for note in secrets.notes()] == [f"{log}:4", "TLS"]


def test_an_encrypted_key_and_too_many_secrets_are_refused(tmp_path):
    encryption = serialization.BestAvailableEncryption(b"phrase")
    (tmp_path / "key").write_bytes(KEYS["x25519"]().private_bytes(PEM, PKCS8, encryption))
    with pytest.raises(InputError, match="encrypted"):
        sought(keys=[tmp_path / "key"])
    with pytest.raises(InputError, match="limit"):
        sought(*(os.urandom(1024) for _ in range(MOST_BYTES // 1024 + 1)))


@pytest.mark.parametrize(("size", "masks"), [(2696, 1088), (2440, 832)], ids=["Intel", "AMD"])
def test_avx512_registers_are_put_together(size, masks):
    area = bytearray(size)
    area[464] = 0b1110_0111
    for at, content in ((160 + 48, NOISE[:16]), (576 + 48, NOISE[16:32]), (masks + 64 + 96, NOISE[32:64])):
        area[at : at + len(content)] = content
    area[masks + 8 : masks + 16], area[masks + 576 + 64 : masks + 576 + 96] = KEY[:8], KEY
    registers = ThreadState(1, bytes(GENERAL_SET.size), bytes(area)).registers()
    assert (registers["zmm3"], registers["k1"], registers["ymm17"][:32]) == (NOISE[:64], KEY[:8], KEY)


def test_swapped_pages_are_in_use_on_a_kernel_without_pagemap_scan(tmp_path):
    (tmp_path / "pagemap").write_bytes(
        struct.pack("<6Q", 0, sparse.PRESENT, sparse.SWAPPED, 1 << 55, 0, sparse.SWAPPED)
    )
    with (tmp_path / "pagemap").open("rb") as file:
        assert sparse.used_pages(file.fileno(), 0, 0x6000) == [range(0x1000, 0x3000), range(0x5000, 0x6000)]


# ---- Thirds


@pytest.mark.parametrize("size", [15, 16, 20, 24, 28, 32, 33, 44, 48])
def test_each_third_is_found_at_every_address(size):
    key, short = bytes(random.Random(size).sample(range(1, 256), size)), size // 3
    secrets = sought(key)
    for cuts in {(short, 2 * short), (short, size - short), (size - 2 * short, size - short)}:
        for third in (key[: cuts[0]], key[cuts[0] : cuts[1]], key[cuts[1] :]):
            assert all(seen(secrets, third, at) == [("as given", len(third))] for at in range(8))
            assert secrets.matcher.hits_in(third)


def test_a_third_across_two_blocks_is_one_copy_and_less_than_a_third_is_none():
    for key, size in ((KEY, 10), (KEY[:16], 5)):
        secrets = sought(key)
        for before in range(size + 1):
            (hit,) = secrets.matcher.hits_in(bytes(matcher._BLOCK - before) + key[:size])
            assert (hit.start, hit.size) == (matcher._BLOCK - before, size)
    assert not any(seen(sought(KEY[:16]), KEY[:4], at) for at in range(8))


def test_a_raw_key_with_a_line_break_is_searched_for_without_it_too():
    assert seen(sought(KEY + b"\n"), aes_round_keys(KEY)[-16:]) == [("AES round keys", 16)]


@pytest.mark.parametrize(
    "password", ["h4nd-Z0ne", "quince-Wharf-7391-K\u00f6ln", "\u043f\u0430\u0440\u043e\u043b\u044c-7391-Wharf"]
)
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_password_in_wide_characters_is_one_copy(password, encoding):
    secrets, size = sought(password.encode()), len(password.encode())
    for at in range(8):
        hits = secrets.matcher.hits_in(NOISE[:at] + password.encode(encoding) + NOISE[:9])
        assert [(hit.pattern.form, hit.size) for hit in hits] == [(f"{encoding[:6].upper()} text", size)]


def test_a_wide_password_is_found_after_its_start_was_overwritten():
    password = "quince-Wharf-7391-ladle-Koln"
    assert seen(sought(password.encode()), password.encode("utf-32-le")[16:]) == [("UTF-32 text", 24)]


def test_a_growing_key_log_is_not_indexed_anew_each_time(tmp_path, monkeypatch):
    indexed, build = [], matcher._Tables.__init__
    monkeypatch.setattr(matcher._Tables, "__init__", lambda self, each: indexed.append(len(each)) or build(self, each))
    secrets, keys = sought(logs=[tmp_path / "log"]), [random.Random(n).randbytes(16) for n in range(100)]
    for key in keys:
        with (tmp_path / "log").open("a") as log:
            print("EXPORTER_SECRET 00", key.hex(), file=log)
        secrets.read_key_logs()
        assert len(secrets.matcher.tables) <= 4
    assert len(names_seen(secrets, b"".join(keys))) == 100 and sum(indexed) < 1000 * indexed[0]  # against 5,050
