"""The library's keys, ciphertexts and secrets against kyber-py, an independent implementation of FIPS 203."""

import ctypes
import hashlib

import pytest
from kyber_py.ml_kem import ML_KEM_768  # type: ignore[import-not-found]


@pytest.mark.parametrize("number", range(50))
def test_agrees_with_kyber_py(number: int) -> None:
    library = ctypes.CDLL("libmlkem.so")
    noise = hashlib.shake_128(bytes([number])).digest(96)
    seed, randomness = noise[:64], noise[64:]
    public, secret, ciphertext, shared = map(ctypes.create_string_buffer, (1184, 2400, 1088, 32))

    library.mlkem768_keypair(public, secret, seed)
    assert (public.raw, secret.raw) == ML_KEM_768.key_derive(seed)
    library.mlkem768_encapsulate(ciphertext, shared, public, randomness)
    assert (shared.raw, ciphertext.raw) == ML_KEM_768._encaps_internal(public.raw, randomness)
    for received in (ciphertext.raw[::-1], ciphertext.raw):  # implicit rejection, then success
        library.mlkem768_decapsulate(shared, received, secret)
        assert shared.raw == ML_KEM_768.decaps(secret.raw, received)
