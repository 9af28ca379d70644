"""Describes a boundary that is only a part of its file: a program's crypto, or that of a very large library."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace
from zeroize_analysis import libc
from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.unwind import UnwindTables
from zeroize_analysis.facts import Problem, Program
from zeroize_analysis.program.cross_references import CrossReferences
from zeroize_analysis.program.liveness import Expected
from zeroize_analysis.program.pipeline import function_names
from zeroize_analysis.x86_64.detours import Room

from zeroize_rewrite._core.knowledge.library import Knowledge
from zeroize_rewrite._core.options import Options
from zeroize_rewrite._errors import InputError

from .selection import Selection, select_crypto, select_everything


class BoundedCalls(NamedTuple):
    return_addresses: tuple[int, ...]
    most_stack_arguments: int


@dataclass(frozen=True)
class Part:
    """The fields after the first three are filled in by `part_entries.py`, once the members have been analysed."""

    xrefs: CrossReferences
    selection: Selection
    as_imports: Mapping[int, str]  # functions of the file that are not analysed
    entries: frozenset[int] | None = None
    inside: tuple[tuple[int, int], ...] = ()  # ranges of code
    entering_calls: frozenset[int] = frozenset()  # calls and jumps that enter a trampoline, from code that was analysed
    jumped_to: frozenset[int] = frozenset()  # entry points that code outside may jump to
    expected: Mapping[int, Expected] = field(default_factory=dict)  # by entry point
    changed: Mapping[int, int] = field(default_factory=dict)  # the registers that each may write, as bits
    # For an entry point that can have no frame, but whose direct callers need a saver's.
    bounded_calls: Mapping[int, BoundedCalls] = field(default_factory=dict)
    most_arguments: Mapping[int, int] = field(default_factory=dict)  # on the stack, where every call is known
    obstacles: Mapping[int, Problem] = field(default_factory=dict)
    dropped: Mapping[int, str] = field(default_factory=dict)  # members that have no trampoline and are no gap, and why

    def is_inside(self, return_address: int) -> bool:
        index = bisect_left(self.inside, (return_address, 0))
        return index > 0 and return_address <= self.inside[index - 1][1]


def choose_part(
    path: Path, image: Image, frames: UnwindTables, knowledge: Knowledge, options: Options, may_be_empty: bool = False
) -> Part | None:
    """None where the boundary is the whole file, and its exports and pointers are redirected."""
    if image.is_program and options.boundary == "file":
        raise InputError(f"{path}: a program has no exports to wrap; leave out --boundary file, and see --entry")
    if not knowledge.is_embedding and not options.every_function:
        return None
    xrefs, named = CrossReferences(image, frames), knowledge.entries()
    if not knowledge.is_embedding:
        selection = select_everything(xrefs, named)
    else:
        selection = select_crypto(xrefs, knowledge, named, options.every_function)
    if not selection.members and not may_be_empty:
        raise InputError(
            f"{path}: no crypto code was found in it. If it calls a crypto library, `zeroize-rewrite app` hardens that;"
            f" name functions of its own with --entry{'' if image.is_program else ', or give --boundary file'}"
        )
    if options.extra_stack is not None:
        raise InputError(f"{path}: --extra-stack needs the whole of a library as the boundary, where wipes do not nest")
    names = function_names(image)
    kinds = dict.fromkeys(selection.beside, libc.NOT_ANALYSED) | dict.fromkeys(selection.endings, libc.NEVER_RETURNS)
    passed_over = {at: names.get(at, f"sub_{at:x}") + kind for at, kind in kinds.items()}
    linked = {at: name for at, name in xrefs.as_imports.items() if at not in named}
    return Part(xrefs, selection, {**linked, **passed_over})


def fit_to_part(image: Image, program: Program, part: Part) -> tuple[Program, Room]:
    """No pointer is redirected, so a function can be intercepted only if a jump fits in its first bytes."""
    members, targets = part.selection.members, part.xrefs.branch_targets
    taken = frozenset(filter(part.xrefs.is_taken, members))
    program = replace(
        program,
        taken=taken,
        escaping=taken,
        address_loads={},
        joins=program.joins.union(targets, program.functions),
        leaders=program.leaders.union(targets, program.functions),
    )
    room = Room(image, program, members)
    unpatchable = (at for at in sorted(members) if not room.fits_entry_patch(at, part.xrefs.targets.frames.at(at)))
    return replace(
        program, pinned={at: Problem("its first bytes have no room for a jump", at) for at in unpatchable}
    ), room
