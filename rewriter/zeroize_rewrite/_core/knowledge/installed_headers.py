"""Results from the headers that were installed with a library, which the user has not named and may not know of."""

import re
import resource
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from zeroize_analysis.elf.image import Image
from zeroize_analysis.workers import apart

from zeroize_rewrite._errors import InputError
from zeroize_rewrite._system.development_files import InstalledHeaders, find_headers

from .conditional_results import with_several_results
from .headers import read_headers
from .policy import settle
from .profiles import find_profile
from .prototype import Prototype, superset

# A header can include anything, /dev/zero too, so it is read in a process with these limits.
_MOST_SECONDS, _MORE_MEMORY = 120, 2 << 30
_MOST_UNITS, _MOST_UMBRELLAS, _LARGEST_HEADER = 96, 4, 8 << 20
_WORD = re.compile(rb"[A-Za-z_]\w*")
_PART_OF_MANGLED = re.compile(r"(\d+)")
_PRELUDE = ("stddef.h", "stdint.h", "stdarg.h")  # which many a header expects its user to have included


def open_results(path: Path, image: Image) -> set[str]:
    """The exports of a library whose result no profile gives."""
    exports = {symbol.name for _, symbol in image.exports}
    if image.is_program:
        return set()
    profile = find_profile(image.soname or path.name, exports)
    if profile and settle([profile], [""]).results is not None:  # it has a rule for every name
        return set()
    return {name for name in exports if profile is None or settle([profile], [name]).results is None}


def useful_headers(path: Path, image: Image) -> InstalledHeaders | None:
    return find_headers(path, image.soname) if open_results(path, image) else None


def read_installed(headers: InstalledHeaders, wanted: Collection[str]) -> dict[str, Prototype] | None:
    """None if the reading ended early. A header that does not parse only declares nothing."""
    return apart(lambda: _read(headers, set(wanted)), _MOST_SECONDS)


def _read(headers: InstalledHeaders, wanted: set[str]) -> dict[str, Prototype]:
    """Each header is a unit of its own, since those of one package often exclude each other."""
    _limit_memory()
    texts = {path: path.read_bytes() for path in headers.files if path.stat().st_size <= _LARGEST_HEADER}
    own, options, found = set(headers.files), [*_compiler_options(headers)], dict[str, Prototype]()

    def is_wanted(name: str, file: str) -> bool:
        return name in wanted and Path(file).resolve() in own

    for _, header in zip(range(_MOST_UNITS), _worth_reading(texts, wanted, found), strict=False):
        try:
            declared = read_headers([header], (), (), options, is_wanted)
        except InputError:
            continue
        found |= {name: superset(found.get(name, each), each) for name, each in declared.items()}
    doubtful = with_several_results(texts.values())
    return {name: each for name, each in found.items() if doubtful.isdisjoint(_words_of(name))}


def _worth_reading(texts: Mapping[Path, bytes], wanted: set[str], found: Collection[str]) -> Iterator[Path]:
    """Those that include the most come first, since others may refuse to be included alone. `found` grows meanwhile."""
    by_word: dict[bytes, set[str]] = {}
    for name in wanted:
        for word in _words_of(name):
            by_word.setdefault(word.encode(errors="replace"), set()).add(name)
    mentions = {
        path: set[str]().union(*(by_word[word] for word in by_word.keys() & _WORD.findall(text)))
        for path, text in texts.items()
    }
    mentioning = {path.name.encode(errors="replace") for path in texts if mentions[path]}
    included = {
        path: len(mentioning.intersection(re.findall(rb'#\s*include\s*[<"](?:[^>"\n]*/)?([^>"\n]+)', text)))
        for path, text in texts.items()
    }
    for rank, path in enumerate(sorted(texts, key=lambda path: (-included[path], -len(mentions[path])))):
        is_umbrella = rank < _MOST_UMBRELLAS and included[path]
        if (wanted if is_umbrella else mentions[path]).difference(found):
            yield path


def _words_of(name: str) -> Iterator[str]:
    """What a header calls the function. A mangled name has each of its parts behind that part's length."""
    if not name.startswith("_Z"):
        yield name
        return
    at = 0
    while length := _PART_OF_MANGLED.search(name, at):
        at = length.end() + int(length[0][:4])
        yield name[length.end() : at]


def _compiler_options(headers: InstalledHeaders) -> Iterator[str]:
    """A package's own folders, such as include/NAME-2.0, come last, since a time.h in there is not the system's."""
    has_c_library = (headers.root / "usr/include/stdio.h").exists()
    yield f"--sysroot={headers.root if has_c_library else '/'}"
    if not has_c_library or headers.include != headers.root / "usr/include":
        yield f"-I{headers.include}"
    inside = (path.relative_to(headers.include) for path in headers.files if path.is_relative_to(headers.include))
    for folder in sorted({path.parts[0] for path in inside if path.parts[1:]})[:_MOST_UNITS]:
        yield from ("-idirafter", str(headers.include / folder))
    for name in _PRELUDE:
        yield from ("-include", name)


def _limit_memory() -> None:
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    limit = in_use + _MORE_MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (limit if hard == resource.RLIM_INFINITY else min(limit, hard), hard))
