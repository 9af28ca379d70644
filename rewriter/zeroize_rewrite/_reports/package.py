"""The result of hardening a package: what the package is, and the ordinary report of each hardened member."""

from typing import Literal

import msgspec

from .envelope import Envelope
from .model import Report

PackageKind = Literal["wheel", "jar", "zip", "npm", "tar", "deb", "rpm", "image", "root", "folder", "file"]
MemberOutcome = Literal["hardened", "already hardened", "refused", "dropped", "foreign"]


class PackageFile(msgspec.Struct, frozen=True):
    """A folder has neither a hash nor a size."""

    path: str
    sha256: str | None
    size: int | None


class Member(msgspec.Struct, frozen=True, kw_only=True):
    """An ELF file or a packed file that holds crypto, or that could not be examined for it."""

    path: str  # in the package. "!/" leads into an archive that is itself a member.
    links: list[str] = []  # its other names, by hard link
    image: str | None = None  # the `input_id` of the image that it is in
    sha256: str  # as it came
    outcome: MemberOutcome
    reason: str | None = None  # why it was chosen; completes "it has ..."
    why_not: str | None = None  # why it was not hardened
    # The innermost package that lists it: in an image, the Debian, Alpine, Python or npm package that installed it.
    package_name: str | None = None
    package_version: str | None = None
    report: Report | None = None  # if it was hardened


class ContainerImage(msgspec.Struct, frozen=True, kw_only=True):
    """One image for x86-64 Linux. An id is the digest of the image's configuration, as container engines show it."""

    names: list[str]
    input_id: str
    output_id: str
    layer: str | None  # the digest of the added layer
    wipes_heap: bool


class PackageReport(Envelope, frozen=True, kw_only=True):
    format: Literal["zeroize-rewrite/package"] = "zeroize-rewrite/package"
    kind: PackageKind
    package_name: str
    package_version: str | None
    input: PackageFile
    output: PackageFile
    written: bool
    in_place: bool
    examined: int  # programs and libraries for x86-64 Linux, with or without crypto
    members: list[Member]
    renewed: list[str]  # the lists of checksums that were brought up to date
    dropped_signatures: list[str]
    images: list[ContainerImage]
    gaps: list[str]
    notes: list[str]
    limits: list[str] = msgspec.field(default_factory=list)  # for the verdict, beyond those of the members' reports

    def member(self, path: str) -> Member:
        return {name: member for member in self.members for name in (member.path, *member.links)}[path]
