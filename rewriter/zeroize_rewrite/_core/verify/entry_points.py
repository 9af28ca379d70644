"""The two libraries as the emulator loads them, and the entry points and calls to try on them."""

import fnmatch
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import IFUNC, align_up
from zeroize_analysis.program.pipeline import function_names
from zeroize_patches.specs import Trampoline
from zeroize_patches.x86_64.abi import PAGE, Results

from zeroize_rewrite._core.emulate.calls import GENERATED_BUDGET, GIVEN_BUDGET, Buffer, TrialCall
from zeroize_rewrite._core.emulate.endings import StoppedError
from zeroize_rewrite._core.emulate.generate import LONG, generate
from zeroize_rewrite._core.emulate.machine import Library, Machine
from zeroize_rewrite._core.knowledge.library import Knowledge
from zeroize_rewrite._core.knowledge.policy import MAX_DEPTH, require_match
from zeroize_rewrite._core.knowledge.prototype import Parameter
from zeroize_rewrite._core.manifest import Manifest
from zeroize_rewrite._reports.model import EntryKind

from .release_wipes import without_release_wipes

_STACK = 256 << 10  # beyond the largest reserve
MOST_ARGUMENTS = 16


@dataclass(frozen=True)
class WrappedEntry:
    """A wrapped entry point."""

    name: str
    kind: EntryKind
    entry: Trampoline
    results: Results  # that must be the same: what the trampoline keeps, or what the user's declaration says
    parameters: tuple[Parameter, ...]
    given: tuple[TrialCall, ...]
    setup: tuple[int, ...]  # for generated calls: what the first given call that has any sets up
    budget: int = GENERATED_BUDGET
    has_inferred_results: bool = False  # a register is then cleared only if an import was the last to write it

    def generate(self, stock: Machine, largest: int = LONG) -> list[TrialCall] | StoppedError:
        """The calls pass more arguments than were counted, in case the count is wrong."""
        return generate(stock, self.entry.real, MOST_ARGUMENTS, self.parameters, self.setup, self.budget, largest)


def libraries(stock: Image, hardened: Image, manifest: Manifest) -> tuple[Library, Library]:
    imports = list(dict.fromkeys(s.name for image in (stock, hardened) for s in image.symbols if not s.defined))
    reserve = min(max((entry.reserve for _, entry in manifest.entries), default=0), 2 * MAX_DEPTH)
    stack = _STACK + align_up(reserve, PAGE)
    trampolines = {entry.real: manifest.code + offset for offset, entry in manifest.entries}
    if manifest.partial:  # callers go to the function's own address
        trampolines = {}
    before = Library(stock, imports, stack, {}, stock.end, realloc_over_allocates=manifest.realloc_over_allocates)
    added, hardened = manifest.added.imports, without_release_wipes(stock, hardened, manifest)
    after = replace(before, image=hardened, trampolines=trampolines, added_code=manifest.code, added_imports=added)
    return before, after


def find_wrapped_entries(
    stock: Machine, manifest: Manifest, knowledge: Knowledge, only: Sequence[str]
) -> list[WrappedEntry]:
    """Those with given calls come first, then exports, so that a time limit cuts off the least."""
    image = stock.library.image
    chosen = {s.value: stock.resolve(s.value) for _, s in image.exports if s.type == IFUNC}
    exports: defaultdict[int, list[str]] = defaultdict(list)
    for _, symbol in image.exports:
        exports[chosen.get(symbol.value) or symbol.value].append(symbol.full_name)
    exported, local = {name for names in exports.values() for name in names}, function_names(image)

    def address(name: str) -> int:
        found = knowledge.address(name, "[[call]] function")
        return chosen.get(found) or found

    given: defaultdict[int, list[TrialCall]] = defaultdict(list)
    for policy in knowledge.policies:
        for rule in policy.calls:
            # A profile serves several versions and builds of its library.
            if policy is not knowledge.profile or {rule.function, *rule.setup} <= exported:
                arguments = (a if isinstance(a, int) else Buffer(a.size, secret=a.secret) for a in rule.arguments)
                given[address(rule.function)].append(
                    TrialCall(tuple(arguments), tuple(map(address, rule.setup)), GIVEN_BUDGET)
                )

    setup = next((call.setup for calls in given.values() for call in calls if call.setup), ())
    entry_points, known = [], set[str]()
    for _, entry in manifest.entries:
        names = sorted(exports.get(entry.real, ()), key=lambda name: ("@" in name, name.startswith("_"), name))
        names = names or [local.get(entry.real, f"sub_{entry.real:x}")]
        known.update(names)
        if only and not any(name == glob or fnmatch.fnmatchcase(name, glob) for name in names for glob in only):
            continue
        prototype, results = knowledge.prototype(entry.real, names), entry.clearing.results
        # A profile's "scalar" is wider than what a header may have told the rewrite.
        if prototype and prototype.exact and not (knowledge.profile and prototype.source == knowledge.profile.source):
            results = prototype.results
        parameters = prototype.parameters if prototype else ()
        kind: EntryKind = "export" if entry.real in exports else "call" if manifest.partial else "table"
        entry_points.append(WrappedEntry(names[0], kind, entry, results, parameters, (*given[entry.real],), setup))
    for glob in only:
        require_match(glob, known, "among the wrapped entry points, --only")
    return sorted(entry_points, key=lambda wrapped: (not wrapped.given, wrapped.kind, wrapped.name))
