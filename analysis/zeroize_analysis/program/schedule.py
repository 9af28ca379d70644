"""Walks every function that the library can run, and settles where its pointers lead."""

import sys
from collections.abc import Callable, Collection, Iterable

from zeroize_analysis.elf.image import FUNC, IFUNC, NOTYPE, Image, R
from zeroize_analysis.elf.unwind import UnwindTables
from zeroize_analysis.facts import CallSite, Function, Problem, Program, RegisterEffects
from zeroize_analysis.x86_64.decode import IN_MMX, IN_X87, IN_XMM6_TO_15, NAMES, R8, R9, RCX, Decoder
from zeroize_analysis.x86_64.effects import Flows
from zeroize_analysis.x86_64.scan import LEA_SIZE
from zeroize_analysis.x86_64.targets import Targets
from zeroize_analysis.x86_64.values import Address
from zeroize_analysis.x86_64.walk import Trace, Transfer, walk

from .pointers import Pointee, Pointers
from .switches import EngineError, jump_targets

# A callee is walked in the middle of its caller; Python's own frames do not use the C stack.
_RECURSION_LIMIT = 2_000_000
DeclaredTargets = Callable[[int], Collection[int] | None]


def function_names(image: Image) -> dict[int, str]:
    local = {s.value: s.name for s in image.local_symbols if s.type == FUNC and s.defined and s.name}
    return local | {symbol.value: symbol.full_name for _, symbol in reversed(image.exports)}


def analyse(
    image: Image,
    frames: UnwindTables,
    entries: Iterable[int] = (),
    declared_targets: DeclaredTargets = lambda _: None,
    also: Iterable[int] = (),
    only_entries: bool = False,
    large_frame: int = 4096,
) -> Program:
    """`entries` and `also` are functions on the user's word; `declared_targets` says where one's pointer calls lead.

    With `only_entries` nothing else is looked at, and so every pointer counts as open.
    A frame of `large_frame` bytes or more that only some paths make counts as a marked write to rsp.
    """
    targets = Targets(image, frames, Decoder(image))
    targets.starts |= {*(entries := set(entries)), *also}
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(_RECURSION_LIMIT)
    try:
        survey = _Survey(targets, entries, only_entries, large_frame)
        if not only_entries and survey.consult_angr():
            survey = _Survey(targets, entries, only_entries, large_frame)
        return survey.conclude(declared_targets)
    finally:
        sys.setrecursionlimit(limit)


class _Survey:
    def __init__(self, targets: Targets, entries: set[int], only_entries: bool, large_frame: int) -> None:
        self.large_frame = large_frame
        self.targets, self.image, self.only_entries = targets, targets.image, only_entries
        self.entries, self.flows = entries, Flows()
        self.traces: dict[int, Trace] = {}
        self.started: set[int] = set()
        self.visited: set[int] = set()
        self.notes: list[str] = []
        relocations = self.image.relocations
        self.resolvers = {r.addend for r in relocations.values() if r.type == R.IRELATIVE}
        self.resolvers |= {symbol.value for _, symbol in self.image.exports if symbol.type == IFUNC}
        cells = [cell for cell, relocation in relocations.items() if relocation.type != R.JUMP_SLOT]
        self.in_data = {target for cell in cells if (target := self.image.pointer_at(cell)) is not None}
        for root in sorted(entries if only_entries else entries | self.resolvers | self.known_functions()):
            self.trace(root)
        # What is left has neither a symbol nor an FDE: data among the code, a label, or a function after all.
        self.doubtful: set[int] = set()
        while not only_entries and (unseen := self.taken_code() - self.started - self.doubtful):
            for address in sorted(unseen):
                self.doubtful.add(address)
                if self.may_be_function(address):
                    self.trace(address)

    def known_functions(self) -> set[int]:
        described = {start for start in self.targets.starts if self.targets.direct(start).slot is None}
        return described | {symbol.value for _, symbol in self.image.exports}

    def taken_code(self) -> set[int]:
        return set(filter(self.image.is_code, self.in_data | self.flows.loads.keys() | self.flows.computed.keys()))

    def may_be_function(self, address: int) -> bool:
        frame = self.targets.frames.at(address)
        if address in self.targets.starts or self.targets.direct(address).slot is not None:
            return address in self.targets.starts
        if frame or address in self.visited or (address in self.flows.pinned and address in self.flows.loads):
            return False
        return walk(address, self.targets, Flows(), self.traces.get, self.large_frame).is_plausible

    def trace(self, address: int) -> Trace | None:
        if address not in self.started:
            self.started.add(address)
            self.traces[address] = trace = walk(address, self.targets, self.flows, self.trace, self.large_frame)
            self.visited |= trace.visited
            trace.visited = set()
        return self.traces.get(address)

    def consult_angr(self) -> bool:
        """True if angr knows of code that the walk did not reach."""
        jumps = {jump for trace in self.traces.values() for jump in trace.switches}
        if not jumps:
            return False
        try:
            found = jump_targets(self.image, {self.targets.extent(jump) for jump in jumps})
        except EngineError as error:
            self.notes.append(f"angr failed ({error}), so jump tables were read without its second opinion")
            return False
        for jump in jumps & found.keys():
            if missed := found[jump] - self.visited:
                self.targets.extra_cases[jump] |= missed & self.targets.instruction_starts(*self.targets.extent(jump))
        return any(self.targets.extra_cases.values())

    def conclude(self, declared_targets: DeclaredTargets) -> Program:
        sites = [site for trace in self.traces.values() for site in trace.sites.values()]
        self.find_unvisited_loads()
        pointers = Pointers(self.image, self.flows, {value for site in sites for value in site.pointers if value})
        taken = self.taken_code()
        functions = {
            address: self.function(address, trace, pointers, declared_targets(address))
            for address, trace in sorted(self.traces.items())
        }
        taken &= functions.keys()
        public = {symbol.value for _, symbol in self.image.exports} | self.entries
        return Program(
            functions=functions,
            names=function_names(self.image),
            taken=frozenset(taken),
            escaping=frozenset(taken & (pointers.leaked | public)),
            escaping_imports=frozenset(self.escaping_imports(pointers.leaked)),
            pinned=self.pinned(functions, taken),
            address_loads={address: tuple(sorted(self.flows.loads.get(address, ()))) for address in taken},
            implementations={
                resolver: tuple(sorted(self.traces[resolver].returned & functions.keys()))
                for resolver in self.resolvers & self.traces.keys()
            },
            instructions=frozenset(self.visited),
            leaders=frozenset(self.flows.leaders | self.taken_code()),
            notes=tuple(self.notes),
        )

    def find_unvisited_loads(self) -> None:
        """Every taken address of a function must agree, also one in code that the walk could not reach."""
        for after, target in self.targets.address_loads.items():
            if target in self.traces and after - LEA_SIZE not in self.visited:
                self.flows.loads[target].add(after)
                self.flows.leak(Address(frozenset([target])))

    def pinned(self, functions: dict[int, Function], taken: set[int]) -> dict[int, Problem]:
        found = self.flows.pinned | self.flows.computed
        called = {callee for function in functions.values() for call in function.calls for callee in call.functions}
        for address in (taken & self.doubtful) - called - self.targets.starts:
            found[address] = Problem("neither a symbol nor unwind information shows that a function starts", address)
        for _, symbol in self.image.exports:
            trace = self.traces.get(symbol.value)
            undescribed = symbol.type == NOTYPE and not self.targets.frames.at(symbol.value)
            if undescribed and symbol.value not in self.entries and not (trace and trace.is_plausible):
                found[symbol.value] = Problem("the symbol has no type, and may be data", symbol.value)
        for cell, relocation in self.image.relocations.items():
            if relocation.type == R.DIRECT and relocation.addend:
                base = self.image.symbols[relocation.symbol].value
                found |= dict.fromkeys((base, base + relocation.addend), Problem("a pointer is made from it", cell))
        return {address: why for address, why in found.items() if address in functions}

    def escaping_imports(self, leaked: set[Pointee]) -> set[str]:
        return {symbol.name for symbol in self.image.symbols if symbol.type == FUNC and symbol.name in leaked}

    def function(self, address: int, trace: Trace, pointers: Pointers, declared: Collection[int] | None) -> Function:
        effects, exit = trace.effects, trace.exit
        calls = tuple(self.call(at, site, trace, pointers, declared) for at, site in sorted(trace.sites.items()))
        return Function(
            address=address,
            depth=effects.depth,
            certain_depth=exit.reached if exit else 0,
            calls=calls,
            marked_writes=tuple(sorted(effects.marks)),
            releases=tuple(sorted(effects.releases)),
            returns_at=tuple(sorted(trace.returns_at)),
            returns=exit is not None or trace.lost is not None,
            register_effects=exit.register_effects if exit and not trace.lost else RegisterEffects(0, -1, 0),
            preserved=frozenset(NAMES[number] for number in trace.preserved),
            saves_xmm6_to_15=effects.saves_xmm6_to_15
            or bool(exit and not exit.register_effects.computed & IN_XMM6_TO_15),
            saves_scratch={RCX, R8, R9} <= effects.pushed_scratch & trace.preserved,
            foreign_convention=trace.unrestored or effects.reads_undefined,
            uses_x87=bool(effects.written & (IN_X87 | IN_MMX)),
            stack_arguments=effects.stack_arguments,
            hidden_arguments=effects.hidden_arguments,
            indexes_frame=effects.indexes_frame,
            needs_caller=effects.needs_caller,
            lost=trace.lost,
            is_constant=trace.is_constant and exit is not None,
        )

    def call(
        self, address: int, site: Transfer, trace: Trace, pointers: Pointers, declared: Collection[int] | None
    ) -> CallSite:
        pointees: set[Pointee] = {to.imported or to.function for to in site.destinations}
        if site.pointers and declared is not None:
            pointees.update(declared)
        else:
            pointees.update(
                *(pointers.resolve(value) if value and not self.only_entries else {None} for value in site.pointers)
            )
        functions = {pointee for pointee in pointees if isinstance(pointee, int) and pointee in self.traces}
        imports = {pointee for pointee in pointees if isinstance(pointee, str)}
        first = next(iter(site.destinations)) if site.in_place and not site.pointers else None
        return CallSite(
            address=address,
            size=site.size,
            is_tail=site.is_tail,
            depth=site.depth,
            on_every_path=trace.exit is not None and bool(trace.exit.passed & trace.effects.bit(address)),
            returns=site.returns,
            route="pointer" if first is None else "direct" if first.slot is None else "slot",
            functions=tuple(sorted(functions)),
            imports=tuple(sorted(imports)),
            is_open=not pointees or len(pointees) > len(functions) + len(imports),
            slot=first.slot if first else None,
            is_lazy=any(to.is_lazy for to in site.destinations),
        )
