"""The library under audit: its entry points, stock or hardened, and what is known of their results."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import IFUNC
from zeroize_analysis.elf.unwind import UnwindTables
from zeroize_analysis.program.bounds import Bounded
from zeroize_analysis.program.pipeline import function_names
from zeroize_analysis.x86_64.scan import scan_address_loads
from zeroize_patches.specs import Settings, Trampoline, WrapStrategy
from zeroize_patches.x86_64.abi import ANYTHING, Results
from zeroize_patches.x86_64.linking import OWN_SLOT
from zeroize_patches.x86_64.wiping import tripwire
from zeroize_patches.x86_64.wiping.trampolines import LINKAGE, wipe_length

from zeroize_rewrite._core.knowledge.library import Knowledge
from zeroize_rewrite._core.manifest import Manifest, read_manifest
from zeroize_rewrite._core.options import Options
from zeroize_rewrite._core.plan.analysed import analyse_library, check_user_names
from zeroize_rewrite._core.plan.depths import find_depths
from zeroize_rewrite._core.plan.entries import watch_obstacle
from zeroize_rewrite._core.refusals import check_rewritable
from zeroize_rewrite._errors import InputError

_USE_SEARCH = "`zeroize-rewrite search` shows what it leaves"
_NO_TRAMPOLINE = "where only a part of a file is hardened, a call can be watched only at its trampoline"


@dataclass(frozen=True)
class WatchedEntry:
    names: list[str]
    is_export: bool
    address: int
    target: int  # where pointers to it lead: the function, or what hardening put before it
    wrapped: bool
    bound: int | None
    results: Results
    results_are_known: bool  # or else `results` is the most that it may return


@dataclass(frozen=True)
class WatchedLibrary:
    path: Path
    image: Image
    frames: UnwindTables
    hardened: bool
    watched: list[WatchedEntry]
    address_loads: Mapping[int, Iterable[int]]
    notes: list[str]
    unwatchable: dict[int, str]  # the functions that can have no probe, with their names
    # A hardened library's routine that tells a jump's target by its address, and so must not see a probe's.
    hand_over: int | None = None
    added_code: int | None = None  # what hardening added is not guarded; all the code that it leads to is
    # Where only a part of the file is hardened: its routine that tells whether a call comes from inside that part.
    boundary_test: int | None = None
    own_slot_rows: range = range(0)  # by which a hardened library tells that one of its own slots is not interposed


def unlisted(name: str, address: int) -> WatchedEntry:
    """A place in the code of which nothing is known but that it was entered."""
    return WatchedEntry([name], False, address, address, False, None, ANYTHING, False)


def examine(path: Path, image: Image, options: Options) -> WatchedLibrary:
    manifest = read_manifest(image)
    if image.is_static:
        raise InputError(f"{path}: an audit cannot watch a statically linked program; {_USE_SEARCH}")
    if image.is_program and manifest is None:
        raise InputError(f"{path}: an audit can watch a program only once it is hardened; {_USE_SEARCH}")
    return _stock(path, image, options) if manifest is None else _hardened(path, image, options, manifest)


def _stock(path: Path, image: Image, options: Options) -> WatchedLibrary:
    check_rewritable(path, image)
    found = analyse_library(path, image, replace(options, boundary="file", every_function=False))
    check_user_names([found])
    watched, notes = [], list(found.knowledge.notes)
    depths, unwatchable = find_depths(found), {}
    for address in sorted(found.public):
        names, bound = found.names(address), depths.bounds[address]
        if obstacle := watch_obstacle(found, depths, address):
            notes.append(_not_watched(names, obstacle))
            unwatchable[address] = names[0]
            continue
        size = bound.size if isinstance(bound, Bounded) else None
        results = _results(found.knowledge, address, names)
        watched.append(WatchedEntry(names, address in found.exports, address, address, False, size, *results))
    return WatchedLibrary(path, image, found.frames, False, watched, found.program.address_loads, notes, unwatchable)


def _hardened(path: Path, image: Image, options: Options, manifest: Manifest) -> WatchedLibrary:
    """The manifest says where the entry points are. What it says of their results is not used."""
    frames = UnwindTables(image)
    knowledge = Knowledge(path, image, frames, options)
    exports: defaultdict[int, list[str]] = defaultdict(list)
    for _, symbol in sorted(image.exports, key=lambda row: (bool(row[1].version), row[1].name[:1] == "_", row[1].name)):
        exports[symbol.value].append(symbol.full_name)
    chosen_at_load = {symbol.name for _, symbol in image.exports if symbol.type == IFUNC}
    specs = {spec.real: spec for _, spec in manifest.entries}
    places = [(spec.real, manifest.code + offset, None) for offset, spec in manifest.entries]
    watched, notes, local_names = [], list(knowledge.notes), function_names(image)
    unwatchable = {}
    if manifest.outdated:
        notes.append(manifest.outdated)
    if manifest.settings.isolation:
        notes.append("isolated calls run on private stacks, which were not looked at; the caller's stack was")
    unwrapped = [(at, to, why or (_NO_TRAMPOLINE if manifest.partial else None)) for at, to, why in manifest.unwrapped]
    for address, target, obstacle in sorted([*places, *unwrapped], key=lambda place: place[0]):
        exported = exports.get(address if manifest.partial else target)
        names = exported or [local_names.get(address, f"sub_{address:x}")]
        if obstacle:
            notes.append(_not_watched(names, obstacle))
            unwatchable[address] = names[0]
            continue
        spec, is_export = specs.get(address), bool(exported) or names[0] in chosen_at_load
        bound = _wipe_depth(spec, manifest.settings) if spec else None
        results = _results(knowledge, address, names)
        watched.append(WatchedEntry(names, is_export, address, target, spec is not None, bound, *results))
    if manifest.partial:
        test = manifest.code + manifest.partial.test
        return WatchedLibrary(path, image, frames, True, watched, {}, notes, unwatchable, boundary_test=test)
    hand_over = None if manifest.hand_over is None else manifest.code + manifest.hand_over
    loads = _address_loads(image, {each.target for each in watched})
    first = manifest.code + (manifest.own_slot_rows or 0)
    rows = range(first, first + OWN_SLOT.size * len(manifest.own_slots.targets), OWN_SLOT.size)
    added = hand_over, manifest.code, None, rows
    return WatchedLibrary(path, image, frames, True, watched, loads, notes, unwatchable, *added)


def _not_watched(names: list[str], obstacle: str) -> str:
    return f"{names[0]} was not watched, so a call to it cannot be judged: {obstacle}"


def _results(knowledge: Knowledge, address: int, names: list[str]) -> tuple[Results, bool]:
    prototype = knowledge.prototype(address, names)
    return (prototype.results, prototype.exact) if prototype else (ANYTHING, False)


def _wipe_depth(spec: Trampoline, settings: Settings) -> int | None:
    """How deep the trampoline writes when no signal comes, where the manifest settles that."""
    if spec.strategy is not WrapStrategy.FIXED_FRAME or spec.isolated or settings.signals == "always":
        return None
    below = max(tripwire.SPAN, tripwire.overhang(settings) + tripwire.SPACING) if settings.uses_tripwire else 0
    return LINKAGE + wipe_length(spec) + below


def _address_loads(image: Image, targets: Collection[int]) -> dict[int, list[int]]:
    """The added code has some too: it compares a slot with a trampoline to see whether a function is interposed."""
    found: dict[int, list[int]] = {}
    for after, target in scan_address_loads(image).items():
        if target in targets:
            found.setdefault(target, []).append(after)
    return found
