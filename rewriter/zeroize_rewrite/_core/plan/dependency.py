"""How deep the functions of a dependency go. No mark can be put inside another file, so only a bound will do."""

import hashlib
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace
from zeroize_analysis import libc
from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import DT, IFUNC, R
from zeroize_analysis.elf.unwind import UnwindTables
from zeroize_analysis.facts import CallSite, Problem, Program
from zeroize_analysis.program.bounds import Bound, find_bounds
from zeroize_analysis.program.pipeline import analyse
from zeroize_analysis.program.reach import Assumptions, Reach, find_reach
from zeroize_analysis.x86_64.scan import scan_address_loads

from zeroize_rewrite._core.manifest import read_manifest
from zeroize_rewrite._system.locate import read_library

from .reserves import find_reserves

# With more, following pointers would take as long as hardening the file, and hardly ever gives a bound.
_MOST_POINTER_TARGETS = 64
_LOADERS_LISTS = ((DT.INIT_ARRAY, DT.INIT_ARRAYSZ), (DT.FINI_ARRAY, DT.FINI_ARRAYSZ))


class StackUse(NamedTuple):
    """Of one function, in its deepest version and IFUNC variant."""

    certain: int  # on every path that returns
    deepest: int | Problem
    stack_arguments: int | None  # None where they cannot be counted
    needs_wipe: bool  # False if it wipes for itself, only returns a constant, or never returns
    is_plain: bool  # it is seen to keep to the psABI, and not to mind a frame above it

    def goes_past(self, size: int) -> bool:
        return self.needs_wipe and (isinstance(self.deepest, Problem) or self.deepest > size)

    def either(self, other: "StackUse") -> "StackUse":
        if isinstance(self.deepest, Problem) or isinstance(other.deepest, Problem):
            deepest = self.deepest if isinstance(self.deepest, Problem) else other.deepest
        else:
            deepest = max(self.deepest, other.deepest)
        ours, theirs = self.stack_arguments, other.stack_arguments
        arguments = None if ours is None or theirs is None else max(ours, theirs)
        needs_wipe, is_plain = self.needs_wipe or other.needs_wipe, self.is_plain and other.is_plain
        return StackUse(min(self.certain, other.certain), deepest, arguments, needs_wipe, is_plain)


class Dependency(NamedTuple):
    sha256: str
    functions: dict[str, StackUse]
    # The functions whose address its data may hold or its code may return. None if it has none that needs a wipe.
    behind_pointers: StackUse | None


def analyse_dependency(
    path: Path, wanted: Collection[str], assumptions: Assumptions, is_further: Callable[[str], bool], processes: int
) -> Dependency:
    """`is_further` says whether one of its own imports may come from yet another dependency."""
    image = read_library(path)
    frames, exports = UnwindTables(image), [symbol for _, symbol in image.exports if symbol.name in wanted]
    is_used = any(symbol.defined and symbol.name in wanted for symbol in image.symbols)
    manifest = read_manifest(image)
    wrapped = {at for n, entry in manifest.entries for at in (manifest.code + n, entry.real)} if manifest else set()
    targets = _pointer_targets(image) if is_used else set()
    are_followed = manifest is None and len(targets) <= _MOST_POINTER_TARGETS
    entries = {symbol.value for symbol in exports} | (targets if are_followed else set())
    program = analyse(image, frames, entries, only_entries=True, processes=processes)
    depths = _Depths(program, assumptions, is_further, are_followed, wrapped)

    functions: dict[str, StackUse] = {}
    for symbol in exports:
        choices = program.implementations.get(symbol.value, ()) if symbol.type == IFUNC else [symbol.value]
        use = depths.of_any(choices) or _unknown(Problem("an IFUNC whose choices are not known", symbol.value))
        functions[symbol.name] = use.either(functions.get(symbol.name, use))
    if manifest:  # each pointer that gets out of it leads to a trampoline, or its own report says why not
        behind_pointers = None
    elif are_followed:
        behind_pointers = depths.of_any(at for at in sorted(targets) if depths.of(at).needs_wipe)
    else:
        behind_pointers = _unknown(Problem(f"{len(targets):,} functions behind pointers, the first", min(targets)))
    return Dependency(hashlib.sha256(image.data).hexdigest(), functions, behind_pointers)


def _unknown(why: Problem) -> StackUse:
    return StackUse(0, why, None, needs_wipe=True, is_plain=False)


def _pointer_targets(image: Image) -> set[int]:
    """The code whose address is taken, other than by the PLT and the lists of constructors and destructors."""
    tags = image.tags
    lists = [range(tags.get(start, 0), tags.get(start, 0) + tags.get(size, 0)) for start, size in _LOADERS_LISTS]
    cells = (cell for cell, relocation in image.relocations.items() if relocation.type != R.JUMP_SLOT)
    cells = (cell for cell in cells if not image.is_listing(cell) and not any(cell in each for each in lists))
    taken = {*map(image.pointer_at, cells), *scan_address_loads(image).values()}
    return {address for address in taken if address is not None and image.is_code(address)}


class _Depths:
    def __init__(
        self,
        program: Program,
        assumptions: Assumptions,
        is_further: Callable[[str], bool],
        follows_pointers: bool,
        wrapped: Collection[int],
    ) -> None:
        self._program, self._assumptions, self._wrapped = program, assumptions, wrapped
        self._is_further, self._follows_pointers = is_further, follows_pointers
        self._reach: dict[int, Reach] = find_reach(program, assumptions)
        self._reserves = find_reserves(program, assumptions, self._reach)

    def of_any(self, addresses: Iterable[int]) -> StackUse | None:
        found = None
        for use in map(self.of, addresses):
            found = use.either(found or use)
        return found

    def of(self, address: int) -> StackUse:
        function, reach, bound = self._program.functions[address], self._reach[address], self._bounds[address]
        ends = not (function.returns or reach.unwinds or reach.lost)
        is_unusual = reach.needs_caller or function.lost or function.foreign_convention or function.saves_scratch
        return StackUse(
            certain=self._reserves.functions[address].certain,
            deepest=bound if isinstance(bound, Problem) else bound.size,
            stack_arguments=None if reach.hidden_arguments or reach.indexes_frame else reach.stack_arguments,
            needs_wipe=not (address in self._wrapped or reach.is_constant or ends),
            is_plain=not (is_unusual or function.inputs),
        )

    @cached_property
    def _bounds(self) -> dict[int, Bound]:
        functions, dying = dict(self._program.functions), self._reserves.dying_calls
        for address, function in functions.items():
            problems = (self._unfollowed(call) for call in function.calls if call.address not in dying)
            if not function.lost and (problem := next(filter(None, problems), None)):
                functions[address] = replace(function, lost=problem)
        program = replace(self._program, functions=functions)
        return find_bounds(program, self._assumptions, find_reach(program, self._assumptions), dying)

    def _unfollowed(self, call: CallSite) -> Problem | None:
        if call.is_open and not self._follows_pointers:
            return Problem("a call through an open pointer", call.address)
        names = [*call.imports, *(sorted(self._program.escaping_imports) if call.is_open else ())]
        further = next((name for name in names if not libc.is_known(name) and self._is_further(name)), None)
        return Problem(f"a call to {further} in a further library", call.address) if further else None
