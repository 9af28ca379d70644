"""Time an ECDSA signature and the encryption of 1 KiB in SoftHSM2, with it and its libcrypto under --isolate-heap."""

import argparse
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from tools import libraries
from tools.arguments import positive
from tools.benchmark.turns import Worker, piped, table, take_turns
from tools.cache import ToolError, cached, fingerprint, run, run_tool
from tools.harden import harden

MODULE = Path("/usr/lib/softhsm/libsofthsm2.so")
STOCK = "stock"
OPTIONS = {
    "`--isolate-heap`": ["--isolate-heap"],
    "the same, with no system calls": ["--isolate-heap", "--signal-handlers", "none"],
}
JOBS_A_TURN = 20


def build() -> Path:
    def fill(folder: Path) -> None:
        run("cc", "-O2", "-I/usr/include/p11-kit-1", source, "-o", folder / "pkcs11")

    source = Path(__file__).with_name("pkcs11.c")
    return cached(f"build/pkcs11-{fingerprint([source])}", fill) / "pkcs11"


@contextmanager
def logged_in(job: str, module: Path, environment: Mapping[str, str]) -> Iterator[Worker]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokens").mkdir()
        Path(folder, "conf").write_text(f"directories.tokendir = {folder}/tokens\n")
        with piped([build(), module, job], {**os.environ, **environment, "SOFTHSM2_CONF": f"{folder}/conf"}) as worker:
            yield worker


def check_keys(name: str, pid: int) -> None:
    keys = {line for line in Path(f"/proc/{pid}/smaps").read_text().splitlines() if line.startswith("ProtectionKey")}
    if len(keys) != (1 if name == STOCK else 2):
        raise ToolError(f"{name}: it does not use the protection keys that it should, so its time would mean nothing")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark.pkcs11", description=__doc__)
    parser.add_argument("--processes", type=positive, default=9, metavar="N", help="fresh ones to pool (default: 9)")
    processes = parser.parse_args().processes
    crypto = libraries.libcrypto()
    copies = {STOCK: (MODULE, crypto.loader_environment)}
    for name, options in OPTIONS.items():
        # The program calls only the module, so the same libcrypto serves both.
        hardened = harden(crypto, ["--isolate-heap"]).library
        (module,) = harden(libraries.LibrarySet((MODULE,), MODULE.parent), options).library.files
        copies[name] = module, hardened.loader_environment
    for job in ("sign", "encrypt"):
        variants = {name: partial(logged_in, job, *copy) for name, copy in copies.items()}
        print(f"{job}\n\n{table(take_turns(variants, JOBS_A_TURN, processes, check_keys), [*variants], {})}\n")


if __name__ == "__main__":
    run_tool(main)
