"""Recognises a file that may hold native code in packed form: an archive, or a program that unpacks other files."""

import os
import re
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Literal

from zeroize_analysis.elf.file import ElfFile, FileBytes
from zeroize_analysis.elf.structures import ELF_MAGIC, identify
from zeroize_analysis.errors import BinaryError

HEAD_BYTES = 0x8006  # an ISO image's mark lies furthest in
Format = Literal["ar", "compressed", "cpio", "pyinstaller", "rpm", "tar", "zip"]

_UNPACK_IT = "unpack it, and give the folder"
_ON_ITS_OWN = "harden it on its own"
_WINDOW = 64 << 20  # how much of a script, a program or appended data is searched for marks
_NEAR = 4096  # a header lies within this of the first zero byte in it, and a trailer within this of its end
# Appended data of this size that deflate cannot shrink by a twentieth is compressed or encrypted.
_SAMPLE, _LEAST_SHRUNK = 16 << 10, 0.95


@dataclass(frozen=True)
class Packing:
    what: str  # completes "it is ..."
    format: Format | None = None  # None if nothing here can open it
    advice: str = _UNPACK_IT
    start: int = 0  # of the archive in the file
    is_stub: bool = False  # the file's own code does nothing but unpack and start the rest


_X86_64_CODE = rb"\x7fELF\x02\x01\x01.{9}[\x02\x03]\0\x3e\0"
AR = Packing("an ar archive", "ar")
TAR = Packing("a tar archive", "tar", _ON_ITS_OWN)
_COMPRESSED = rb"\x1f\x8b\x08[\0-\x1f].{4}[\0-\x04]|\xfd7zXZ\0|\x28\xb5\x2f\xfd|BZh[1-9]1AY&SY"
_LZMA = rb"\x5d\0\0(?:[^\0]\0|\0[^\0])(?:\xff{8}|.{5}\0{3})\0"  # it has no magic: settings, dictionary, size
COMPRESSED_OTHERWISE = Packing("a file compressed with lz4, lzip, lzop or compress")
# By their first bytes. These marks are also long enough to be searched for.
_STARTS = {
    rb"!<arch>\ndebian-binary": Packing("a Debian package", "ar", _ON_ITS_OWN),
    rb"!<arch>\n": AR,
    rb"\xed\xab\xee\xdb[\x03\x04]": Packing("an RPM package", "rpm", _ON_ITS_OWN),
    rb"PK\x03\x04": Packing("a zip archive", "zip", _ON_ITS_OWN),
    rb"(?:JM\x01\0|PK\x07\x08|PK00)PK\x03\x04": Packing("a Java module or a split zip archive", "zip"),
    rb"07070[12][0-9a-fA-F]{104}": Packing("a cpio archive", "cpio"),
    rb"070707[0-7]{70}": Packing("a cpio archive in an old format"),
    _COMPRESSED: Packing("a compressed file", "compressed"),
    rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18|LZIP\x01|\x89LZO\0": COMPRESSED_OTHERWISE,
    rb"(?:hsqs|sqsh).{24}(?:[\x01-\x04]\0|\0[\x01-\x04])": Packing("a squashfs image, such as a snap"),
    rb"7z\xbc\xaf\x27\x1c": Packing("a 7z archive"),
    rb"Rar!\x1a\x07": Packing("a RAR archive"),
    rb"MSCF\0\0\0\0|ISc\(.{3}[\x01-\x04]": Packing("a cabinet archive"),
    rb"xar!\0|MSWIM\0\0\0": Packing("a xar or WIM archive"),
    rb"(?:flatpak|xdg-app)\0\x01\0\x89\xe5": Packing("a Flatpak bundle", advice="install it, and give the folder"),
    rb"QFI\xfb\0|KDMV[\x01-\x03]\0|vhdxfile|conectix\0|<<< [ -~]{1,40} Disk Image >>>": Packing("a disk image"),
    rb"\x45\x3d\xcd\x28.{12}Compressed ROMFS": Packing("a cramfs image"),
}
# These are short, or lie further in.
_HEADS = {
    _LZMA: _STARTS[_COMPRESSED],
    rb"[\x50-\x5f]\x2a\x4d\x18\x04\0\0\0.{4}\x28\xb5\x2f\xfd": Packing("a file compressed with pzstd"),
    rb"\x1f\x9d[\x89-\x90]": COMPRESSED_OTHERWISE,
    rb"\xc7\x71.{18}[^\0]\0.{4}[ -~]+\0": _STARTS[rb"070707[0-7]{70}"],
    rb".{32769}CD001|.{32769}BEA01": Packing("an ISO image"),
    rb".{1080}\x53\xef[\0-\x07]\0[\0-\x03]\0|.{1024}\xe2\xe1\xf5\xe0|XFSB\0|.{512}EFI PART": Packing("a disk image"),
}
_MARKS = [(re.compile(mark, re.DOTALL), packing) for mark, packing in (_STARTS | _HEADS).items()]
_ANY_START = re.compile(b"|".join([*_STARTS, _X86_64_CODE, rb"ustar[\0 ][0 ]"]), re.DOTALL)
_ASAR = re.compile(rb'\x04\0\0\0.{12}\{"files":', re.DOTALL)  # Electron's; it stores its members as they are
_TAR_SUM = re.compile(rb".{148}[ 0-7]{6}[ 0-7\0][ \0]", re.DOTALL)
_TEXT = re.compile(rb"[\t\r\n -~]{32}|[\t\r\n -~]*\Z")
_ARCHIVE_NAME = re.compile(
    r"(?i)\.((7z|apk|appimage|cab|conda|cpio|deb|gem|iso|rar|rpm|squashfs|tar|tgz|zip)(\.(gz|xz|zst|bz2))?"
    r"(\.(age|br|enc|gpg))?|(so[.\d]*|node)\.br)\Z"
)
_SCRIPT_ENDINGS = (".run", ".sh", ".bin", ".shar")
# uuencode's first lines, or base64 of the start of ELF, gzip, xz, zstd, bzip2, zip or what `openssl enc` writes.
_ENCODED = re.compile(
    rb"\nX?begin(?:-base64)? [0-7]{3,4} [^\n]+\nX?[!-~]{60}"
    rb"|[\n\"'= ](?:f0VMRg|H4sI|/Td6WFoA|KLUv/|QlpoO|UEsDB|U2FsdGVk)[A-Za-z0-9+/\r\n]{1000}"
)

_NUITKA_PAYLOAD = re.compile(rb"KAY\x28\xb5\x2f\xfd|KAX[ -~]+\0.{8,16}\x7fELF", re.DOTALL)  # compressed, or not

_PYINSTALLER_MAGIC = b"MEI\x0c\x0b\x0a\x0b\x0e"
_PYINSTALLER_COOKIE = struct.Struct(">8sIII")  # magic; the archive's size; its table's offset and size
_PYINSTALLER_ENTRY = struct.Struct(">IIII?c")  # own size; offset; stored and full size; whether compressed; type
_PYINSTALLER_COOKIE_BYTES = 88
_PYINSTALLER_UNPACKED = (b"b", b"x", b"Z")  # binaries, data and zips. With --onedir they lie beside the program.


@dataclass(frozen=True)
class BundledFile:
    name: str
    offset: int
    size: int
    is_compressed: bool


def may_be_packed(name: str, head: bytes) -> bool:
    """Whether `packing_of` needs the whole file. `head` is its first HEAD_BYTES."""
    is_marked = head.startswith(ELF_MAGIC) or _by_head(head) or _ASAR.match(head)
    return bool(is_marked or _is_script(name, head) or _by_name(name, head))


def packing_of(path: Path, name: str | None = None) -> Packing | None:
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
        if identity := identify(head):
            with suppress(BinaryError):  # whoever reads it as a program says so
                return _of_program(file, head) if identity.is_x86_64 and identity.is_program_or_library else None
            return None
        if packing := _by_head(head):
            return packing
        if _ASAR.match(head):
            return Packing("an asar archive with native code") if _holds(file, _X86_64_CODE) else None
        return _of_script(file) if _is_script(name or path.name, head) else _by_name(name or path.name, head)


def packed_gap(path: Path) -> str | None:
    """For a program or a script that is run as it is. A zip archive of scripts and data is no gap."""
    packing = packing_of(path)
    if packing and packing.format == "zip":
        with suppress(zipfile.BadZipFile, zlib.error, RuntimeError, EOFError), zipfile.ZipFile(path) as archive:
            heads = (archive.open(member).read(HEAD_BYTES) for member in archive.infolist())
            if not any(head.startswith(ELF_MAGIC) or _by_head(head) for head in heads):
                return None
    if packing is None:
        return None
    advice = _UNPACK_IT if packing.advice == _ON_ITS_OWN else packing.advice
    return f"{path.name} is {packing.what}, and what it unpacks was not examined; {advice}"


def is_tar(head: bytes) -> bool:
    """The oldest form has no mark but its checksum."""
    if head[257:262] == b"ustar":
        return True
    with suppress(tarfile.HeaderError):
        return bool(_TAR_SUM.match(head) and tarfile.TarInfo.frombuf(head[: tarfile.BLOCKSIZE], "latin-1", "strict"))
    return False


def bundled_files(file: IO[bytes], cookie_at: int) -> Iterator[BundledFile]:
    """What a PyInstaller program unpacks as it starts. Raises ValueError if its table is damaged."""
    try:
        _, size, table_at, table_size = _PYINSTALLER_COOKIE.unpack(_read(file, cookie_at, _PYINSTALLER_COOKIE.size))
        start, at = cookie_at + _PYINSTALLER_COOKIE_BYTES - size, 0
        if start < 0 or table_size > _WINDOW:
            raise ValueError("its table of contents is not in the file")
        table = _read(file, start + table_at, table_size)
        while at < table_size:
            length, offset, stored, _, is_compressed, kind = _PYINSTALLER_ENTRY.unpack_from(table, at)
            if length < _PYINSTALLER_ENTRY.size:
                raise ValueError("an entry of its table of contents is too short")
            if kind in _PYINSTALLER_UNPACKED:
                name = table[at + _PYINSTALLER_ENTRY.size : at + length].rstrip(b"\0")
                yield BundledFile(os.fsdecode(name), start + offset, stored, is_compressed)
            at += length
    except struct.error:
        raise ValueError("its table of contents is cut short") from None


def _by_head(head: bytes) -> Packing | None:
    return TAR if is_tar(head) else next((packing for mark, packing in _MARKS if mark.match(head)), None)


def _by_name(name: str, head: bytes) -> Packing | None:
    """Brotli and encryption leave no mark. Text, as in README.rpm, and an empty tar or zip archive hold no code."""
    if not _ARCHIVE_NAME.search(name) or _TEXT.match(head) or not head.strip(b"\0") or head.startswith(b"PK\5\6"):
        return None
    return Packing("named as an archive, in a form that is not known")


def _is_script(name: str, head: bytes) -> bool:
    """A shell also runs a file that has no #! line."""
    is_text = name.lower().endswith(_SCRIPT_ENDINGS) and _TEXT.match(head) is not None
    return head.startswith(b"#!") or is_text or b"# This is a shell archive" in head[:_NEAR]


def _of_script(file: IO[bytes]) -> Packing | None:
    text, zero, _ = _read(file, 0, _WINDOW).partition(b"\0")
    advice = "unpack or install it, and give the folder"
    if _ENCODED.search(text):
        return Packing("a script with encoded files in it", advice=advice)
    packing = _appended(file, max(0, len(text) - _NEAR), "a script") if zero else None
    is_zipapp = packing and packing.format == "zip" and text.startswith(b"#!")
    return packing and replace(packing, advice=_ON_ITS_OWN if is_zipapp else advice)


def _of_program(file: IO[bytes], head: bytes) -> Packing | None:
    size = os.fstat(file.fileno()).st_size
    if head[8:11] in (b"AI\1", b"AI\2"):
        return Packing("an AppImage", advice="unpack it with --appimage-extract, and give the folder", is_stub=True)
    # UPX's header follows the program headers, and its trailer has 36 bytes.
    elf = ElfFile(FileBytes(file.fileno()))
    if b"UPX!" in _read(file, max(0, size - 64), 64) or (not elf.section_table and b"UPX!" in head[:1024]):
        return Packing("a program packed with UPX", advice="unpack it with `upx -d`", is_stub=True)
    if elf.section(".staticx.archive"):
        return Packing("a StaticX bundle", advice="harden its libraries before they are bundled", is_stub=True)
    own = elf.section("pydata")
    tail_at = max(0, (own.offset + own.size if own else size) - _NEAR)
    if (own or elf.file_end < size) and (found := _read(file, tail_at, _NEAR).rfind(_PYINSTALLER_MAGIC)) >= 0:
        with suppress(ValueError):  # whoever opens it says so
            if not any(bundled_files(file, tail_at + found)):
                return None
        advice = "build it with --onedir, or from hardened packages"
        return Packing("a PyInstaller one-file program", "pyinstaller", advice, tail_at + found, is_stub=True)
    content = _read(file, 0, _WINDOW) if elf.is_program else b""
    if b"NUITKA_ONEFILE_PARENT" in content and _NUITKA_PAYLOAD.search(content):
        return Packing("a Nuitka one-file program", advice="build it with --standalone", is_stub=True)
    return (
        _appended(file, elf.file_end, "a program" if elf.is_program else "a library") if elf.file_end < size else None
    )


def _appended(file: IO[bytes], start: int, host: str) -> Packing | None:
    """Bytecode, a signature or other plain data after a program is no archive."""
    if zipfile.is_zipfile(file):
        return Packing(f"{host} with a zip archive appended", "zip")
    data, what = _read(file, start, _WINDOW), f"{host} with packed files appended"
    if not data.strip(b"\0"):  # padding
        return None
    if found := _ANY_START.search(data):
        # Only a tar archive is read to its very end, which shows that nothing else follows it.
        is_compressed = re.match(_COMPRESSED, found[0], re.DOTALL)
        return Packing(what, "tar" if is_compressed else None, start=start + found.start())
    samples = (data[at : at + _SAMPLE] for at in range(0, len(data), max(_SAMPLE, len(data) // 16)))
    is_dense = any(len(zlib.compress(sample, 1)) > _LEAST_SHRUNK * _SAMPLE for sample in samples)
    return Packing(what) if is_dense or len(data) == _WINDOW else None


def _holds(file: IO[bytes], mark: bytes) -> bool:
    starts = range(0, os.fstat(file.fileno()).st_size, _WINDOW)
    return any(re.search(mark, _read(file, start, _WINDOW + _NEAR), re.DOTALL) for start in starts)


def _read(file: IO[bytes], start: int, most: int) -> bytes:
    left = os.fstat(file.fileno()).st_size - start
    return os.pread(file.fileno(), min(most, left), start) if left > 0 else b""
