"""The note that marks a hardened library, and tells `verify` and `audit` what it claims."""

import hashlib
import lzma
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec
from zeroize_analysis.elf.image import Image
from zeroize_patches.specs import (
    Additions,
    CallbackSite,
    Cleanup,
    Detour,
    Door,
    EntryPatch,
    Hooks,
    PartialBoundary,
    Settings,
    Stub,
    Trampoline,
)

from zeroize_rewrite._errors import InputError

from .columns import by_columns, by_rows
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


class EntryPatchPlace(NamedTuple):
    """Offsets in the added code."""

    patch: EntryPatch
    destination: int  # where the jump in the function's first bytes leads
    body: int  # where the function now starts for those who pass that by


class PartialPlaces(NamedTuple):
    entry_patches: tuple[EntryPatchPlace, ...]
    inside: tuple[tuple[int, int], ...]
    test: int  # the offset of `is_inside`


class Change(NamedTuple):
    """Something in the stock file that now leads elsewhere. Only a digest of all of them is stored."""

    kind: Literal["branch", "pointer", "export", "tag"]
    place: int  # the end of the instruction, the cell, the symbol's index or the tag
    values: tuple[int, ...]


@dataclass(frozen=True)
class AddedBytes:
    code_size: int
    code_sha256: str
    data_size: int
    unwind_index: tuple[int, int]  # address and size
    constants_sha256: str  # from the start of their segment to the end of that index
    imports: tuple[str, ...]
    first_slot: int
    changes_sha256: str


class ManifestNote(NamedTuple):
    version: int
    record: bytes
    address: int  # of the packed manifest
    size: int
    content: bytes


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
    added: AddedBytes | None = None
    partial: PartialPlaces | None = None
    callback_sites: tuple[tuple[int, CallbackSite], ...] = ()
    ways_out: int | None = None  # where the added code starts that counts as outside the file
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
            partial=self.partial
            and PartialBoundary(tuple(each.patch for each in self.entry_patches), self.partial.inside),
            callback_sites=tuple(site for _, site in self.callback_sites),
        )

    @property
    def entry_patches(self) -> tuple[EntryPatchPlace, ...]:
        return self.partial.entry_patches if self.partial else ()

    @property
    def bodies(self) -> dict[int, int]:
        """The function that starts at each of these addresses in the added code, its first bytes being taken."""
        return {self.code + place.body: place.patch.real for place in self.entry_patches}

    @property
    def wrapped_functions(self) -> dict[int, int]:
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


def changes_digest(changes: Iterable[Change]) -> str:
    return hashlib.sha256(msgspec.json.encode(sorted(set(changes)))).hexdigest()


def encode_manifest(manifest: Manifest) -> bytes:
    return lzma.compress(msgspec.json.encode(by_columns(msgspec.to_builtins(manifest))))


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
        if version not in (1, VERSION):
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
        if note.version == 1:
            return _upgraded(msgspec.json.decode(note.content, type=Manifest1))
        manifest = msgspec.convert(by_rows(msgspec.json.decode(note.content)), Manifest)
    except (msgspec.DecodeError, TypeError, ValueError, RecursionError) as error:
        raise _damaged(error) from None
    if manifest.added is None or manifest.version != note.version:
        raise _damaged("it does not describe the added bytes")
    return manifest


def _damaged(why: object) -> InputError:
    return InputError(f"the library's zeroize-rewrite note is damaged ({why}); harden it again")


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
