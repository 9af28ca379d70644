"""Brings a package's lists of checksums up to date, and changes nothing else in them."""

import base64
import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from .listings import LIST_FORMATS, Listing, lists_that_mention
from .tree import Changes, Tree
from .workspace import Workspace

_ALGORITHMS = ("md5", "sha1", "sha256", "sha384", "sha512")
_FOLD = r"(?:\r?\n )?"  # a jar's manifest breaks long lines anywhere


@dataclass(frozen=True)
class Renewal:
    changes: Changes  # to the lists
    notes: list[str]


def renew_lists(tree: Tree, changes: Changes, workspace: Workspace) -> Renewal:
    renewed: Changes = {}
    notes = []
    for form in LIST_FORMATS:
        for name, text, listings in lists_that_mention(tree, form, {*changes, *renewed}):
            new, mismatched = renewed_text(text, listings, tree, changes | renewed)
            if new != text:
                renewed |= dict.fromkeys(tree.by_name[name].names, workspace.keep(os.fsencode(new)))
            notes += [f"{name} had a wrong checksum for {member}, which stays as it was" for member in mismatched]
    return Renewal(renewed, notes)


def renewed_text(text: str, listings: Iterable[Listing], tree: Tree, changes: Changes) -> tuple[str, list[str]]:
    """A checksum that did not fit the stock file is not renewed, as that would vouch for it. Those are returned too."""
    mismatched = []
    for listing in reversed(list(listings)):
        path = tree.file(listing.member)
        name = path and tree.name_of(path)
        if not name or not (content := changes.get(name)):
            continue
        part = text[listing.start : listing.end]
        # After an earlier --in-place, a list that another program has since rewritten holds that run's checksum.
        stock, replaced = tree.by_name[name].source, 0
        for known in dict.fromkeys((stock, tree.folder / name)):
            for old, new in zip(_spellings(known), _spellings(content), strict=True):
                part, count = _replace(old, new, part)
                replaced += count
        if replaced and listing.has_size:
            part = re.sub(r"(?<=,)\d+$", str(content.stat().st_size), part)
        if not replaced and re.search(r"(?i)digest|=|^Z:|[0-9a-f]{32}", part):
            mismatched.append(name)
        text = text[: listing.start] + part + text[listing.end :]
    return text, mismatched


def _replace(old: str, new: str, text: str) -> tuple[str, int]:
    """The old and the new sum have the same length, so each line break in a sum stays where it is."""

    def with_same_folds(found: re.Match[str]) -> str:
        characters = iter(new)
        return re.sub(r"\S", lambda _: next(characters), found[0])

    return re.subn(_FOLD.join(map(re.escape, old)), with_same_folds, text)


def _spellings(path: Path) -> list[str]:
    status = path.stat()
    return _digests(path, status.st_ino, status.st_ctime_ns)


@lru_cache(maxsize=64)
def _digests(path: Path, inode: int, changed: int) -> list[str]:
    content = path.read_bytes()
    digests = [hashlib.new(name, content, usedforsecurity=False).digest() for name in _ALGORITHMS]
    # A wheel's RECORD has the second, and its "=" tells it from the third where the alphabets agree.
    return [
        spelling
        for digest in digests
        for spelling in (
            digest.hex(),
            "=" + base64.urlsafe_b64encode(digest).decode().rstrip("="),
            base64.b64encode(digest).decode(),
        )
    ]
