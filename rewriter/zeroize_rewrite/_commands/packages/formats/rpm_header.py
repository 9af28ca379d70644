"""The two headers of an RPM package. rpm-rs reads and checks them. It cannot edit one, so that is done here."""

import struct
from collections.abc import Mapping
from enum import IntEnum
from pathlib import Path
from typing import Any

import rpm_rs

from zeroize_rewrite._errors import InputError

from .streams import Part

RPM_MAGIC = b"\xed\xab\xee\xdb"
Value = bytes | str | int | list[str] | list[int]

_LEAD_BYTES, _MAGIC_BYTES, _SIGNATURE_ALIGNMENT = 96, 8, 8
_LARGEST_STORE, _MOST_TAGS = 256 << 20, 0xFFFF  # as rpm allows
_START = struct.Struct(">8sII")  # magic; number of entries; size of the store
_ENTRY = struct.Struct(">IIiI")  # tag; type; offset in the store; count
_REGIONS = (61, 62, 63)  # the tag of a first entry that says which entries are immutable
_NUMBERS, _BINARY = {1: "B", 2: "B", 3: "H", 4: "I", 5: "Q"}, 7  # by type
_STRINGS = (6, 8, 9)  # one, a list, and one for each language


class Tag(IntEnum):
    """From rpm's rpmtag.h."""

    NAME, VERSION, RELEASE, EPOCH = 1000, 1001, 1002, 1003
    SIZE, LONG_SIZE, ARCHIVE_SIZE = 1009, 5009, 1046
    FILE_SIZES, LONG_FILE_SIZES, FILE_MODES, FILE_LINK_TARGETS, FILE_FLAGS = 1028, 5008, 1030, 1036, 1037
    FILE_DIGESTS, FILE_DIGEST_ALGORITHM, FILE_SIGNATURES = 1035, 5011, 5090
    FILE_DEVICES, FILE_INODES = 1095, 1096
    FOLDER_INDEXES, BASE_NAMES, FOLDER_NAMES, OLD_FILE_NAMES = 1116, 1117, 1118, 1027
    REQUIRED_NAMES, SOURCE_RPM = 1049, 1044
    PAYLOAD_FORMAT, PAYLOAD_FLAGS, PAYLOAD_SIZE, PLAIN_PAYLOAD_SIZE = 1124, 1126, 5112, 5113
    PAYLOAD_SHA256, PAYLOAD_SHA512, PAYLOAD_SHA3 = 5092, 5121, 5123
    PLAIN_PAYLOAD_SHA256, PLAIN_PAYLOAD_SHA512, PLAIN_PAYLOAD_SHA3 = 5097, 5122, 5124


class SignatureTag(IntEnum):
    SHA1, SHA256, SHA3, MD5 = 269, 273, 279, 1004
    SIZE, LONG_SIZE, PLAIN_PAYLOAD_SIZE, LONG_PLAIN_PAYLOAD_SIZE = 1000, 270, 1007, 271
    DSA, RSA, OPENPGP, PGP, GPG, PGP5 = 267, 268, 278, 1002, 1005, 1006
    IMA, VERITY = 274, 276


class Header:
    def __init__(self, raw: bytes, values: Mapping[int, Any]) -> None:
        self.raw, self._values = raw, values

    def __contains__(self, tag: int) -> bool:
        return tag in self._values

    def numbers(self, tag: int) -> list[int]:
        return self._list(tag, int)

    def strings(self, tag: int) -> list[str]:
        """A byte that is not UTF-8 is given as U+FFFD."""
        return self._list(tag, str)

    def text(self, tag: int) -> str:
        return "".join(self.strings(tag)[:1])

    def binary(self, tag: int) -> bytes:
        return b"".join(self._list(tag, bytes))

    def edited(self, changes: Mapping[int, Value | None]) -> bytes:
        """A tag that the header lacks is not added, and None removes one. Every other value keeps its bytes."""
        entries = _entries(self.raw)
        region = entries.pop(0)[0] if entries[0][0] in _REGIONS else None
        index, store = [], bytearray()
        for tag, kind, count, stock in entries:
            if tag not in changes:
                content = stock
            elif (value := changes[tag]) is not None:
                content = _encode(value, kind)
            else:
                continue
            store += bytes(-len(store) % _width(kind))
            index.append(_ENTRY.pack(tag, kind, len(store), count))
            store += content
        if region:
            index.insert(0, _ENTRY.pack(region, _BINARY, len(store), _ENTRY.size))
            store += _ENTRY.pack(region, _BINARY, -len(index) * _ENTRY.size, _ENTRY.size)
        return b"".join([_START.pack(self.raw[:_MAGIC_BYTES], len(index), len(store)), *index, store])

    def _list(self, tag: int, kind: type) -> list[Any]:
        value = self._values.get(tag, [])
        values = value if isinstance(value, list) else [value]
        if not all(isinstance(each, kind) for each in values):
            raise ValueError(f"tag {tag} of its header has the wrong type")
        return values


class RpmHeaders:
    """All that precedes the payload. Raises ValueError or EOFError if it is damaged."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self.lead, parts = file.read(_LEAD_BYTES), []
            for alignment in (_SIGNATURE_ALIGNMENT, 1):
                start = Part(file, _START.size).read()
                _, count, size = _START.unpack(start)
                if not 0 < count <= _MOST_TAGS or size > _LARGEST_STORE:
                    raise ValueError("a header is missing, or has an impossible size")
                parts.append(start + Part(file, count * _ENTRY.size + size + -size % alignment).read())
                _entries(parts[-1])  # rpm-rs panics at a value that lies outside the store
            self.payload_at = file.tell()
        try:
            metadata = rpm_rs.PackageMetadata.from_bytes(b"".join([self.lead, *parts]))
            self.signature = Header(parts[0], metadata.signature.get_all_entries())
            self.main = Header(parts[1], metadata.header.get_all_entries())
        except (OSError, RuntimeError) as error:
            raise ValueError(error) from None
        self.is_source = Tag.SOURCE_RPM not in self.main and (self.lead[7] == 1 or metadata.is_source_package)

    def with_signature(self, changes: Mapping[int, Value | None]) -> bytes:
        """All that precedes the main header."""
        signature = self.signature.edited(changes)
        return self.lead + signature + bytes(-len(signature) % _SIGNATURE_ALIGNMENT)


def _width(kind: int) -> int:
    return struct.calcsize(">" + _NUMBERS.get(kind, "B"))


def _entries(header: bytes) -> list[tuple[int, int, int, bytes]]:
    """The tag, type, count and bytes of each value."""
    _, number, size = _START.unpack_from(header)
    store_at = _START.size + number * _ENTRY.size
    store, entries, left = header[store_at : store_at + size], [], size
    for tag, kind, offset, count in _ENTRY.iter_unpack(header[_START.size : store_at]):
        end = offset if kind in _STRINGS else offset + count * _width(kind)
        for _ in range(count if kind in _STRINGS else 0):
            end = store.find(0, end) + 1
            if not end:
                raise ValueError(f"tag {tag} of its header has no end")
        left -= end - offset
        if offset < 0 or end > size or left < 0:
            raise ValueError(f"tag {tag} does not fit its header")
        entries.append((tag, kind, count, store[offset:end]))
    return entries


def _encode(value: Value, kind: int) -> bytes:
    if isinstance(value, bytes):
        return value
    values: list[Any] = [*value] if isinstance(value, list) else [value]
    if kind not in _NUMBERS:
        return "".join(f"{each}\0" for each in values).encode()
    try:
        return struct.pack(f">{len(values)}{_NUMBERS[kind]}", *values)
    except struct.error:
        raise InputError(
            "the copy would pass the 4 GiB that its header can count; install it, and give the folder"
        ) from None
