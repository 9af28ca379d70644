"""Rewrites an x86-64 shared library so that its entry points clear the registers and the stack that they used."""

from collections.abc import Callable
from pathlib import Path

from ._errors import InputError, VerificationError, ZeroizeError
from ._options import Options
from ._report import Report, Verification

__all__ = ["InputError", "Options", "Report", "Verification", "VerificationError", "ZeroizeError", "rewrite", "verify"]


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
    from ._files import write_all
    from ._rewrite import prepare

    (outcome,) = prepare([library], output, options or Options(), dry_run, progress)
    if not dry_run:
        write_all({outcome.output: outcome.hardened.data}, executable=[outcome.output])
    return outcome.report


def verify(stock: Path | str, hardened: Path | str) -> Verification:
    """Check a hardened library against the stock one. Raises `VerificationError` if it breaks the contract."""
    from ._verify.command import verify_files

    return verify_files(stock, hardened)
