"""What the programs are asked, and how the `cryptography` package judges their answers.

A question is one line: the name of an algorithm, then its inputs in hexadecimal. The answer is a line in hexadecimal.
"""

import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa, x25519
from cryptography.hazmat.primitives.ciphers.aead import AESGCM, ChaCha20Poly1305
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

# On both sides of the lengths at which assembly changes to wider code.
_LENGTHS = (1, 15, 16, 63, 64, 97, 128, 129, 192, 193, 256, 289, 320, 384, 448, 512, 513, 768, 1025, 4099, 16384)


class Question(NamedTuple):
    algorithm: str
    inputs: tuple[bytes, ...]
    is_right: Callable[[bytes], bool]

    def __str__(self) -> str:
        return " ".join([self.algorithm, *(each.hex() for each in self.inputs)])


def questions() -> Iterator[Question]:
    chance = random.Random(0)
    for length in _LENGTHS:
        for name, size in (("AES-128-GCM", 16), ("AES-256-GCM", 32), ("ChaCha20-Poly1305", 32)):
            key, nonce, text = map(chance.randbytes, (size, 12, length))
            cipher = AESGCM(key) if name.startswith("AES") else ChaCha20Poly1305(key)
            yield Question(name, (key, nonce, text), cipher.encrypt(nonce, text, nonce).__eq__)
    text = chance.randbytes(100)
    for bits in (2048, 3072, 4096):
        private = rsa.generate_private_key(65537, bits)
        yield Question("RSA", (_stored(private), text), private.sign(text, padding.PKCS1v15(), hashes.SHA256()).__eq__)
    for curve, digest in ((ec.SECP256R1(), hashes.SHA256()), (ec.SECP384R1(), hashes.SHA384())):
        yield _ecdsa(ec.generate_private_key(curve), digest, text)
        yield _ecdh(ec.generate_private_key(curve))
    yield _x25519(x25519.X25519PrivateKey.generate())


def _stored(key: rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(Encoding.DER, PrivateFormat.PKCS8, NoEncryption())


def _ecdsa(key: ec.EllipticCurvePrivateKey, digest: hashes.HashAlgorithm, text: bytes) -> Question:
    """The program checks a known signature, and answers with one of its own."""

    def is_right(signature: bytes) -> bool:
        try:
            key.public_key().verify(signature, text, ec.ECDSA(digest))
        except InvalidSignature:
            return False
        return True

    return Question(f"ECDSA-{digest.name.upper()}", (_stored(key), text, key.sign(text, ec.ECDSA(digest))), is_right)


def _ecdh(key: ec.EllipticCurvePrivateKey) -> Question:
    """The program makes a key, and answers with its public half and the shared secret."""
    point = key.public_key().public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)

    def is_right(answer: bytes) -> bool:
        peer = ec.EllipticCurvePublicKey.from_encoded_point(key.curve, answer[: len(point)])
        return answer[len(point) :] == key.exchange(ec.ECDH(), peer)

    return Question(f"P-{key.key_size}", (point,), is_right)


def _x25519(key: x25519.X25519PrivateKey) -> Question:
    def is_right(answer: bytes) -> bool:
        return answer[32:] == key.exchange(x25519.X25519PublicKey.from_public_bytes(answer[:32]))

    return Question("X25519", (key.public_key().public_bytes_raw(),), is_right)
