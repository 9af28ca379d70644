"""--learn: keys that the user does not know, recorded as they pass into a library."""

import ctypes.util
import hashlib
import subprocess
import sys

import iced_x86
import pytest
from support.building import sample_file, tool
from support.keeping import KEY
from zeroize_patches.x86_64.search import hooks
from zeroize_rewrite import InputError, search
from zeroize_rewrite._cli import main
from zeroize_rewrite._search.recognised import fingerprint


@pytest.fixture
def sessions(workshop):
    def make(directory):
        tool("gcc", "-O1", "-pthread", "-Wl,-z,now", sample_file("sessions.c"), "-o", directory / "sessions")
        return str(directory / "sessions")

    return workshop.once("sessions", (), make)


def outcome(result):
    """For each key: its state, and the places of its finds apart from what the library leaves."""
    return [
        (key.state, {find.place for find in result.finds if find.secret == key.name} - {"register", "dead stack"})
        for key in result.secrets
    ]


@pytest.mark.parametrize(
    ("step", "state", "places"),
    [
        ("tidy", "released", set()),
        ("careless", "released", {"freed heap"}),
        ("forgotten", "released", {"live heap"}),
        ("reset", "released", set()),
        ("open", "in use", set()),
        ("kept", "in use", set()),
        ("dropped", "released", {"freed heap"}),
        ("child", "released", {"freed heap"}),
    ],
)
def test_a_key_in_use_is_told_from_one_that_was_released(sessions, step, state, places):
    result = search(command=[sessions, step], learn=True, origins=False)
    assert (result.exit_status, result.unsearched, outcome(result)) == (0, [], [(state, places)])
    (key,) = result.secrets
    assert (key.size, bool(key.held)) == (32, state == "in use")
    assert key.name.endswith(f"key from sessions, {key.fingerprint}")


def test_no_thread_slips_past_and_a_library_may_be_loaded_again(sessions):
    result = search(command=[sessions, "threads", "kept", "kept"], learn=True)
    assert (result.exit_status, [key.state for key in result.secrets]) == (0, ["released"] * 100 + ["in use"] * 2)


def test_a_child_that_outlives_the_command_has_no_breakpoint_left(sessions):
    command = [sys.executable, "-m", "zeroize_rewrite", "search", "--learn", "--", sessions, "forgotten", "daemon"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.wait() == 1
        process.stdin.close()
        output = process.stdout.read()
    assert "learned: EVP_CipherInit key from sessions: 1 released; 1 found" in output and output.endswith("went on\n")


BOXES = r"""
#include <sodium.h>
#include <unistd.h>
int main(void) {
    unsigned char key[32], box[1024] = {0}, nonce[24] = {0};
    if (sodium_init() || read(0, key, 32) != 32) return 3;
    if (crypto_stream_xchacha20_xor(box, box, sizeof box, nonce, key)) return 3;
    sodium_memzero(key, 32);
    _exit(0);
}"""


@pytest.mark.parametrize("linking", ["-lsodium", pytest.param("-l:libsodium.a", marks=pytest.mark.slow)])
def test_a_hardened_copy_gives_the_same_keys_and_keeps_none(tmp_path, linking):
    (tmp_path / "key").write_bytes(KEY)
    tool("gcc", "-O1", "-xc", "-", linking, "-o", tmp_path / "boxes", input=BOXES)
    main(["app", str(tmp_path / "boxes"), "-o", str(tmp_path / "app")])
    stock, hardened = (
        search(command=["sh", "-c", 'exec "$@" < "$0"', tmp_path / "key", *run, tmp_path / "boxes"], learn=True)
        for run in ([], [tmp_path / "app/run"])
    )
    assert stock.secrets[0].fingerprint == hashlib.sha256(KEY).hexdigest()[:16]
    assert len(stock.secrets) == 2  # also the subkey, which only the library's own calls see
    assert [key.name for key in hardened.secrets] == [key.name for key in stock.secrets]
    assert (stock.verdict, hardened.verdict) == ("found", "nothing found")
    assert KEY.hex() not in stock.to_json().decode()


def test_a_command_without_keys_shows_nothing():
    result = search(command=["true"], learn=True)
    assert result.verdict == "incomplete" and "no key passed" in result.unsearched[0].reason
    with pytest.raises(InputError, match="goes with a command"):
        search(pid=1, learn=True)


def test_the_fingerprint_of_a_password_does_not_help_to_guess_it():
    assert fingerprint(b"a rather long password") != hashlib.sha256(b"a rather long password").hexdigest()[:16]


@pytest.mark.parametrize(
    ("code", "start"),
    [
        ("55", ["push rbp"]),
        ("833d0001000005", ["mov r11,401107h", "cmp dword ptr [r11],5"]),
        ("ff2500010000", ["mov r11,401106h", "jmp qword ptr [r11]"]),
    ],
)
def test_a_first_instruction_runs_far_from_its_function(code, start):
    place = 0x4F00_0000_0000
    copy = hooks.displaced(bytes.fromhex(code), 0x401000, place)
    *moved, back = list(iced_x86.Decoder(64, copy, ip=place))[: len(start) + 1]
    assert [str(each) for each in moved] == start and len(copy) <= hooks.LONGEST_DISPLACED
    assert int.from_bytes(copy[back.ip_rel_memory_address - place :][:8], "little") == 0x401000 + len(code) // 2


# By library: how a program gives it `key`, and how it releases that. `c` is a context, and `h` a handle.
CALLS = {
    "crypto": [
        ("h = P(l.HMAC_CTX_new()); l.HMAC_Init_ex(h, key, 32, P(l.EVP_sha256()), None)", "l.HMAC_CTX_free(h)"),
        (
            "h = P(l.EVP_CIPHER_CTX_new()); l.EVP_DecryptInit_ex(h, P(l.EVP_chacha20()), None, key, None)",
            "l.EVP_CIPHER_CTX_free(h)",
        ),
    ],
    "gcrypt": [("l.gcry_cipher_open(byref(h), 9, 1, 0); l.gcry_cipher_setkey(h, key, 32)", "l.gcry_cipher_close(h)")],
    "mbedcrypto": [("l.mbedtls_aes_setkey_enc(c, key, 256)", "l.mbedtls_aes_free(c)")],
    "wolfssl": [("l.wc_AesSetKey(c, key, 32, None, 0)", "l.wc_AesFree(c)")],
    "nettle": [("l.nettle_aes256_set_encrypt_key(c, key)", "memset(c, 0, len(c))")],
    "gnutls": [
        ("l.gnutls_cipher_init(byref(h), 5, (c_size_t * 2)(addressof(key), 32), None)", "l.gnutls_cipher_deinit(h)")
    ],
}


@pytest.mark.parametrize("library", CALLS)
def test_each_profile_fits_its_library(library, tmp_path):
    if (path := ctypes.util.find_library(library)) is None:
        pytest.skip(f"{library} is not installed")
    script = [
        "from ctypes import *; import os, sys; P = c_void_p; l = CDLL(sys.argv[1]); keys = open(sys.argv[2], 'rb', 0)",
        "for name in 'HMAC_CTX_new EVP_sha256 EVP_CIPHER_CTX_new EVP_chacha20'.split():",
        "    getattr(l, name, l).restype = P",
        "kept = []",
    ]
    for take, release in CALLS[library]:
        start = f"key, c, h = create_string_buffer(32), create_string_buffer(4096), P(); keys.readinto(key); {take}"
        script += [f"{start}; kept += key, c", f"{start}; kept += key, c; {release}; memset(key, 0, 32)"]
    keys = [hashlib.sha256(bytes([n])).digest() for n in range(2 * len(CALLS[library]))]
    (tmp_path / "keys").write_bytes(b"".join(keys))
    command = [sys.executable, "-S", "-c", "\n".join([*script, "os._exit(0)"]), path, tmp_path / "keys"]
    result = search(command=command, learn=True, origins=False)
    states = {key.fingerprint: key.state for key in result.secrets}
    assert [states.get(fingerprint(key)) for key in keys] == ["in use", "released"] * len(CALLS[library])
