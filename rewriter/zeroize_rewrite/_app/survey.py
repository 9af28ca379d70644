"""Everything that a program loads, which of it is to be hardened, and what no copy can mend."""

import filecmp
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from zeroize_rewrite._batch.allocators import allocators_in, wipes_own_free
from zeroize_rewrite._batch.dependencies import reached_from, reached_without_linking
from zeroize_rewrite._batch.heap_wipe import ALLOCATOR, PROCESS_WIDE
from zeroize_rewrite._batch.survey import ADDED, can_be_replaced, crypto_in, matches
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._progress import Progress
from zeroize_rewrite._reports.model import Report
from zeroize_rewrite._system.dependencies import LoadOrder, load_orders
from zeroize_rewrite._system.linking import LinkedFile
from zeroize_rewrite._system.root import Needs

from .files import find_file


@dataclass(frozen=True, eq=False)
class Choice:
    library: LinkedFile
    needs: Needs
    reason: str  # completes "it has ..."
    is_named: bool  # by the user, and not only needed by another file
    has_allocator: bool  # at whose release functions the copy is to wipe


@dataclass(frozen=True)
class Survey:
    roots: list[LinkedFile]
    orders: list[LoadOrder]
    chosen: list[Choice]
    dropped: list[LinkedFile]
    gaps: list[str]

    def add_dependencies(self, choice: Choice, report: Report) -> list[Choice]:
        """Chooses the libraries that this one's copy can reach and cannot wipe after, and gives those that are new."""
        reached = [*reached_from(report, choice.needs)]
        for order in (order for order in self.orders if choice.library in order.files):
            reached += reached_without_linking(report, choice.library, order)
        return [added for path, reason in reached if (added := self._add(path, reason))]

    def _add(self, path: Path, reason: str) -> Choice | None:
        file = next((file for file in candidates(self.orders) if file.path.samefile(path)), None)
        if file is None or file in self.dropped or any(choice.library is file for choice in self.chosen):
            return None
        needs = next(order.needs(file) for order in self.orders if file in order.files)
        choice = Choice(file, needs, reason, is_named=False, has_allocator=False)
        self.chosen.append(choice)
        self.gaps.extend(gap for gap in _other_dependencies(choice, self.orders) if gap not in self.gaps)
        return choice


def survey(
    named: Sequence[LinkedFile],
    running: Sequence[LinkedFile],
    adds: Sequence[str],
    drops: Sequence[str],
    library_path: str,
    preloads: str,
    progress: Progress,
) -> Survey:
    roots = [*named, *running]
    orders = load_orders(roots, library_path, preloads)
    # A name that is not among the loaded libraries is one more module.
    modules = {name: find_file(name) for name in adds if not _matching(name, candidates(orders))}
    if modules:
        roots += modules.values()
        orders = load_orders(roots, library_path, preloads)
    found = candidates(orders)
    added = [file for name in adds for file in _required("--add", name, modules.get(name), found)]
    dropped = [file for name in drops for file in _required("--drop", name, None, found)]
    if both := [file for file in added if file in dropped]:
        raise InputError(f"{both[0].path.name} is named by both --add and --drop")
    progress.begin("looking for crypto in the libraries")
    chosen, allocators = [], allocators_in(file for order in orders for file in order.files)
    for done, file in enumerate(found):
        progress.advance(done, len(found))
        if file in dropped:
            continue
        for_allocator = allocators.reason_to_copy(str(file.path))
        if reason := crypto_in(file) or (ADDED if file in added else for_allocator):
            needs = next(order.needs(file) for order in orders if file in order.files)
            # A program is always named, so that says nothing about whom an option is meant for.
            is_named = file in added or (not file.is_program and any(file.path.samefile(each.path) for each in named))
            chosen.append(Choice(file, needs, reason, is_named, bool(for_allocator)))
    gaps = dict.fromkeys(gap for order in orders for gap in _gaps(order))
    gaps |= dict.fromkeys(gap for choice in chosen for gap in _other_dependencies(choice, orders))
    return Survey(roots, orders, chosen, dropped, list(gaps))


def _other_dependencies(choice: Choice, orders: Sequence[LoadOrder]) -> Iterator[str]:
    """A copy is made for the dependencies of one program. Another program may load deeper ones under the same names."""
    for order in (order for order in orders if choice.library not in order.files):
        for file in (file for file in order.files if file.path.samefile(choice.library.path)):
            for name, path in order.needs(file).items():
                if path and (analysed := choice.needs[name]) and not filecmp.cmp(path, analysed, shallow=False):
                    yield (
                        f"{file.path.name} was hardened for {analysed}, but {order.first.path.name} loads {path};"
                        " give that program a folder of its own"
                    )


def candidates(orders: Iterable[LoadOrder]) -> list[LinkedFile]:
    """The programs and libraries that can have a copy. Each is given once, however many paths lead to it."""
    found: dict[tuple[int, int], LinkedFile] = {}
    for file in (file for order in orders for file in order.files if can_be_replaced(file) or _can_be_started(file)):
        status = file.path.stat()
        found.setdefault((status.st_dev, status.st_ino), file)
    return list(found.values())


def _can_be_started(file: LinkedFile) -> bool:
    """A copy would not gain the privileges that the stock program does."""
    return file.is_program and not _gains_privileges(file.path)


def _matching(name: str, files: Iterable[LinkedFile]) -> list[LinkedFile]:
    """`name` is a path, or a glob for a file's name or SONAME."""
    if "/" in name:
        return [file for file in files if os.path.exists(name) and file.path.samefile(name)]
    names = {file: (file.path.name, file.path.resolve().name, file.soname or "") for file in files}
    return [file for file in names if any(matches(known, name) for known in names[file])]


def _required(option: str, name: str, module: LinkedFile | None, files: Sequence[LinkedFile]) -> list[LinkedFile]:
    found = _matching(str(module.path) if module else name, files)
    if not found and module:
        raise InputError(f"{option} {name}: the C library and a program that gains privileges can have no copy")
    if not found:
        raise InputError(f"{option} {name}: the program loads no such library that could be hardened")
    return found


def _gaps(order: LoadOrder) -> Iterator[str]:
    for missing in order.missing:
        yield (
            f"{missing.name}, which {missing.needed_by.name} needs, was not examined: {missing.reason};"
            " set LD_LIBRARY_PATH as you do to run it"
        )
    program, name = order.first, order.first.path.name
    if not program.is_program:
        return
    if not _can_be_started(program) and (reason := crypto_in(program)):
        yield f"{name} itself has {reason}, but a copy would lose its privileges; harden it and install that instead"
    if program.interpreter is None:
        yield f"{name} is linked statically, so it does not load the heap wipe"
    elif gap := heap_gap(order.at_start):
        yield gap
    if any("__asan_init" in file.defines for file in order.at_start[1:]):
        yield f"{name} uses AddressSanitizer, which will not start behind the heap wipe; use a build without it"
    if _gains_privileges(program.path):
        yield f"{name} is setuid, setgid or has capabilities; when it gains them, the loader ignores all of this"


def heap_gap(files: Sequence[LinkedFile]) -> str | None:
    """`files` are in the loader's order."""
    definers = [
        next((file for file in files if name in file.defines and PROCESS_WIDE not in file.defines), None)
        for name in ALLOCATOR
    ]
    owner = definers[0]
    if owner and owner.is_program:
        if wipes_own_free(owner):  # in its copy; without one, the allocator is a gap of its own
            return None
        return f"{owner.path.name} has a `free` of its own, so its heap is wiped only if that calls the next one"
    if owner and len(set(definers)) > 1:
        lacking = " and ".join(name for name, file in zip(ALLOCATOR, definers, strict=True) if file is not owner)
        return f"the heap is not wiped: `free` comes from {owner.path.name}, and {lacking} from another file"
    return None


def _gains_privileges(path: Path) -> bool:
    try:
        return bool(path.stat().st_mode & (stat.S_ISUID | stat.S_ISGID) or os.getxattr(path, "security.capability"))
    except OSError:
        return False
