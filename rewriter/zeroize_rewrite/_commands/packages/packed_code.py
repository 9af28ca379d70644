"""Looks for crypto in an archive or a self-extracting program that is copied as it is.

No program loads code from such a file as it stands, and whoever unpacks it may know its checksum, so it is not
rewritten. What it holds, or may hold, is a gap.
"""

import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from zeroize_analysis.elf.structures import ELF_MAGIC

from zeroize_rewrite._batch.survey import can_be_replaced, crypto_in, is_hardened
from zeroize_rewrite._core.packed import AR, COMPRESSED_OTHERWISE, HEAD_BYTES, TAR, Packing, may_be_packed, packing_of
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._reports.text import some
from zeroize_rewrite._system.linking import read_linking
from zeroize_rewrite._system.locate import MAX_BYTES

from .formats.compression import damage_refused
from .formats.readers import READERS
from .formats.streams import CHUNK
from .formats.tars import holds_tar
from .limits import MOST_PACKINGS_DEEP, Quota
from .platforms import is_elf_code, platform_by_header, platform_by_linking

# Manuals and apt's indexes, which are text however they are compressed.
_TEXT = re.compile(r"(^|/)(share/(man|info)|var/lib/apt/lists)/")
_NAMES_SHOWN = 2


@dataclass
class PackedCode:
    """What one packed file holds. A member's name is its path within that file."""

    packing: Packing
    examined: int = 0  # programs and libraries for x86-64 Linux
    stock: list[str] = field(default_factory=list)  # those that have crypto and are not hardened
    hardened: int = 0
    dropped: int = 0
    unexamined: list[str] = field(default_factory=list)  # each says what, and why
    has_objects: bool = False  # for a linker, as in a static library

    @property
    def reason(self) -> str | None:
        """Completes "it has ..."."""
        return f"crypto in {some(self.stock, _NAMES_SHOWN)}" if self.stock else None

    @property
    def gap(self) -> str | None:
        facts = [f"it is {self.packing.what}"]
        if self.stock:
            facts.append(f"it has {self.reason}")
        if self.unexamined:
            facts.append(some(self.unexamined, 1))
        return f"{', and '.join(facts)}; {self.packing.advice}" if facts[1:] else None


def packed_code(
    path: Path, name: str, quota: Quota, is_dropped: Callable[[str], bool] = lambda member: False
) -> PackedCode | None:
    """Returns None for a file that is not packed."""
    packing = _packing(path, name)
    if packing is None:
        return None
    found = PackedCode(packing)
    _Search(found, quota, is_dropped).open(path, packing, "", name, 0)
    return found


def _packing(path: Path, name: str) -> Packing | None:
    packing = packing_of(path, name)
    with suppress(InputError), damage_refused():  # its reader says so
        if packing and packing.format == "compressed" and holds_tar(path):
            return TAR
    return None if packing is COMPRESSED_OTHERWISE and _TEXT.search(name) else packing


@dataclass(frozen=True)
class _Search:
    """`inner` is a member's path within the outermost file, and `name` is its name in its own archive."""

    found: PackedCode
    quota: Quota
    is_dropped: Callable[[str], bool]

    def open(self, path: Path, packing: Packing, inner: str, name: str, depth: int) -> None:
        if packing.format is None:
            what = f"{inner} in it is {packing.what}, which" if inner else "that"
            return self._miss(inner, f"{what} is not opened")
        try:
            if depth >= MOST_PACKINGS_DEEP:
                raise InputError(f"it lies deeper than the limit of {MOST_PACKINGS_DEEP} archives")
            with damage_refused():
                for member, content in READERS[packing.format](path, packing.start, self.quota):
                    own = member.removeprefix("./") or name.rpartition(".")[0] or name
                    where = "!/".join(filter(None, (inner, own))) if member else inner or own.rpartition("/")[2]
                    self._look_at(content, where, own, depth + 1)
        except InputError as error:
            cause = str(error).removesuffix("; get an intact copy").removesuffix("; unpack it, and give the folder")
            self._miss(inner, f"{f'{inner} in it' if inner else 'it'} could not be read: {cause}")
        return None

    def _look_at(self, content: IO[bytes], inner: str, name: str, depth: int) -> None:
        head = content.read(HEAD_BYTES)
        if head.startswith(ELF_MAGIC) and (not is_elf_code(head) or platform_by_header(name, head)):
            self.found.has_objects |= depth == 1 and self.found.packing is AR and not is_elf_code(head)
            return
        if not may_be_packed(name, head):
            return
        with tempfile.NamedTemporaryFile(prefix="zeroize-") as file:
            chunk = head
            while chunk:
                self.quota.spend(len(chunk), members=0)
                file.write(chunk)
                chunk = content.read(CHUNK)
            file.flush()
            packing = _packing(Path(file.name), name)
            if packing:
                self.open(Path(file.name), packing, inner, name, depth)
            if is_elf_code(head) and not name.endswith(".debug") and not (packing and packing.is_stub):
                self._examine(Path(file.name), inner)

    def _examine(self, path: Path, inner: str) -> None:
        try:
            if path.stat().st_size > MAX_BYTES:
                raise InputError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
            linked = read_linking(path)
        except InputError as error:
            return self._miss(inner, f"{inner} in it could not be read: {str(error).removeprefix(f'{path}: ')}")
        if platform_by_linking(linked) or all(start == end for start, end in linked.code):
            return None
        self.found.examined += 1
        if not (linked.is_program or can_be_replaced(linked)) or not crypto_in(linked):
            return None
        if is_hardened(path):
            self.found.hardened += 1
        elif self.is_dropped(inner):
            self.found.dropped += 1
        else:
            self.found.stock.append(inner)
        return None

    def _miss(self, inner: str, text: str) -> None:
        if inner and self.is_dropped(inner):
            self.found.dropped += 1
        else:
            self.found.unexamined.append(text)
