"""Sets an image up so that every process in it wipes what it frees."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from zeroize_rewrite._batch.allocators import Allocators, wipes_own_free
from zeroize_rewrite._batch.heap_wipe import ALLOCATOR, WIPE, wipe_module
from zeroize_rewrite._batch.settings import PLACE
from zeroize_rewrite._batch.substitute import for_each_platform
from zeroize_rewrite._batch.survey import can_be_replaced
from zeroize_rewrite._core.knowledge.allocators import find_allocators
from zeroize_rewrite._reports.text import some
from zeroize_rewrite._system.linking import LinkedFile, read_linking
from zeroize_rewrite._system.search_path import LibrarySearch

from .tree import Changes, Tree
from .workspace import Workspace

_FOLDER, _PRELOADS = "/usr/lib/zeroize-rewrite", "/etc/ld.so.preload"
_FOR_ANY_PLATFORM = f"{_FOLDER}/{PLACE}/{WIPE}"  # a 32-bit program finds an idle module there
_FOR_X86_64 = _FOR_ANY_PLATFORM.replace("$PLATFORM", "x86_64")
_LOADER_32, _THREADS = "/lib/ld-linux.so.2", "libpthread.so.0"


@dataclass
class HeapUsers:
    """The files of a tree that bear on the heap wipe."""

    own_allocators: Allocators = field(default_factory=Allocators)  # of every file
    in_kept_files: Allocators = field(default_factory=Allocators)
    in_dropped_files: Allocators = field(default_factory=Allocators)
    sanitized: list[str] = field(default_factory=list)
    with_own_free: list[str] = field(default_factory=list)
    static_with_crypto: list[str] = field(default_factory=list)
    allocators: list[str] = field(default_factory=list)

    def observe(self, name: str, file: LinkedFile, is_dropped: bool) -> None:
        found = find_allocators(file)
        self.own_allocators.add(name, found)
        (self.in_dropped_files if is_dropped else self.in_kept_files).add(name, found)
        if file.is_program and any(needed.startswith(("libasan.", "libclang_rt.asan")) for needed in file.needed):
            self.sanitized.append(name)
        if "free" in file.defines and file.is_program:
            self.with_own_free += [name] if is_dropped or not wipes_own_free(file) else []
        elif file.defines.issuperset(ALLOCATOR) and can_be_replaced(file) and "malloc_debug" not in name:
            self.allocators.append(name)


@dataclass
class HeapWipe:
    is_on: bool = False
    changes: Changes = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)  # to set in the image's environment
    gaps: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    limits: list[str] = field(default_factory=list)


def plan_heap_wipe(tree: Tree, users: HeapUsers, environment: dict[str, str], workspace: Workspace) -> HeapWipe:
    """The heap wipe is left out if it could stop a program from starting."""
    search = LibrarySearch(tree)
    glibc = search.find_in_system("libc.so.6", ()) if tree.has_glibc else None
    has_threads = not glibc or search.find_in_system(_THREADS, ()) is not None
    has_threads_apart = glibc is not None and "pthread_create" not in read_linking(glibc).defines  # before 2.34
    obstacle = None
    if not glibc and not tree.has_musl:
        obstacle = "it has neither glibc's loader nor musl's in the usual place"
    elif users.sanitized:
        obstacle = f"{some(users.sanitized)} would not start behind it, for AddressSanitizer"
    elif has_threads_apart and not has_threads:
        obstacle = f"it has no {_THREADS}"
    if obstacle:
        return HeapWipe(gaps=[f"the image's heap is not wiped: {obstacle}"])

    wipe = HeapWipe(is_on=True)
    content = wipe_module(needs_libpthread=has_threads and has_threads_apart)
    files = {f"{_FOLDER}/{path}": each for path, each in for_each_platform(WIPE, content).items()}
    if glibc and _FOR_ANY_PLATFORM not in (preloads := tree.text(_PRELOADS)).split():
        files[_PRELOADS] = os.fsencode(f"{_FOR_ANY_PLATFORM}\n{preloads}")
    # musl reads no such file, and glibc puts the variable's libraries first, which would hide our `free`.
    if tree.has_musl or environment.get("LD_PRELOAD"):
        first = _FOR_ANY_PLATFORM if tree.file(_LOADER_32) else _FOR_X86_64
        files[first] = content  # musl takes $PLATFORM for a folder's name
        if first not in (preloaded := environment.get("LD_PRELOAD", "")):
            wipe.variables["LD_PRELOAD"] = f"{first} {preloaded}".strip()
    kept = {each: workspace.keep(each) for each in dict.fromkeys(files.values())}
    for name, each in files.items():
        if (stock := tree.file(name)) is None or stock.read_bytes() != each:
            wipe.changes[tree.resolve(name)] = kept[each]
    _add_limits(wipe, users, environment)
    return wipe


def _add_limits(wipe: HeapWipe, users: HeapUsers, environment: dict[str, str]) -> None:
    for profile, variable in users.own_allocators.variables():
        if variable.name not in environment:
            wipe.variables[variable.name] = variable.value
        elif not variable.accepts(environment[variable.name]):
            wipe.gaps.append(
                f"the image sets {variable.name}, so {profile.unwiped} are freed unwiped; set it to {variable.value}"
            )
    wipe.gaps += users.in_kept_files.gaps(users.in_kept_files.needing_copies())
    # The user drops what the service never runs.
    wipe.notes += [f"in a dropped file, {text}" for text in users.in_dropped_files.gaps()]
    if users.with_own_free:
        wipe.gaps.append(f"the heap is not wiped in a program with a `free` of its own: {_names(users.with_own_free)}")
    if users.static_with_crypto:
        wipe.gaps.append(
            f"the heap is not wiped in a program that is linked statically: {_names(users.static_with_crypto)}"
        )
    if users.allocators and not environment.get("LD_PRELOAD"):
        wipe.notes.append(f"a script that preloads {_names(users.allocators)} must put {_FOR_X86_64} in front of it")
        wipe.limits.append("a script that preloads an allocator escapes the heap wipe")


def _names(paths: Sequence[str]) -> str:
    return some(map(os.path.basename, paths))
