"""Runs the analysis on one library, under what is known about it."""

import fnmatch
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from zeroize_analysis.bounds import Bound, find_bounds
from zeroize_analysis.elf import IFUNC, Image
from zeroize_analysis.facts import Program
from zeroize_analysis.program import analyse, function_names
from zeroize_analysis.reach import Assumptions, Reach, find_reach
from zeroize_analysis.reserves import Reserves, find_reserves
from zeroize_analysis.unwind import Frames

from zeroize_rewrite._knowledge.policy import check_names, require_match
from zeroize_rewrite._options import Options

from .allowances import Allowances
from .knowledge import Knowledge


@dataclass(frozen=True)
class Study:
    path: Path
    image: Image
    frames: Frames
    knowledge: Knowledge
    allowances: Allowances
    assumptions: Assumptions
    program: Program
    reach: dict[int, Reach]
    reserves: Reserves
    bounds: dict[int, Bound]
    exports: dict[int, list[str]]  # by function; an IFUNC export names each of its implementations
    table_names: dict[int, list[str]]

    def names(self, address: int) -> list[str]:
        return self.exports.get(address) or self.table_names.get(address) or [self.program.name(address)]

    def known_names(self) -> set[str]:
        return {name for address in self.program.functions for name in self.names(address)}


def study(path: Path, image: Image, options: Options, beside: Sequence[Path] = ()) -> Study:
    frames = Frames(image)
    knowledge = Knowledge(path, image, frames, options)
    allowances = Allowances(path, image, knowledge.policies, beside)
    declared, names = knowledge.pointer_targets(), function_names(image)

    def declared_targets(address: int) -> set[int] | None:
        name = names.get(address, f"sub_{address:x}")
        return set().union(*(found for glob, found in declared.items() if fnmatch.fnmatchcase(name, glob))) or None

    program = analyse(image, frames, knowledge.entries(), declared_targets, also=set().union(*declared.values()))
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
    bounds = find_bounds(program, assumptions, reach, reserves)
    return Study(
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
    )


def check_user_names(studies: Sequence[Study]) -> None:
    """A name that matches nothing in any of the libraries is a typing mistake."""
    known = set().union(*(each.known_names() for each in studies))
    imports = {symbol.name for each in studies for symbol in each.image.symbols if not symbol.defined}
    knowledge = studies[0].knowledge
    for option, patterns in (("--only", knowledge.options.only), ("--skip", knowledge.options.skip)):
        for pattern in patterns:
            require_match(pattern, known, option)
    for policy in knowledge.user_policies:
        check_names(policy, known, imports)
