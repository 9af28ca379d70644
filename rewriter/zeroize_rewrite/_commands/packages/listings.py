"""The files in which a package lists its members with their checksums, and which package each such list is of."""

import csv
import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .tree import Tree

Identity = tuple[str, str | None]  # a package's name and version


@dataclass(frozen=True)
class Listing:
    member: str  # before links are followed
    start: int  # the part of the list's text that is about it
    end: int
    has_size: bool = False  # as the last field
    package: Identity | None = None


@dataclass(frozen=True)
class ListFormat:
    name: re.Pattern[str]
    read: Callable[[Tree, str, str], Iterator[Listing]]  # from the tree, the list's name and its text


def control_fields(text: str) -> dict[str, str]:
    """The first paragraph of a Debian control file, a wheel's METADATA or a jar's manifest, by lower-case name."""
    paragraph = re.split(r"\r?\n\r?\n", text.lstrip("\r\n"), maxsplit=1)[0]
    fields = re.findall(r"(?m)^([\w-]+):[ \t]*(.*?)\s*$", re.sub(r"\r?\n ", "", paragraph))
    return {name.lower(): value for name, value in reversed(fields)}


def python_identity(tree: Tree, dist_info: str) -> Identity | None:
    fields = control_fields(tree.text(f"{dist_info}/METADATA"))
    return (fields["name"], fields.get("version")) if "name" in fields else None


def sum_listings(text: str, folder: str, package: Identity | None = None) -> Iterator[Listing]:
    """Parses checksums as md5sum and sha256sum print them."""
    for line in re.finditer(r"(?m)^[0-9a-f]{32,} [ *]?(.+?)\r?$", text):
        yield Listing(posixpath.join(folder, line[1]), *line.span(), package=package)


def _beside(tree: Tree, name: str, text: str) -> Iterator[Listing]:
    """libfoo.so.sha1 may hold the sum alone. LWJGL keeps it under META-INF."""
    member = name.rpartition(".")[0]
    if re.fullmatch(r"[0-9a-f]+\s*", text):
        yield Listing(member if member in tree.by_name else member.removeprefix("META-INF/"), 0, len(text))
    yield from sum_listings(text, posixpath.dirname(name))


def _manifest(tree: Tree, name: str, text: str) -> Iterator[Listing]:
    for section in re.finditer(r"(?m)^Name: .*\n(?:[^\r\n].*\n?)*", text):
        member = control_fields(section[0])["name"]
        yield Listing(posixpath.join(_above(name), member), *section.span())


def _record(tree: Tree, name: str, text: str) -> Iterator[Listing]:
    package = python_identity(tree, posixpath.dirname(name))
    for line in re.finditer(r"(?m)^([^\r\n]+),\w+=[^,\r\n]+,\d*(?=\r?$)", text):
        member = next(csv.reader([line[1]]))[0] if line[1].startswith('"') else line[1]
        yield Listing(posixpath.join(_above(name), member), *line.span(), has_size=True, package=package)


def _dpkg(tree: Tree, name: str, text: str) -> Iterator[Listing]:
    """A distroless image has a status file for each package, beside its sums."""
    package, _, architecture = posixpath.basename(name).removesuffix(".md5sums").partition(":")
    status = tree.text(name.removesuffix(".md5sums")) or tree.text(f"{_above(name)}/status")
    paragraphs = re.findall(rf"(?m)^Package: {re.escape(package)}\n(?:.+\n?)*", status)
    fitting = [each for each in map(control_fields, paragraphs) if architecture in ("", each.get("architecture"))]
    identity = (package, fitting[0].get("version") if fitting else None)
    return sum_listings(text, name.rpartition("var/lib/dpkg/")[0], identity)


def _apk(tree: Tree, name: str, text: str) -> Iterator[Listing]:
    """Each line has one fact: P a package, V its version, F a folder, R a file in it, Z that file's sum."""
    facts: dict[str, str] = {}
    root = name.removesuffix("lib/apk/db/installed").removesuffix("usr/")
    for line in re.finditer(r"(?m)^([PVFRZ]):(.*)$", text):
        facts[line[1]] = line[2]
        if line[1] == "Z":
            member = posixpath.join(root, facts.get("F", ""), facts.get("R", ""))
            yield Listing(member, *line.span(), package=(facts.get("P", ""), facts.get("V")))


def _above(name: str) -> str:
    return posixpath.dirname(posixpath.dirname(name))


# A list can be a member of one that comes later.
LIST_FORMATS = tuple(
    ListFormat(re.compile(f"(?s)(.*/)?(?:{name})"), read)
    for name, read in (
        (r"[^/]+\.(md5|sha1|sha256|sha512)|(MD5|SHA1|SHA256|SHA512)SUMS", _beside),
        (r"META-INF/MANIFEST\.MF", _manifest),
        (r"[^/]+\.dist-info/RECORD", _record),
        (r"DEBIAN/md5sums", lambda tree, name, text: sum_listings(text, _above(name))),
        (r"var/lib/dpkg/(info|status\.d)/[^/]+\.md5sums", _dpkg),
        (r"lib/apk/db/installed", _apk),
    )
)


def lists_that_mention(tree: Tree, form: ListFormat, members: set[str]) -> Iterator[tuple[str, str, list[Listing]]]:
    """Gives the name, text and listings of each such list. Most lists are ruled out without parsing."""
    last_parts = {posixpath.basename(member) for member in members}
    for name in filter(form.name.fullmatch, tree.by_name if members else ()):
        text = tree.text(name)
        searched = name + re.sub(r"\r?\n ", "", text).replace('""', '"')
        if any(part in searched for part in last_parts):
            listings = form.read(tree, name, text)
            yield name, text, [each for each in listings if posixpath.basename(each.member) in last_parts]
