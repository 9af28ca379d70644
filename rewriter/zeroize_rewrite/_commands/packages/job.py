"""One package, which is opened and surveyed, then hardened, then written."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec import structs

from zeroize_rewrite._batch.cache import file_digest
from zeroize_rewrite._batch.dependencies import dependency_options, without_uncalled_gaps
from zeroize_rewrite._batch.rewriter import BatchRewriter, gaps_in, notes_on
from zeroize_rewrite._core.options import Options
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._progress import Progress
from zeroize_rewrite._reports.dependencies import with_settled
from zeroize_rewrite._reports.envelope import tool_version
from zeroize_rewrite._reports.limits import PRIVATE_UNWINDER
from zeroize_rewrite._reports.package import Member, PackageFile, PackageReport
from zeroize_rewrite._reports.text import printable_path, some
from zeroize_rewrite._system.root import Root

from .contents import Contents, FileContents, ImageContents, is_root
from .formats.folder import FolderContainer
from .formats.oci import is_image
from .harden import TreeHardener, TreeResult
from .identity import printable_identity
from .in_place import InPlace
from .opening import OpenPackage, carries_code, is_archive, open_archive
from .outputs import copy_file
from .request import PackageRequest
from .survey import Finding, Surveyor, TreeSurvey
from .tree import Tree
from .workspace import Workspace

_DETACHED_SIGNATURES = (".asc", ".sig", ".sigstore", ".sigstore.json", ".minisig")
_RPM_DATABASE = re.compile(r"(var/lib|usr/lib/sysimage|usr/share)/rpm/(rpmdb\.sqlite|Packages(\.db)?)")
_SKOPEO_DIR = "Directory Transport Version"


class PackageJob:
    def __init__(
        self, path: Path, output: Path, request: PackageRequest, surveyor: Surveyor, workspace: Workspace
    ) -> None:
        self.path, self.output, self._request, self._workspace = path, output, request, workspace
        self._is_archive = not path.is_dir() and (is_archive(path) or not (request.in_place or carries_code(path)))
        self._place = InPlace(path) if request.in_place else None
        self._on_disk = self._list_files()
        self._stock = self._on_disk.files[0].source if self._on_disk.only else path
        if self._is_archive:
            self._package = open_archive(self._stock, f"{path}!/", workspace)
        else:
            self._package = OpenPackage(FolderContainer(self._on_disk), "folder" if path.is_dir() else "file")
        tree = self._package.container.tree
        self.contents: Contents
        if tree.text("version").startswith(_SKOPEO_DIR) and "manifest.json" in tree.by_name:
            raise InputError(
                "it is an image in the dir: form, which is not supported;"
                " convert it with `skopeo copy dir:FOLDER oci:NEW:TAG`, and give NEW"
            )
        if self._package.kind != "file" and is_image(tree):
            if self._package.kind not in ("folder", "tar"):
                raise InputError("it holds a container image; unpack it, and give the folder")
            self.contents = ImageContents(tree, surveyor, workspace, request.wipes_heap)
        else:
            self.contents = FileContents([surveyor.survey(tree, workspace, takes_all=bool(tree.only))])
        self.chosen = [finding for survey in self.contents.surveys for finding in survey.chosen()]
        signatures = [*self.contents.signatures, *self._package.container.broken_signatures(self._changing())]
        if signatures and not request.drops_signatures:
            raise InputError(
                f"it is signed ({signatures[0]}), and hardening would break the signature;"
                " pass --drop-signatures to remove it, and then sign the copy yourself"
            )
        self._result, self._content = TreeResult(), self._stock

    def harden(self, options: Mapping[Finding, Options], root: Root | None, progress: Progress) -> None:
        rewriter = BatchRewriter(self._workspace.keep, self._request.uses_cache, progress)
        for_dependencies = dependency_options(self._request.options)
        hardener = TreeHardener(rewriter, options, for_dependencies, self._workspace, self._request.drops_signatures)
        self._result = result = self.contents.harden(hardener, self._package.identity, root)
        container = self._package.container
        if self._package.kind == "file":
            self._content = self._hardened_file()
        elif self._is_archive and result.changes:
            progress.begin(f"packing {self.output}")
            self._content = self._workspace.new_path()
            container.write(result.changes, self._content)
            result.renewed += container.renewed
            result.dropped_signatures += container.broken_signatures(result.changes)

    def hardened_libraries(self) -> set[str]:
        """The names by which a file of another package may need a member that is hardened as a whole."""
        whole = {member.path for member in self._result.members if member.report and not member.report.boundary}
        providers = (each for survey in self.contents.surveys for each in survey.providers.items())
        return {name for name, files in providers if all(printable_path(file.name) in whole for file in files)}

    def write_copy(self, target: Path) -> None:
        if not self.path.is_dir():
            copy_file(self._content, self.path, target)
        else:
            self._package.container.write(self._result.changes, target)

    def write_in_place(self, gaps: int) -> None:
        assert self._place
        changes, seen = self._result.changes, None
        if self._is_archive and changes:
            changes = {self._on_disk.files[0].name: self._content}
        elif self.path.is_dir() and isinstance(self.contents, FileContents):
            surveys = self.contents.surveys[0].with_inner()
            seen = {each.prefix + found.file.name: found.sha256 for each in surveys for found in each.findings}
        self._place.commit(self._on_disk, changes, self._result.renewed, seen, gaps)

    def _changing(self) -> set[str]:
        """The names in the package's own tree that are to be hardened, or that lead to such a file."""
        surveys = self.contents.surveys
        files = [each.file for survey in surveys for each in survey.findings if each.outcome == "hardened"]
        files += [each.file for survey in surveys for each in survey.inner if each.survey.chosen()]
        return {name for file in files for name in file.names}

    def _list_files(self) -> Tree:
        place = self.path.resolve()
        shown = os.path.join(self.path if self.path.is_dir() else place.parent, "")
        if self._place is None:
            only = None if self.path.is_dir() else place.name
            return Tree(place.parent if only else place, shown, is_installed=True, only=only)
        if not self._request.dry_run:
            self._place.begin()
        self._place.check_originals()
        return self._place.tree(shown)

    def _hardened_file(self) -> Path:
        """If a file that is named on its own is refused, the whole command fails."""
        for content in filter(None, self._result.changes.values()):
            return content
        if members := self._result.members:
            raise InputError(". Also, ".join(member.why_not or f"it is {member.outcome}" for member in members))
        raise InputError("it is neither a package nor a file that can be hardened; see docs/commands.md")

    def report(self, hardened_elsewhere: Collection[str]) -> PackageReport:
        """`hardened_elsewhere` names the libraries of the command's other packages."""
        contents, result, kind = self.contents, self._result, self._package.kind
        result.members = _with_settled(result.members, hardened_elsewhere)
        identity = self._package.identity
        if isinstance(contents, ImageContents):
            kind, identity = "image", contents.name
        elif kind == "folder" and is_root(self._on_disk):
            kind = "root"
        name, package_version = identity or ("", None)
        name, package_version = printable_identity((name or self.path.resolve().name or "/", package_version))
        surveys = [each for survey in contents.surveys for each in survey.with_inner()]
        examined = sum(survey.examined for survey in surveys)
        gaps = [
            *_member_gaps(result.members, examined),
            *contents.gaps,
            *(gap for each in surveys for gap in each.gaps),
        ]
        reports = {member.path: member.report for member in result.members if member.report}
        notes = [*notes_on(reports), *contents.notes, *result.notes, *self._notes(), *self._package.notes]
        return PackageReport(
            tool_version=tool_version(),
            kind=kind,
            package_name=name,
            package_version=package_version,
            input=_describe(self.path, self._stock),
            output=_describe(self.output, self._content),
            written=not self._request.dry_run,
            in_place=self._request.in_place,
            examined=examined,
            members=[self._as_written(member) for member in result.members],
            renewed=[*map(printable_path, result.renewed)],
            dropped_signatures=[*map(printable_path, result.dropped_signatures)],
            images=contents.images,
            gaps=[*dict.fromkeys(map(printable_path, gaps))],
            notes=[*dict.fromkeys(map(printable_path, notes))],
            limits=[*dict.fromkeys([*self._limits(surveys), *contents.limits, *self._package.limits])],
        )

    def _as_written(self, member: Member) -> Member:
        if member.report is None:
            return member
        is_plain_folder = self.path.is_dir() and isinstance(self.contents, FileContents)
        path = printable_path(self.output)
        if self._package.kind != "file":
            path = os.path.join(path, member.path) if is_plain_folder else f"{path}!/{member.path}"
        output = structs.replace(member.report.output, path=path)
        report = structs.replace(member.report, output=output, written=not self._request.dry_run)
        return structs.replace(member, report=report)

    def _limits(self, surveys: Sequence[TreeSurvey]) -> Iterator[str]:
        if any(survey.static_libraries for survey in surveys):
            yield "static libraries stay stock"
        if any(member.outcome == "foreign" for member in self._result.members):
            yield "files for other processors or systems stay stock"
        private = [name for survey in surveys for name in survey.with_private_unwinder]
        if private and any(member.report for member in self._result.members):
            yield printable_path(f"{PRIVATE_UNWINDER} ({some(dict.fromkeys(private), 2)})")
        if self._linked_elsewhere():
            yield "hard links from elsewhere stay stock"

    def _linked_elsewhere(self) -> list[str]:
        changed = filter(None, map(self._on_disk.by_name.get, self._result.changes if self._place else ()))
        in_place = (file for file in changed if file.source == self._on_disk.folder / file.name)
        return [file.name for file in in_place if file.source.stat().st_nlink > len(file.names)]

    def _notes(self) -> Iterator[str]:
        surveys = [each for survey in self.contents.surveys for each in survey.with_inner()]
        if static := [name for survey in surveys for name in survey.static_libraries]:
            yield f"static libraries stay as they are, so harden the programs that are linked from them: {some(static)}"
        if not self._result.changes:
            return
        for beside in (f"{self.path}{ending}" for ending in _DETACHED_SIGNATURES):
            if os.path.isfile(beside):
                yield f"{beside} is a signature of the stock file, and does not fit the hardened one"
        databases = [
            name for each in self.contents.surveys for name in each.tree.by_name if _RPM_DATABASE.fullmatch(name)
        ]
        if databases:
            stale = dict.fromkeys(member.path.partition("!/")[0] for member in self._result.members if member.report)
            if stale:
                yield (
                    f"{databases[0]} keeps the vendors' signed digests, so `rpm --verify` will list {some(stale, 2)};"
                    " to avoid that, install hardened RPMs"
                )
        if self._package.kind == "wheel" and self.output.name != self.path.name:
            yield f"pip reads a wheel's name, so keep the form of {self.path.name}"
        if self._place is None and os.geteuid() and self._on_disk.owners - {os.geteuid()}:
            yield "the copy belongs to you; only root can keep the other owners of its files"
        yield from (f"{name} has a hard link elsewhere, which stays stock" for name in self._linked_elsewhere())


def _with_settled(members: list[Member], hardened_elsewhere: Collection[str]) -> list[Member]:
    together = [member.report for member in members if member.report]
    dropped = {member.sha256 for member in members if member.outcome == "dropped"}

    def settle(member: Member) -> Member:
        if member.report is None:
            return member
        report = without_uncalled_gaps(member.report, member.reason, together)
        return structs.replace(member, report=with_settled(report, together, dropped, hardened_elsewhere))

    return [*map(settle, members)]


def _member_gaps(members: list[Member], examined: int) -> Iterator[str]:
    for member in members:
        if member.report:
            yield from gaps_in(member.report, member.path, "its report")
        elif member.outcome == "refused" and member.reason:
            yield f"{member.path} stays stock: {member.why_not}"
        elif member.outcome == "refused":
            yield f"{member.path} was not examined: {member.why_not}"
    if not examined and (foreign := [member for member in members if member.outcome == "foreign"]):
        yield f"none of its native code is for x86-64 Linux, as with {foreign[0].path}: {foreign[0].why_not}"


def _describe(path: Path, content: Path) -> PackageFile:
    if content.is_dir():
        return PackageFile(printable_path(path), None, None)
    return PackageFile(printable_path(path), file_digest(content), content.stat().st_size)
