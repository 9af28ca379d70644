"""Runs the analysis on one library, under what is known about it."""

import fnmatch
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from zeroize_analysis.elf.image import IFUNC, Image
from zeroize_analysis.elf.unwind import UnwindTables
from zeroize_analysis.facts import Problem, Program
from zeroize_analysis.program.bounds import Bound, find_bounds
from zeroize_analysis.program.reach import Assumptions, Reach, find_reach
from zeroize_analysis.program.schedule import analyse, function_names
from zeroize_analysis.x86_64.detours import Window, find_detours

from zeroize_rewrite._inputs.options import Options
from zeroize_rewrite._knowledge.library import Knowledge
from zeroize_rewrite._knowledge.policy import check_names, require_match

from .allowances import Allowances
from .reserves import Reserves, find_reserves


@dataclass(frozen=True)
class AnalysedLibrary:
    path: Path
    image: Image
    frames: UnwindTables
    knowledge: Knowledge
    allowances: Allowances
    assumptions: Assumptions
    program: Program
    reach: dict[int, Reach]
    reserves: Reserves
    bounds: dict[int, Bound]
    exports: dict[int, list[str]]  # by function; an IFUNC export names each of its implementations
    table_names: dict[int, list[str]]
    windows: list[Window]

    def names(self, address: int) -> list[str]:
        return self.exports.get(address) or self.table_names.get(address) or [self.program.name(address)]

    def known_names(self) -> set[str]:
        return {name for address in self.program.functions for name in self.names(address)}


def analyse_library(path: Path, image: Image, options: Options, beside: Sequence[Path] = ()) -> AnalysedLibrary:
    frames = UnwindTables(image)
    knowledge = Knowledge(path, image, frames, options)
    allowances = Allowances(path, image, knowledge.policies, beside)
    declared, names = knowledge.pointer_targets(), function_names(image)

    def declared_targets(address: int) -> set[int] | None:
        name = names.get(address, f"sub_{address:x}")
        return set().union(*(found for glob, found in declared.items() if fnmatch.fnmatchcase(name, glob))) or None

    program = analyse(image, frames, knowledge.entries(), declared_targets, also=set().union(*declared.values()))
    windows, stuck = find_detours({at for f in program.functions.values() for at in f.marked_writes}, image, program)
    no_room = {
        address: replace(function, lost=function.lost or Problem("a write to rsp with no room for a detour", site))
        for address, function in program.functions.items()
        for site in stuck.intersection(function.marked_writes)
    }
    program = replace(program, functions={**program.functions, **no_room})
    exports: defaultdict[int, list[str]] = defaultdict(list)
    for _, symbol in image.exports:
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
    assumptions = Assumptions(allowances.of, allowances.callback, depths)
    reach = find_reach(program, assumptions)
    reserves = find_reserves(program, assumptions, reach)
    bounds = find_bounds(program, assumptions, reach, reserves.dying_calls)
    return AnalysedLibrary(
        path,
        image,
        frames,
        knowledge,
        allowances,
        assumptions,
        program,
        reach,
        reserves,
        bounds,
        dict(exports),
        table_names,
        windows,
    )


def check_user_names(libraries_analysed: Sequence[AnalysedLibrary]) -> None:
    """A name that matches nothing in any of the libraries is a typing mistake."""
    known = set().union(*(each.known_names() for each in libraries_analysed))
    imports = {symbol.name for each in libraries_analysed for symbol in each.image.symbols if not symbol.defined}
    knowledge = libraries_analysed[0].knowledge
    for option, patterns in (("--only", knowledge.options.only), ("--skip", knowledge.options.skip)):
        for pattern in patterns:
            require_match(pattern, known, option)
    for policy in knowledge.user_policies:
        check_names(policy, known, imports)
