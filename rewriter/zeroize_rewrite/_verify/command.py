"""Checks a library that was hardened earlier."""

from pathlib import Path

from zeroize_rewrite._errors import InputError
from zeroize_rewrite._locate import locate, read_library
from zeroize_rewrite._manifest import read_manifest
from zeroize_rewrite._report import Verification
from zeroize_rewrite._rewrite import translated

from .trampolines import check_hardened


def verify_files(stock_name: Path | str, hardened_name: Path | str) -> Verification:
    path = locate(hardened_name)
    stock, hardened = read_library(locate(stock_name)), read_library(path)
    with translated(path):
        manifest = read_manifest(hardened)
        if manifest is None:
            raise InputError(f"{path}: it is not hardened; give the stock library first and the hardened one second")
        return Verification(trampolines=len(manifest.entries), runs=check_hardened(stock, hardened, manifest))
