"""Replaces files where they are and keeps the originals, in steps after any of which the process may be killed.

The store gets a hard link to each original and each new file in full. Only then does the journal name them, and only
then is any file replaced, each by one rename. So a name always leads to a whole file, and replaying the journal
finishes the work. Restoring is the same work, with each original as the file that is wanted.
"""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import structs

from zeroize_rewrite._batch.cache import file_digest
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._system.outputs import locked
from zeroize_rewrite._system.root import Root

from .formats.folder import copy_attributes
from .tree import STORE, Changes, Tree, stamp_of

_JOURNAL, _ORIGINALS, _NEW, _SCRATCH = "journal.json", "originals", "new", "scratch"
_FORMAT, _VERSION = "zeroize-rewrite/in-place", 1
_ABSENT = "absent"  # in place of a digest


class Replacement(msgspec.Struct, frozen=True, kw_only=True):
    id: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{16}\Z")]
    names: Annotated[list[str], msgspec.Meta(min_length=1)]
    kept_as: Annotated[str, msgspec.Meta(pattern=r"^[^/\x00]+\Z")]
    stock: str
    wanted: str
    earlier: str | None = None  # what the last run wrote, until it is replaced
    is_list: bool = False  # of checksums, which other programs may change as they like


class Journal(msgspec.Struct, frozen=True, kw_only=True):
    format: Literal["zeroize-rewrite/in-place"] = "zeroize-rewrite/in-place"
    version: Literal[1] = 1
    state: Literal["hardening", "restoring", "done"] = "done"
    replacements: list[Replacement] = []
    seen: dict[str, str] | None = None  # in a folder, the stock digest of each member that the report listed
    gaps: int = 0


class InPlace:
    """The store and the journal of one folder, or of one file."""

    def __init__(self, path: Path) -> None:
        self.path, place = path, path.resolve()
        self.only = None if place.is_dir() else place.name
        self.folder = place.parent if self.only else place
        self.store = self.folder / (f".{self.only}{STORE}" if self.only else STORE)
        self.journal = self._read_journal()

    @property
    def exists(self) -> bool:
        return os.path.lexists(self.store)

    def tree(self, shown: str) -> Tree:
        """Gives the files as they were before any run."""
        originals = {
            name: None if each.stock == _ABSENT else self.original(each)
            for each in self.journal.replacements
            for name in self.names_still_hardened(each)
        }
        return Tree(self.folder, shown, is_installed=True, originals=originals, only=self.only)

    def original(self, replacement: Replacement) -> Path:
        return self.store / _ORIGINALS / replacement.id / replacement.kept_as

    def digest(self, name: str) -> str | None:
        """Returns None for what is not a plain file in the folder, which is therefore never touched."""
        path = self.folder / name
        if Root(self.folder).resolve(name) != name or (self.only or name) != name:
            return None
        if not os.path.lexists(path):
            return _ABSENT
        return file_digest(path) if path.is_file() else None

    def names_still_hardened(self, replacement: Replacement) -> list[str]:
        ours = {replacement.wanted, replacement.earlier} - {replacement.stock, None}
        return [name for name in replacement.names if self.digest(name) in ours]

    def is_original_damaged(self, replacement: Replacement) -> bool:
        return replacement.stock != _ABSENT and file_digest(self.original(replacement)) != replacement.stock

    def check_originals(self) -> None:
        for each in self.journal.replacements:
            if (names := self.names_still_hardened(each)) and self.is_original_damaged(each):
                raise InputError(
                    f"the original of {names[0]} is missing from {self.store}, damaged or unreadable;"
                    " run as the user who hardened it, or install that file again"
                )

    def begin(self) -> None:
        """Refuses a folder that cannot take the store, and finishes an interrupted run. Call it before the work."""
        _check_writable(self.folder)
        with self._locked():
            if self.journal.state != "done":
                self._replay()

    def commit(
        self, tree: Tree, changes: Changes, lists: Collection[str], seen: dict[str, str] | None, gaps: int
    ) -> None:
        """Afterwards the folder is the stock one with these changes, whatever an earlier run had changed."""
        planned_from = self.journal
        with self._locked():
            stamps = {name: tree.by_name[name].stamp for name in changes if name in tree.by_name}
            moved = [name for name, stamp in stamps.items() if stamp_of((self.folder / name).lstat()) != stamp]
            if moved or self.journal != planned_from:
                raise InputError(f"{moved[0] if moved else 'it'} changed while it was being hardened; run this again")
            self._remove_unused()
            try:
                earlier = {name: each for each in self.journal.replacements for name in self.names_still_hardened(each)}
                replacements = [
                    self._prepare(names, content, earlier, names[0] in lists)
                    for names, content in tree.grouped(changes)
                ]
                replacements += self._undoing(but=changes)
                if replacements:
                    self._check_folders(replacements)
                    _sync(self.store / _ORIGINALS, *self.store.glob(_NEW), self.store, self.folder)
                self._write_journal(Journal(state="hardening", replacements=replacements, seen=seen, gaps=gaps))
            except BaseException:
                self.journal = self._read_journal()
                if self.journal.state == "done":  # the new journal is not on disk, so nothing names the new files
                    self._remove_unused()
                raise
            self._replay()

    def restore(self) -> tuple[list[str], list[str]]:
        """Returns the names that were restored, and those that were left because something has changed them."""
        with self._locked():
            self.check_originals()
            undoing = self._undoing()
            self._check_folders(undoing)
            restored = [name for each in undoing for name in each.names]
            changed = [
                name
                for each in self.journal.replacements
                for name in each.names
                if name not in restored and self.digest(name) != each.stock
            ]
            self._write_journal(Journal(state="restoring", replacements=undoing))
            self._replay()
        return restored, changed

    def _new(self, replacement: Replacement) -> Path:
        return self.store / _NEW / _short_digest(replacement.names[0])

    def _undoing(self, but: Collection[str] = ()) -> list[Replacement]:
        """An interrupted run can leave some names of one file with the last run's content, and some with its own."""
        undoing = []
        for each in self.journal.replacements:
            names = [name for name in self.names_still_hardened(each) if name not in but]
            for written in dict.fromkeys(map(self.digest, names)):
                same = [name for name in names if self.digest(name) == written]
                undoing.append(structs.replace(each, names=same, wanted=each.stock, earlier=written))
        return undoing

    def _prepare(
        self, names: Sequence[str], content: Path | None, earlier: dict[str, Replacement], is_list: bool
    ) -> Replacement:
        assert content, "no member of a folder is ever removed"
        present, wanted = self.digest(names[0]), file_digest(content)
        if present is None or wanted is None:
            raise InputError(f"{names[0]} is not a plain file, so it cannot be replaced")
        path, old = self.folder / names[0], next((earlier[name] for name in names if name in earlier), None)
        replacement = Replacement(
            id=old.id if old else _short_digest(present + names[0]),
            names=list(names),
            kept_as=old.kept_as if old else path.name,
            stock=old.stock if old else present,
            wanted=wanted,
            earlier=present if old else None,
            is_list=is_list,
        )
        self.store.mkdir(exist_ok=True)
        for private in (_ORIGINALS, _NEW):  # a setuid original must not outlive its update where others can run it
            (self.store / private).mkdir(mode=0o700, exist_ok=True)
        new = self._new(replacement)
        try:
            if not old and present != _ABSENT:
                self._put(path, self.original(replacement))
            if wanted != present:
                shutil.copyfile(content, new)
                if present != _ABSENT:
                    os.chown(new, path.stat().st_uid, path.stat().st_gid)
                    copy_attributes(path, new)
                _sync(new)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise InputError(f"{error.strerror}; nothing was changed. Make room, and run this again") from None
            raise InputError(
                f"{names[0]} cannot be kept by a hard link and replaced with the same owner ({error.strerror});"
                " nothing was changed. Run as its owner, or write a copy with -o"
            ) from None
        return replacement

    def _check_folders(self, replacements: Sequence[Replacement]) -> None:
        for name in (name for each in replacements for name in each.names):
            _check_writable(next(parent for parent in (self.folder / name).parents if parent.exists()))

    def _replay(self) -> None:
        for each in self.journal.replacements:
            source = self.original(each) if each.wanted == each.stock else self._new(each)
            names = [
                name for name in each.names if self.digest(name) in {each.stock, each.earlier} - {each.wanted, None}
            ]
            if names and each.wanted != _ABSENT and file_digest(source) != each.wanted:
                raise InputError(f"{source} is missing or damaged; run `zeroize-rewrite restore`")
            for name in names:
                self._put(None if each.wanted == _ABSENT else source, self.folder / name)
        lasting = [
            structs.replace(each, earlier=None) for each in self.journal.replacements if each.wanted != each.stock
        ]
        self._write_journal(structs.replace(self.journal, state="done", replacements=lasting))
        self._remove_unused()

    def _put(self, source: Path | None, target: Path) -> None:
        if source is None:
            target.unlink()
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            (self.store / _SCRATCH).unlink(missing_ok=True)
            os.link(source, self.store / _SCRATCH)
            os.replace(self.store / _SCRATCH, target)
        _sync(target.parent)

    def _remove_unused(self) -> None:
        """Removes what the finished journal does not name."""
        if not self.exists:
            return
        current = {each.id for each in self.journal.replacements}
        for folder in (*self.store.glob(_NEW), *self.store.glob(f"{_ORIGINALS}/*")):
            if folder.name not in current:
                shutil.rmtree(folder)
        (self.store / _SCRATCH).unlink(missing_ok=True)
        if not current:
            shutil.rmtree(self.store)

    def _write_journal(self, journal: Journal) -> None:
        self.journal = journal
        if not self.exists:
            return
        scratch = self.store / _SCRATCH
        scratch.unlink(missing_ok=True)
        # Python's own encoder, since a name need not be UTF-8.
        scratch.write_text(json.dumps(msgspec.to_builtins(journal), indent=2) + "\n")
        _sync(scratch)
        os.replace(scratch, self.store / _JOURNAL)
        _sync(self.store)

    def _read_journal(self) -> Journal:
        """If there is no journal, no file has been replaced."""
        path = self.store / _JOURNAL
        inner = [self.store, path, self.store / _NEW, self.store / _ORIGINALS]
        try:
            if any(map(os.path.islink, [*inner, *self.store.glob(f"{_ORIGINALS}/*")])):
                raise ValueError("its folder holds a symbolic link")
            if not path.exists():
                return Journal()
            document = json.loads(path.read_text(encoding="utf-8")) if path.is_file() else None
            match document:
                case {"format": str(form), "version": int(version)} if form == _FORMAT and version > _VERSION:
                    raise InputError(f"{path}: it has format {version}; install a newer zeroize-rewrite")
            journal = msgspec.convert(document, Journal)
            if any("\0" in name for each in journal.replacements for name in each.names):
                raise ValueError("a name is not valid")
            return journal
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise InputError(
                f"{path}: it cannot be read ({error}); the originals are in the folder beside it"
            ) from None

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with locked(self.folder):
            self.journal = self._read_journal()
            yield


def _check_writable(folder: Path) -> None:
    if not os.access(folder, os.W_OK):
        raise InputError(f"{folder} cannot be written, so nothing was changed; run as a user who can write there")


def _short_digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def hardened_in_place(path: Path | str, or_else: str = "") -> InPlace:
    if not str(path) or not os.path.exists(Path(path).parent):
        raise InputError(f"{path}: no such file or folder")
    found = InPlace(Path(path))
    if not found.exists:
        outer = next((folder for folder in Path(path).resolve().parents if os.path.isdir(folder / STORE)), None)
        advice = f"give {outer}" if outer else "give what you gave to --in-place"
        raise InputError(f"{path}: it was not hardened in place, or has been restored; {advice}{or_else}")
    return found
