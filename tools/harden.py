"""Hardened copies, made by the command line and kept until the input, the options or the rewriter change."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from zeroize_rewrite._system.locate import locate

from tools.cache import CHECKOUT, SHOWN_OUTPUT, ToolError, cached, fingerprint, run
from tools.libraries import LibrarySet

WRITTEN = (0, 1)  # exit codes after which there is an output file
REFUSED = 2
REPORT = "report.json"
RELEASE = "6cc031e"  # the commit that the benchmarks compare with


class RefusedError(ToolError):
    """The rewriter does not accept these options for this library."""


@dataclass(frozen=True)
class HardenedSet:
    library: LibrarySet
    reports: tuple[dict[str, Any], ...]


def rewrite_command(stock: Path, folder: Path, options: Sequence[str] = (), by_release: bool = False) -> list[str]:
    outputs = ["-o", str(folder / stock.name), "--report", str(folder / REPORT)]
    return [*command_line(RELEASE if by_release else None), str(stock), *outputs, *options]


def command_line(commit: str | None) -> list[str]:
    """Starts zeroize-rewrite as it was at that commit, or as it is."""
    launcher = ["env", f"PYTHONPATH={_source_path(commit)}"] if commit else []
    return [*launcher, sys.executable, "-m", "zeroize_rewrite"]


def harden(stock: LibrarySet, options: Sequence[str] = (), by_release: bool = False) -> HardenedSet:
    def fill(file: Path, folder: Path) -> None:
        command = rewrite_command(file, folder, options, by_release)
        done = subprocess.run(command, env=os.environ | stock.loader_environment, capture_output=True, text=True)
        # Python's own crash exits 1 too.
        if done.returncode not in WRITTEN or not (folder / REPORT).exists():
            error = RefusedError if done.returncode == REFUSED else ToolError
            raise error(f"zeroize-rewrite exited {done.returncode} on {file}:\n{done.stderr[-SHOWN_OUTPUT:]}")

    named_files = [Path(option) for option in options if os.path.isfile(option)]
    key: list[str | Path] = [RELEASE if by_release else _rewriter_fingerprint(), *options, *named_files]
    files = tuple(
        cached(f"hardened/{file.name}-{fingerprint([file, *key])}", partial(fill, file)) / file.name
        for file in stock.files
    )
    return HardenedSet(replace(stock, files=files), tuple(json.loads(f.with_name(REPORT).read_text()) for f in files))


def harden_together(sonames: Sequence[str]) -> Path:
    """The folder that one command writes for these installed libraries."""

    def fill(folder: Path) -> None:
        command = [sys.executable, "-m", "zeroize_rewrite", *sonames, "-o", str(folder)]
        done = subprocess.run(command, capture_output=True, text=True)
        if not all((folder / soname).exists() for soname in sonames):
            raise ToolError(f"zeroize-rewrite exited {done.returncode}:\n{done.stderr[-SHOWN_OUTPUT:]}")

    return cached(f"hardened/together-{fingerprint([*map(locate, sonames), _rewriter_fingerprint()])}", fill)


def app_folder(files: Sequence[Path], options: Sequence[str] = (), commit: str | None = None) -> Path:
    """The folder that `app` writes for these files."""

    def fill(folder: Path) -> None:
        command = [*command_line(commit), "app", *map(str, files), "-o", str(folder / "app"), *options]
        done = subprocess.run(command, capture_output=True, text=True)
        if not (folder / "app/run").exists():
            raise ToolError(f"zeroize-rewrite app exited {done.returncode}:\n{done.stderr[-SHOWN_OUTPUT:]}")

    name = fingerprint([*files, *map(str, files), commit or _rewriter_fingerprint(), *options])
    return cached(f"app/{files[0].name}-{name}", fill) / "app"


def copy_by_app(library: Path, options: Sequence[str] = ()) -> Path:
    """The copy that `run` maps for a library: the direct one, where `app` writes that."""
    copies = app_folder([library], options).glob(f"copies/*/root/{library.name.partition('.so')[0]}.so*")
    return max((copy for copy in copies if not copy.is_symlink()), key=lambda copy: copy.suffix == ".direct")


def _source_path(commit: str) -> str:
    def fill(folder: Path) -> None:
        run("git", "archive", "-o", folder / "source.tar", commit, cwd=CHECKOUT)
        run("tar", "-xf", "source.tar", cwd=folder)

    source = cached(f"source/{commit}", fill)
    return ":".join(str(source / part) for part in ("analysis", "patches", "rewriter"))


@cache
def _rewriter_fingerprint() -> str:
    files = sorted(CHECKOUT.glob("*/zeroize_*/**/*"))
    return fingerprint(file for file in files if file.is_file() and file.suffix != ".pyc")
