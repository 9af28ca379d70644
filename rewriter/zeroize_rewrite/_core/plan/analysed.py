"""Runs the analysis on one library, under what is known about it."""

import dataclasses
import fnmatch
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from msgspec.structs import replace
from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import DT, IFUNC
from zeroize_analysis.elf.unwind import UnwindTables
from zeroize_analysis.facts import SWITCHES_STACK, CallSite, Problem, Program
from zeroize_analysis.program.graph import callees_first
from zeroize_analysis.program.pipeline import analyse, function_names
from zeroize_analysis.program.reach import Assumptions
from zeroize_analysis.workers import ahead
from zeroize_analysis.x86_64.detours import Room
from zeroize_analysis.x86_64.summary import ANY_EFFECTS
from zeroize_patches.caller_specs import KnownCallers
from zeroize_patches.x86_64.abi import VOID

from zeroize_rewrite._core.groups import MEMBER_ALLOWANCE, Membership
from zeroize_rewrite._core.knowledge.library import Knowledge
from zeroize_rewrite._core.knowledge.policy import check_names, check_release_names, require_match
from zeroize_rewrite._core.knowledge.prototype import Prototype
from zeroize_rewrite._core.knowledge.releases import KnownAllocators, find_release_functions
from zeroize_rewrite._core.options import SLACK, Options
from zeroize_rewrite._progress import SILENT, Progress
from zeroize_rewrite._system.root import Needs

from .allowances import Allowances, handler_allowance
from .budget import Budget, member_slack, plan_budget
from .constructors import has_work_of_its_own, loader_functions
from .leaving_imports import LEAVING
from .part import Part, choose_part, fit_to_part

# Stands for every function whose address escapes, since an open pointer may lead to any of them.
_ANYWHERE = -1


@dataclass(frozen=True)
class AnalysedLibrary:
    path: Path
    image: Image
    frames: UnwindTables
    options: Options
    knowledge: Knowledge
    allowances: Allowances
    handler_allowance: int
    budget: Budget
    assumptions: Assumptions
    program: Program
    room: Room
    exports: dict[int, list[str]]  # by function; an IFUNC export names each of its implementations
    table_names: dict[int, list[str]]
    part: Part | None = None
    membership: Membership | None = None
    allocators: KnownAllocators = dataclasses.field(default_factory=KnownAllocators)
    known_callers: KnownCallers | None = None
    is_for_run: bool = False  # it is meant for a process in which `run` sees every signal handler

    @cached_property
    def public(self) -> frozenset[int]:
        """The functions that code outside the boundary can call."""
        if self.part:
            return self.part.selection.members if self.part.entries is None else self.part.entries
        found = self._offered | self.constructors
        return found | self.destructors.difference(self.program.pinned) if self.options.isolate_heap else found

    @cached_property
    def _offered(self) -> frozenset[int]:
        return frozenset(self.exports.keys() | self.program.escaping | self.knowledge.entries())

    @cached_property
    def constructors(self) -> frozenset[int]:
        """The entry points that only the loader calls, destructors too. A protected heap is not ready for them."""
        if self.part or self.options.isolate_heap:
            return frozenset()
        found = loader_functions(self.image, self.program) - self._offered
        return frozenset(address for address in found if has_work_of_its_own(self.image, self.program, address))

    @cached_property
    def destructors(self) -> frozenset[int]:
        """The functions in DT_FINI_ARRAY, unless the added code may have to replace one of them."""
        image = self.image
        start = image.tags.get(DT.FINI_ARRAY, 0)
        is_free = DT.FINI in image.tags or self.options.isolate_heap
        cells = range(start, start + image.tags.get(DT.FINI_ARRAYSZ, 0), 8) if is_free else ()
        return frozenset(at for cell in cells if (at := image.pointer_at(cell)) and at in self.program.functions)

    @cached_property
    def called_by_loader(self) -> frozenset[int]:
        """The constructors and destructors that are no entry points."""
        return loader_functions(self.image, self.program) - self.public

    @cached_property
    def leaving(self) -> frozenset[int]:
        """The functions that can reach a wait or a call that does not come back: here, in the group or a callback."""
        functions, callers = self.program.functions, defaultdict[int, list[int]](list)
        callers.update({address: [_ANYWHERE] for address in self.program.escaping})
        for address, function in functions.items():
            for call in function.calls:
                for callee in (*call.functions, _ANYWHERE) if call.is_open else call.functions:
                    callers[callee].append(address)

        def leaves(call: CallSite) -> bool:
            in_group = self.membership and any(map(self.membership.may_define, call.imports))
            return bool(in_group) or (call.is_open and not self.part) or any(name in LEAVING for name in call.imports)

        first = [address for address, function in functions.items() if any(map(leaves, function.calls))]
        return frozenset(callees_first(first, lambda address: iter(callers[address]))) - {_ANYWHERE}

    @cached_property
    def stack_switch(self) -> Problem | None:
        problems = (function.lost for function in self.program.functions.values())
        return next((problem for problem in problems if problem and problem.reason == SWITCHES_STACK), None)

    def names(self, address: int) -> list[str]:
        return self.exports.get(address) or self.table_names.get(address) or [self.program.name(address)]

    def known_names(self) -> set[str]:
        return {name for address in self.program.functions for name in self.names(address)}

    def prototype(self, address: int) -> Prototype | None:
        if address in self._only_for_loader:
            return Prototype(VOID, 0, False, "the loader")
        return self.knowledge.prototype(address, self.names(address))

    @cached_property
    def _only_for_loader(self) -> frozenset[int]:
        return self.constructors.difference(*(function.callees for function in self.program.functions.values()))

    def reachable(self, roots: Iterable[int]) -> frozenset[int]:
        def callees(address: int) -> Iterator[int]:
            if address == _ANYWHERE:
                yield from self.program.escaping
                return
            for call in self.program.functions[address].calls:
                yield from call.functions
                if call.is_open:
                    yield _ANYWHERE

        return frozenset(callees_first(roots, callees)) - {_ANYWHERE}


def analyse_library(
    path: Path,
    image: Image,
    options: Options,
    beside: Sequence[Path] = (),
    progress: Progress = SILENT,
    processes: int = 1,
    needs: Needs | None = None,
    membership: Membership | None = None,
) -> AnalysedLibrary:
    frames = UnwindTables(image)
    knowledge = Knowledge(path, image, frames, options)
    allocators = find_release_functions(path, image, knowledge)
    part = choose_part(path, image, frames, knowledge, options, may_be_empty=allocators.names is not None)
    as_imports = part.as_imports if part else {}
    declared, names = knowledge.pointer_targets(), function_names(image)

    def declared_targets(address: int) -> set[int] | None:
        name = names.get(address, f"sub_{address:x}")
        return set().union(*(found for glob, found in declared.items() if fnmatch.fnmatchcase(name, glob))) or None

    handler = handler_allowance(knowledge.policies)
    membership = None if part else membership
    slack = member_slack(bool(membership.imports), image.binds_lazily) if membership else SLACK
    budget, also = plan_budget(options, handler, slack), set[int]().union(*declared.values())
    in_group = (membership.imports if membership else frozenset()).__contains__  # it must be pickled
    find_allowances = partial(
        Allowances, path, image, knowledge.policies, beside, needs, as_imports.values(), processes, in_group
    )
    with ahead(find_allowances, forks=processes > 1) as found_allowances:
        program = analyse(
            image,
            frames,
            part.selection.members | also if part else knowledge.entries(),
            declared_targets,
            also,
            only_entries=part is not None,
            as_imports=as_imports,
            consults_angr=True,
            large_frame=budget.large_frame,
            processes=processes,
            advance=progress.advance,
        )
        allowances = found_allowances()
    allowances.share_c_depths()
    exports: defaultdict[int, list[str]] = defaultdict(list)
    for symbol in (symbol for _, symbol in image.exports if not part or symbol.value in program.functions):
        chosen = program.implementations.get(symbol.value) if symbol.type == IFUNC else None
        for address in chosen or (symbol.value,):
            exports[address].append(symbol.full_name)
    for aliases in exports.values():
        aliases.sort(key=lambda name: ("@" in name, name.startswith("_"), name))
    depths, table_names = {}, knowledge.table_names()
    if any(rule.depth is not None for policy in knowledge.policies for rule in policy.functions):
        rules = {
            address: knowledge.rule(exports.get(address) or table_names.get(address) or [program.name(address)])
            for address in program.functions
        }
        depths = {address: rule.depth for address, rule in rules.items() if rule.depth is not None}
    program, room = with_room(image, program, part, depths)

    def allowance(name: str) -> int:
        return max(allowances.of(name), MEMBER_ALLOWANCE if membership and membership.may_define(name) else 0)

    return AnalysedLibrary(
        path=path,
        image=image,
        frames=frames,
        options=options,
        knowledge=knowledge,
        allowances=allowances,
        handler_allowance=handler,
        budget=budget,
        assumptions=Assumptions(allowance, allowances.callback, depths),
        program=program,
        room=room,
        exports=dict(exports),
        table_names=table_names,
        part=part,
        membership=membership,
        allocators=allocators,
    )


def inferring_nothing(library: AnalysedLibrary, entry_points: Collection[int]) -> AnalysedLibrary:
    """Takes it that these entry points may return, read any stack argument, and use any result register."""
    functions = dict(library.program.functions)
    for address in entry_points:
        hidden = Problem("its real code ran otherwise behind a frame", address)
        functions[address] = replace(
            functions[address], returns=True, hidden_arguments=hidden, register_effects=ANY_EFFECTS
        )
    return dataclasses.replace(library, program=replace(library.program, functions=functions))


def with_room(image: Image, program: Program, part: Part | None, declared: Collection[int]) -> tuple[Program, Room]:
    program, room = fit_to_part(image, program, part) if part else (program, Room(image, program))
    return _mark_unpatchable_rsp_writes(program, room, declared), room


def _mark_unpatchable_rsp_writes(program: Program, room: Room, declared: Collection[int]) -> Program:
    """A function's depth is unknown if one of its computed writes to rsp cannot be led through a detour."""
    lost = {
        address: replace(function, lost=function.lost or Problem("a write to rsp with no room for a detour", site))
        for address, function in program.functions.items()
        for site in (*function.marked_writes, *function.releases)
        if address not in declared and not room.fits_rsp_write(site)
    }
    return replace(program, functions={**program.functions, **lost})


def check_user_names(libraries: Sequence[AnalysedLibrary]) -> None:
    """A name that matches nothing in any of the libraries is a typing mistake."""
    known = set().union(*(each.known_names() for each in libraries))
    imports = {symbol.name for each in libraries for symbol in each.image.symbols if not symbol.defined}
    imports |= {name for each in libraries if each.part for name in each.part.as_imports.values()}
    knowledge = libraries[0].knowledge
    for option, patterns in (("--only", libraries[0].options.only), ("--skip", libraries[0].options.skip)):
        for pattern in patterns:
            require_match(pattern, known, option)
    for policy in knowledge.user_policies:
        check_names(policy, known, imports)
        check_release_names(policy, {name for each in libraries for name in each.allocators.names or ()})
