"""Names, lists and notes, made short enough to read."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from pydemumble import demangle

from zeroize_rewrite._reports.text import clipped, some

_MANGLED = re.compile(r"\b_[ZR][\w$]+(?:\.[\w$]+|\.\.[\w$]+)*")
_LLVM_SUFFIX = re.compile(r"\.llvm\.\d+")
# A mangled name can refer back to its own parts, and so double in length with each few bytes. Within these limits
# the result stays under a few megabytes.
_BACK_REFERENCE = re.compile(r"[STB][0-9A-Za-z]{0,3}_")
_LONGEST_MANGLED, _MOST_BACK_REFERENCES = 1000, 24
_LONGEST_NAME, _LONGEST_LIST, _LONGEST_NOTE = 72, 150, 200
IN_THE_REPORT = "--report FILE has them all"


def readable(name: str) -> str:
    """A C++ or Rust name as in its source, and any long name without its middle."""
    return clipped(demangled(name), _LONGEST_NAME)


def demangled(text: str) -> str:
    """`text`, with each mangled name in it written as in its source."""
    return _MANGLED.sub(lambda found: _demangle(found[0]), text)


def _demangle(name: str) -> str:
    if len(name) > _LONGEST_MANGLED or len(_BACK_REFERENCE.findall(name)) > _MOST_BACK_REFERENCES:
        return name
    return demangle(_LLVM_SUFFIX.sub("", name)) or name


def some_names(names: Sequence[str]) -> str:
    """As many as fit on a line or two."""
    shown: list[str] = []
    for name in map(readable, names):
        if len(", ".join([*shown, name])) > _LONGEST_LIST:
            break
        shown.append(name)
    return some([*shown, *names[len(shown) :]], len(shown))


def some_lines(lines: Sequence[str], most: int, where_else: str = IN_THE_REPORT) -> list[str]:
    # One more line costs no more room than saying that it is left out.
    if len(lines) <= most + 1:
        return list(lines)
    return [*lines[:most], f"  and {len(lines) - most:,} more lines; {where_else}"]


def notes(by_library: Mapping[str, Sequence[str]], most: int) -> list[str]:
    """A note that several libraries share is given once."""
    libraries: defaultdict[str, set[str]] = defaultdict(set)
    for library, texts in by_library.items():
        for text in texts:
            libraries[text].add(Path(library).name)
    lines = []
    for text, names in libraries.items():
        label = "note" if len(names) == len(by_library) else f"note on {some(sorted(names), 1)}"
        lines.append(f"{label}: {textwrap.shorten(demangled(text), _LONGEST_NOTE, placeholder=' ...')}")
    return some_lines(lines, most)
