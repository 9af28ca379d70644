"""Values that a program computes from a secret, and that are as good as the secret to whoever finds them."""

import hmac
from functools import cache

AES_KEY_SIZES = (16, 24, 32)
_AES_POLYNOMIAL, _AES_AFFINE_CONSTANT = 0x11B, 0x63
_ROUND_CONSTANTS = (0x01, 0x02, 0x04, 0x08, 0x10, 0x20, 0x40, 0x80, 0x1B, 0x36)
MIX, INVERSE_MIX = (2, 3, 1, 1), (14, 11, 13, 9)  # the first rows of MixColumns and of its inverse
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
    schedule, rounds = bytearray(key), len(key) // 4 + 6
    for at in range(len(key), 16 * (rounds + 1), 4):
        schedule += _step(schedule[-4:], schedule[at - len(key) :][:4], at, len(key))
    return bytes(schedule)


def aes_key_before(words: bytes, end: int) -> bytes:
    """Runs a schedule backwards, from as many of its bytes as the key has, which end at offset `end`."""
    for at in range(end - 4, len(words) - 4, -4):
        words = _step(words[-8:-4], words[-4:], at, len(words)) + words[:-4]
    return words


def aes_expansion_number(earlier: bytes, last: bytes, word: bytes) -> int | None:
    """Which of the steps that add a round constant gives `word`, from the last word and one a key's length back."""
    substituted = (last[1:] + last[:1]).translate(_substitution_box())
    constant, rest = divmod(int.from_bytes(substituted) ^ int.from_bytes(earlier) ^ int.from_bytes(word), 1 << 24)
    return None if rest or constant not in _ROUND_CONSTANTS else _ROUND_CONSTANTS.index(constant) + 1


def _step(last: bytes | bytearray, other: bytes | bytearray, at: int, key_size: int) -> bytes:
    """Gives the word at offset `at` from the one a key's length before it, or the other way round."""
    constant = 0
    if at % key_size == 0:
        last, constant = (last[1:] + last[:1]).translate(_substitution_box()), _ROUND_CONSTANTS[at // key_size - 1]
    elif key_size == 32 and at % 32 == 16:
        last = last.translate(_substitution_box())
    return (int.from_bytes(last) ^ int.from_bytes(other) ^ constant << 24).to_bytes(4)


def aes_decryption_keys(schedule: bytes) -> bytes:
    """The inner round keys as the equivalent inverse cipher keeps them: last first, after InvMixColumns."""
    return mixed_columns(reversed_blocks(schedule[16:-16]), INVERSE_MIX)


def reversed_blocks(blocks: bytes) -> bytes:
    return b"".join(blocks[at : at + 16] for at in range(len(blocks) - 16, -1, -16))


def mixed_columns(columns: bytes, factors: tuple[int, ...]) -> bytes:
    mixed = 0
    for turn, factor in enumerate(factors):
        turned = bytearray(len(columns))
        for row in range(4):
            turned[row::4] = columns[(row + turn) % 4 :: 4]
        mixed ^= int.from_bytes(turned.translate(_times(factor)))
    return mixed.to_bytes(len(columns))


def swapped_words(value: bytes, width: int) -> bytes:
    return b"".join(value[at : at + width][::-1] for at in range(0, len(value) - width + 1, width))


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
