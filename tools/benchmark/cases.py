"""The calls that are timed, and the overhead that each may have."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass

LENGTHS = {128: "128 B", 1024: "1 KiB", 16384: "16 KiB"}
Goal = tuple[float, float]  # alone, and under `run`
SODIUM_GOALS = {128: (0.12, 0.07), 1024: (0.035, 0.026), 16384: (0.004, 0.004)}
CURVE_GOAL = 0.003, 0.003
MLKEM_GOAL = 0.015, 0.015
CIPHER_GOALS = {128: None, 1024: (0.12, 0.12), 16384: (0.01, 0.01)}
CRYPTO_LONG_GOAL, CRYPTO_SHORT_GOAL, SETUP_GOAL = (0.02, 0.02), (0.09, 0.04), (0.15, 0.10)
NID_ED25519 = 1087


@dataclass(frozen=True)
class TableRow:
    operation: str
    length: int | None = None
    goal: Goal | None = None

    @property
    def label(self) -> str:
        return f"{self.operation}, {LENGTHS[self.length]}" if self.length else self.operation


@dataclass(frozen=True)
class TimedCall:
    row: TableRow
    function: str
    arguments: tuple[int, ...]
    success: int | None  # the int that a working call returns; None where it returns none
    collect: Callable[[], object] = lambda: None  # moves a result held by the library into OUT


@dataclass(frozen=True)
class LoadedCopy:
    """One loaded copy of a library, whose functions take and return machine words."""

    handle: ctypes.CDLL

    def address(self, function: str) -> int:
        return ctypes.cast(self.handle[function], ctypes.c_void_p).value or 0

    def __call__(self, function: str, *arguments: int) -> int:
        prototype = ctypes.CFUNCTYPE(ctypes.c_uint64, *[ctypes.c_uint64] * len(arguments))
        return int(prototype(self.address(function))(*arguments))


_buffers: list[ctypes.Array[ctypes.c_char]] = []


def _buffer(contents: bytes) -> int:
    _buffers.append(ctypes.create_string_buffer(contents, len(contents) + 63))
    address = (ctypes.addressof(_buffers[-1]) + 63) & ~63  # a cache line, whatever the allocator gave
    ctypes.memmove(address, contents, len(contents))
    return address


# Every copy works on the same buffers, so that their placement favours none.
OUT_SIZE = max(LENGTHS) + 64
OUT, TEXT = _buffer(bytes(OUT_SIZE)), _buffer(b"t" * max(LENGTHS))
KEY, NONCE = _buffer(bytes(range(100, 164))), _buffer(bytes(range(32)))
PUBLIC, SECRET, SEALED = _buffer(bytes(1184)), _buffer(bytes(2400)), _buffer(bytes(1088))
WRITTEN, SIGNATURE_SIZE = _buffer(bytes(8)), _buffer((64).to_bytes(8, "little"))


def libsodium(call: LoadedCopy) -> list[TimedCall]:
    call("sodium_init")
    call("crypto_sign_seed_keypair", PUBLIC, SECRET, KEY)
    call("crypto_sign_detached", SEALED, 0, TEXT, 128, SECRET)
    streams = (
        ("ChaCha20", "crypto_stream_chacha20_xor", (NONCE, KEY)),
        ("Poly1305", "crypto_onetimeauth_poly1305", (KEY,)),
        ("secretbox", "crypto_secretbox_easy", (NONCE, KEY)),
    )
    curves = (
        ("X25519", "crypto_scalarmult", (OUT, KEY, NONCE)),
        ("Ed25519 sign", "crypto_sign_detached", (OUT, 0, TEXT, 128, SECRET)),
        ("Ed25519 verify", "crypto_sign_verify_detached", (SEALED, TEXT, 128, PUBLIC)),
    )
    return [
        TimedCall(TableRow(name, length, goal), function, (OUT, TEXT, length, *keys), 0)
        for name, function, keys in streams
        for length, goal in SODIUM_GOALS.items()
    ] + [TimedCall(TableRow(name, goal=CURVE_GOAL), function, arguments, 0) for name, function, arguments in curves]


def mlkem(call: LoadedCopy) -> list[TimedCall]:
    call("mlkem768_keypair", PUBLIC, SECRET, KEY)
    call("mlkem768_encapsulate", SEALED, OUT, PUBLIC, NONCE)
    operations = {
        "keypair": (OUT, OUT + 2048, KEY),
        "encapsulate": (OUT, OUT + 2048, PUBLIC, NONCE),
        "decapsulate": (OUT, SEALED, SECRET),
    }
    return [
        TimedCall(TableRow(f"ML-KEM-768 {name}", goal=MLKEM_GOAL), f"mlkem768_{name}", arguments, None)
        for name, arguments in operations.items()
    ]


def libcrypto(call: LoadedCopy) -> list[TimedCall]:
    cases = []
    for name, getter in (("ChaCha20", "EVP_chacha20"), ("AES-256-CTR", "EVP_aes_256_ctr")):
        context = call("EVP_CIPHER_CTX_new")
        setup = (context, call(getter), 0, KEY, NONCE)
        cases.append(TimedCall(TableRow(f"{name} init", goal=SETUP_GOAL), "EVP_EncryptInit_ex", setup, 1))
        for length, goal in CIPHER_GOALS.items():
            cases.append(
                TimedCall(TableRow(name, length, goal), "EVP_EncryptUpdate", (context, OUT, WRITTEN, TEXT, length), 1)
            )

    sha256, signer = call("EVP_sha256"), call("EVP_MD_CTX_new")
    call("EVP_DigestSignInit", signer, 0, 0, 0, call("EVP_PKEY_new_raw_private_key", NID_ED25519, 0, KEY, 32))
    numbers = (b"\x35" * 256, bytes(range(255, -1, -1)), b"\xd7" * 256)
    power, operands = call("BN_new"), [call("BN_bin2bn", _buffer(number), 256, 0) for number in numbers]
    return [
        *cases,
        TimedCall(TableRow("HMAC-SHA-256", 128, CRYPTO_SHORT_GOAL), "HMAC", (sha256, KEY, 32, TEXT, 128, OUT, 0), None),
        TimedCall(
            TableRow("PBKDF2, 100 rounds", goal=CRYPTO_SHORT_GOAL),
            "PKCS5_PBKDF2_HMAC",
            (KEY, 32, NONCE, 16, 100, sha256, 32, OUT),
            1,
        ),
        TimedCall(
            TableRow("Ed25519 sign", goal=CRYPTO_LONG_GOAL),
            "EVP_DigestSign",
            (signer, OUT, SIGNATURE_SIZE, TEXT, 128),
            1,
        ),
        TimedCall(
            TableRow("modexp, 2048 bits", goal=CRYPTO_LONG_GOAL),
            "BN_mod_exp_mont_consttime",
            (power, *operands, call("BN_CTX_new"), 0),
            1,
            collect=lambda: call("BN_bn2bin", power, OUT),
        ),
    ]


CASES = {"libsodium": libsodium, "mlkem": mlkem, "libcrypto": libcrypto}
