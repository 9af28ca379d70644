"""Hardens what a survey chose, in a tree and in the archives inside it. One refusal does not end the rest."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import starmap
from pathlib import Path

from msgspec import structs

from zeroize_rewrite._batch.dependencies import reached_from
from zeroize_rewrite._batch.known_callers import Surroundings
from zeroize_rewrite._batch.rewriter import BatchRewriter, Hardened, Job, Refused
from zeroize_rewrite._core.groups import Groups
from zeroize_rewrite._core.options import Options
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._reports.package import Member
from zeroize_rewrite._reports.text import printable_path
from zeroize_rewrite._system.linking import read_linking

from .checksums import renew_lists
from .identity import installers, printable_identity
from .listings import Identity
from .needs import LibrarySources
from .survey import Finding, InnerArchive, TreeSurvey
from .tree import Changes
from .workspace import Workspace


@dataclass
class TreeResult:
    changes: Changes = field(default_factory=dict)
    members: list[Member] = field(default_factory=list)
    renewed: list[str] = field(default_factory=list)
    dropped_signatures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def include(self, inner: "TreeResult") -> None:
        """Takes over all but the changes of `inner`, which are to another tree."""
        self.members += inner.members
        self.renewed += inner.renewed
        self.dropped_signatures += inner.dropped_signatures
        self.notes += inner.notes


@dataclass(frozen=True)
class TreeHardener:
    rewriter: BatchRewriter[Path]
    options: Mapping[Finding, Options]
    for_dependencies: Options
    workspace: Workspace
    drops_signatures: bool

    def harden(self, sources: LibrarySources, identity: Identity | None, obstacle: str | None = None) -> TreeResult:
        """`obstacle` says why nothing in this tree may change."""
        survey, result = sources.surveys[0], TreeResult()
        chosen = [finding for finding in survey.findings if finding.outcome == "hardened"]
        outcomes = dict.fromkeys(chosen, Refused(obstacle)) if obstacle else self._with_dependencies(chosen, sources)
        named = [finding.file for finding in survey.findings if finding.outcome != "foreign"]
        named += [archive.file for archive in survey.inner]
        packages = installers(survey.tree, {name for file in named for name in file.names})
        for finding in survey.findings:
            package = next((packages[name] for name in finding.file.names if name in packages), identity)
            member = _describe(finding, survey, package)
            match outcomes.get(finding):
                case Hardened(content, report):
                    result.changes |= dict.fromkeys(finding.file.names, content)
                    member = structs.replace(member, report=report)
                case Refused(why):
                    why = printable_path(why.replace(f"{survey.tree.folder}/", ""))
                    member = structs.replace(member, outcome="refused", why_not=why)
            result.members.append(member)
        for archive in survey.inner:
            package = archive.package.identity or packages.get(archive.file.name, identity)
            self._harden_archive(archive, sources, package, obstacle, result)
        renewal = renew_lists(survey.tree, result.changes, self.workspace)
        result.changes |= renewal.changes
        result.renewed += [survey.prefix + name for name in renewal.changes]
        result.notes += [survey.prefix + note for note in renewal.notes]
        return result

    def _with_dependencies(
        self, chosen: list[Finding], sources: LibrarySources
    ) -> Mapping[Finding, Hardened[Path] | Refused]:
        """A member's report names the dependencies to choose for the next round."""
        survey, outcomes = sources.surveys[0], dict[Finding, Hardened[Path] | Refused]()
        groups = Groups(keeps_room=True)
        while chosen:
            done, chosen = self._harden_members(chosen, sources, groups), []
            outcomes |= done
            for finding, outcome in done.items():
                if isinstance(outcome, Hardened) and outcome.report.deep_dependencies:
                    needs = sources.needs(finding.file.name, read_linking(finding.file.source))
                    chosen += filter(None, starmap(survey.add_dependency, reached_from(outcome.report, needs)))
        return outcomes

    def _harden_members(
        self, chosen: list[Finding], sources: LibrarySources, groups: Groups
    ) -> Mapping[Finding, Hardened[Path] | Refused]:
        jobs, surroundings = [], Surroundings(map(read_linking, sources.surveys[0].linked))
        for finding in chosen:
            file = read_linking(finding.file.source)
            needs, callers = sources.needs(finding.file.name, file), surroundings.callers_of(file)
            options = self.options.get(finding, self.for_dependencies)
            jobs.append(Job(file.path, finding.sha256, needs, options, sources.shown, callers))
        return dict(zip(chosen, self.rewriter.harden(jobs, groups), strict=True))

    def _harden_archive(
        self,
        archive: InnerArchive,
        sources: LibrarySources,
        identity: Identity | None,
        obstacle: str | None,
        result: TreeResult,
    ) -> None:
        container = archive.package.container
        if container.signatures and not self.drops_signatures:
            obstacle = obstacle or "its archive is signed; pass --drop-signatures to remove the signature"
        inner = self.harden(replace(sources, surveys=(archive.survey, *sources.surveys)), identity, obstacle)
        if inner.changes:
            content = self.workspace.new_path()
            try:
                container.write(inner.changes, content)
            except InputError as error:
                return self._harden_archive(archive, sources, identity, f"of its archive: {error}", result)
            result.changes |= dict.fromkeys(archive.file.names, content)
            inner.dropped_signatures += [archive.survey.prefix + name for name in container.signatures]
        return result.include(inner)


def _describe(finding: Finding, survey: TreeSurvey, package: Identity | None) -> Member:
    path, *links = (printable_path(survey.prefix + name) for name in finding.file.names)
    name, version = printable_identity(package) if package else (None, None)
    return Member(
        path=path,
        links=links,
        sha256=finding.sha256,
        outcome=finding.outcome,
        reason=finding.reason and printable_path(finding.reason),
        why_not=finding.why_not and printable_path(finding.why_not),
        package_name=name,
        package_version=version,
    )
