"""Reads and writes the manifest, which tells `verify` and `audit` what a hardened file claims.

An ELF note gives the format's version and the address of the manifest, which is JSON compressed with xz.
"""

import hashlib
import lzma
import struct
from collections.abc import Iterable
from typing import NamedTuple

import msgspec
from zeroize_analysis.elf.image import Image

from zeroize_rewrite._errors import InputError

from . import format_1, format_2, format_3
from .format_3 import VERSION
from .model import Change
from .model import Manifest as Manifest

OWNER = b"zeroize-rewrite"
_NT_VERSION = 1
_LZMA_FOR_TEXT = {"id": lzma.FILTER_LZMA2, "pb": 0}
_MAX_BYTES = 256 << 20


class ManifestNote(NamedTuple):
    version: int
    record: bytes
    address: int  # of the packed manifest
    size: int
    content: bytes


def code_digest(image: Image, ranges: list[tuple[int, int]], edits: dict[int, bytes]) -> str:
    digest = hashlib.sha256()
    for start, end in ranges:
        code = bytearray(image.read(start, end - start))
        for address, content in edits.items():
            if start <= address < end:
                code[address - start : address - start + len(content)] = content
        digest.update(code)
    return digest.hexdigest()


def changes_digest(changes: Iterable[Change]) -> str:
    return hashlib.sha256(msgspec.json.encode(sorted(set(changes)))).hexdigest()


def encode_manifest(manifest: Manifest) -> bytes:
    return lzma.compress(format_3.encode(manifest), filters=[_LZMA_FOR_TEXT])


def encode_note(address: int, version: int = VERSION) -> bytes:
    """eu-elflint accepts an unknown owner only in a version note with no content, so the name says it all."""
    name = b"%s %d %#x\0" % (OWNER, version, address)
    return struct.pack("<III", len(name), 0, _NT_VERSION) + name + bytes(-len(name) % 4)


def find_note(image: Image) -> bytes | None:
    return next((note.owner for note in image.notes if note.owner.startswith(OWNER)), None)


def manifest_note(image: Image) -> ManifestNote:
    """Of an image that has one."""
    unpacker = lzma.LZMADecompressor(lzma.FORMAT_XZ, _MAX_BYTES)
    try:
        _, number, place = (find_note(image) or b"").split()
        version, address = int(number), int(place, 16)
        if version not in (format_1.VERSION, format_2.VERSION, VERSION):
            raise InputError(f"the library was hardened in format {version}; install a newer zeroize-rewrite")
        packed = image.rest(address, _MAX_BYTES)
        content = unpacker.decompress(packed, _MAX_BYTES)
    except (ValueError, lzma.LZMAError) as error:
        raise _damaged(error) from None
    if not unpacker.eof:
        raise _damaged("it is cut short")
    return ManifestNote(
        version, encode_note(address, version), address, len(packed) - len(unpacker.unused_data), content
    )


def read_manifest(image: Image) -> Manifest | None:
    if find_note(image) is None:
        return None
    note = manifest_note(image)
    try:
        if note.version == format_1.VERSION:
            return format_1.migrate(note.content, image)
        is_current = note.version == VERSION
        return format_3.decode(format_3.parse(note.content)) if is_current else format_2.migrate(note.content)
    except (msgspec.DecodeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise _damaged(error) from None


def _damaged(why: object) -> InputError:
    return InputError(f"the library's zeroize-rewrite note is damaged ({why}); harden it again")
