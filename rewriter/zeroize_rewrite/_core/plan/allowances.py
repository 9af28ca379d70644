"""How much stack each import is allowed: by policy, by the table for libc, or by analysing the library that has it."""

import fnmatch
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from zeroize_analysis import libc
from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import R
from zeroize_analysis.errors import BinaryError
from zeroize_analysis.facts import Floats
from zeroize_analysis.program.builder import START_UP_HOOKS
from zeroize_analysis.program.reach import Assumptions
from zeroize_analysis.x86_64.formats import format_position
from zeroize_patches.specs import HANDLER_ALLOWANCE

from zeroize_rewrite._core.knowledge.policy import Policy
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._reports.text import printable_path
from zeroize_rewrite._system.dependencies import given_libraries, possible_libraries
from zeroize_rewrite._system.linking import read_linking
from zeroize_rewrite._system.root import Needs
from zeroize_rewrite._system.runtimes import is_c_library, is_runtime, is_system_library
from zeroize_rewrite._system.search_path import LibrarySearch, requester

from .c_library import Paths, c_library, is_worth_analysing
from .dependency import StackUse, analyse_dependency

# What a function with no small bound gets beyond the stack that it always uses. Only hardening its file covers it all.
_USUAL_BEYOND_CERTAIN = 5120


@dataclass
class NeededLibrary:
    """What is known of the files that may be loaded under one name."""

    name: str
    digests: list[str] = field(default_factory=list)
    functions: dict[str, StackUse] = field(default_factory=dict)  # the imports that it has
    behind_pointers: StackUse | None = None
    why_unknown: str | None = None  # completes "it was not analysed:"


def handler_allowance(policies: Sequence[Policy]) -> int:
    given = (policy.allowances.signal_handler for policy in reversed(policies))
    return next((size for size in given if size is not None), HANDLER_ALLOWANCE)


class Allowances:
    def __init__(
        self,
        path: Path,
        image: Image,
        policies: Sequence[Policy],
        beside: Sequence[Path] = (),
        needs: Needs | None = None,
        linked_in: Iterable[str] = (),
        processes: int = 1,
        is_in_group: Callable[[str], bool] = lambda name: False,
    ) -> None:
        """`beside` are the other libraries of the same command. `needs` are the dependencies, if they are known.

        `linked_in` are functions of the file itself that count as imports. `is_in_group` says whether an import may
        come from a file that is hardened with this one.
        """
        self._processes, self._is_in_group = processes, is_in_group
        given = [policy.allowances for policy in reversed(policies)]
        self.callback = next((a.callback for a in given if a.callback is not None), libc.CALLBACK_ALLOWANCE)
        self._unknown = next((a.unknown_import for a in given if a.unknown_import is not None), libc.UNKNOWN_ALLOWANCE)
        self.dependencies: dict[str, str] = {}  # path -> SHA-256
        self.notes: list[str] = []
        self.found: dict[str, tuple[int, str]] = {}  # import -> bytes, and where the figure comes from
        self.rarely_passed: set[str] = set()  # functions of the C library that have a rare path below their allowance
        self.needed: list[NeededLibrary] = []  # all but the system's
        self._c_depths: dict[Path, dict[str, Paths]] = {}
        imports = [symbol.name for symbol in image.symbols if not symbol.defined and symbol.name]
        imports += [libc.TLS_DESCRIPTOR, *linked_in]
        formatted = [name for name in imports if format_position(name) is not None]
        imports += [libc.converting(name, floats) for name in formatted for floats in Floats if floats]
        file = read_linking(path, image.data)
        is_musl = file.is_for_musl
        is_musl |= image.is_static and any(symbol.name == "__init_libc" for symbol in image.local_symbols)
        self._streams: set[str] = set()
        raisable = set()
        for name in imports:
            rules = (rule for each in given for rule in reversed([*each.imports.items()]))
            sizes = (size for glob, size in rules if fnmatch.fnmatchcase(libc.symbol_of(name), glob))
            if (size := next(sizes, None)) is not None:
                self.found[name] = size, "policy"
                continue
            if name.endswith(libc.NOT_ANALYSED):
                self.found[name] = self.callback, "the program's own code, beside the boundary"
                continue
            if name.endswith(libc.NEVER_RETURNS):
                self.found[name] = libc.describe(name).allowance, "a function of the file that reports a failure"
                continue
            if libc.is_known(name):
                rare = libc.rare_depth(name)
                caveat = f"; a format that is not constant may take {rare} bytes, for a long double" if rare else ""
                self.found[name] = libc.allowance(name, is_musl), f"table of the C library{caveat}"
            if libc.prints_to_first_argument(name) and not is_musl:
                self._streams.add(name)
            if is_worth_analysing(name) and name != libc.TLS_DESCRIPTOR:
                raisable.add(name)
        system_files = {
            needed: LibrarySearch().find(needed, [requester(file)]) if needs is None else needs.get(needed)
            for needed in file.needed
            if is_system_library(needed)
        }
        self._system_names = _defined_in(filter(None, system_files.values())).union(START_UP_HOOKS)
        in_data = (relocation for relocation in image.relocations.values() if relocation.type == R.DIRECT)
        self._in_tables = {image.symbols[relocation.symbol].name for relocation in in_data}
        self._assumptions = Assumptions(partial(libc.deepest, is_musl=is_musl), max(self.callback, self._unknown // 2))
        for needed in (needed for needed in file.needed if not is_system_library(needed)):
            in_command = given_libraries(needed, beside)
            if needs is None:
                paths = possible_libraries(needed, file, beside)
            else:
                paths = [known] if (known := needs.get(needed)) else in_command
            self._analyse_each(printable_path(needed), paths, set(imports) - self.found.keys(), bool(in_command))
        raisable = {name for name in raisable if libc.is_known(name) or name not in self.found}
        for needed, found in system_files.items():
            if is_c_library(needed):
                self._raise_floors(printable_path(needed), found, raisable)

    def share_c_depths(self) -> None:
        """Spares the next library that analysis, where these allowances come from another process."""
        for path, depths in self._c_depths.items():
            c_library(path).remember(depths)

    def of(self, name: str) -> int:
        return self.describe(name)[0]

    def describe(self, name: str) -> tuple[int, str]:
        return self.found.get(name, (self._unknown, "default for an unknown import"))

    def stack_arguments(self, name: str) -> int | None:
        """How many bytes of arguments an import reads from the stack, or None where they cannot be counted."""
        if libc.is_known(name):
            return None if libc.describe(name).has_stack_arguments else 0
        provider = self.provider(name)
        return provider.functions[name].stack_arguments if provider else None

    def by_stream(self, name: str) -> tuple[int, int] | None:
        """What an import takes with a stream that has a buffer and with one that has none, where the two differ."""
        return (libc.describe(name).allowance, libc.UNBUFFERED_PRINTF) if name in self._streams else None

    def is_plain(self, name: str) -> bool:
        """Whether a dependency's function is seen to keep to the psABI, and not to mind a frame above it."""
        provider = self.provider(name)
        return provider is not None and provider.functions[name].is_plain

    def provider(self, name: str) -> NeededLibrary | None:
        return next((each for each in self.needed if name in each.functions), None)

    def is_unexplained(self, name: str) -> bool:
        """Whether nothing says where an import comes from or how deep it goes."""
        return name not in self.found and name not in self._system_names and not libc.is_known(name)

    def _raise_floors(self, needed: str, path: Path | None, names: set[str]) -> None:
        try:
            if path is None:
                raise InputError("it was not found")
            installed = c_library(path)
            depths = self._c_depths[path] = installed.depths(names)
        except (InputError, BinaryError, OSError) as error:
            self.notes.append(f"{needed} was not analysed, so its functions get the table's allowances: {error}")
            return
        for name, paths in depths.items():
            # Nearly every call reaches one of the table's functions, so their rare paths are named and not reserved.
            # glibc's malloc, for one, takes 4 KiB more the one time that it counts the processors.
            size, source = self.describe(name)
            wanted = min(paths.usual if libc.is_known(name) else paths.rare, libc.MOST_UNCERTAIN)
            if wanted > size:
                size, source = wanted, f"analysis of {needed}"
            if paths.rare > size:
                self.rarely_passed.add(name)
                source += f"; a rare path in {needed} may take {paths.rare} bytes"
            if (size, source) != self.describe(name):
                self.found[name] = size, source
                self.dependencies[str(path)] = installed.digest

    def _analyse_each(self, name: str, paths: Sequence[Path], wanted: set[str], is_hardened_too: bool) -> None:
        """If several files may be loaded under the name, each import gets the most that any of them takes."""
        needed = NeededLibrary(name, why_unknown=None if paths else "it was not found")
        self.needed.append(needed)
        for path in paths:
            try:
                is_further = self._further_imports(path)
                found = analyse_dependency(path, wanted, self._assumptions, is_further, self._processes)
            except (InputError, BinaryError, OSError) as error:
                needed.why_unknown = printable_path(str(error).removeprefix(f"{path}: "))
                continue
            self.dependencies[str(path)] = found.sha256
            needed.digests.append(found.sha256)
            for function, use in found.functions.items():
                needed.functions[function] = use.either(needed.functions.get(function, use))
                allowed = self._allow(function, use, name, is_hardened_too or self._is_in_group(function))
                self.found[function] = max(allowed, self.found.get(function, allowed))
            if behind := found.behind_pointers:
                needed.behind_pointers = behind.either(needed.behind_pointers or behind)
        if why := needed.why_unknown:
            self.notes.append(f"{name} was not analysed, so its functions get the default allowance: {why}")

    def _allow(self, function: str, use: StackUse, library: str, is_hardened_too: bool) -> tuple[int, str]:
        # A call through a table reserves for every function in it, so there no depth is certain.
        certain = 0 if function in self._in_tables else use.certain
        most = certain + (_USUAL_BEYOND_CERTAIN if is_hardened_too else libc.MOST_UNCERTAIN)
        if isinstance(use.deepest, int) and use.deepest <= most:
            return use.deepest, f"analysis of {library}"
        why = f"a path takes {use.deepest} bytes" if isinstance(use.deepest, int) else str(use.deepest)
        usual = min(use.certain + _USUAL_BEYOND_CERTAIN, most)
        return usual, f"usual path in {library}, which may go deeper ({why})"

    def _further_imports(self, path: Path) -> Callable[[str], bool]:
        has_further = not all(map(is_runtime, read_linking(path).needed))
        return lambda name: has_further and name not in self._system_names


def _defined_in(paths: Iterable[Path]) -> frozenset[str]:
    names: set[str] = set()
    for path in paths:
        with suppress(InputError, OSError):  # `_raise_floors` says so in a note
            names |= read_linking(path).defines
    return frozenset(names)
