"""Tar archives. A copy keeps each other member's bytes, header and all, so no attribute can be lost."""

import copy
import hashlib
import io
import os
import shutil
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

from zeroize_rewrite._commands.packages.limits import Quota
from zeroize_rewrite._commands.packages.tree import Changes, Tree
from zeroize_rewrite._commands.packages.workspace import Workspace
from zeroize_rewrite._core.packed import is_tar

from .compression import compression_of, damage_refused
from .container import Container
from .stage import Stage

_BLOCK, _CHUNK, _LONGEST_HEADER = tarfile.BLOCKSIZE, 1 << 20, 1 << 20
_ENDING = bytes(2 * _BLOCK)


@dataclass(frozen=True)
class TarMember:
    header: tarfile.TarInfo
    end: int  # the offset of the next one


@dataclass(frozen=True)
class Unpacked:
    members: dict[str, TarMember]  # by name in the stage. A hard link has the member that holds its content.
    end: int  # of the last member
    sha256: str  # of the archive, without its compression


class _Forward:
    """Reads a stream once, from start to end."""

    def __init__(self, stream: IO[bytes], may_lack_padding: bool = False) -> None:
        self._stream, self._offset, self._may_lack_padding = stream, 0, may_lack_padding
        self.limit: int | None = None  # tarfile holds a header's extension in memory, whatever size it claims
        self.digest, self.last = hashlib.sha256(), b""

    def read(self, size: int) -> bytes:
        if size < 0 or (self.limit is not None and self._offset + size > self.limit):
            raise tarfile.ReadError(f"a header claims more than {_LONGEST_HEADER >> 20} MiB")
        self.last = self._stream.read(size)
        self.digest.update(self.last)
        if self._may_lack_padding and len(self.last) < size:
            self.last = (self.last + bytes(-(self._offset + len(self.last)) % _BLOCK))[:size]
        self._offset += len(self.last)
        return self.last

    def tell(self) -> int:
        return self._offset

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int) -> None:
        if offset < self._offset:
            raise tarfile.ReadError("members overlap")
        for _ in self.up_to(offset):
            pass

    def up_to(self, offset: int) -> Iterator[bytes]:
        while self._offset < offset and (chunk := self.read(min(offset - self._offset, _CHUNK))):
            yield chunk


def holds_tar(path: Path, start: int = 0) -> bool:
    """It may be compressed."""
    with path.open("rb") as file:
        file.seek(start)
        with compression_of(path, start).reader(file) as stream:
            return is_tar(stream.read(_BLOCK))


class TarReader:
    """Gives each member in turn, and then checks that nothing follows the last."""

    def __init__(self, stream: IO[bytes], quota: Quota, may_lack_padding: bool) -> None:
        self._quota, self.end = quota, 0
        self.source = _Forward(stream, may_lack_padding)
        self.source.limit = _LONGEST_HEADER
        self._archive = tarfile.TarFile(fileobj=cast(Any, self.source))

    def __iter__(self) -> Iterator[TarMember]:
        source = self.source
        for header in self._archive:
            if header.size < 0:
                raise tarfile.ReadError("a member's size is negative")
            self._quota.spend(header.offset_data - self.end + header.size)
            self.end = self._archive.offset
            source.limit = self.end + _LONGEST_HEADER
            yield TarMember(header, self.end)
        # tarfile takes a damaged header for the end. Reading on also makes the compression check its sum.
        source.limit = None
        rest = source.last if source.tell() > self.end else b""
        while not rest.strip(b"\0") and (rest := source.read(_CHUNK)):
            self._quota.spend(len(rest), members=0)
        if rest:
            raise tarfile.ReadError(f"the header at byte {self.end} is not valid")

    def content(self, member: TarMember) -> IO[bytes]:
        """A device or a pipe is empty."""
        return self._archive.extractfile(member.header) or io.BytesIO()


def unpack_tar(path: Path, stage: Stage, quota: Quota, earlier: Mapping[str, TarMember] | None = None) -> Unpacked:
    """`earlier` are the members of the layers below."""
    members = dict(earlier or {})
    with damage_refused(), path.open("rb") as file, compression_of(path).reader(file) as stream:
        # `umoci insert` ends a layer right after its last byte. Its digest shows whether it is whole.
        reader = TarReader(stream, quota, may_lack_padding=stage.is_image)
        for member in reader:
            header = member.header
            if stage.apply_whiteout(header.name):
                continue
            if header.islnk():
                name, target = stage.add_hard_link(header.name, header.linkname)
                members[name] = members[target]
            elif header.isdir():
                members[stage.add_folder(header.name)] = member
            elif header.issym():
                members[stage.add_symlink(header.name, header.linkname)] = member
            else:
                members[stage.add_file(header.name, reader.content(member))] = member
    return Unpacked(members, reader.end, reader.source.digest.hexdigest())


def write_member(output: IO[bytes], stock: tarfile.TarInfo, content: Path | None = None) -> None:
    """With `content` the member is a regular file, whatever `stock` was."""
    header = copy.copy(stock)
    # These would outrank the header's own fields. They are made again where a field has no room.
    renewed = ("size", "path", "linkpath", "GNU.sparse.")
    header.pax_headers = {key: value for key, value in stock.pax_headers.items() if not key.startswith(renewed)}
    header.size = content.stat().st_size if content else 0
    if content:
        header.type, header.linkname = tarfile.REGTYPE, ""
    # dpkg cannot read PAX headers, so a member gets one only if it had one.
    output.write(header.tobuf(tarfile.PAX_FORMAT if stock.pax_headers else tarfile.GNU_FORMAT))
    if content:
        with content.open("rb") as file:
            shutil.copyfileobj(file, output)
        output.write(bytes(-header.size % _BLOCK))


def write_tar(output: IO[bytes], members: Iterable[tuple[tarfile.TarInfo, Path | None]]) -> None:
    for header, content in members:
        write_member(output, header, content)
    output.write(_ENDING)


def new_header(name: str, is_folder: bool = False) -> tarfile.TarInfo:
    """A new member belongs to root, is readable by all, and is dated 1970."""
    header = tarfile.TarInfo(name)
    if is_folder:
        header.type, header.mode = tarfile.DIRTYPE, 0o755
    return header


def new_folders(names: Iterable[str], tree: Tree) -> list[str]:
    folders = {str(parent) for name in names for parent in Path(name).parents}
    return sorted(folder for folder in folders if not os.path.lexists(tree.folder / folder))


class TarContainer(Container):
    def __init__(self, path: Path, shown: str, workspace: Workspace) -> None:
        self.stage = Stage(workspace.new_path())
        self._path, self._unpacked = path, unpack_tar(path, self.stage, workspace.quota)
        super().__init__(Tree(self.stage.folder, shown))

    def refuse_outward_links(self) -> None:
        self.stage.refuse_outward_links()

    def write(self, changes: Changes, target: Path) -> None:
        members = self._unpacked.members
        replaced = {
            members[name].header.offset: (members[name], new) for name, new in changes.items() if name in members
        }
        added = {name: new for name, new in sorted(changes.items()) if name not in members}
        compression = compression_of(self._path)
        with self._path.open("rb") as file, compression.reader(file) as stream, target.open("wb") as written:
            source = _Forward(stream)
            with compression.writer(written) as output:
                for offset, (member, content) in sorted(replaced.items()):
                    output.writelines(source.up_to(offset))
                    if content:
                        write_member(output, member.header, content)
                    source.seek(member.end)
                output.writelines(source.up_to(self._unpacked.end))
                folders = [(new_header(name, is_folder=True), None) for name in new_folders(added, self.tree)]
                write_tar(output, [*folders, *((new_header(name), content) for name, content in added.items())])
