"""Hardened libraries from earlier runs, kept under a digest of everything that went into them."""

import hashlib
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path

import msgspec
import zeroize_analysis
import zeroize_patches
from zeroize_patches.caller_specs import KnownCallers

from zeroize_rewrite._core.direct import split_differences
from zeroize_rewrite._core.groups import Membership
from zeroize_rewrite._core.knowledge.debug_files import find_debug_file
from zeroize_rewrite._core.knowledge.installed_headers import useful_headers
from zeroize_rewrite._core.options import Options
from zeroize_rewrite._core.refusals import integrity_sign
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._reports.model import Report
from zeroize_rewrite._system.locate import read_library
from zeroize_rewrite._system.outputs import write_all
from zeroize_rewrite._system.root import Needs

_FORMAT = 1
_KEPT_SECONDS = 30 * 24 * 3600  # since its last use


@dataclass(frozen=True)
class Rewritten:
    data: bytes
    report: Report
    direct: bytes = b""  # the list by which `data` becomes its direct copy


def file_digest(path: Path | str) -> str | None:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


@cache
def tool_digest() -> str:
    """The version alone would not do: it stays the same while the code, a profile or an engine changes."""
    digest = hashlib.sha256(repr((sys.version, list(_engine_versions()))).encode())
    for root in (Path(zeroize_analysis.__path__[0]), Path(zeroize_patches.__path__[0]), Path(__file__).parents[1]):
        for path in sorted(path for path in root.rglob("*") if path.is_file() and "__pycache__" not in path.parts):
            digest.update(repr((str(path.relative_to(root)), file_digest(path))).encode())
    return digest.hexdigest()


def _engine_versions() -> Iterator[str]:
    names = [re.split(r"[^\w.-]", line)[0] for line in requires("zeroize-rewrite") or () if "extra ==" not in line]
    for name in ("zeroize-rewrite", *names):
        with suppress(PackageNotFoundError):  # one that only another Python needs
            yield f"{name} {version(name)}"


def cache_key(
    path: Path,
    needs: Needs,
    options: Options,
    membership: Membership | None,
    callers: KnownCallers | None,
    is_for_run: bool,
) -> str | None:
    """Returns None if the inputs cannot all be named, since a header can include any file."""
    if options.headers:
        return None
    image = read_library(path)
    headers = useful_headers(path, image)
    inputs = (
        tool_digest(),
        path.name,
        file_digest(path),
        replace(options, policies=[str(policy) for policy in options.policies]),
        [file_digest(policy) for policy in options.policies],
        {name: other and file_digest(other) for name, other in needs.items()},
        membership and membership.key,
        _debug_digest(path),
        callers,
        is_for_run,
        headers and [(each.name, file_digest(each)) for each in headers.files],
        integrity_sign(path, image),
    )
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


def _debug_digest(path: Path) -> str | None:
    with ExitStack() as files:
        try:
            found = find_debug_file(path, files)
        except Exception as error:  # pyelftools can raise anything on a damaged file, and the report then says what
            return repr(error)
        return file_digest(found.stream.name) if found else None


def load(key: str) -> Rewritten | None:
    """A damaged entry is treated as missing."""
    entry = _folder() / key
    try:
        with entry.open("rb") as file:
            report = msgspec.json.decode(file.readline(), type=Report)
            content = file.read()
        data, _ = split_differences(content)
    except (OSError, msgspec.DecodeError, InputError):
        return None
    if hashlib.sha256(data).hexdigest() != report.output.sha256:
        return None
    with suppress(OSError):
        entry.touch()
    return Rewritten(data, report, content[len(data) :])


def store(key: str, rewritten: Rewritten) -> None:
    """A cache that cannot be written costs only time."""
    with suppress(OSError, InputError):
        _folder().mkdir(mode=0o700, parents=True, exist_ok=True)  # what lies here ends up in the user's processes
        write_all({_folder() / key: rewritten.report.to_json() + rewritten.data + rewritten.direct})
        for entry in _folder().iterdir():
            if entry.stat().st_mtime < time.time() - _KEPT_SECONDS:
                entry.unlink()


def _folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME", "")
    return Path(home if os.path.isabs(home) else os.path.expanduser("~/.cache"), "zeroize-rewrite", f"app-{_FORMAT}")
