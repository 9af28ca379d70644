"""Where a member's libraries come from: the package, the packages around it, and then the system that it runs on."""

import posixpath
from dataclasses import dataclass
from pathlib import Path

from zeroize_rewrite._system.linking import LinkedFile
from zeroize_rewrite._system.root import Needs, Root, ThisMachine
from zeroize_rewrite._system.search_path import LibrarySearch, Requester

from .survey import TreeSurvey
from .tree import Tree


class _MachineWithPackage(ThisMachine):
    """This machine, as it is once the package is installed."""

    def __init__(self, tree: Tree) -> None:
        super().__init__()
        self._tree = tree

    def file(self, name: str) -> Path | None:
        inside = name.removeprefix(f"{self._tree.folder}/")
        if inside != name and not self._tree.is_installed:  # an archive's temporary folder has no neighbours
            return self._tree.file(inside)
        return self._tree.file(inside) or super().file(name)


@dataclass(frozen=True)
class LibrarySources:
    surveys: tuple[TreeSurvey, ...]  # the member's own tree first
    system: Root | None  # None for this machine
    library_path: str = ""  # an image's LD_LIBRARY_PATH

    def needs(self, name: str, file: LinkedFile) -> Needs:
        tree, folder = self.surveys[0].tree, Path("/", name).parent
        if self.system:
            chain = [Requester(file, folder)]
            own, system = LibrarySearch(tree, self.library_path), LibrarySearch(self.system, self.library_path)
        else:
            chain = [Requester(file, (tree.folder / name).parent)]
            own, system = LibrarySearch(_MachineWithPackage(tree)), LibrarySearch()

        def find(needed: str) -> Path | None:
            if tree is self.system:
                return own.find(needed, chain) or self._by_name(needed, name, file)
            return (
                own.find_by_paths(needed, chain)
                or self._by_name(needed, name, file)
                or tree.first_library([f"{folder}/{needed}"])
                or (system.find(needed, chain) if self.system else system.find_in_system(needed, chain))
            )

        return {needed: find(needed) for needed in file.needed}

    def shown(self, path: Path) -> str:
        for survey in self.surveys:
            if name := survey.tree.name_of(path):
                return survey.tree.shown + name
        return str(path)

    def _by_name(self, needed: str, name: str, file: LinkedFile) -> Path | None:
        """A host such as Java may load any member first. The nearest one for the same C library is taken."""
        for survey in self.surveys:
            fitting = [each.name for each in survey.providers.get(needed, ()) if each.is_for_musl == file.is_for_musl]
            if fitting and (survey is self.surveys[0] or survey.tree is not self.system):
                return survey.tree.file(max(fitting, key=lambda other: len(posixpath.commonpath([name, other]))))
        return None
