"""Hardens one member, or takes the result from an identical member or from the cache."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec import structs

from zeroize_rewrite._batch import cache
from zeroize_rewrite._batch.cache import Rewritten
from zeroize_rewrite._batch.side_by_side import PendingFile, side_by_side
from zeroize_rewrite._core.options import Options
from zeroize_rewrite._core.pipeline import prepare
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._progress import SILENT, Progress
from zeroize_rewrite._reports.model import Report
from zeroize_rewrite._reports.text import printable_path
from zeroize_rewrite._system.linking import LinkedFile, read_linking
from zeroize_rewrite._system.root import Needs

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

    def harden_ahead(self, findings: Mapping[Finding, Options], around: Surroundings) -> None:
        """Those that are in the cache, and those that can be done side by side. `harden` then finds them done."""
        pending = {}
        for finding, options in findings.items():
            with suppress(Exception):  # it is met again when the member's turn comes
                file = read_linking(finding.file.source)
                needs = around.needs(finding.file.name, file)
                key, shown = _key(file, needs, options), around.shown(file.path)
                if key and not self._known(key, shown):
                    rewrite = partial(self._rewrite, file, needs, options, key, SILENT, 1)
                    pending[key] = PendingFile(shown, file.path.stat().st_size, rewrite)
        for key, rewritten in side_by_side(pending, self._progress):
            self._keep(key, rewritten)

    def harden(self, finding: Finding, around: Surroundings, options: Options) -> HardenedMember:
        """The report names files as the user knows them. Its output is left for the caller to name."""
        file = read_linking(finding.file.source)
        needs, name = around.needs(finding.file.name, file), around.shown(file.path)
        key = _key(file, needs, options)
        done = self._known(key, name) if key else None
        if done is None:
            progress = Progress(
                lambda text: self._progress.begin(text.replace(str(file.path), name)), self._progress.advance
            )
            done = self._keep(key, self._rewrite(file, needs, options, key, progress, len(os.sched_getaffinity(0))))
        if done.report.input.sha256 != finding.sha256:
            raise InputError("it changed while it was being hardened")
        shown = {needed: printable_path(around.shown(path)) for needed, path in needs.items() if path}
        report = structs.replace(
            done.report,
            input=structs.replace(done.report.input, path=printable_path(name)),
            dependencies={shown.get(needed, needed): digest for needed, digest in done.report.dependencies.items()},
        )
        return HardenedMember(done.content, report)

    def _known(self, key: str, shown: str) -> HardenedMember | None:
        if key not in self._done and self._uses_cache and (rewritten := cache.load_intact(key)):
            self._progress.begin(f"taking {shown} from the cache")
            self._keep(key, rewritten)
        return self._done.get(key)

    def _keep(self, key: str | None, rewritten: Rewritten) -> HardenedMember:
        done = HardenedMember(self._workspace.keep(rewritten.data), rewritten.report)
        if key:
            self._done[key] = done
        return done

    def _rewrite(
        self, file: LinkedFile, needs: Needs, options: Options, key: str | None, progress: Progress, processes: int
    ) -> Rewritten:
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
        if self._uses_cache and key and key == _key(file, needs, options):  # no input changed meanwhile
            cache.store(key, rewritten)
        return rewritten


def _key(file: LinkedFile, needs: Needs, options: Options) -> str | None:
    own = cache.cache_key(file, (), options)
    digests = {needed: path and cache.file_digest(path) for needed, path in needs.items()}
    return own and hashlib.sha256(repr(("member", own, digests)).encode()).hexdigest()
