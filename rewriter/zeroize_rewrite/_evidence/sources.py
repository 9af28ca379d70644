"""Reads the reports that a pack is made from."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from zeroize_rewrite._core.describe.rewrite import describe_file
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._reports.app import RECORD, AppRecord
from zeroize_rewrite._reports.audit import Audit
from zeroize_rewrite._reports.envelope import Envelope, read_report
from zeroize_rewrite._reports.evidence import ReportKind, Side, SourceReport
from zeroize_rewrite._reports.model import File, Report, Verification
from zeroize_rewrite._reports.package import PackageReport
from zeroize_rewrite._reports.search import Search

_KINDS: dict[type[Envelope], ReportKind] = {
    Report: "rewrite",
    Verification: "verify",
    Audit: "audit",
    Search: "search",
    AppRecord: "app",
    PackageReport: "package",
}
_WHAT_TO_GIVE = "give what --report wrote, or a folder that `zeroize-rewrite app` wrote"
_Document = TypeVar("_Document", covariant=True)


@dataclass(frozen=True)
class Source(Generic[_Document]):
    number: int
    kind: ReportKind
    file: File
    document: _Document
    side: Side | None = None  # as the user gave it

    def __str__(self) -> str:
        return self.file.path


class Sources:
    """In the order given. The same report twice counts once."""

    def __init__(
        self, paths: Sequence[Path], before: Sequence[Path], after: Sequence[Path], are_sides_known: bool = False
    ) -> None:
        self.are_sides_known = are_sides_known  # the searches are our own, and not the word of a user
        self.all: list[Source[Any]] = []
        self.paths: list[Path] = []
        self.app_reports: dict[tuple[int, str], Source[Any]] = {}  # by the app's number and its name for the report
        sides: list[tuple[Sequence[Path], Side | None]] = [(before, "before"), (after, "after"), (paths, None)]
        for given, side in sides:
            for path in given:
                self._add(path / RECORD if path.is_dir() else path, side)

    def of(self, kind: type[_Document]) -> list[Source[_Document]]:
        return [source for source in self.all if isinstance(source.document, kind)]

    def listed(self) -> list[SourceReport]:
        return [
            SourceReport(
                number=source.number,
                kind=source.kind,
                file=source.file,
                tool_version=source.document.tool_version,
                circumstances=getattr(source.document, "circumstances", None),
            )
            for source in self.all
        ]

    def _add(self, path: Path, side: Side | None) -> Source[Any]:
        document, content = read_report(path, [*_KINDS], _WHAT_TO_GIVE)
        if _contradicts_itself(document):
            raise InputError(f"{path}: its verdict does not follow from the rest of it; make it again")
        kind = _KINDS[type(document)]
        self.paths.append(path)
        if side and kind != "search":
            raise InputError(f"{path}: --{side} takes the report of a search; give this one without it")
        if same := next((source for source in self.all if source.document == document), None):
            if side and same.side != side:
                raise InputError(f"{path}: one search cannot be both --before and --after")
            return same
        source = Source(len(self.all) + 1, kind, describe_file(path, content), document, side)
        self.all.append(source)
        if isinstance(document, AppRecord):
            for copy in document.copies:
                if not re.fullmatch(r"reports/[^/\0]+", copy.report):
                    raise InputError(f"{path}: it names a report outside its folder; run `zeroize-rewrite app` again")
                self.app_reports[source.number, copy.report] = self._add(path.parent / copy.report, None)
        return source


def _contradicts_itself(document: Envelope) -> bool:
    if isinstance(document, Search):
        found = {find.secret for find in document.finds}
        is_counted = found == {secret.name for secret in document.secrets if secret.finds}
        is_placed = {find.pid for find in document.finds} <= {process.pid for process in document.processes}
        return not is_counted or not is_placed or bool(found) != (document.verdict == "found")
    if isinstance(document, Audit) and document.verdict == "clean":
        return bool(document.exit_status) or any(entry.dirty_calls or entry.unobserved for entry in document.entries)
    return False
