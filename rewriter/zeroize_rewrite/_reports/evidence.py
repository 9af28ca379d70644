"""An evidence pack: one document, from which the page, the statement and the summary are all made."""

from typing import Literal

import msgspec

from .envelope import Envelope
from .model import Circumstances, File
from .package import ContainerImage, PackageFile
from .search import SoughtSecret

Side = Literal["before", "after"]
ReportKind = Literal["rewrite", "verify", "audit", "search", "app", "package"]
# "gone": a secret was found before hardening, and a complete search for it afterwards found none at all.
# "failed": the hardened program did not work, which only `check` can tell.
TestOutcome = Literal["gone", "left", "not shown", "failed"]


class SourceReport(msgspec.Struct, frozen=True, kw_only=True):
    number: int  # by which the rest of the pack cites it
    kind: ReportKind
    file: File
    tool_version: str
    circumstances: Circumstances | None  # a rewrite has none, since it gives the same bytes anywhere


class Claim(msgspec.Struct, frozen=True):
    text: str
    about: list[str] = []  # names of files; empty if it is about the whole pack
    reports: list[int] = []


class Copies(msgspec.Struct, frozen=True, kw_only=True):
    """Finds that are alike in place, form and origin."""

    place: str
    form: str
    count: int
    whole: int  # how many of them hold all of the secret
    allocated_by: str | None
    freed_by: str | None
    remedy: str


class SecretTally(msgspec.Struct, frozen=True, kw_only=True):
    sought: int  # values with this name, over the searches of one side
    found: int
    copies: list[Copies]


class SecretRow(msgspec.Struct, frozen=True):
    """Secrets are matched by name, and those of a key log by label. None where they were not searched for."""

    name: str
    before: SecretTally | None
    after: SecretTally | None


class SearchRun(msgspec.Struct, frozen=True, kw_only=True):
    report: int
    side: Side
    side_from: Literal["hashes", "user"]
    programs: list[str]
    moments: list[str]
    processes: int
    bytes_searched: int
    is_complete: bool
    hardened_files: list[str]  # that it had loaded
    wipes_heap: bool  # it had loaded the heap wipe of `app`


class Round(msgspec.Struct, frozen=True, kw_only=True):
    """One start of the program by `check`."""

    number: int  # 0 for the stock program
    report: int
    sought: int
    found: int
    places: dict[str, int]  # of the finds
    learned: list[SoughtSecret]
    failure: str | None  # why the program cannot be said to have worked
    doubt: str | None  # why it would show nothing that nothing was found
    attempts: int | None  # of the command that uses the service, if there is one
    use_seconds: float | None  # of the attempt that succeeded
    processor_seconds: float  # of all the program's processes, from their start to their search
    peak_bytes: int  # of the largest of them


class HardenedFile(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    package: str | None
    stock: File
    hardened: File
    grades: dict[str, int]  # entry points; empty without the report of its rewrite
    options: list[str]  # the settings that are not the default
    reports: list[int]
    direct: File | None = None  # what `run` uses in place of `hardened` where nothing can interpose


class HardenedPackage(msgspec.Struct, frozen=True, kw_only=True):
    report: int
    kind: str
    name: str
    input: PackageFile
    output: PackageFile
    images: list[ContainerImage]


class Evidence(Envelope, frozen=True, kw_only=True):
    format: Literal["zeroize-rewrite/evidence"] = "zeroize-rewrite/evidence"
    date: str
    title: str
    scope: str
    outcome: TestOutcome
    headline: str
    secrets: list[SecretRow]
    searches: list[SearchRun]
    open_points: list[Claim]  # what an evaluator should see first, apart from the outcome
    files: list[HardenedFile]
    packages: list[HardenedPackage]
    reports: list[SourceReport]
    agreements: list[Claim]  # the hashes that were compared
    proved: list[Claim]
    measured: list[Claim]
    assumed: list[Claim]
    limits: list[Claim]
    rounds: list[Round] = msgspec.field(default_factory=list)

    @property
    def is_conclusive(self) -> bool:
        return self.outcome == "gone" and not self.open_points
