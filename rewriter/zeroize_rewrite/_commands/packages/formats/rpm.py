"""RPM packages. A copy differs only in the changed files, sizes, digests and signatures.

Nothing is rebuilt from a spec file, so no text of the package is ever expanded or run.
"""

import hashlib
import os
import re
import shutil
import stat
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from zeroize_rewrite._commands.packages.limits import Quota
from zeroize_rewrite._commands.packages.listings import Identity
from zeroize_rewrite._commands.packages.tree import Changes, Tree
from zeroize_rewrite._commands.packages.workspace import Workspace
from zeroize_rewrite._errors import InputError

from .compression import compression_of, damage_refused
from .container import Container
from .cpio import CpioMember, cpio_members
from .rpm_header import Header, RpmHeaders, SignatureTag, Tag, Value
from .stage import Stage
from .streams import CHUNK, Measured, Part

_GHOST = 1 << 6  # a file that the package owns and does not hold
_MD5 = 1  # the default of these, which are OpenPGP's numbers
_FILE_DIGESTS = {
    _MD5: "md5",
    2: "sha1",
    8: "sha256",
    9: "sha384",
    10: "sha512",
    11: "sha224",
    12: "sha3_256",
    14: "sha3_512",
}
_OF_HEADER = {SignatureTag.SHA1: "sha1", SignatureTag.SHA256: "sha256", SignatureTag.SHA3: "sha3_256"}
_OF_PAYLOAD = {Tag.PAYLOAD_SHA256: "sha256", Tag.PAYLOAD_SHA512: "sha512", Tag.PAYLOAD_SHA3: "sha3_256"}
_OF_PLAIN_PAYLOAD = {
    Tag.PLAIN_PAYLOAD_SHA256: "sha256",
    Tag.PLAIN_PAYLOAD_SHA512: "sha512",
    Tag.PLAIN_PAYLOAD_SHA3: "sha3_256",
}
_OPENPGP = (
    SignatureTag.DSA,
    SignatureTag.RSA,
    SignatureTag.OPENPGP,
    SignatureTag.PGP,
    SignatureTag.GPG,
    SignatureTag.PGP5,
)
_ALIGNED_PAYLOAD = "rpmlib(PayloadAlignment)"


@dataclass(frozen=True)
class ListedFile:
    name: str
    mode: int
    size: int
    digest: str
    link_target: str
    inode: object  # which its hard links share
    is_ghost: bool


class RpmPackage:
    """Raises ValueError or EOFError where it finds damage."""

    def __init__(self, path: Path) -> None:
        self.path, self.headers = path, RpmHeaders(path)
        main = self.headers.main
        if main.text(Tag.PAYLOAD_FORMAT) == "drpm":
            raise InputError("it is a delta RPM; give the whole package")
        if main.text(Tag.PAYLOAD_FORMAT) not in ("", "cpio") or _ALIGNED_PAYLOAD in main.strings(Tag.REQUIRED_NAMES):
            raise InputError("the format of its payload is not supported; install it, and give the folder")
        self.compression = compression_of(path, self.headers.payload_at)
        self.files = _listed_files(main)
        self._last_link = {file.inode: index for index, file in enumerate(self.files)}

    def members(self, quota: Quota) -> Iterator[tuple[CpioMember, Part]]:
        """After the last, which is the trailer, the payload's digests are checked."""
        main = self.headers.main
        with self.path.open("rb") as file:
            file.seek(self.headers.payload_at)
            with self.compression.reader(file) as stream:
                plain = _measured(stream, _OF_PLAIN_PAYLOAD, main)
                yield from cpio_members(plain, quota, self._name_and_size)
                while rest := plain.read(CHUNK):
                    quota.spend(len(rest), members=0)
        _check(main, _digests(plain, _OF_PLAIN_PAYLOAD), "payload")

    def check_digests(self) -> None:
        main, signature = self.headers.main, self.headers.signature
        _check(signature, _header_digests(main.raw), "header")
        with self.path.open("rb") as file:
            file.seek(self.headers.payload_at)
            payload, md5 = _measure_payload(file, self.headers, main.raw)
        _check(main, _digests(payload, _OF_PAYLOAD), "payload")
        if signature.binary(SignatureTag.MD5) not in (b"", md5):
            raise ValueError("it does not have the MD5 digest that it states")

    def _name_and_size(self, index: int) -> tuple[str, int]:
        """Of a set of hard links, the last has the content."""
        if index >= len(self.files):
            raise ValueError("its payload has a file that its header does not list")
        file = self.files[index]
        has_content = stat.S_ISLNK(file.mode) or (stat.S_ISREG(file.mode) and self._last_link[file.inode] == index)
        return file.name, file.size if has_content else 0


class RpmContainer(Container):
    def __init__(self, path: Path, shown: str, workspace: Workspace) -> None:
        self._workspace, stage = workspace, Stage(workspace.new_path())
        self._names: dict[int, str] = {}  # in the stage, of each regular file, by its index in the header
        self._holders: list[int | None] = []  # for each member of the payload, the index of the file that it holds
        with damage_refused():
            self._package = package = RpmPackage(path)
            self._main, self._signature = package.headers.main, package.headers.signature
            if package.headers.is_source:
                raise InputError("it is a source RPM; build it, and give the binary package")
            sizes = {file.inode: file.size for file in package.files if not file.is_ghost}
            workspace.quota.check(sum(sizes.values()), len(package.files))
            package.check_digests()
            self._unpack(stage)
            epoch = "".join(f"{number}:" for number in self._main.numbers(Tag.EPOCH))
            version = f"{epoch}{self._main.text(Tag.VERSION)}-{self._main.text(Tag.RELEASE)}"
            self.identity: Identity = self._main.text(Tag.NAME), version
        is_signed = any(tag in self._signature for tag in _OPENPGP)
        super().__init__(Tree(stage.folder, shown), ["the OpenPGP signature of its header"] if is_signed else [])

    def broken_signatures(self, changes: Collection[str]) -> list[str]:
        """The signature of a file that stays as it is still holds."""
        lists = (
            ("IMA", self._signature.strings(SignatureTag.IMA) or self._main.strings(Tag.FILE_SIGNATURES)),
            ("fs-verity", self._signature.strings(SignatureTag.VERITY)),
        )
        of_files = [
            f"the {kind} signature of {name}"
            for kind, signatures in lists
            for index, name in sorted(self._names.items())
            if name in changes and any(signatures[index : index + 1])
        ]
        return [*super().broken_signatures(changes), *of_files]

    def write(self, changes: Changes, target: Path) -> None:
        new = {index: content for index, name in self._names.items() if (content := changes.get(name))}
        payload_path = self._workspace.new_path()
        with damage_refused(), payload_path.open("w+b") as file:
            files = self._file_values(new)
            payload = _measured(file, _OF_PAYLOAD, self._main)
            level = re.match(r"\d+", self._main.text(Tag.PAYLOAD_FLAGS))
            with self._package.compression.writer(payload, int(level[0]) if level else None) as stream:
                plain = _measured(stream, _OF_PLAIN_PAYLOAD, self._main)
                self._write_payload(new, plain)
            main = self._main.edited(
                files
                | _digests(payload, _OF_PAYLOAD)
                | _digests(plain, _OF_PLAIN_PAYLOAD)
                | {Tag.PAYLOAD_SIZE: payload.size, Tag.PLAIN_PAYLOAD_SIZE: plain.size, Tag.ARCHIVE_SIZE: plain.size}
            )
            file.seek(0)
            signature: dict[int, Value | None] = {
                **_header_digests(main),
                **dict.fromkeys(_OPENPGP),
                **dict.fromkeys((SignatureTag.SIZE, SignatureTag.LONG_SIZE), len(main) + payload.size),
                **dict.fromkeys((SignatureTag.PLAIN_PAYLOAD_SIZE, SignatureTag.LONG_PLAIN_PAYLOAD_SIZE), plain.size),
                **{tag: _blanked(self._signature.strings(tag), new) for tag in (SignatureTag.IMA, SignatureTag.VERITY)},
                SignatureTag.MD5: _measure_payload(file, self._package.headers, main)[1],
            }
            file.seek(0)
            with target.open("wb") as output:
                output.write(self._package.headers.with_signature(signature) + main)
                shutil.copyfileobj(file, output)
        payload_path.unlink()
        self.renewed = ["the digests and sizes in its header"]

    def _unpack(self, stage: Stage) -> None:
        files, unseen = self._package.files, defaultdict[str, list[int]](list)
        for index, file in enumerate(files):
            unseen[file.name].append(index)
        holders, links = dict[object, str](), []
        for member, content in self._package.members(self._workspace.quota):
            self._holders.append(None)
            if member.is_trailer:
                continue
            name = _relative(member.name)
            candidates = unseen[os.fsencode(name).decode(errors="replace")]
            if not candidates:
                raise ValueError(f"its header does not list {name}, which its payload has")
            index = candidates.pop(0)
            file = files[index]
            if stat.S_ISDIR(file.mode):
                stage.add_folder(name)
            elif stat.S_ISLNK(file.mode):
                stage.add_symlink(name, file.link_target)
            elif stat.S_ISREG(file.mode) and member.size == file.size:
                self._names[index], self._holders[-1] = stage.add_file(name, content), index
                holders[file.inode] = name
            elif stat.S_ISREG(file.mode) and not member.size:
                links.append((index, name))
            elif stat.S_ISREG(file.mode):
                raise ValueError(f"{name} does not have the size that its header states")
        missing = [index for indexes in unseen.values() for index in indexes if stat.S_ISREG(files[index].mode)]
        for index in [*missing, *(index for index, _ in links if files[index].inode not in holders)]:
            if not files[index].is_ghost:
                raise ValueError(f"its payload lacks {files[index].name}")
        for index, name in (each for each in links if not files[each[0]].is_ghost):
            self._names[index], _ = stage.add_hard_link(name, holders[files[index].inode])

    def _file_values(self, new: Mapping[int, Path]) -> dict[int, Value | None]:
        files, main = self._package.files, self._main
        (number,) = main.numbers(Tag.FILE_DIGEST_ALGORITHM) or [_MD5]
        if number not in _FILE_DIGESTS:
            raise InputError(f"its files have digests of the unknown kind {number}; install it, and give the folder")
        sizes, digests, growth = [file.size for file in files], [file.digest for file in files], {}
        for index, content in new.items():
            file, name = files[index], self._names[index]
            # To renew a digest that did not fit would vouch for the file.
            if file.digest.lower() not in ("", _file_digest(self.tree.by_name[name].source, _FILE_DIGESTS[number])):
                raise ValueError(f"{name} does not have the digest that its header states")
            sizes[index], digests[index] = content.stat().st_size, _file_digest(content, _FILE_DIGESTS[number])
            growth[file.inode] = sizes[index] - file.size
        return {
            **dict.fromkeys((Tag.FILE_SIZES, Tag.LONG_FILE_SIZES), sizes),
            **{tag: sum(main.numbers(tag)) + sum(growth.values()) for tag in (Tag.SIZE, Tag.LONG_SIZE)},
            Tag.FILE_DIGESTS: digests,
            Tag.FILE_SIGNATURES: _blanked(main.strings(Tag.FILE_SIGNATURES), new),
        }

    def _write_payload(self, new: Mapping[int, Path], output: IO[bytes]) -> None:
        members = self._package.members(Quota(float("inf")))  # they were counted as they were unpacked
        for (member, stock), index in zip(members, self._holders, strict=True):
            path = None if index is None else new.get(index)
            written = member.resized(path.stat().st_size) if path else member
            output.write(written.header)
            with path.open("rb") if path else stock as content:
                shutil.copyfileobj(content, output)
            output.write(written.padding)


def _listed_files(main: Header) -> list[ListedFile]:
    folders, indexes = main.strings(Tag.FOLDER_NAMES), main.numbers(Tag.FOLDER_INDEXES)
    if any(index >= len(folders) for index in indexes):
        raise ValueError("its header puts a file in a folder that it does not list")
    names = [folders[index] + name for index, name in zip(indexes, main.strings(Tag.BASE_NAMES), strict=True)]
    names = names or main.strings(Tag.OLD_FILE_NAMES)
    columns = zip(
        names,
        main.numbers(Tag.FILE_MODES),
        main.numbers(Tag.LONG_FILE_SIZES) or main.numbers(Tag.FILE_SIZES),
        main.strings(Tag.FILE_DIGESTS) or [""] * len(names),
        main.strings(Tag.FILE_LINK_TARGETS) or [""] * len(names),
        *(main.numbers(tag) or [0] * len(names) for tag in (Tag.FILE_DEVICES, Tag.FILE_INODES, Tag.FILE_FLAGS)),
        strict=True,
    )
    files = []
    for index, (name, mode, size, digest, target, device, inode, flags) in enumerate(columns if names else ()):
        is_ghost = bool(flags & _GHOST)
        shared = (device, inode) if inode and stat.S_ISREG(mode) and not is_ghost else index
        files.append(ListedFile(_relative(name), mode, size, digest, target, shared, is_ghost))
    return files


def _relative(name: str) -> str:
    return "" if name == "." else name.removeprefix("./").lstrip("/")


def _blanked(signatures: list[str], changed: Mapping[int, Path]) -> list[str]:
    return ["" if index in changed else signature for index, signature in enumerate(signatures)]


def _measured(stream: IO[bytes], algorithms: Mapping[Tag, str], header: Header) -> Measured:
    return Measured(stream, [name for tag, name in algorithms.items() if tag in header])


def _measure_payload(file: IO[bytes], headers: RpmHeaders, main: bytes) -> tuple[Measured, bytes]:
    """Also gives the MD5 digest, which covers the main header too."""
    payload, md5 = _measured(file, _OF_PAYLOAD, headers.main), hashlib.md5(main, usedforsecurity=False)
    while chunk := payload.read(CHUNK):
        md5.update(chunk)
    return payload, md5.digest()


def _digests(stream: Measured, algorithms: Mapping[Tag, str]) -> dict[int, Value | None]:
    return {tag: stream.hashes[name].hexdigest() for tag, name in algorithms.items() if name in stream.hashes}


def _header_digests(main: bytes) -> dict[int, Value | None]:
    return {tag: hashlib.new(name, main, usedforsecurity=False).hexdigest() for tag, name in _OF_HEADER.items()}


def _file_digest(path: Path, algorithm: str) -> str:
    return hashlib.new(algorithm, path.read_bytes(), usedforsecurity=False).hexdigest()


def _check(header: Header, digests: Mapping[int, Value | None], what: str) -> None:
    if any(tag in header and header.text(tag).lower() != digest for tag, digest in digests.items()):
        raise ValueError(f"its {what} does not have the digest that it states")
