"""Goes through a tree and the archives inside it, and chooses what to harden."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from zeroize_analysis.elf.structures import IDENTITY_BYTES

from zeroize_rewrite._batch.cache import file_digest
from zeroize_rewrite._batch.survey import ADDED, can_be_replaced, crypto_in, has_private_unwinder, is_hardened, matches
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._progress import Progress
from zeroize_rewrite._reports.package import MemberOutcome
from zeroize_rewrite._system.linking import read_linking
from zeroize_rewrite._system.locate import MAX_BYTES

from .formats.zips import is_inner_archive, may_hold_elf
from .heap_wipe import HeapUsers
from .limits import MOST_ARCHIVES_DEEP, UnsafeArchiveError
from .opening import OpenPackage, open_zip
from .packed_code import PackedCode, packed_code
from .platforms import is_elf_code, platform_by_header, platform_by_linking
from .tree import Tree, TreeFile
from .workspace import Workspace


@dataclass(frozen=True, eq=False)
class Finding:
    file: TreeFile
    sha256: str
    outcome: MemberOutcome  # "hardened" for one that is yet to be
    reason: str | None = None
    why_not: str | None = None
    is_named: bool = False
    is_packed: bool = False  # it is about the files that this one holds
    has_allocator: bool = False  # at whose release functions its copy wipes


@dataclass(frozen=True)
class Provider:
    """A library that another may need by its name."""

    name: str
    is_for_musl: bool


@dataclass(frozen=True)
class InnerArchive:
    file: TreeFile
    package: OpenPackage
    survey: "TreeSurvey"


@dataclass
class TreeSurvey:
    tree: Tree
    prefix: str  # of each member's path: the archives that lead to this tree
    examined: int = 0
    linked: list[Path] = field(default_factory=list)  # the programs and libraries, any of which may call another
    findings: list[Finding] = field(default_factory=list)
    inner: list[InnerArchive] = field(default_factory=list)
    providers: defaultdict[str, list[Provider]] = field(default_factory=lambda: defaultdict(list))
    heap_users: HeapUsers = field(default_factory=HeapUsers)
    without_crypto: dict[TreeFile, bool] = field(default_factory=dict)  # and whether --drop names each
    gaps: list[str] = field(default_factory=list)
    static_libraries: list[str] = field(default_factory=list)
    with_private_unwinder: list[str] = field(default_factory=list)

    def with_inner(self) -> Iterator["TreeSurvey"]:
        yield self
        for archive in self.inner:
            yield from archive.survey.with_inner()

    def choose_allocators(self) -> None:
        """For a tree whose heap is wiped. Only all files together show whether a shared allocator needs a copy."""
        found = {each.file: each for each in self.findings if not each.is_packed}
        for file in self.tree.files:
            if reason := self.heap_users.in_kept_files.reason_to_copy(self.prefix + file.names[0]):
                found[file] = replace(found.get(file) or _finding(file, "hardened", reason), has_allocator=True)
        self.findings = [*found.values(), *(each for each in self.findings if each.is_packed)]

    def add_dependency(self, path: Path, reason: str) -> Finding | None:
        """Gives the finding if that is a file of this tree which is to be hardened, and has not been chosen before."""
        file = self.tree.by_name.get(self.tree.name_of(path) or "")
        if file is None or file not in self.without_crypto or any(each.file is file for each in self.findings):
            return None
        outcome: MemberOutcome = "dropped" if self.without_crypto[file] else "hardened"
        self.findings.append(_finding(file, "already hardened" if is_hardened(file.source) else outcome, reason))
        return self.findings[-1] if self.findings[-1].outcome == "hardened" else None

    def chosen(self) -> list[Finding]:
        return [each for survey in self.with_inner() for each in survey.findings if each.outcome == "hardened"]


class Surveyor:
    def __init__(self, adds: Sequence[str], drops: Sequence[str], progress: Progress) -> None:
        self._adds, self._drops, self._progress = adds, drops, progress
        self._matched: set[str] = set()

    def survey(self, tree: Tree, workspace: Workspace, prefix: str = "", takes_all: bool = False) -> TreeSurvey:
        found = TreeSurvey(tree, prefix, gaps=[prefix + text for text in tree.unexamined])
        for done, file in enumerate(tree.files):
            if not prefix:
                self._progress.advance(done, len(tree.files))
            try:
                with file.source.open("rb") as content:
                    head = content.read(IDENTITY_BYTES)
            except OSError as error:
                found.gaps.append(f"{prefix}{file.name} was not examined: {error.strerror}")
                continue
            if platform := platform_by_header(file.name, head):
                found.findings.append(_finding(file, "foreign", why_not=f"it is built for {platform}"))
            elif is_elf_code(head) and not file.name.endswith(".debug"):
                packed = self._search_packed(file, found, workspace)
                if not (packed and packed.packing.is_stub):
                    found.findings += filter(None, [self._examine(file, found, takes_all)])
            elif head and not (any(map(is_inner_archive, file.names)) and self._enter(file, found, workspace)):
                self._search_packed(file, found, workspace)
        return found

    def check_all_matched(self) -> None:
        for option, globs in (("--add", self._adds), ("--drop", self._drops)):
            for glob in globs:
                if glob not in self._matched:
                    raise InputError(f"{option} {glob}: no program or library in the package has that name or path")

    def _examine(self, file: TreeFile, found: TreeSurvey, takes_all: bool) -> Finding | None:
        paths = [found.prefix + name for name in file.names]
        try:
            if file.source.stat().st_size > MAX_BYTES:
                raise InputError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
            linked = read_linking(file.source)
        except InputError as error:
            if self._matches(self._drops, paths):
                return _finding(file, "dropped")
            return _finding(file, "refused", why_not=str(error).removeprefix(f"{file.source}: "))
        if platform := platform_by_linking(linked):
            return _finding(file, "foreign", why_not=f"it is built for {platform}")
        if all(start == end for start, end in linked.code):  # as in a separate debug file
            return None
        found.examined += 1
        found.linked.append(file.source)
        found.with_private_unwinder += [posixpath.basename(paths[0])] if has_private_unwinder(linked) else []
        if not linked.is_program:
            for known_as in {linked.soname or "", *map(posixpath.basename, file.names)}:
                found.providers[known_as].append(Provider(file.name, linked.is_for_musl))
        if not linked.is_program and not can_be_replaced(linked):
            return None
        is_added, is_dropped = (self._matches(globs, paths, linked.soname) for globs in (self._adds, self._drops))
        is_left_out = is_dropped and not is_added
        found.heap_users.observe(paths[0], linked, is_left_out)
        reason = crypto_in(linked) or (ADDED if is_added else None) or ("been named" if takes_all else None)
        if reason is None:
            found.without_crypto[file] = is_left_out
            return None
        if linked.is_program and linked.interpreter is None and not is_left_out:
            found.heap_users.static_with_crypto.append(paths[0])
        if is_hardened(file.source):
            return _finding(file, "already hardened", reason)
        if is_left_out:
            return _finding(file, "dropped", reason)
        return replace(_finding(file, "hardened", reason), is_named=is_added)

    def _enter(self, file: TreeFile, found: TreeSurvey, workspace: Workspace) -> bool:
        """Returns False for a jar or a wheel that has no library of its own to harden."""
        path = found.prefix + file.name
        try:
            if not may_hold_elf(file.source):
                return False
            if found.prefix.count("!/") >= MOST_ARCHIVES_DEEP:
                raise InputError(f"it lies deeper than the limit of {MOST_ARCHIVES_DEEP} archives")
            package = open_zip(file.source, f"{found.tree.shown}{file.name}!/", workspace)
        except UnsafeArchiveError as error:
            raise UnsafeArchiveError(f"{path}: {error}") from None
        except InputError as error:
            if not self._matches(self._drops, [path]):
                found.gaps.append(f"{path} was not examined: {error}")
            return True
        found.inner.append(InnerArchive(file, package, self.survey(package.container.tree, workspace, f"{path}!/")))
        return True

    def _search_packed(self, file: TreeFile, found: TreeSurvey, workspace: Workspace) -> PackedCode | None:
        paths = [found.prefix + name for name in file.names]

        def is_dropped(inner: str) -> bool:
            return self._matches(self._drops, [f"{path}!/{inner}" for path in paths])

        packed = packed_code(file.source, file.name, workspace.search_quota, is_dropped)
        if packed is None:
            return None
        found.examined += packed.examined
        if packed.has_objects:
            found.static_libraries.append(paths[0])
        outcome: MemberOutcome
        if self._matches(self._drops, paths) and packed.gap:
            outcome = "dropped"
        elif packed.gap or packed.dropped or packed.hardened:
            outcome = "refused" if packed.gap else "dropped" if packed.dropped else "already hardened"
        else:
            return packed
        why_not = packed.gap if outcome == "refused" else None
        found.findings.append(replace(_finding(file, outcome, packed.reason, why_not), is_packed=True))
        return packed

    def _matches(self, globs: Sequence[str], paths: Sequence[str], soname: str | None = None) -> bool:
        """A glob with a slash is for the whole path. Any other is for a name or a SONAME."""
        names = [*map(posixpath.basename, paths), *filter(None, [soname])]
        matching = {
            glob
            for glob in globs
            for known in (paths if "/" in glob else names)
            if matches(known, glob.removeprefix("./").lstrip("/"))
        }
        self._matched |= matching
        return bool(matching)


def _finding(file: TreeFile, outcome: MemberOutcome, reason: str | None = None, why_not: str | None = None) -> Finding:
    return Finding(file, file_digest(file.source) or "", outcome, reason, why_not)
