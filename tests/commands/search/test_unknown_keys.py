"""--unknown-keys: keys that their structure gives away."""

import base64
import ctypes
import ctypes.util
import hashlib
import json
import random
import struct
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from support.keeping import KEY, build_keeper, searched
from zeroize_rewrite import search
from zeroize_rewrite._cli import main
from zeroize_rewrite._search import unknown_keys
from zeroize_rewrite._search.derived import aes_decryption_keys, aes_round_keys, reversed_blocks, swapped_words

NOISE = random.Random(6).randbytes(2048)
PEM, DER = serialization.Encoding.PEM, serialization.Encoding.DER
FORMATS, PLAIN = serialization.PrivateFormat, serialization.NoEncryption()


def recognised(memory):
    scan = unknown_keys.UnknownKeys()
    scan.cover(lambda address, size: memory[address : address + size], 0, len(memory))
    return scan.keys()


def among_noise(content, at=1000):
    return recognised(NOISE[:at] + content + NOISE[at:])


def layouts(key):
    forward = aes_round_keys(key)
    inverse = forward[-16:] + aes_decryption_keys(forward) + forward[:16]
    plain = [forward, reversed_blocks(forward), inverse, reversed_blocks(inverse)]
    return plain + [swapped_words(each, 4) for each in plain]


@pytest.mark.parametrize("size", [16, 24, 32])
def test_every_layout_is_found_at_every_alignment(size):
    generator = random.Random(size)
    for at in range(1000, 1016):
        key = generator.randbytes(size) if at > 1000 else bytes(size)
        for schedule in layouts(key):
            (found,) = among_noise(schedule, at)
            assert (found.key, found.start, found.end) == (key, at, at + len(schedule))


@pytest.mark.parametrize("size", [16, 24, 32])
def test_a_schedule_whose_ends_were_overwritten_still_gives_the_key(size):
    for schedule in layouts(KEY[:size]):
        (found,) = among_noise(schedule[32:128])
        assert found.key == KEY[:size] and found.form.startswith("6 of")


def test_a_schedule_across_two_blocks_or_at_an_end_is_one_key():
    schedule = aes_round_keys(KEY)
    for before in (0, 3, 100, 239, 240):
        assert [each.start for each in recognised(bytes(unknown_keys._BLOCK - before) + schedule)] == [
            unknown_keys._BLOCK - before
        ]
    assert len(recognised(schedule)) == 1 and len(recognised(schedule * 3)) == 3


def expand(library, key, direction):
    """Has a real library set the key up, and gives the memory of its context."""
    if (path := ctypes.util.find_library(library)) is None:
        pytest.skip(f"{library} is not installed")
    code, context, bits = ctypes.CDLL(path), ctypes.create_string_buffer(4096), 8 * len(key)
    if library == "crypto":
        code[f"AES_set_{direction}rypt_key"](key, bits, context)
    elif library == "nettle":
        code[f"nettle_aes{bits}_set_{direction}rypt_key"](context, key)
    elif library == "mbedcrypto":
        code[f"mbedtls_aes_setkey_{direction}"](context, key, bits)
    else:
        code.wc_AesSetKey(context, key, len(key), None, direction == "dec")
    return context.raw


@pytest.mark.parametrize("library", ["crypto", "nettle", "mbedcrypto", "wolfssl"])
def test_the_schedules_of_real_libraries(library):
    for size in (16, 24, 32):
        for direction in ("enc", "dec"):
            assert [each.key for each in recognised(expand(library, KEY[:size], direction))] == [KEY[:size]]


def test_a_chacha_state_counts_and_its_constant_alone_does_not():
    constant, tail = b"expand 32-byte k", bytes(16)
    for state in (constant + KEY + tail, constant * 2 + KEY[:16] * 2 + KEY[16:] * 2):
        assert [(each.kind, each.key) for each in among_noise(state, 1001)] == [("ChaCha key", KEY)]
    assert [each.key for each in among_noise(b"expand 16-byte k" + KEY[:16] * 2)] == [KEY[:16]]
    pointers = struct.pack("<4Q", *(0x7FFD_93C2_E000 + 0x1238 * n for n in range(4)))
    for neighbour in (bytes(32), bytes(range(32)), b"The quick brown fox jumps over it", pointers):
        assert not among_noise(constant + neighbour)


@pytest.mark.parametrize(
    "key",
    [
        rsa.generate_private_key(65537, 2048),
        ec.generate_private_key(ec.SECP256R1()),
        ec.generate_private_key(ec.SECP521R1()),
        ed25519.Ed25519PrivateKey.generate(),
    ],
    ids=["rsa", "p256", "p521", "ed25519"],
)
def test_a_private_key_is_the_same_key_in_every_encoding(key):
    der, pem, ssh = (
        key.private_bytes(*how, PLAIN) for how in ((DER, FORMATS.PKCS8), (PEM, FORMATS.PKCS8), (PEM, FORMATS.OpenSSH))
    )
    encodings = [der, pem, b"\0" + pem[16:], json.dumps(pem.decode()).encode(), ssh]
    encodings.append(base64.b64decode(b"".join(ssh.splitlines()[1:-1])))
    if not isinstance(key, ed25519.Ed25519PrivateKey):
        encodings += [der[16:], b"\0" + pem[32:], key.private_bytes(DER, FORMATS.TraditionalOpenSSL, PLAIN)]
    found = [among_noise(each, 1000 + n) for n, each in enumerate(encodings)]
    assert [len(each) for each in found] == [1] * len(encodings) and len({each[0].key for each in found}) == 1
    locked = key.private_bytes(PEM, FORMATS.PKCS8, serialization.BestAvailableEncryption(b"phrase"))
    assert not among_noise(locked + key.public_key().public_bytes(DER, serialization.PublicFormat.SubjectPublicKeyInfo))


def test_a_json_web_key_counts_only_with_its_private_part():
    public = {"crv": "X25519", "kty": "OKP", "x": "AAAA"}
    private = public | {"d": base64.urlsafe_b64encode(KEY).decode()}
    assert [each.key for each in among_noise(json.dumps({"keys": [public, private]}).encode())] == [KEY]


def test_tables_and_code_hold_no_key():
    sums = struct.pack("<3I", 0x1234ABCD, 0x9E3779B9, 0x1234ABCD ^ 0x9E3779B9) * 20_000
    small = struct.pack("<50000I", *random.Random(7).choices(range(4), k=50_000))
    assert not recognised(sums + small + Path("/usr/lib/x86_64-linux-gnu/libcrypto.so.3").read_bytes())


def test_a_process_without_a_key_has_none(workshop, tmp_path):
    assert (
        searched("live", [*build_keeper(workshop), "live_heap"], tmp_path, unknown_keys=True).verdict == "nothing found"
    )


def test_the_report_has_the_place_and_a_fingerprint_but_no_key(tmp_path, capsys):
    script = "import ctypes, os, sys; c = ctypes.CDLL('libcrypto.so.3'); c.malloc.restype = ctypes.c_void_p;"
    script += "c.AES_set_encrypt_key(open(sys.argv[1], 'rb').read(), 256, ctypes.c_void_p(c.malloc(244))); os._exit(0)"
    (tmp_path / "key").write_bytes(KEY)
    result = search(command=["python3", "-S", "-c", script, tmp_path / "key"], unknown_keys=True, origins=False)
    digest = hashlib.sha256(KEY).hexdigest()[:16]
    assert (f"unknown AES-256 key, {digest}", "live heap") in {(find.secret, find.place) for find in result.finds}
    (tmp_path / "dump").write_bytes(NOISE + aes_round_keys(KEY))
    assert main(["search", "--unknown-keys", f"--core={tmp_path}/dump", f"--report={tmp_path}/r.json"]) == 1
    shown = capsys.readouterr().out + (tmp_path / "r.json").read_text()
    assert "1 key is still in dump" in shown and "offset 0x800" in shown and digest in shown
    assert KEY[:4].hex() not in shown
