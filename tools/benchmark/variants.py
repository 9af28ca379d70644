"""The copies of a library that are timed against each other."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from tools import libraries
from tools.cache import cached, fingerprint, progress, run
from tools.fetch import conda_packages
from tools.harden import RELEASE, RefusedError, copy_by_app, harden

STOCK, CONTROL, DEFAULT, KEYLESS, PEER = "stock", "stock-again", "default", "isolate-no-keys", "gcc14-strub"
UNBLOCKED, UNDER_RUN = "isolate-no-system-calls", "under-run"

STOCKS = {"libsodium": libraries.libsodium, "mlkem": libraries.mlkem, "libcrypto": libraries.libcrypto}
OPTIONS = {
    DEFAULT: [],
    "unrolled": ["--strategy", "unrolled"],
    "loop": ["--strategy", "loop"],
    "loop-fenced": ["--strategy", "loop-fenced"],
    "speculative": ["--attacker", "speculative"],
    "distrust-hints": ["--distrust-hints"],
    "isolate": ["--isolate"],
    UNBLOCKED: ["--isolate", "--signal-handlers", "none"],
    KEYLESS: ["--isolate"],  # loaded when the process has no protection key left
}
REBUILDS = {"gcc14": "-O2", PEER: "-O2 -fstrub=all -fzero-call-used-regs=all"}
VARIANTS = [CONTROL, RELEASE, UNDER_RUN, *OPTIONS, *REBUILDS]


def prepare(name: str, variants: Sequence[str], extra_options: Sequence[str]) -> dict[str, Path]:
    """A distinct file for the stock library and for each variant that it can have."""
    stock = STOCKS[name]()
    files = {STOCK: stock.files[0]}
    for variant in variants:
        if variant == CONTROL:
            files[variant] = _duplicate(stock.files[0])
        elif variant == RELEASE:
            (files[variant],) = harden(stock, by_release=True).library.files
        elif variant == UNDER_RUN:
            files[variant] = copy_by_app(stock.files[0], extra_options)
        elif variant in OPTIONS:
            try:
                (file,) = harden(stock, [*OPTIONS[variant], *extra_options]).library.files
                files[variant] = _duplicate(file) if variant == KEYLESS else file
            except RefusedError as error:
                progress(f"{name}: skipping {variant}: {str(error).splitlines()[-1]}")
        elif name == "libsodium":
            files[variant] = rebuilt_libsodium(variant)
    return files


def rebuilt_libsodium(variant: str) -> Path:
    def fill(folder: Path) -> None:
        tools = conda_packages("gcc_linux-64=14") / "bin/x86_64-conda-linux-gnu"
        settings = (
            f"CC={tools}-gcc",
            f"CFLAGS={REBUILDS[variant]}",
            "--disable-static",
            "--disable-dependency-tracking",
        )
        # PyNaCl's copy of 1.0.18 has a configure script; Debian's would need the autotools.
        run("sh", libraries.pynacl_source() / "src/libsodium/configure", *settings, cwd=folder)
        run("make", "-C", "src", cwd=folder)
        run("strip", "-o", "libsodium.so.23", "src/libsodium/.libs/libsodium.so.23", cwd=folder)

    return cached(f"build/libsodium-{variant}", fill) / "libsodium.so.23"


def _duplicate(file: Path) -> Path:
    """The loader maps one file only once."""
    return cached(f"duplicates/{fingerprint([file])}", lambda folder: shutil.copy(file, folder)) / file.name
