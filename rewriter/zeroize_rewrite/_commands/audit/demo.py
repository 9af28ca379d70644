"""Encrypts with ChaCha20 in this process, and tries to get the key back from the dead stack."""

import ctypes
import subprocess
from dataclasses import dataclass
from pathlib import Path

from zeroize_patches.x86_64.audit import peek
from zeroize_patches.x86_64.audit.layout import WORD

from zeroize_rewrite._core.patch.module import shared_library
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._system.locate import search

KEY_BYTES, MESSAGE_BYTES, DEAD_BYTES = 32, 1024, 8192
_NONCE = bytes(12)
# A key lies in one piece, or each of its words fills a spilled vector register.
_STRIDES = (4, 16, 32, 64, -4, -16, -32, -64)
_ARGUMENTS = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint64, ctypes.c_void_p, ctypes.c_void_p)
_SAMPLE = "chacha20.c"


@dataclass(frozen=True)
class Cipher:
    """`function` takes the output, the input, their length, the nonce and the key."""

    library: Path
    function: str
    setup: str | None = None


@dataclass(frozen=True)
class RecoveryAttempt:
    ciphertext: bytes
    dead_stack: bytes
    key: bytes | None  # found from the two above alone


def find_cipher(folder: Path) -> Cipher:
    if library := search("libsodium.so"):
        return Cipher(library, "crypto_stream_chacha20_ietf_xor", "sodium_init")
    return build_sample(folder)


def build_sample(folder: Path) -> Cipher:
    packaged, library = Path(__file__).with_name(_SAMPLE), folder / "libchacha20.so"
    source = packaged if packaged.exists() else Path(__file__).parents[4] / "samples/commands" / _SAMPLE
    try:
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
    except (OSError, subprocess.CalledProcessError):
        raise InputError("the demo needs libsodium, or a C compiler named cc for its sample; install either") from None
    return Cipher(library, "chacha20_xor")


def recover_key(cipher: Cipher, key: bytes, folder: Path) -> RecoveryAttempt:
    helper = folder / "peek.so"
    if not helper.exists():
        helper.write_bytes(shared_library(peek.assemble(DEAD_BYTES)))
    try:
        library, call_and_peek = ctypes.CDLL(str(cipher.library.absolute())), ctypes.CDLL(str(helper)).peek
    except OSError as error:
        raise InputError(f"{error}; if the temporary folder forbids running code, set TMPDIR") from None
    if cipher.setup:
        library[cipher.setup]()
    encrypt = library[cipher.function]
    encrypt.argtypes, call_and_peek.argtypes = _ARGUMENTS, (*_ARGUMENTS, ctypes.c_void_p, ctypes.c_void_p)
    message = bytes(MESSAGE_BYTES)
    output, copy = ctypes.create_string_buffer(MESSAGE_BYTES), ctypes.create_string_buffer(DEAD_BYTES)
    call_and_peek(output, message, MESSAGE_BYTES, _NONCE, key, encrypt, copy)
    ciphertext, dead_stack = output.raw, copy.raw

    def fits(guess: bytes) -> bool:
        encrypt(output, message, KEY_BYTES, _NONCE, guess)
        return output.raw[:KEY_BYTES] == ciphertext[:KEY_BYTES]

    return RecoveryAttempt(ciphertext, dead_stack, next(filter(fits, _guesses(dead_stack)), None))


def _guesses(stack: bytes) -> set[bytes]:
    runs = ((start, stride) for start in range(0, len(stack), WORD) for stride in _STRIDES)
    places = (range(start, start + stride * (KEY_BYTES // WORD), stride) for start, stride in runs)
    return {b"".join(stack[at : at + WORD] for at in run) for run in places if 0 <= run[-1] < len(stack)}
