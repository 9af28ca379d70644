"""Hardens one member, or takes the result from an identical member or from the cache."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from zeroize_rewrite._app import cache
from zeroize_rewrite._app.cache import Rewritten
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._inputs.linking import LinkedFile, read_linking
from zeroize_rewrite._inputs.options import Options
from zeroize_rewrite._inputs.root import Needs
from zeroize_rewrite._pipeline import prepare
from zeroize_rewrite._progress import Progress
from zeroize_rewrite._report.describe import printable_path
from zeroize_rewrite._report.model import Report

from .needs import Surroundings
from .survey import Finding
from .workspace import Workspace


@dataclass(frozen=True)
class HardenedMember:
    content: Path
    report: Report


class MemberRewriter:
    def __init__(self, workspace: Workspace, uses_cache: bool, progress: Progress) -> None:
        self._workspace, self._uses_cache, self._progress = workspace, uses_cache, progress
        self._done: dict[str, HardenedMember] = {}

    def harden(self, finding: Finding, around: Surroundings, options: Options) -> HardenedMember:
        """The report names files as the user knows them. Its output is left for the caller to name."""
        file = read_linking(finding.file.source)
        needs = around.needs(finding.file.name, file)
        key = _key(file, needs, options)
        done = self._done.get(key or "")
        if done is None:
            rewritten = self._rewrite(file, needs, options, key if self._uses_cache else None, around)
            done = HardenedMember(self._workspace.keep(rewritten.data), rewritten.report)
            if key:
                self._done[key] = done
        if done.report.input.sha256 != finding.sha256:
            raise InputError("it changed while it was being hardened")
        shown = {needed: printable_path(around.shown(path)) for needed, path in needs.items() if path}
        report = structs.replace(
            done.report,
            input=structs.replace(done.report.input, path=printable_path(around.shown(file.path))),
            dependencies={shown.get(needed, needed): digest for needed, digest in done.report.dependencies.items()},
        )
        return HardenedMember(done.content, report)

    def _rewrite(
        self, file: LinkedFile, needs: Needs, options: Options, key: str | None, around: Surroundings
    ) -> Rewritten:
        shown = around.shown(file.path)
        if key and (known := cache.load_intact(key)):
            self._progress.begin(f"taking {shown} from the cache")
            return known
        progress = Progress(
            lambda text: self._progress.begin(text.replace(str(file.path), shown)), self._progress.advance
        )
        processes = len(os.sched_getaffinity(0))
        (outcome,) = prepare([file.path], None, options, True, progress, (), processes, lambda path: needs)
        # Kept without this run's temporary paths, so that it serves wherever the same files turn up.
        by_path = {printable_path(path): needed for needed, path in needs.items() if path}
        notes = outcome.report.notes
        for path, name in (*by_path.items(), (printable_path(file.path), printable_path(file.path.name))):
            notes = [note.replace(path, name) for note in notes]
        dependencies = {by_path.get(path, path): digest for path, digest in outcome.report.dependencies.items()}
        rewritten = Rewritten(
            outcome.hardened.data, structs.replace(outcome.report, dependencies=dependencies, notes=notes)
        )
        if key and key == _key(file, needs, options):  # no input changed meanwhile
            cache.store(key, rewritten)
        return rewritten


def _key(file: LinkedFile, needs: Needs, options: Options) -> str | None:
    own = cache.cache_key(file, (), options)
    digests = {needed: path and cache.file_digest(path) for needed, path in needs.items()}
    return own and hashlib.sha256(repr(("member", own, digests)).encode()).hexdigest()
