"""The note that marks a hardened library, and tells `verify` and `audit` what it claims."""

import hashlib
import lzma
import struct
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
from zeroize_analysis.elf.image import Image
from zeroize_patches.specs import Additions, Cleanup, Detour, Door, Hooks, Settings, Stub, Trampoline

from zeroize_rewrite._errors import InputError

from .manifest_1 import Manifest1

OWNER = b"zeroize-rewrite"
VERSION = 2
HARDEN_AGAIN = (
    "it was hardened in format 1, which can break tail calls, greenlets and some unwinders; harden the stock file again"
)
_NT_VERSION = 1
_MAX_BYTES = 256 << 20


class MovedPlace(NamedTuple):
    address: int  # of the instruction in the stock library
    start: int  # of all that the detour does for it
    copy: int  # of the instruction itself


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
    doors: tuple[tuple[int, Door], ...] = ()
    moved: tuple[MovedPlace, ...] = ()
    hand_over: int | None = None
    cleanups: tuple[Cleanup, ...] = ()
    bare_targets: tuple[int, ...] = ()
    hooks: Hooks | None = None
    version: int = VERSION

    @property
    def additions(self) -> Additions:
        return Additions(
            settings=self.settings,
            trampolines=tuple(entry for _, entry in self.entries),
            stubs=tuple(stub for _, stub in self.stubs),
            doors=tuple(door for _, door in self.doors),
            detours=tuple(detour for _, detour in self.detours),
            cleanups=self.cleanups,
            bare_targets=self.bare_targets,
            hooks=self.hooks,
        )

    @property
    def stand_ins(self) -> dict[int, int]:
        """The function that each trampoline and door stands for, by its address."""
        doors = {self.code + offset: door.target for offset, door in self.doors}
        return doors | {self.code + offset: entry.real for offset, entry in self.entries}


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
        if int(version) not in (1, VERSION):
            raise InputError(f"the library was hardened in format {int(version)}; install a newer zeroize-rewrite")
        content = lzma.LZMADecompressor(lzma.FORMAT_XZ, _MAX_BYTES).decompress(
            image.rest(int(address, 16), _MAX_BYTES), _MAX_BYTES
        )
        if int(version) == 1:
            return _upgraded(msgspec.json.decode(content, type=Manifest1))
        return msgspec.json.decode(content, type=Manifest)
    except (ValueError, lzma.LZMAError, msgspec.DecodeError) as error:
        raise InputError(f"the library's zeroize-rewrite note is damaged ({error}); harden it again") from None


def _upgraded(old: Manifest1) -> Manifest:
    return Manifest(
        stock_sha256=old.stock_sha256,
        code_sha256=old.code_sha256,
        settings=old.settings,
        code=old.code,
        data=old.data,
        entries=tuple((offset, entry.today()) for offset, entry in old.entries),
        stubs=tuple((offset, stub.today()) for offset, stub in old.stubs),
        detours=tuple((offset, detour.today()) for offset, detour in old.detours),
        unwrapped=old.unwrapped,
        doors=tuple((offset, stub.as_door()) for offset, stub in old.stubs if stub.slot is None and not stub.release),
        version=1,
    )
