"""Examines the files around a library, so that its copy can clear the result registers that a call does not read."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cache

import numpy as np
from zeroize_analysis.callers import parts
from zeroize_analysis.callers.calling_file import CallingFile
from zeroize_analysis.callers.liveness import ResultLiveness, ReturnSite
from zeroize_analysis.callers.search import CallSearch
from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import HEADER, WRITE, Segment
from zeroize_analysis.errors import BinaryError
from zeroize_patches.caller_specs import MOST_HOPS, MOST_KNOWN_FILES, KnownCallers, KnownFile, KnownSite, ResultPart

from zeroize_rewrite._core.knowledge.installed_headers import open_results
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._system.linking import LinkedFile
from zeroize_rewrite._system.locate import read_library

# runtime/known_callers/fingerprint.c has the first three too.
_BUILD_ID, _SHORTEST_BUILD_ID, _MULTIPLIER = 3, 8, np.uint64(0x9E3779B97F4A7C15)
_MOST_CHECKSUMMED = 4 << 20  # of a file with no build ID, which is then read whole at each start
_MOST_READ = 512 << 20  # in all, since the files stay in memory
_READ = 4
_PARTS = {getattr(parts, part.name or ""): part for part in ResultPart}


class Surroundings:
    """The files that may be loaded together. Each is read only if it is needed."""

    def __init__(self, files: Iterable[LinkedFile]) -> None:
        self._files = cache(lambda: list({file.path.resolve(): file for file in files}.values()))
        self._open, self._bytes_read = cache(self._read), 0

    def callers_of(self, library: LinkedFile) -> KnownCallers | None:
        """None if no call is known to leave a register unread, or if a profile gives every result."""
        try:
            image = None if library.is_program else read_library(library.path)
            if image is None or not open_results(library.path, image):
                return None
            return _describe(self._examine(library, CallingFile(image)))
        except (BinaryError, InputError):  # a damaged caller only keeps its registers
            return None

    def _read(self, file: LinkedFile) -> CallingFile | None:
        """None for a file that could not be recognised once it is loaded."""
        try:
            if self._bytes_read + file.path.stat().st_size > _MOST_READ:
                return None
            image = Image(file.path.read_bytes())
            self._bytes_read += len(image.data)
            return CallingFile(image) if _build_id(image) or _constant_size(image) <= _MOST_CHECKSUMMED else None
        except (BinaryError, OSError):
            return None

    def _examine(self, library: LinkedFile, own: CallingFile) -> dict[tuple[CallingFile, int], ReturnSite]:
        others = [file for file in self._files() if not file.path.samefile(library.path)]

        @cache
        def definer(name: str) -> CallingFile | None:
            found = [file for file in (library, *others) if name in file.defines]
            return None if len(found) != 1 else own if found[0] is library else self._open(found[0])

        def callers(files: Iterator[LinkedFile]) -> list[CallingFile]:
            opened = filter(None, map(self._open, files))
            return [each for each in opened if each.image.is_program or each.dso_handle]

        def importers(names: Collection[str]) -> list[CallingFile]:
            return callers(file for file in others if not file.imports.isdisjoint(names))

        name = (library.soname or library.path.name).partition(".so")[0].encode(errors="replace")
        by_name = callers(file for file in others if file.is_program and "dlsym" in file.imports and _is_small(file))
        exports = {symbol.name for _, symbol in own.image.exports}
        opening = [each for each in by_name if name in each.image.data or _mentions(each.image, exports)]
        return CallSearch(ResultLiveness(own, definer), importers, MOST_HOPS).run(exports, opening)


def _is_small(file: LinkedFile) -> bool:
    return sum(end - start for start, end in file.code) <= _MOST_CHECKSUMMED


def _mentions(image: Image, names: Collection[str]) -> bool:
    return not {name.encode(errors="replace") for name in names}.isdisjoint(image.data.split(b"\0"))


def _describe(found: dict[tuple[CallingFile, int], ReturnSite]) -> KnownCallers | None:
    rows: list[KnownFile] = []
    numbers: dict[tuple[int, int], int] = {}  # by the checksums of a file and its support, so identical files are one
    identity = cache(_identity)

    def row(file: CallingFile, support: CallingFile) -> int:
        key = identity(file).checksum, identity(support).checksum
        if key not in numbers:
            first, other = (row(each, each) if key[0] != key[1] else len(rows) for each in (file, support))
            numbers[key] = len(rows)
            rows.append(identity(file)._replace(same_as=first, support=other))
        return numbers[key]

    sites = defaultdict[int, dict[int, KnownSite]](dict)
    for (file, address), (read, passed_on, hop, support) in found.items():
        if len(rows) + 3 > MOST_KNOWN_FILES:  # a site may need three more
            break
        number, offset = row(file, support or file), address - file.image.start
        sites[number][offset] = KnownSite(number, offset, ~_parts(read | passed_on), _parts(passed_on), *hop or ())
    every = tuple(site for of_row in sites.values() for site in of_row.values())
    return KnownCallers(tuple(rows), every) if every else None


def _parts(mask: int) -> ResultPart:
    return ResultPart(sum(part for bit, part in _PARTS.items() if mask & bit))


def _identity(file: CallingFile) -> KnownFile:
    image = file.image
    if build_id := _build_id(image):
        checksum, size = _checksum(build_id, 0), 0
    else:
        skipped = ((load, 0 if load.offset else HEADER.size) for load in _constant_loads(image))
        sums = (_checksum(image.segment_bytes(load)[count:], load.address + count) for load, count in skipped)
        checksum, size = sum(sums) % (1 << 64), _constant_size(image)
    handle = 0 if image.is_program or not file.dso_handle else file.dso_handle - image.start
    return KnownFile(checksum, size, image.start, handle, image.is_program, 0, 0)


def _build_id(image: Image) -> bytes:
    found = next((note.content for note in image.notes if (note.owner, note.type) == (b"GNU", _BUILD_ID)), b"")
    return found if len(found) >= _SHORTEST_BUILD_ID else b""


def _constant_loads(image: Image) -> list[Segment]:
    return [load for load in image.loads if load.flags & (_READ | WRITE) == _READ]


def _constant_size(image: Image) -> int:
    return sum(load.file_size for load in _constant_loads(image))


def _checksum(data: bytes, place: int) -> int:
    words = np.frombuffer(data + bytes(-len(data) % 8), "<u8")
    places = np.arange(len(words), dtype=np.uint64) * np.uint64(8) + np.uint64(place + 1)
    mixed = (words + places * _MULTIPLIER) * _MULTIPLIER
    return int(((mixed ^ mixed >> np.uint64(32)) * _MULTIPLIER).sum(dtype=np.uint64))
