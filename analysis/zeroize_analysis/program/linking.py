"""Joins the summaries into a `Program`: where each call leads, and which functions a caller can get at."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from zeroize_analysis.elf.image import FUNC, NOTYPE, R
from zeroize_analysis.elf.unknowns import unknown_parts
from zeroize_analysis.facts import CallSite, Function, Problem, Program
from zeroize_analysis.x86_64.summary import AddressUses, Summary, Transfer
from zeroize_analysis.x86_64.values import address as exactly

from .pointers import Pointee, Pointers
from .survey import Survey

DeclaredTargets = Callable[[int], Collection[int] | None]


class Linker:
    def __init__(self, survey: Survey, entries: set[int], declared_targets: DeclaredTargets, is_whole: bool) -> None:
        self._survey, self._entries, self._declared_targets, self._is_whole = (
            survey,
            entries,
            declared_targets,
            is_whole,
        )
        self._image, self._targets, self._summaries = survey.image, survey.targets, survey.functions
        self._uses = self._with_unvisited_loads(survey.uses)
        transfers = (transfer for summary in self._summaries.values() for transfer in summary.transfers.values())
        self._pointers = Pointers(self._image, self._uses, {p for each in transfers for p in each.pointers if p})

    def program(self, names: Mapping[int, str]) -> Program:
        survey, leaked = self._survey, self._pointers.leaked
        functions = {address: self._function(summary) for address, summary in self._summaries.items()}
        loads = defaultdict(list)
        for end, target in sorted(self._uses.loads.items()):
            loads[target].append(end)
        taken_code = survey.taken_code() | (loads.keys() & functions.keys())
        taken = taken_code & functions.keys()
        public = {symbol.value for _, symbol in self._image.exports} | self._entries
        return Program(
            functions=functions,
            names=names,
            taken=frozenset(taken),
            escaping=frozenset(taken & (leaked | public)),
            escaping_imports=frozenset(s.name for s in self._image.symbols if s.type == FUNC and s.name in leaked),
            pinned=self._pinned(functions),
            address_loads={address: tuple(loads[address]) for address in sorted(taken)},
            implementations={
                resolver: tuple(sorted(self._summaries[resolver].returned & functions.keys()))
                for resolver in sorted(survey.resolvers & functions.keys())
            },
            instructions=frozenset(survey.instructions),
            leaders=frozenset(taken_code.union(*(summary.leaders for summary in self._summaries.values()))),
            notes=(*unknown_parts(self._image), *survey.notes),
        )

    def _with_unvisited_loads(self, uses: AddressUses) -> AddressUses:
        """Every taken address of a function must agree, also one in code that the walk could not reach."""
        scanned = self._targets.address_loads.items()
        unvisited = {end: target for end, target in scanned if target in self._summaries and end not in uses.loads}
        return replace(
            uses, loads={**uses.loads, **unvisited}, leaked=uses.leaked | {*map(exactly, unvisited.values())}
        )

    def _pinned(self, functions: dict[int, Function]) -> dict[int, Problem]:
        found = {**self._uses.pinned, **self._uses.computed}
        called = {callee for function in functions.values() for call in function.calls for callee in call.functions}
        for address in self._survey.doubtful - called:
            found[address] = Problem("neither a symbol nor unwind information shows that a function starts", address)
        for _, symbol in self._image.exports:
            summary = self._summaries.get(symbol.value)
            undescribed = symbol.type == NOTYPE and not self._targets.frames.at(symbol.value)
            if undescribed and symbol.value not in self._entries and not (summary and summary.is_plausible):
                found[symbol.value] = Problem("the symbol has no type, and may be data", symbol.value)
        for cell, relocation in self._image.relocations.items():
            if relocation.type == R.DIRECT and relocation.addend:
                base = self._image.symbols[relocation.symbol].value
                found |= dict.fromkeys((base, base + relocation.addend), Problem("a pointer is made from it", cell))
        return {address: why for address, why in sorted(found.items()) if address in functions}

    def _function(self, summary: Summary) -> Function:
        declared = self._declared_targets(summary.function.address)
        calls = (self._call(address, transfer, declared) for address, transfer in sorted(summary.transfers.items()))
        return replace(summary.function, calls=tuple(calls))

    def _call(self, address: int, transfer: Transfer, declared: Collection[int] | None) -> CallSite:
        pointees: set[Pointee] = {to.imported or to.function for to in transfer.destinations}
        if transfer.pointers and declared is not None:
            pointees.update(declared)
        else:
            for pointer in transfer.pointers:
                pointees |= self._pointers.resolve(pointer) if pointer and self._is_whole else {None}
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
            is_lazy=any(to.is_lazy for to in transfer.destinations),
        )
