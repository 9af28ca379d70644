"""The forms in which a secret lies in memory, and how much of one must match to count."""

import base64
import contextlib
import hashlib
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from zeroize_rewrite._system.private_keys import NamedSecret
from zeroize_rewrite._system.secrets import KEY_SIZES, MIN_SECRET_BYTES

from .derived import AES_KEY_SIZES, aes_decryption_keys, aes_round_keys, swapped_words, traffic_keys

SPREAD = "words spread across a vector"
SPREAD_WORD, _LANES = 4, 4
# 64 bits: with 2 GiB of memory and a thousand secrets, one search in ten thousand meets such a piece by chance.
SHORTEST_PIECE = 8
_SHORTEST_TEXT_PIECE = 16  # text has fewer bits to the byte, and shares words with other text
# 40 bits, which is a third of an AES-128 key. A shorter piece is in any large process by chance.
SHORTEST_THIRD = 5
UTF_32 = "UTF-32 text"
_TEXT_ENCODINGS = {
    "utf-8": "UTF-8 text",
    "latin-1": "Latin-1 text",
    "utf-16-le": "UTF-16 text",
    "utf-16-be": "UTF-16 text",
    "utf-32-le": UTF_32,
    "utf-32-be": UTF_32,
}
CHARACTER_SIZES = {"UTF-16 text": 2, UTF_32: 4}
# The forms whose thirds count. Each form adds matches by chance, so a third under 8 bytes counts only in the first two.
_PLAIN_FORMS = ("as given", "bytes reversed")
_SPLIT_FORMS = (
    *_PLAIN_FORMS,
    "4-byte words swapped",
    "8-byte words swapped",
    "TLS traffic key",
    "QUIC packet key",
    *_TEXT_ENCODINGS.values(),
)
_LEAST_VARIETY = 6  # eight random bytes have less about once in a thousand
ANCHOR_VARIETY = 3  # a word with fewer different bytes than this, zero aside, is all over memory
_HMAC_PADS = {"HMAC inner pad": 0x36, "HMAC outer pad": 0x5C}
_HMAC_HASHES = ("sha1", "sha256", "sha384", "sha512")
_XTS_KEY = 64
_LONGEST_SYMMETRIC = 1024  # a longer value is data, not a key that HMAC or a vector would hold


@dataclass(frozen=True, slots=True, repr=False)
class Pattern:
    """One form of one secret."""

    secret: int  # its index
    form: str
    data: bytes
    source: bytes  # what `data` spells or repeats; else `data` itself
    thirds: tuple[range, ...] = ()  # of `data`; each counts, though it is shorter than other pieces must be

    def bytes_revealed(self, start: int, end: int) -> int:
        """How many bytes of the source `data[start:end]` tells; 0 if it could be there by chance."""
        if end - start == len(self.data):
            return len(self.source)
        if self.form == SPREAD:
            return 0
        size = (end - start) * len(self.source) // len(self.data)
        piece = self.source[start * len(self.source) // len(self.data) :][:size]
        if any(start <= third.start and third.stop <= end for third in self.thirds):
            return size
        return size if size >= self.shortest_piece(piece) and is_varied(piece) else 0

    def shortest_piece(self, piece: bytes = b"") -> int:
        """The size from which a piece is no matter of chance."""
        is_words = is_text(self.source) or (bool(piece) and piece.isascii() and is_text(piece))
        return _SHORTEST_TEXT_PIECE if is_words else SHORTEST_PIECE


def is_varied(piece: bytes, least: int = _LEAST_VARIETY) -> bool:
    """Runs, short cycles and counting sequences are not: padding and tables are full of them."""
    steps = {(after - before) % 256 for before, after in pairwise(piece)}
    return min(len(set(piece) - {0}), len(steps) + 1) >= least


def patterns_of(index: int, secret: NamedSecret) -> list[Pattern]:
    patterns: dict[bytes, Pattern] = {}
    # `echo` and editors end even a raw key with a line break.
    trimmed = secret.value.removesuffix(b"\n").removesuffix(b"\r")
    has_line_break = len(trimmed) in KEY_SIZES and len(secret.value) not in KEY_SIZES and secret.kind == "bytes"
    for each in (replace(secret, value=trimmed), secret) if has_line_break else (secret,):
        for form, data, source in _forms(each):
            if len(data) - data.count(0) >= MIN_SECRET_BYTES and data not in patterns:
                patterns[data] = Pattern(index, form, data, source, _thirds(form, data, source))
    return list(patterns.values())


def _thirds(form: str, data: bytes, source: bytes) -> tuple[range, ...]:
    """Wherever the bytes go that are left over when a key is cut in three, each part covers one of these."""
    unit = CHARACTER_SIZES.get(form, 1)
    size, spare = divmod(len(data) // unit, 3)
    if form not in _SPLIT_FORMS or size >= _SHORTEST_TEXT_PIECE:
        return ()
    if size < (SHORTEST_THIRD if form in _PLAIN_FORMS and not is_text(source) else SHORTEST_PIECE):
        return ()
    starts = [0, *range(size, size + spare + 1), 2 * size + spare]
    thirds = (range(unit * start, unit * (start + size)) for start in starts)
    return tuple(each for each in thirds if is_varied(data[each.start : each.stop], min(_LEAST_VARIETY, size - 2)))


def _forms(secret: NamedSecret) -> Iterator[tuple[str, bytes, bytes]]:
    value = secret.value
    for form, data in _binary_forms(secret):
        yield form, data, data
    yield from _text_forms(value)
    if len(value) <= _LONGEST_SYMMETRIC:
        yield from _spread_words(value)
    if secret.kind == "TLS 1.3":
        for key in traffic_keys(value):
            yield from _spread_words(key)


def _binary_forms(secret: NamedSecret) -> Iterator[tuple[str, bytes]]:
    value = secret.value
    yield "as given", value
    if len(value) < SHORTEST_PIECE:  # each further form of so short a value would add matches by chance
        return
    yield "bytes reversed", value[::-1]
    for width in (4, 8):
        yield f"{width}-byte words swapped", swapped_words(value, width)
    if secret.kind == "number" or len(value) > _LONGEST_SYMMETRIC:
        return
    yield from _hmac_pads(value)
    for key in (value[: _XTS_KEY // 2], value[_XTS_KEY // 2 :]) if len(value) == _XTS_KEY else (value,):
        yield from _round_keys("AES round keys", key)
    keys = [("TLS traffic key", key) for key in traffic_keys(value)]
    if secret.kind == "TLS 1.3":
        keys += [("QUIC packet key", key) for key in traffic_keys(value, b"quic key")]
    for form, key in keys:
        yield form, key
        yield form, swapped_words(key, 4)
        if secret.kind == "TLS 1.3":
            yield from _round_keys(f"AES round keys of the {form}", key)


def _hmac_pads(value: bytes) -> Iterator[tuple[str, bytes]]:
    # HMAC first hashes a key that is longer than the hash's block.
    hashes = [hashlib.new(name, value) for name in _HMAC_HASHES]
    for key in (value, *(hashed.digest() for hashed in hashes if len(value) > hashed.block_size)):
        for form, pad in _HMAC_PADS.items():
            padded = bytes(byte ^ pad for byte in key)
            for data in (padded, swapped_words(padded, 4), swapped_words(padded, 8)):  # SHA loads big-endian words
                yield form, data


def _round_keys(form: str, key: bytes) -> Iterator[tuple[str, bytes]]:
    if len(key) in AES_KEY_SIZES:
        schedule = aes_round_keys(key)
        for data in (schedule[len(key) :], aes_decryption_keys(schedule)):
            yield form, data
            yield form, swapped_words(data, 4)  # table-driven code keeps them as numbers


def _text_forms(value: bytes) -> Iterator[tuple[str, bytes, bytes]]:
    for digits in (value.hex(), value.hex(":"), value.hex(" ")):
        yield "hex text", digits.encode(), value
        yield "hex text", digits.upper().encode(), value
    if is_text(value):
        for text in dict.fromkeys([value.decode(), unicodedata.normalize("NFC", value.decode())]):
            for encoding, form in _TEXT_ENCODINGS.items():
                with contextlib.suppress(UnicodeEncodeError):
                    yield form, text.encode(encoding), value
    if len(value) < SHORTEST_PIECE:
        return
    # Inside a longer text, such as a PEM file, the value may start at any byte of a group of three. The characters
    # at its ends also depend on its neighbours, and are left out.
    for before in range(3):
        first, last = -(-8 * before // 6), 8 * (before + len(value)) // 6
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            yield "base64 text", encode(bytes(before) + value)[first:last], value


def _spread_words(value: bytes) -> Iterator[tuple[str, bytes, bytes]]:
    """Code that works on several blocks at once, as ChaCha20's does, keeps a copy of each key word in every lane."""
    for at in range(0, len(value) - SPREAD_WORD + 1, SPREAD_WORD):
        word, around = value[at : at + SPREAD_WORD], value[max(0, at - SPREAD_WORD) : at + 2 * SPREAD_WORD]
        if len(set(word) - {0}) >= ANCHOR_VARIETY and is_varied(around):
            yield SPREAD, word * _LANES, word
            yield SPREAD, word[::-1] * _LANES, word


def is_text(value: bytes) -> bool:
    return "".join(value.decode(errors="surrogateescape").split()).isprintable()
