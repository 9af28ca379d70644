"""Recognises a package by its content, and opens it."""

import os
import zipfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from zeroize_analysis.elf.structures import ELF_MAGIC

from zeroize_rewrite._core.packed import AR, packing_of
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._reports.package import PackageKind
from zeroize_rewrite._system.linking import read_head

from .formats.compression import PLAIN, compression_of, damage_refused
from .formats.container import Container
from .formats.deb import DEB_MAGIC, DebContainer
from .formats.rpm import RpmContainer
from .formats.rpm_header import RPM_MAGIC
from .formats.tars import TarContainer, holds_tar
from .formats.zips import ZipContainer
from .identity import jar_identity, npm_folder, npm_identity, wheel_identity
from .limits import DEFAULT_MAX_GIB, Quota
from .listings import Identity
from .packed_code import packed_code
from .tree import Tree
from .workspace import Workspace

# By a member that only they have. Their checksums are not renewed, so a copy would not install.
_OTHER_PACKAGES = {
    ".PKGINFO": "an Alpine or Arch package",
    "info/index.json": "a conda package",
    "metadata.gz": "a Ruby gem",
    "AndroidManifest.xml": "an Android package",
}
_INSTALL_IT = "which is not supported; install it, and give the folder or the image"


@dataclass(frozen=True)
class OpenPackage:
    container: Container
    kind: PackageKind
    identity: Identity | None = None
    notes: list[str] = field(default_factory=list)
    limits: list[str] = field(default_factory=list)


def is_package(path: Path | str) -> bool:
    return os.path.isdir(path) or (os.path.isfile(path) and (is_archive(Path(path)) or carries_code(Path(path))))


def is_archive(path: Path) -> bool:
    """It may be of a kind that `open_archive` refuses."""
    if read_head(path).startswith(ELF_MAGIC):
        return False
    return _format_of(path) is not None or packing_of(path) not in (None, AR)  # a static library has its own refusal


def carries_code(path: Path) -> bool:
    """Whether appended files leave a gap in this program, which only a package's report can tell."""
    packing = packing_of(path) if read_head(path).startswith(ELF_MAGIC) else None
    found = packing and not packing.is_stub and packed_code(path, path.name, Quota(DEFAULT_MAX_GIB))
    return bool(found and found.gap)


def _format_of(path: Path) -> Literal["deb", "rpm", "zip", "tar"] | None:
    head = read_head(path)
    if head.startswith(ELF_MAGIC):
        return None
    if head.startswith(DEB_MAGIC):
        return "deb"
    if head.startswith(RPM_MAGIC):
        return "rpm"
    if head.startswith((b"PK\3\4", b"PK\5\6")) or (head.startswith(b"#!") and zipfile.is_zipfile(path)):
        return "zip"
    with suppress(InputError), damage_refused():
        return "tar" if holds_tar(path) else None
    return None if compression_of(path) is PLAIN else "tar"  # for the message that it is damaged


def open_archive(path: Path, shown: str, workspace: Workspace) -> OpenPackage:
    match _format_of(path):
        case "deb":
            deb = DebContainer(path, shown, workspace)
            return OpenPackage(deb, "deb", (deb.fields["package"], deb.fields["version"]))
        case "zip":
            return open_zip(path, shown, workspace)
        case "tar":
            return _open_tar(path, shown, workspace)
        case "rpm":
            rpm = RpmContainer(path, shown, workspace)
            return OpenPackage(rpm, "rpm", rpm.identity)
    if packing := packing_of(path):
        raise InputError(f"it is {packing.what}, which cannot be hardened as it is; {packing.advice}")
    raise InputError("it is not a wheel, a jar, a .deb, an RPM, a tar or zip archive, an image or a folder")


def open_zip(path: Path, shown: str, workspace: Workspace) -> OpenPackage:
    archive = ZipContainer(path, shown, workspace)
    _refuse_other_packages(archive.tree)
    if identity := wheel_identity(archive.tree):
        return OpenPackage(archive, "wheel", identity)
    if "META-INF/MANIFEST.MF" in archive.tree.by_name or path.suffix.lower() == ".jar":
        return OpenPackage(archive, "jar", jar_identity(archive.tree))
    return OpenPackage(archive, "zip")


def _open_tar(path: Path, shown: str, workspace: Workspace) -> OpenPackage:
    archive = TarContainer(path, shown, workspace)
    _refuse_other_packages(archive.tree)
    folder = npm_folder(archive.tree)
    if folder is None:
        return OpenPackage(archive, "tar")
    archive.refuse_outward_links()
    notes, limits = [], []
    if f"{folder}/binding.gyp" in archive.tree.by_name or '"install"' in archive.tree.text(f"{folder}/package.json"):
        notes.append("it may build or fetch native code as it is installed; if it does, harden node_modules instead")
        limits.append("native code that it builds or fetches as it is installed stays stock")
    return OpenPackage(archive, "npm", npm_identity(archive.tree, folder), notes, limits)


def _refuse_other_packages(tree: Tree) -> None:
    for name, what in _OTHER_PACKAGES.items():
        if name in tree.by_name:
            raise InputError(f"it is {what}, {_INSTALL_IT}")
    if "metadata.json" in tree.by_name and any(name.startswith("pkg-") for name in tree.by_name):
        raise InputError(f"it is a conda package, {_INSTALL_IT}")
