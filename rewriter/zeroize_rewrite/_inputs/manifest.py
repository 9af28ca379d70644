"""The note that marks a hardened library, and tells `verify` and `audit` what it claims."""

import hashlib
import lzma
import struct
from dataclasses import dataclass

import msgspec
from zeroize_analysis.elf.image import Image
from zeroize_patches.specs import Detour, Settings, Stub, Trampoline

from zeroize_rewrite._errors import InputError

OWNER = b"zeroize-rewrite"
VERSION = 1
_NT_VERSION = 1
_MAX_BYTES = 256 << 20


@dataclass(frozen=True)
class Manifest:
    stock_sha256: str
    code_sha256: str  # of the library's own code, as patched
    settings: Settings
    code: int  # address of the added code; the places below are offsets in it
    data: int
    entries: tuple[tuple[int, Trampoline], ...]
    stubs: tuple[tuple[int, Stub], ...]
    detours: tuple[tuple[int, Detour], ...]
    # Entry points without a trampoline: the function, where pointers to it lead, and why an audit cannot watch it.
    unwrapped: tuple[tuple[int, int, str | None], ...] = ()


def code_digest(image: Image, ranges: list[tuple[int, int]], edits: dict[int, bytes]) -> str:
    digest = hashlib.sha256()
    for start, end in ranges:
        code = bytearray(image.read(start, end - start))
        for address, content in edits.items():
            if start <= address < end:
                code[address - start : address - start + len(content)] = content
        digest.update(code)
    return digest.hexdigest()


def encode_manifest(manifest: Manifest) -> bytes:
    return lzma.compress(msgspec.json.encode(manifest), preset=4)


def encode_note(address: int) -> bytes:
    """eu-elflint accepts an unknown owner only in a version note with no content, so the name says it all."""
    name = b"%s %d %#x\0" % (OWNER, VERSION, address)
    return struct.pack("<III", len(name), 0, _NT_VERSION) + name + bytes(-len(name) % 4)


def find_note(image: Image) -> bytes | None:
    return next((note.owner for note in image.notes if note.owner.startswith(OWNER)), None)


def read_manifest(image: Image) -> Manifest | None:
    note = find_note(image)
    if note is None:
        return None
    try:
        _, version, address = note.split()
        if int(version) != VERSION:
            raise InputError(f"the library was hardened in format {int(version)}; install a newer zeroize-rewrite")
        content = lzma.LZMADecompressor(lzma.FORMAT_XZ, _MAX_BYTES).decompress(
            image.rest(int(address, 16), _MAX_BYTES), _MAX_BYTES
        )
        return msgspec.json.decode(content, type=Manifest)
    except (ValueError, lzma.LZMAError, msgspec.DecodeError) as error:
        raise InputError(f"the library's zeroize-rewrite note is damaged ({error}); harden it again") from None
