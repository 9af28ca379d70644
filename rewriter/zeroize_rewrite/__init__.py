"""Rewrites an x86-64 shared library so that its entry points clear the registers and the stack that they used."""

from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import overload

from ._commands.audit.limits import DEFAULT_WINDOW
from ._commands.packages.limits import DEFAULT_MAX_GIB
from ._core.options import Options
from ._errors import InputError, VerificationError, ZeroizeError
from ._progress import Progress
from ._reports.audit import Audit
from ._reports.model import Report, Verification
from ._reports.package import PackageReport
from ._reports.search import Search

__all__ = [
    "Audit",
    "InputError",
    "Options",
    "PackageReport",
    "Report",
    "Search",
    "Verification",
    "VerificationError",
    "ZeroizeError",
    "audit",
    "restore",
    "rewrite",
    "rewrite_package",
    "search",
    "verify",
]


# The engines are imported on first use, so that `--help` does not wait for them.
def rewrite(
    library: Path | str,
    output: Path | str | None = None,
    options: Options | None = None,
    *,
    dry_run: bool = False,
    progress: Callable[[str], None] = lambda message: None,
) -> Report:
    """Write a verified, hardened copy of `library` to a file or into a folder; by default into `hardened/`."""
    from ._core.pipeline import prepare
    from ._system.outputs import write_all

    (outcome,) = prepare([library], output, options or Options(), dry_run, Progress(progress))
    if not dry_run:
        write_all({outcome.output: outcome.hardened.data}, executable=[outcome.output])
    return outcome.report


def rewrite_package(
    package: Path | str,
    output: Path | str | None = None,
    options: Options | None = None,
    *,
    root: Path | str | None = None,
    add: Sequence[str] = (),
    drop: Sequence[str] = (),
    in_place: bool = False,
    drop_signatures: bool = False,
    heap_wipe: bool = True,
    max_gib: float = DEFAULT_MAX_GIB,
    cache: bool = True,
    dry_run: bool = False,
    progress: Callable[[str], None] = lambda message: None,
) -> PackageReport:
    """Harden what holds crypto in a package, a folder or a container image. A refused member is one of the `gaps`."""
    from ._commands.packages.build import harden_packages
    from ._commands.packages.request import PackageRequest

    request = PackageRequest(
        packages=[package],
        output=output,
        options=options or Options(),
        root=root,
        adds=add,
        drops=drop,
        in_place=in_place,
        drops_signatures=drop_signatures,
        wipes_heap=heap_wipe,
        max_gib=max_gib,
        dry_run=dry_run,
        uses_cache=cache,
    )
    (report,) = harden_packages(request, Progress(progress))
    return report


def restore(path: Path | str) -> list[Path]:
    """Undo `in_place`, and give the files that were put back. One that has changed since stays as it is."""
    from ._commands.packages.in_place import hardened_in_place

    place = hardened_in_place(path)
    restored, _ = place.restore()
    return [place.folder / name for name in restored]


def verify(
    stock: Path | str,
    hardened: Path | str,
    *,
    only: Sequence[str] = (),
    policies: Sequence[Path | str] = (),
    headers: Sequence[Path | str] = (),
    include_dirs: Sequence[Path | str] = (),
    defines: Sequence[str] = (),
    constant_time: bool = False,
    time_limit: float = 120,
    progress: Callable[[str], None] = lambda message: None,
) -> Verification:
    """Check a hardened library against the stock one. Raises `VerificationError` if it breaks the contract."""
    from ._commands.verify.run import verify_files

    options = Options(only=only, policies=policies, headers=headers, include_dirs=include_dirs, defines=defines)
    return verify_files(stock, hardened, options, constant_time, time_limit, Progress(progress))


@overload
def audit(
    library: Path | str,
    command: Sequence[Path | str],
    options: Options | None = None,
    *,
    secrets: Sequence[bytes] = (),
    window: int = DEFAULT_WINDOW,
    trace: bool = True,
    progress: Callable[[str], None] = ...,
) -> Audit: ...


@overload
def audit(
    library: list[Path | str],
    command: Sequence[Path | str],
    options: Options | None = None,
    *,
    secrets: Sequence[bytes] = (),
    window: int = DEFAULT_WINDOW,
    trace: bool = True,
    progress: Callable[[str], None] = ...,
) -> list[Audit]: ...


def audit(
    library: Path | str | list[Path | str],
    command: Sequence[Path | str],
    options: Options | None = None,
    *,
    secrets: Sequence[bytes] = (),
    window: int = DEFAULT_WINDOW,
    trace: bool = True,
    progress: Callable[[str], None] = lambda message: None,
) -> Audit | list[Audit]:
    """Run `command` on an instrumented copy of `library`. The verdict is never "clean" if the command failed.

    For a list of libraries it runs the command once, and gives a list.
    """
    from ._commands.audit.run import audit_together

    rest = command, options or Options(), secrets, window, trace, Progress(progress)
    return (
        audit_together([library], *rest)[0] if isinstance(library, str | PathLike) else audit_together(library, *rest)
    )


def search(
    *,
    pid: int | None = None,
    core: Path | str | None = None,
    command: Sequence[Path | str] | None = None,
    secrets: Sequence[bytes] = (),
    secret_files: Sequence[Path | str] = (),
    keys: Sequence[Path | str] = (),
    keylogs: Sequence[Path | str] = (),
    after: float | None = None,
    origins: bool = True,
    children: bool = False,
    unknown_keys: bool = False,
    learn: bool = False,
    progress: Callable[[str], None] = lambda message: None,
) -> Search:
    """Look for secrets in all memory and registers of one of: a running process, a core file, a command."""
    from ._search.run import SearchRequest, run_search

    request = SearchRequest(
        pid, core, command, secrets, secret_files, keys, keylogs, after, origins, children, unknown_keys, learn
    )
    return run_search(request, Progress(progress))
