"""Joins the summaries into a `Program`: where each call leads, and which functions a caller can get at."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import cached_property

from msgspec.structs import replace

from zeroize_analysis.elf.structures import FUNC, NOTYPE, SLOT_TYPES, R
from zeroize_analysis.elf.unknowns import unknown_parts
from zeroize_analysis.facts import CallSite, Function, Problem, Program
from zeroize_analysis.x86_64.summary import UNBALANCED, AddressUses, Summary, Transfer
from zeroize_analysis.x86_64.values import Pointer, cell_of
from zeroize_analysis.x86_64.values import address as exactly

from .arguments import read_by_callees
from .discovery import FunctionDiscovery
from .offset_tables import is_text, offset_tables
from .pointers import Pointee, Pointers
from .unexplained import describe_unexplained, find_unexplained

DeclaredTargets = Callable[[int], Collection[int] | None]

# The C run time's start files test these and call them, if the program has them.
START_UP_HOOKS = ("__gmon_start__", "_ITM_registerTMCloneTable", "_ITM_deregisterTMCloneTable", "_Jv_RegisterClasses")


class ProgramBuilder:
    def __init__(
        self, discovery: FunctionDiscovery, entries: set[int], declared_targets: DeclaredTargets, is_whole: bool
    ) -> None:
        """Without `is_whole` only some functions were walked, so any that writes a pointer may have been missed."""
        self._discovery, self._entries, self._declared_targets = discovery, entries, declared_targets
        self._image, self._targets, self._summaries = discovery.image, discovery.targets, discovery.functions
        self._is_whole = is_whole
        self._uses = self._with_unvisited_loads(discovery.uses)
        transfers = (transfer for summary in self._summaries.values() for transfer in summary.transfers.values())
        called = {pointer for transfer in transfers for pointer in transfer.pointers if pointer}
        resolvers = sorted(discovery.resolvers & self._summaries.keys())
        self._choices = {at: self._summaries[at].returned for at in resolvers}
        self._pointers = Pointers(self._image, self._uses, called, self._choices)

    def program(self, names: Mapping[int, str]) -> Program:
        discovery = self._discovery
        functions = {address: self._function(summary) for address, summary in self._summaries.items()}
        for address, problem in read_by_callees(functions, self._summaries).items():
            if not functions[address].hidden_arguments:
                functions[address] = replace(functions[address], hidden_arguments=problem)
        loads = defaultdict(list)
        for end, target in sorted(self._uses.loads.items()):
            loads[target].append(end)
        leaked = {pointee for pointee in self._pointers.leaked if isinstance(pointee, int)}
        by_offset = self._leaked_by_offset(leaked)
        taken_code = discovery.taken_code() | ((loads.keys() | by_offset.keys()) & functions.keys())
        parts = set[int]().union(*(summary.parts for summary in self._summaries.values()))
        taken = (taken_code - parts) & functions.keys()
        public = self._targets.exported | self._entries
        entered = taken | (public if self._is_whole else self._targets.exported)
        functions |= _without_false_inputs(functions, self._summaries, entered)
        unexplained = find_unexplained(discovery, functions, taken | public, leaked) if self._is_whole else {}
        joins = frozenset(taken_code.union(*(summary.joins for summary in self._summaries.values())))
        return Program(
            functions=functions,
            names=names,
            taken=frozenset(taken),
            escaping=frozenset(taken & (leaked | public | by_offset.keys())),
            escaping_imports=frozenset(self._escaping_imports(leaked)),
            pinned={at: why for at, why in sorted((by_offset | self._pinned(functions)).items()) if at in functions},
            address_loads={address: tuple(loads[address]) for address in sorted(taken)},
            implementations={resolver: self._implementations(resolver) for resolver in self._choices},
            instructions=frozenset(discovery.instructions),
            joins=joins,
            leaders=joins.union(
                call.address + call.size for each in functions.values() for call in each.calls if not call.is_tail
            ),
            notes=(*unknown_parts(self._image), *discovery.notes, *describe_unexplained(unexplained, names)),
            unexplained=unexplained,
            bodies={} if self._is_whole else {at: summary.instructions for at, summary in self._summaries.items()},
        )

    def _with_unvisited_loads(self, uses: AddressUses) -> AddressUses:
        """An address that is taken in code which the walk could not reach gets out, and must agree with the others."""
        scanned = self._targets.address_loads.items()
        unvisited = {end: target for end, target in scanned if end not in uses.loads}
        of_functions = {end: target for end, target in unvisited.items() if target in self._summaries}
        leaked = uses.leaked | set(map(exactly, unvisited.values()))
        return replace(uses, loads={**uses.loads, **of_functions}, leaked=leaked)

    def _leaked_by_offset(self, leaked: set[int]) -> dict[int, Problem]:
        uses = self._uses
        tables = {*uses.loads.values(), *self._discovery.in_data, *leaked} - uses.called_tables
        tables = (tables | uses.leaked_tables) - uses.switch_tables - self._discovery.instructions
        found: dict[int, Problem] = {}
        for table, functions in offset_tables(self._targets, sorted(tables), self._summaries).items():
            is_chance = len(functions) == 1 and is_text(self._image, next(iter(functions.values())).address)
            if table in uses.leaked_tables or not is_chance:
                found = functions | found
        return found

    def _escaping_imports(self, leaked: set[int]) -> set[str]:
        """An import has no type if its library was not there at link time."""
        names = {s.name for s in self._image.symbols if s.type in (FUNC, NOTYPE) and s.name in self._pointers.leaked}
        destinations = (self._targets.direct(address) for address in leaked if self._image.is_code(address))
        return (names | {to.imported for to in destinations if to.imported}).difference(START_UP_HOOKS)

    def _implementations(self, resolver: int) -> tuple[int, ...]:
        """What an IFUNC resolver may choose. A choice that is missed is still an entry point, since it escapes."""
        chosen = set[Pointee]().union(*(self._pointers.resolve(p) for p in self._choices[resolver] if p))
        return tuple(sorted(at for at in chosen if isinstance(at, int) and at in self._summaries))

    def _pinned(self, functions: dict[int, Function]) -> dict[int, Problem]:
        found = {**self._uses.pinned, **self._uses.computed}
        called = {callee for function in functions.values() for callee in function.callees}
        for address in self._discovery.doubtful - called:
            found[address] = Problem("neither a symbol nor unwind information shows that a function starts", address)
        for _, symbol in self._image.exports:
            summary = self._summaries.get(symbol.value)
            undescribed = symbol.type == NOTYPE and not self._targets.frames.at(symbol.value)
            if undescribed and symbol.value not in self._entries and not (summary and summary.is_plausible):
                found[symbol.value] = Problem("the symbol has no type, and may be data", symbol.value)
        for cell, relocation in self._image.relocations.items():
            symbol = self._image.symbols[relocation.symbol]
            if relocation.type == R.DIRECT and relocation.addend and symbol.defined:
                made = Problem("a pointer is made from it", cell)
                found |= dict.fromkeys((symbol.value, symbol.value + relocation.addend), made)
            elif relocation.type in (R.DIRECT, *SLOT_TYPES) and symbol.defined and not symbol.is_global:
                found[symbol.value] = Problem("a pointer is made from a local symbol", cell)
        return found

    def _function(self, summary: Summary) -> Function:
        declared = self._declared_targets(summary.function.address)
        calls, lost = [], summary.function.lost or self._missed_code(summary)
        for address, transfer in sorted(summary.transfers.items()):
            pointees = self._pointees(transfer, declared)
            calls.append(self._call(address, transfer, pointees))
            if not transfer.is_tail and any(map(self._is_unknown_code, pointees)):
                lost = lost or Problem("a call through a pointer to code that does not behave as a function", address)
        return replace(summary.function, calls=tuple(calls), lost=lost)

    def _missed_code(self, summary: Summary) -> Problem | None:
        """Finds a path that the walk ruled out, and that the other summaries show can be taken after all."""
        for site, target in sorted(summary.ruled_out.items()):
            other = self._summaries.get(target)
            if other and other.function.lost and other.function.lost.reason == UNBALANCED:
                return Problem("a path that runs on into the middle of another function", site)
        for jump in sorted(summary.framed_jumps):
            frame = self._targets.frames.at(jump)
            if frame and (label := self._unreached_labels.get(frame.row(jump).depth)):
                return Problem(f"a jump that may lead to the label {label:#x}, whose function is not known", jump)
        return None

    @cached_property
    def _unreached_labels(self) -> dict[int | None, int]:
        """Code whose address is taken and that no walk came to, by the depth of the frame that it runs in."""
        targets, found = self._targets, dict[int | None, int]()
        unreached = self._discovery.taken_code() - self._discovery.instructions - self._uses.pinned.keys()
        for address in sorted(unreached) if self._is_whole else ():
            if (frame := targets.frames.at(address)) and address in targets.instruction_starts(frame.start, frame.end):
                found.setdefault(frame.row(address).depth, address)
        return found

    def _is_unknown_code(self, pointee: Pointee) -> bool:
        if not self._is_whole or not isinstance(pointee, int) or pointee in self._summaries:
            return False
        return self._image.is_code(pointee) and not self._targets.is_function(pointee)

    def _pointees(self, transfer: Transfer, declared: Collection[int] | None) -> set[Pointee]:
        found: set[Pointee] = {to.imported or to.function for to in transfer.destinations}
        if transfer.pointers and declared is not None:
            return found.union(declared)
        for pointer in transfer.pointers:
            pointees = self._pointers.resolve(pointer) if pointer and self._is_settled(pointer) else {None}
            found.update(map(self._past_plt, pointees))
        return found

    def _is_settled(self, pointer: Pointer) -> bool:
        cell = cell_of(pointer)
        return self._is_whole or (cell is not None and self._image.is_slot(cell))

    def _past_plt(self, pointee: Pointee) -> Pointee:
        if isinstance(pointee, int) and pointee not in self._summaries and self._image.is_code(pointee):
            return self._targets.direct(pointee).imported or pointee
        return pointee

    def _call(self, address: int, transfer: Transfer, pointees: set[Pointee]) -> CallSite:
        functions = {pointee for pointee in pointees if isinstance(pointee, int) and pointee in self._summaries}
        imports = {pointee for pointee in pointees if isinstance(pointee, str)}
        named = next(iter(transfer.destinations)) if transfer.in_place and not transfer.pointers else None
        return CallSite(
            address=address,
            size=transfer.size,
            is_tail=transfer.is_tail,
            depth=transfer.depth,
            on_every_path=transfer.on_every_path,
            returns=transfer.returns,
            route="pointer" if named is None else "direct" if named.slot is None else "slot",
            functions=tuple(sorted(functions)),
            imports=tuple(sorted(imports)),
            is_open=not pointees or len(pointees) > len(functions) + len(imports),
            slot=named.slot if named else None,
            is_lazy=any(to.is_lazy for to in transfer.destinations) or any(map(self._is_lazy, transfer.pointers)),
            floats=transfer.floats,
            format_may_go_deep=transfer.format_may_go_deep,
            fits_registers=transfer.fits_registers and named is not None,
            cold_parts=self._other_extents(address, transfer.labels),
        )

    def _other_extents(self, jump: int, labels: Collection[int]) -> tuple[tuple[int, int], ...]:
        start, end = self._targets.extent(jump) if labels else (0, 0)
        return tuple(sorted({self._targets.extent(label) for label in labels if not start < label < end}))

    def _is_lazy(self, pointer: Pointer | None) -> bool:
        """A slot for one of the library's own IFUNCs counts as a pointer, and is bound as any other slot is."""
        cell = cell_of(pointer)
        relocation = None if cell is None else self._image.relocations.get(cell)
        return relocation is not None and relocation.type == R.JUMP_SLOT and self._image.binds_lazily


def _without_false_inputs(
    functions: Mapping[int, Function], summaries: Mapping[int, Summary], entered: Collection[int]
) -> dict[int, Function]:
    """Assembly may give a later part of a function an FDE of its own, which is then taken for a function.

    A read of r11 is no argument where only some paths leave r11 as it came. Such a part sees just those paths, so it
    is judged as the functions that jump to it judge the same instruction.
    """
    callers = defaultdict(list)
    for address, function in functions.items():
        for call in function.calls:
            for callee in call.functions:
                callers[callee].append((summaries[address], call))
    found = {}
    for address, function in functions.items():
        read = summaries[address].reads_r11
        if read is None or function.foreign_convention != read or address in entered or not callers[address]:
            continue
        if all(call.is_tail and read.address in by.instructions and not by.reads_r11 for by, call in callers[address]):
            found[address] = replace(function, foreign_convention=None)
    return found
