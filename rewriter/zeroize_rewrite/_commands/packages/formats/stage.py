"""Unpacks members for the analysis. Nothing is written outside the stage's folder, and nothing in it can be run."""

import errno
import os
import posixpath
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from zeroize_rewrite._commands.packages.limits import MOST_FOLDERS_DEEP, UnsafeArchiveError
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._system.root import LeavesRootError, Root

_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_BAD_NAMES = (errno.ENOTDIR, errno.EEXIST, errno.ELOOP, errno.ENAMETOOLONG, errno.EISDIR)


class Stage:
    """Each `add_` returns the name that the member has once the links among its folders are followed.

    An image's layers are unpacked as a container engine does it: the folder stands for `/`, so nothing can leave it.
    """

    def __init__(self, folder: Path, is_image: bool = False) -> None:
        folder.mkdir()
        self.folder, self._root, self.is_image = folder, Root(folder), is_image
        self._folders: dict[str, str] = {}  # those that exist, by the archive's name for them
        self._in_this_layer: set[str] = set()
        self._links: list[str] = []

    def begin_layer(self) -> None:
        self._folders.clear()
        self._in_this_layer.clear()

    def add_file(self, member: str, content: IO[bytes]) -> str:
        with self._place(member) as name:
            self._remove(name)
            with open(self.folder / name, "xb") as file:
                shutil.copyfileobj(content, file)
        return name

    def add_folder(self, member: str) -> str:
        if not _parts(member, self.is_image):
            return ""
        with self._place(member) as name:
            path = self.folder / name
            if path.is_symlink() or not path.is_dir():
                self._remove(name)
                path.mkdir()
        return name

    def add_symlink(self, member: str, target: str) -> str:
        with self._place(member) as name:
            self._remove(name)
            (self.folder / name).symlink_to(target or ".")
        self._links.append(name)
        return name

    def add_hard_link(self, member: str, target: str) -> tuple[str, str]:
        """Also returns the name of the target."""
        with self._place(target, is_added=False) as other, self._place(member) as name:
            if not os.path.lexists(self.folder / other) or _is_folder(self.folder / other):
                raise InputError(f"its member {member} is a hard link to {target}, which is not a file in it")
            if name != other:
                self._remove(name)
                os.link(self.folder / other, self.folder / name, follow_symlinks=False)
        return name, other

    def apply_whiteout(self, member: str) -> bool:
        """Returns whether the member is a whiteout, which hides only what earlier layers have there."""
        last = posixpath.basename(member.rstrip("/"))
        if not self.is_image or not last.startswith(_WHITEOUT):
            return False
        hidden = last.removeprefix(_WHITEOUT)
        if hidden in ("", ".", ".."):
            raise _leaves(member)
        with _named(member):
            folder = self._root.resolve("/".join(_parts(member, is_image=True)[:-1]))
            if (self.folder / folder).is_dir():
                for each in os.listdir(self.folder / folder) if last == _OPAQUE else [hidden]:
                    self._hide(posixpath.join(folder, each))
        return True

    def refuse_outward_links(self) -> None:
        """For a package that is installed into a folder of the user's choice, where such a link has no honest use."""
        for name in self._links:
            with _named(name):
                self._root.resolve(name, may_leave=False)

    @contextmanager
    def _place(self, member: str, is_added: bool = True) -> Iterator[str]:
        *above, last = _parts(member, self.is_image) or [""]
        if not last:
            raise InputError(f"its member {member!r} has no name; get an intact copy")
        with _named(member):
            parent = "/".join(above)
            if parent not in self._folders:
                folder = self._root.resolve(parent, may_leave=self.is_image)
                _parts(folder, is_image=True)  # links can lead deeper than any name does
                (self.folder / folder).mkdir(parents=True, exist_ok=True)
                self._folders[parent] = folder
                if is_added:
                    self._in_this_layer.update(map(str, [folder, *Path(folder).parents]))
            name = posixpath.join(self._folders[parent], last)
            if is_added:
                self._in_this_layer.add(name)
            else:
                del self._folders[parent]
            yield name

    def _hide(self, name: str) -> None:
        if name not in self._in_this_layer:
            self._remove(name)
        elif _is_folder(self.folder / name):
            for each in os.listdir(self.folder / name):
                self._hide(f"{name}/{each}")

    def _remove(self, name: str) -> None:
        path = self.folder / name
        if not os.path.lexists(path):
            return
        if path.is_symlink() or path.is_dir():
            self._folders.clear()
        if _is_folder(path):
            shutil.rmtree(path)
        else:
            path.unlink()


def _is_folder(path: Path) -> bool:
    return not path.is_symlink() and path.is_dir()


def _parts(member: str, is_image: bool) -> list[str]:
    """Outside an image a backslash counts too, since some tools unpack it as a slash."""
    if ".." in re.split("/" if is_image else r"[/\\]", member) or (member.startswith("/") and not is_image):
        raise _leaves(member)
    parts = [part for part in member.split("/") if part not in ("", ".")]
    if len(parts) > MOST_FOLDERS_DEEP:
        raise UnsafeArchiveError(f"a member lies deeper than the limit of {MOST_FOLDERS_DEEP} folders")
    return parts


def _leaves(member: str) -> UnsafeArchiveError:
    return UnsafeArchiveError(f"its member {member} leads outside the folder that it is unpacked in; do not install it")


@contextmanager
def _named(member: str) -> Iterator[None]:
    try:
        yield
    except LeavesRootError:
        raise _leaves(member) from None
    except OSError as error:
        if error.errno not in _BAD_NAMES:
            raise
        raise InputError(f"its member {member} cannot be unpacked ({error.strerror}); get an intact copy") from None
