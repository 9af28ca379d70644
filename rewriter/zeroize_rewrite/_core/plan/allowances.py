"""How much stack each import is allowed: by policy, by the table for libc, or by analysing the library that has it."""

import fnmatch
import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from zeroize_analysis import libc
from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import FUNC
from zeroize_analysis.elf.unwind import UnwindTables
from zeroize_analysis.errors import BinaryError
from zeroize_analysis.facts import Floats
from zeroize_analysis.program.bounds import Bounded, find_bounds
from zeroize_analysis.program.pipeline import analyse
from zeroize_analysis.program.reach import Assumptions, find_reach
from zeroize_analysis.x86_64.formats import format_position
from zeroize_patches.specs import HANDLER_ALLOWANCE

from zeroize_rewrite._core.knowledge.policy import Policy
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._reports.text import printable_path
from zeroize_rewrite._system.dependencies import possible_libraries
from zeroize_rewrite._system.linking import read_linking
from zeroize_rewrite._system.locate import read_library
from zeroize_rewrite._system.root import Needs
from zeroize_rewrite._system.search_path import LibrarySearch, requester

from .c_library import Paths, c_library, is_worth_analysing
from .reserves import find_reserves

# These differ from machine to machine, so the table is their floor. The C library's files are analysed to raise it.
_C_LIBRARY = ("libc.*", "libc-*", "libpthread.*", "librt.*", "libm.*")
SYSTEM_LIBRARIES = (*_C_LIBRARY, "ld-*", "libdl.*", "libgcc_s.*", "libstdc++.*")
# No mark can be put inside another file, so its rare paths are reserved only as far as the usual one leaves room.
_BEYOND_CERTAIN = 5120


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
    ) -> None:
        """`beside` are the other libraries of the same command. `needs` are the dependencies, if they are known.

        `linked_in` are functions of the file itself that count as imports.
        """
        self._processes = processes
        given = [policy.allowances for policy in reversed(policies)]
        self.callback = next((a.callback for a in given if a.callback is not None), libc.CALLBACK_ALLOWANCE)
        self._unknown = next((a.unknown_import for a in given if a.unknown_import is not None), libc.UNKNOWN_ALLOWANCE)
        self.dependencies: dict[str, str] = {}  # path -> SHA-256
        self.notes: list[str] = []
        self.found: dict[str, tuple[int, str]] = {}  # import -> bytes, and where the figure comes from
        self._stack_arguments: dict[str, int | None] = {}  # of the functions in analysed dependencies
        self._c_depths: dict[Path, dict[str, Paths]] = {}
        imports = [symbol.name for symbol in image.symbols if not symbol.defined and symbol.name]
        imports += [libc.TLS_DESCRIPTOR, *linked_in]
        formatted = [name for name in imports if format_position(name) is not None]
        imports += [libc.converting(name, floats) for name in formatted for floats in Floats if floats]
        file = read_linking(path, image.data)
        is_musl = file.is_for_musl
        is_musl |= image.is_static and any(symbol.name == "__init_libc" for symbol in image.local_symbols)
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
            if is_worth_analysing(name) and name != libc.TLS_DESCRIPTOR:
                raisable.add(name)
        for needed in file.needed:
            if not _is_one_of(needed, SYSTEM_LIBRARIES):
                paths = possible_libraries(needed, file, beside) if needs is None else filter(None, [needs.get(needed)])
                self._analyse_each(printable_path(needed), list(paths), set(imports) - self.found.keys())
        raisable = {name for name in raisable if libc.is_known(name) or name not in self.found}
        for needed in file.needed:
            if _is_one_of(needed, _C_LIBRARY):
                found = LibrarySearch().find(needed, [requester(file)]) if needs is None else needs.get(needed)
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
        return self._stack_arguments.get(name)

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
                source += f"; a rare path in {needed} may take {paths.rare} bytes"
            if (size, source) != self.describe(name):
                self.found[name] = size, source
                self.dependencies[str(path)] = installed.digest

    def _analyse_each(self, needed: str, paths: Sequence[Path], wanted: set[str]) -> None:
        """If several files may be loaded under the name, each import gets the most that any of them takes."""
        if not paths:
            self.notes.append(
                f"{needed} was not analysed, so its functions get the default allowance: it was not found"
            )
        for path in paths:
            self._analyse(needed, path, wanted)

    def _analyse(self, needed: str, path: Path, wanted: set[str]) -> None:
        try:
            image = read_library(path)
            exports = {
                s.name: s.value for _, s in image.exports if s.name in wanted and s.type == FUNC and not s.version
            }
            program = analyse(
                image, UnwindTables(image), exports.values(), only_entries=True, processes=self._processes
            )
        except (InputError, BinaryError, OSError) as error:
            self.notes.append(f"{needed} was not analysed, so its functions get the default allowance: {error}")
            return
        self.dependencies[str(path)] = hashlib.sha256(image.data).hexdigest()
        assumptions = Assumptions(callback=max(self.callback, self._unknown // 2))
        reach = find_reach(program, assumptions)
        reserves = find_reserves(program, assumptions, reach)
        bounds = find_bounds(program, assumptions, reach, reserves.dying_calls)
        for name, address in exports.items():
            is_counted = not (reach[address].hidden_arguments or reach[address].indexes_frame)
            earlier = self._stack_arguments.get(name, 0)
            arguments = max(earlier, reach[address].stack_arguments) if is_counted and earlier is not None else None
            self._stack_arguments[name] = arguments
            bound, most = bounds[address], reserves.functions[address].certain + _BEYOND_CERTAIN
            if isinstance(bound, Bounded) and bound.size <= most:
                found = bound.size, f"analysis of {needed}"
            else:
                why = f"a rare path takes {bound.size} bytes" if isinstance(bound, Bounded) else str(bound)
                found = most, f"usual path in {needed}, which may go deeper ({why}); harden it too"
            self.found[name] = max(found, self.found.get(name, found))


def _is_one_of(needed: str, globs: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(Path(needed).name, glob) for glob in globs)
