"""What kind of package a tree is, what it is called, and which package inside it installed a file."""

import json
import posixpath
import re
from pathlib import Path

from zeroize_rewrite._reports.text import printable_path

from .listings import LIST_FORMATS, Identity, control_fields, lists_that_mention, python_identity
from .tree import Tree


def wheel_identity(tree: Tree) -> Identity | None:
    folders = [name for name in tree.by_name if re.fullmatch(r"[^/]+\.dist-info/WHEEL", name)]
    return python_identity(tree, posixpath.dirname(folders[0])) if len(folders) == 1 else None


def jar_identity(tree: Tree) -> Identity | None:
    """A jar with several Maven descriptors has taken in other jars, so they do not say which one it is."""
    poms = [name for name in tree.by_name if re.fullmatch(r"META-INF/maven/[^/]+/[^/]+/pom\.properties", name)]
    if len(poms) == 1:
        values = dict(re.findall(r"(?m)^(artifactId|version)=(.*?)\s*$", tree.text(poms[0])))
        if "artifactId" in values:
            return values["artifactId"], values.get("version")
    fields = control_fields(tree.text("META-INF/MANIFEST.MF"))
    name = fields.get("implementation-title") or fields.get("bundle-symbolicname", "").partition(";")[0]
    return (name, fields.get("implementation-version") or fields.get("bundle-version")) if name else None


def npm_folder(tree: Tree) -> str | None:
    """npm drops the first part of each name, whatever it is."""
    tops = {name.partition("/")[0] for name in tree.by_name}
    return next((top for top in tops if len(tops) == 1 and npm_identity(tree, top)), None)


def npm_identity(tree: Tree, folder: str) -> Identity | None:
    try:
        document = json.loads(tree.text(f"{folder}/package.json").removeprefix("\ufeff"))
    except (ValueError, RecursionError):
        return None
    match document:
        case {"name": str(name), "version": str(version)}:
            return name, version
    return None


def installers(tree: Tree, members: set[str]) -> dict[str, Identity]:
    """The system's package outranks a language's, since its version also tells the build."""
    found: dict[str, Identity] = {}
    for member in members:
        folders = map(str, Path(member).parents)
        if package := next(filter(None, (npm_identity(tree, folder) for folder in folders)), None):
            found[member] = package
    for form in LIST_FORMATS:
        for _, _, listings in lists_that_mention(tree, form, members):
            for listing in listings:
                if listing.package and (path := tree.file(listing.member)) and (name := tree.name_of(path)):
                    found[name] = listing.package
    return found


def printable_identity(identity: Identity) -> Identity:
    name, version = (text and printable_path(text.encode(errors="replace").decode()) for text in identity)
    return name or "", version
