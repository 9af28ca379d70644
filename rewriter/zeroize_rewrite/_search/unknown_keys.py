"""Finds keys by their structure: AES schedules, ChaCha states and private keys in their usual encodings."""

import base64
import contextlib
import re
from collections.abc import Callable, Iterator

import numpy as np

from zeroize_rewrite._errors import InputError
from zeroize_rewrite._system.private_keys import private_parts
from zeroize_rewrite._system.spellings import from_base64

from .aes_schedules import MARGIN, aes_schedules
from .forms import is_varied
from .matcher import ReadBytes
from .recognised import RecognisedKey

MOST_KEYS = 10_000  # copies in one process; more would add time and tell nothing new
CHACHA = "ChaCha key"
_BLOCK = 256 << 10  # its temporary arrays stay within the cache
_LONGEST_ENCODED = 16 << 10  # RSA with 16,384 bits has 13 kB in PEM
_ROW, _MOST_LANES = 16, 4  # of a ChaCha state; vector code keeps a copy of each row in every lane
_CHACHA_CONSTANTS = {b"expand 32-byte k": 32, b"expand 16-byte k": 16}
_SEQUENCE = 0x30
# The version and the tag after it, in PKCS#1 or DSA, PKCS#8, RFC 5958 and SEC 1, as little-endian words.
_DER_STARTS = [int.from_bytes(bytes([2, 1, *rest]), "little") for rest in ((0, 2), (0, 0x30), (1, 0x30), (1, 4))]
# SEC 1 with the public key and without the curve, which is how PKCS#8 wraps it.
_BARE_SCALAR = re.compile(
    rb"\x30.{1,2}\x02\x01\x01\x04(?:\x1c(.{28})|\x20(.{32})|\x30(.{48})|\x42(.{66}))\xa1.{1,2}\x03", re.DOTALL
)
_OPENSSH = b"openssh-key-v1\0"
_PEM_END = re.compile(rb"-----END [A-Z0-9 ]*\Z")
_BASE64_BACKWARDS = re.compile(rb"(?:n\\|r\\|[A-Za-z0-9+/=\s])*")  # with line breaks as JSON has them


class UnknownKeys:
    """The keys in one address space."""

    def __init__(self) -> None:
        self._found: dict[tuple[bytes, int], RecognisedKey] = {}

    @property
    def is_full(self) -> bool:
        return len(self._found) >= MOST_KEYS

    def keys(self) -> list[RecognisedKey]:
        """By address. What lies within a key, as SEC 1 does within PKCS#8, is no other key."""
        kept: list[RecognisedKey] = []
        for each in sorted(self._found.values(), key=lambda each: (each.start, -each.end)):
            if not kept or each.end > kept[-1].end:
                kept.append(each)
        return kept

    def cover(self, read: ReadBytes, start: int, end: int, advance: Callable[[int], None] = lambda size: None) -> None:
        def within(address: int, size: int) -> bytes:
            low, high = max(address, start), min(address + size, end)
            return (bytes(low - address) + read(low, max(0, high - low))).ljust(size, b"\0")

        for at in range(start, end, _BLOCK):
            size = min(_BLOCK, end - at)
            for each in _in_block(within, at, size + -size % 8):
                if self.is_full:
                    return
                self._found[each.key, each.start] = each
            advance(size)


def _in_block(read: ReadBytes, address: int, size: int) -> Iterator[RecognisedKey]:
    block, base = read(address - MARGIN, size + 2 * MARGIN), address - MARGIN
    for each in aes_schedules(block):
        yield each._replace(start=base + each.start, end=base + each.end)
    for sign, recognise in _SIGNS.items():
        place = MARGIN - 1
        while (place := block.find(sign, place + 1, MARGIN + size + len(sign) - 1)) >= 0:
            yield from recognise(read, base + place)
    for place in _der_versions(block):
        if MARGIN <= place < MARGIN + size:
            yield from _der(read, base + place)


def _chacha(read: ReadBytes, address: int) -> Iterator[RecognisedKey]:
    before, constant, *rows = (read(address + _ROW * row, _ROW) for row in range(-1, 3 * _MOST_LANES))
    if constant not in _CHACHA_CONSTANTS or before == constant:
        return
    lanes = next((lanes for lanes in range(1, _MOST_LANES) if rows[lanes - 1] != constant), _MOST_LANES)
    first, second = rows[lanes - 1], rows[2 * lanes - 1]
    size = _CHACHA_CONSTANTS[constant]
    if (first == second) == (size == _ROW) and _looks_random(key := (first + second)[:size]):
        yield RecognisedKey(CHACHA, key, "cipher state", address, address + 3 * lanes * _ROW)


def _looks_random(key: bytes) -> bool:
    """The constant is also in every program that has the cipher, before text, masks, code or pointers.

    Of random keys with 32 bytes, about one in 100,000 fails.
    """
    high = sum(byte >> 7 for byte in key)
    return 8 * len(set(key)) >= 5 * len(key) + 16 and len(key) <= 8 * high + 8 <= 8 * len(key) and is_varied(key)


def _der_versions(block: bytes) -> list[int]:
    places = []
    for shift in range(4):
        words = np.frombuffer(block, "<u4", max(0, len(block) - shift) // 4, min(shift, len(block)))
        near = np.flatnonzero(words & 0xFEFFFF == 0x000102)
        if len(near):
            places += (4 * near[np.isin(words[near], _DER_STARTS)] + shift).tolist()
    return places


def _der(read: ReadBytes, version: int) -> Iterator[RecognisedKey]:
    """The version is the first field of a sequence, whose length takes one to three bytes."""
    header = read(version - 4, 4)
    for start, mark, length in (
        (2, header[3] & 0x80, header[3:]),
        (1, header[2] ^ 0x81, header[3:]),
        (0, header[1] ^ 0x82, header[2:]),
    ):
        if header[start] == _SEQUENCE and not mark and (size := int.from_bytes(length)) <= _LONGEST_ENCODED:
            content = read(version - 4 + start, 4 - start + size)
            bare = _BARE_SCALAR.match(content)
            if key := (bare[bare.lastindex or 0].lstrip(b"\0") if bare else _private_value(content)):
                yield RecognisedKey("private key", key, "DER", version - 4 + start, version + size)


def _pem(read: ReadBytes, address: int) -> Iterator[RecognisedKey]:
    """Goes back from the last line, since an allocator overwrites the first when the text is freed."""
    text = read(address - _LONGEST_ENCODED, _LONGEST_ENCODED)
    if (ending := _PEM_END.search(text, len(text) - MARGIN)) is None:
        return
    size = len(_BASE64_BACKWARDS.findall(text[: ending.start()][::-1])[0])
    digits = "".join(re.sub(r"\\[rn]", "", text[ending.start() - size : ending.start()].decode()).split())
    content = from_base64(digits[len(digits) % 4 :]) or b""

    def decoded(at: int, size: int) -> bytes:
        return (bytes(max(0, -at)) + content[max(0, at) : at + size]).ljust(size, b"\0")

    inner = [each for place in _der_versions(content) for each in _der(decoded, place)]
    if _OPENSSH in content:
        inner += _openssh(decoded, content.index(_OPENSSH))
    for each in inner:
        yield each._replace(form="PEM", start=address - len(ending[0]) - size, end=address)


def _openssh(read: ReadBytes, address: int) -> Iterator[RecognisedKey]:
    """After the magic come three strings about encryption, the number of keys, the public key and the private part."""
    content, size = read(address, _LONGEST_ENCODED), len(_OPENSSH)
    for is_string in (True, True, True, False, True, True):
        size += 4 + is_string * int.from_bytes(content[size : size + 4])
    text = b"-----BEGIN OPENSSH PRIVATE KEY-----\n%s-----END OPENSSH PRIVATE KEY-----" % base64.encodebytes(
        content[:size]
    )
    if size <= len(content) and (key := _private_value(text)):
        yield RecognisedKey("private key", key, "OpenSSH's encoding", address, address + size)


def _json_web_key(read: ReadBytes, address: int) -> Iterator[RecognisedKey]:
    before, after = read(address - _LONGEST_ENCODED, _LONGEST_ENCODED), read(address, _LONGEST_ENCODED)
    head, tail = before[before.rfind(b"{") :], after[: after.find(b"}") + 1]
    if key := _private_value(head + tail):
        yield RecognisedKey("private key", key, "JSON Web Key", address - len(head), address + len(tail))


def _private_value(content: bytes) -> bytes | None:
    """The same for every encoding of a key."""
    with contextlib.suppress(InputError):  # encrypted, damaged or only public
        for part in private_parts("", content):
            return part.value.lstrip(b"\0") if part.kind == "number" else part.value
    return None


_SIGNS = {b"expand ": _chacha, b"PRIVATE KEY-----": _pem, _OPENSSH: _openssh, b'"kty"': _json_web_key}
