"""Functions that a table of 32-bit offsets leads to. Such a table has no relocations, so it cannot be redirected."""

import re
from collections.abc import Collection, Iterable

from zeroize_analysis.elf.image import Image
from zeroize_analysis.facts import Problem
from zeroize_analysis.x86_64.targets import Targets

_ENTRY = 4
# In a relative vtable, the offset to the top and the type information come before the functions.
_VTABLE_HEADER = 8
_STRINGS = re.compile(rb"[ -~\t\n\0]{16}")


def offset_tables(targets: Targets, taken: Iterable[int], known: Collection[int]) -> dict[int, dict[int, Problem]]:
    """For each taken address that starts such a table, its functions. `known` are those that have been walked.

    Only a run from the start counts: somewhere in a megabyte of constants a word leads to a function by chance.
    """
    found = {}
    for table in taken:
        functions = _run(targets, table, known) or _run(targets, table + _VTABLE_HEADER, known)
        if functions:
            found[table] = functions
    return found


def _run(targets: Targets, start: int, known: Collection[int]) -> dict[int, Problem]:
    image, found, cell = targets.image, dict[int, Problem](), start
    while len(word := image.rest(cell, _ENTRY)) == _ENTRY and (offset := int.from_bytes(word, "little", signed=True)):
        # An entry counts from the start of the table or from itself.
        target = next((at for at in (start + offset, cell + offset) if at in known or _is_function(targets, at)), None)
        if target is None:
            break
        if target in targets.starts or target in known:
            found.setdefault(target, Problem("a table holds its address as an offset", cell))
        cell += _ENTRY
    return found


def is_text(image: Image, cell: int) -> bool:
    """Whether a word lies among C strings. A string of three letters reads as an offset of a few megabytes."""
    around = image.rest(cell - _ENTRY, 4 * _ENTRY)
    return bool(_STRINGS.fullmatch(around)) and b"\0\0" not in around


def _is_function(targets: Targets, address: int) -> bool:
    return targets.image.is_code(address) and targets.is_function(address)
