"""Ties each report to its files by their hashes, and refuses reports that do not belong together."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from zeroize_rewrite._errors import InputError
from zeroize_rewrite._reports.app import AppRecord
from zeroize_rewrite._reports.audit import Audit
from zeroize_rewrite._reports.circumstances import installed_package
from zeroize_rewrite._reports.evidence import Claim, Side
from zeroize_rewrite._reports.model import File, Report, Verification
from zeroize_rewrite._reports.package import PackageReport
from zeroize_rewrite._reports.search import LoadedFile, Search

from .sources import Source, Sources

_SHORT_HASH = 12


@dataclass(eq=False)
class FilePair:
    """A stock file and its hardened copy, with the reports about them."""

    name: str
    stock: File
    hardened: File
    source: Source[Any]  # the report that first named them
    rewrite: Report | None
    package: str | None
    cited: set[int] = field(default_factory=set)

    @property
    def direct_sha256(self) -> str | None:
        return self.rewrite.direct_output.sha256 if self.rewrite and self.rewrite.direct_output else None

    def kind_of(self, sha256: str | None) -> str:
        return "hardened file" if sha256 == self.hardened.sha256 else "direct copy of the hardened file"

    def is_named_like(self, path: str) -> bool:
        return is_same_name(path, self.stock.path) or is_same_name(path, self.hardened.path)


@dataclass(frozen=True)
class SidedSearch:
    source: Source[Search]
    side: Side
    is_checked: bool  # hashes bear out the side


def base_name(path: str) -> str:
    return PurePosixPath(path).name.removesuffix(" (deleted)")


def is_same_name(one: str, other: str) -> bool:
    """libsodium.so.23 is a name of libsodium.so.23.3.0."""
    shorter, longer = sorted((base_name(one), base_name(other)), key=len)
    return shorter == longer or (".so" in shorter and longer.startswith(f"{shorter}."))


class JoinedReports:
    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.pairs: list[FilePair] = []
        self.agreements: list[Claim] = []
        for rewrite in sources.of(Report):
            self._add_rewrite(rewrite, rewrite.document, base_name(rewrite.document.output.path), None)
        for package in sources.of(PackageReport):
            self._add_package(package)
        for app in sources.of(AppRecord):
            self._check_app(app)
        has_rewrites = bool(self.pairs)
        for verification in sources.of(Verification):
            self._add_verification(verification, has_rewrites)
        for audit in sources.of(Audit):
            self._check_audit(audit)
        self.searches = [self._place_search(search) for search in sources.of(Search)]
        for pair in self.pairs:
            pair.package = pair.package or installed_package(Path(pair.stock.path), pair.stock.sha256)

    def with_hardened(self, sha256: str | None) -> FilePair | None:
        return next(
            (pair for pair in self.pairs if sha256 and sha256 in (pair.hardened.sha256, pair.direct_sha256)), None
        )

    def with_stock(self, sha256: str | None) -> list[FilePair]:
        return [pair for pair in self.pairs if pair.stock.sha256 == sha256]

    def name_of(self, path: str, sha256: str | None) -> str:
        pair = self.with_hardened(sha256) or next(iter(self.with_stock(sha256)), None)
        return pair.name if pair else base_name(path)

    def _add_rewrite(self, source: Source[Any], report: Report, name: str, package: str | None) -> None:
        if pair := self.with_hardened(report.output.sha256):
            self._check_stock(source, report.input, pair)
            pair.package = pair.package or package
        else:
            pair = self._new_pair(FilePair(name, report.input, report.output, source, report, package))
        pair.cited.add(source.number)

    def _new_pair(self, pair: FilePair) -> FilePair:
        if any(other.name == pair.name for other in self.pairs):
            pair.name += f" ({pair.hardened.sha256[:_SHORT_HASH]})"
        self.pairs.append(pair)
        return pair

    def _add_package(self, source: Source[PackageReport]) -> None:
        for member in source.document.members:
            if member.report is None:
                continue
            if member.sha256 != member.report.input.sha256:
                raise _disagreement(source, f"it gives {member.path} two hashes", "make it again")
            package = " ".join(filter(None, (member.package_name, member.package_version)))
            self._add_rewrite(source, member.report, base_name(member.path), package or None)

    def _check_app(self, source: Source[AppRecord]) -> None:
        for copy in source.document.copies:
            given = self.sources.app_reports[source.number, copy.report]
            pair = self.with_hardened(copy.copy_sha256)
            hashes = copy.stock_sha256, copy.direct_sha256
            if pair is None or given.number not in pair.cited or (pair.stock.sha256, pair.direct_sha256) != hashes:
                problem = f"it has other hashes for {base_name(copy.stock)} than {given}"
                raise _disagreement(source, problem, "run `zeroize-rewrite app` again")
            self._agree("The folder of `app` lists the stock and the hardened file of the rewrite.", pair, source)

    def _add_verification(self, source: Source[Verification], has_rewrites: bool) -> None:
        stock, hardened = source.document.stock, source.document.hardened
        if pair := self.with_hardened(hardened.sha256):
            self._check_stock(source, stock, pair)
            self._agree(
                f"`verify` was given the stock and the {pair.kind_of(hardened.sha256)} of the rewrite.", pair, source
            )
        elif has_rewrites:
            raise self._unknown_file_error(source, "it verified", hardened.path, hardened.sha256)
        else:
            pair = self._new_pair(FilePair(base_name(hardened.path), stock, hardened, source, None, None))
        pair.cited.add(source.number)
        pair.package = pair.package or source.document.stock_package

    def _check_stock(self, source: Source[Any], stock: File, pair: FilePair) -> None:
        if stock.sha256 != pair.stock.sha256:
            problem = f"it has {_shown(stock.path, stock.sha256)} as the stock file of {pair.name}"
            raise _disagreement(
                source, f"{problem}, and {pair.source} has {_short(pair.stock.sha256)}", "make it again"
            )

    def _check_audit(self, source: Source[Audit]) -> None:
        library, is_hardened = source.document.library, source.document.hardened
        pairs = (
            [*filter(None, [self.with_hardened(library.sha256)])] if is_hardened else self.with_stock(library.sha256)
        )
        if self.pairs and not pairs:
            raise self._unknown_file_error(source, "it audited", library.path, library.sha256)
        for pair in pairs:
            self._agree(
                f"The audit was of the {pair.kind_of(library.sha256) if is_hardened else 'stock file'}.", pair, source
            )

    def _place_search(self, source: Source[Search]) -> SidedSearch:
        hashed = [file for file in source.document.files if file.sha256]
        if self.sources.are_sides_known and source.side:  # a round that went wrong is reported, not refused
            self._agree_on_loaded(source, hashed)
            return SidedSearch(source, source.side, is_checked=True)
        if not hashed:
            if source.side is None:
                raise InputError(
                    f"{source}: it has no hashes of the files that were loaded, as with a core or an older report; "
                    "give it with --before or --after"
                )
            return SidedSearch(source, source.side, is_checked=False)
        if self.pairs:
            self._check_loaded(source, hashed)
        side: Side = "after" if any(file.hardened or self.with_hardened(file.sha256) for file in hashed) else "before"
        if source.side not in (None, side):
            loaded = "a hardened file" if side == "after" else "no hardened file"
            raise _disagreement(source, f"it was given with --{source.side}, but had loaded {loaded}", "search again")
        return SidedSearch(source, side, is_checked=True)

    def _check_loaded(self, source: Source[Search], hashed: list[LoadedFile]) -> None:
        known = list(self._loaded_pairs(hashed))
        for file in hashed:
            if self.with_hardened(file.sha256) or self.with_stock(file.sha256):
                continue
            namesakes = [pair for pair in self.pairs if pair.is_named_like(file.path)]
            if file.hardened or (namesakes and not any(pair in namesakes for pair, _ in known)):
                raise self._unknown_file_error(source, "it had loaded", file.path, file.sha256 or "")
        if not known:
            raise _disagreement(
                source, "it had loaded none of the files that the other reports are about", "leave it out"
            )
        self._agree_on_loaded(source, hashed)

    def _agree_on_loaded(self, source: Source[Search], hashed: list[LoadedFile]) -> None:
        for pair, which in self._loaded_pairs(hashed):
            self._agree(f"The searched program had loaded the {which}.", pair, source)

    def _loaded_pairs(self, files: list[LoadedFile]) -> Iterator[tuple[FilePair, str]]:
        for file in files:
            if pair := self.with_hardened(file.sha256):
                yield pair, pair.kind_of(file.sha256)
            yield from ((pair, "stock file") for pair in self.with_stock(file.sha256))

    def _agree(self, text: str, pair: FilePair, source: Source[Any]) -> None:
        pair.cited.add(source.number)
        self.agreements.append(Claim(text, [pair.name], [pair.source.number, source.number]))

    def _unknown_file_error(self, source: Source[Any], verb: str, path: str, sha256: str) -> InputError:
        problem = f"{verb} {_shown(path, sha256)}"
        if pair := next((pair for pair in self.pairs if pair.is_named_like(path)), None):
            hashes = f"{_short(pair.stock.sha256)} as stock and {_short(pair.hardened.sha256)} as hardened"
            return _disagreement(source, f"{problem}, but {pair.source} has {hashes}", "make it again with those files")
        return _disagreement(source, f"{problem}, which no other report has", "give the report of its rewrite too")


def _short(sha256: str) -> str:
    return sha256[:_SHORT_HASH]


def _shown(path: str, sha256: str) -> str:
    return f"{base_name(path)} with SHA-256 {_short(sha256)}"


def _disagreement(source: Source[Any], problem: str, remedy: str) -> InputError:
    return InputError(f"{source}: the hashes do not agree: {problem}; {remedy}")
