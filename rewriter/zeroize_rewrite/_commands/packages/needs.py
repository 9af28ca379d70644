"""Where a member's libraries come from: the package, the packages around it, and then the system that it runs on."""

import os
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from zeroize_rewrite._system.linking import LinkedFile
from zeroize_rewrite._system.locate import search
from zeroize_rewrite._system.root import Needs, Root, own_folders
from zeroize_rewrite._system.search_path import split_folders
from zeroize_rewrite._system.system_loader import MUSL_LOADER, PART_OF_MUSL, PLAIN_LOADER

from .survey import TreeSurvey


@dataclass(frozen=True)
class Surroundings:
    surveys: tuple[TreeSurvey, ...]  # the member's own tree first
    system: Root | None  # None for this machine
    library_path: Sequence[str] = ()  # an image's LD_LIBRARY_PATH

    def needs(self, name: str, file: LinkedFile) -> Needs:
        return {needed: self._find(needed, name, file) for needed in file.needed}

    def shown(self, path: Path) -> str:
        for survey in self.surveys:
            if name := survey.tree.name_of(path):
                return survey.tree.shown + name
        return str(path)

    def _find(self, needed: str, name: str, file: LinkedFile) -> Path | None:
        tree, folders = self.surveys[0].tree, own_folders(file, name, self.library_path)
        if file.is_for_musl and PART_OF_MUSL.match(needed):
            return (self.system or Root(Path("/"))).file(MUSL_LOADER)
        if found := tree.first_library(f"{folder}/{needed}" for folder in folders):
            return found
        if tree is self.system:
            return tree.find_library(needed, folders, file.is_for_musl) or self._by_name(needed, name, file)
        if found := self._by_name(needed, name, file):
            return found
        if self.system:
            return self.system.find_library(needed, folders, file.is_for_musl)
        # An archive's $ORIGIN is a temporary folder, which has no neighbours.
        origin = (tree.folder / name).parent if tree.is_installed else Path(os.devnull)
        here = split_folders(file.runpath or file.rpath, origin, PLAIN_LOADER)
        return search(Path(needed).name, [*here, str(origin)]) if Path(needed).name else None

    def _by_name(self, needed: str, name: str, file: LinkedFile) -> Path | None:
        """As for a JNI library, whose neighbours Java loads first. The nearest one for the same C library wins."""
        for survey in self.surveys:
            fitting = [each.name for each in survey.providers.get(needed, ()) if each.is_for_musl == file.is_for_musl]
            if fitting and (survey is self.surveys[0] or survey.tree is not self.system):
                return survey.tree.file(max(fitting, key=lambda other: len(posixpath.commonpath([name, other]))))
        return None
