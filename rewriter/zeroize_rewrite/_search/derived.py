"""Values that a program computes from a secret, and that are as good as the secret to whoever finds them."""

import hmac
from functools import cache

AES_KEY_SIZES = (16, 24, 32)
_AES_POLYNOMIAL, _AES_AFFINE_CONSTANT = 0x11B, 0x63
# By the length of a traffic secret: its hash, and the key lengths of the cipher suites that use it (RFC 8446, B.4).
_TLS_SUITES = {32: ("sha256", (16, 32)), 48: ("sha384", (32,))}


def traffic_keys(secret: bytes, label: bytes = b"key") -> list[bytes]:
    """HKDF-Expand-Label of a TLS 1.3 traffic secret, for each suite that it may belong to."""
    if len(secret) not in _TLS_SUITES:
        return []
    digest, sizes = _TLS_SUITES[len(secret)]
    label = b"tls13 " + label
    # No key is longer than the hash, so HKDF's first block is enough.
    return [hmac.digest(secret, bytes([0, size, len(label), *label, 0, 1]), digest)[:size] for size in sizes]


def aes_round_keys(key: bytes) -> bytes:
    """The whole schedule for encryption, which starts with the key itself (FIPS 197, 5.2)."""
    box, schedule, constant = _substitution_box(), bytearray(key), 1
    rounds = len(key) // 4 + 6
    for at in range(len(key), 16 * (rounds + 1), 4):
        word = schedule[-4:]
        if at % len(key) == 0:
            word = (word[1:] + word[:1]).translate(box)
            word[0] ^= constant
            constant = _times(2)[constant]
        elif len(key) == 32 and at % 32 == 16:
            word = word.translate(box)
        schedule += (int.from_bytes(word) ^ int.from_bytes(schedule[at - len(key) :][:4])).to_bytes(4)
    return bytes(schedule)


def aes_decryption_keys(schedule: bytes) -> bytes:
    """The inner round keys as the equivalent inverse cipher keeps them: last first, after InvMixColumns."""
    inner = b"".join(schedule[at : at + 16] for at in range(len(schedule) - 32, 0, -16))
    mixed = 0
    for turn, factor in enumerate((14, 11, 13, 9)):
        turned = bytearray(len(inner))
        for row in range(4):
            turned[row::4] = inner[(row + turn) % 4 :: 4]
        mixed ^= int.from_bytes(turned.translate(_times(factor)))
    return mixed.to_bytes(len(inner))


@cache
def _times(factor: int) -> bytes:
    """Each byte times `factor`, in AES's field."""
    products = bytearray(256)
    for byte in range(256):
        power = byte
        for bit in range(factor.bit_length()):
            if factor >> bit & 1:
                products[byte] ^= power
            power = power << 1 ^ _AES_POLYNOMIAL if power & 0x80 else power << 1
    return bytes(products)


@cache
def _substitution_box() -> bytes:
    powers = [1]  # of 3, which generates the field
    while len(powers) < 255:
        powers.append(_times(3)[powers[-1]])
    box = bytearray([_AES_AFFINE_CONSTANT] * 256)
    for exponent, byte in enumerate(powers):
        inverse = powers[-exponent]
        for turn in range(5):
            box[byte] ^= (inverse << turn | inverse >> 8 - turn) & 0xFF
    return bytes(box)
