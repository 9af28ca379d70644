"""Time the handshake of tools.benchmark.handshake with GnuTLS, nettle, hogweed and GMP, to which nothing was tuned."""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

from tools.arguments import positive
from tools.benchmark import handshake
from tools.benchmark.rewriter import watch
from tools.benchmark.turns import piped, table, take_turns
from tools.cache import ToolError, cached, fingerprint, run, run_tool

GOALS = {handshake.RUN: 0.06}
_GROUP = "libgnutls.so", "libnettle.so", "libhogweed.so", "libgmp.so"


def build() -> Path:
    source = Path(__file__).with_name("gnutls.c")
    folder = cached(
        f"build/gnutls-{fingerprint([source])}",
        lambda into: run("cc", "-O2", source, "-o", into / "gnutls", "-lgnutls"),
    )
    return folder / "gnutls"


def harden(program: Path, scratch: Path) -> Path:
    command = [sys.executable, "-m", "zeroize_rewrite", "app", str(program), "-o", str(scratch / "app")]
    if watch(command, scratch).exit_code not in (0, 1):
        raise ToolError(f"zeroize-rewrite app failed:\n{(scratch / 'stderr').read_text()}")
    return scratch / "app"


def _check_loaded(name: str, pid: int, folder: Path) -> None:
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    copies = {library for library in _GROUP for line in lines if f"{folder}/copies/" in line and f"/{library}" in line}
    if copies != (set(_GROUP) if name in (handshake.LIBRARIES, handshake.RUN) else set()):
        raise ToolError(f"{name}: it did not load what it should, so its time would mean nothing")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark.gnutls", description=__doc__)
    parser.add_argument("--processes", type=positive, default=9, metavar="N", help="fresh ones to pool (default: 9)")
    parser.add_argument("--folder", type=Path, help="one that `app` wrote for GnuTLS (default: write one)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        command = [build(), *handshake.build()[1:]]
        folder = (arguments.folder or harden(command[0], Path(temporary))).resolve()
        variants = {
            name: partial(piped, [*start, *command]) for name, start in handshake.folder_launchers(folder).items()
        }
        check = partial(_check_loaded, folder=folder)
        print(table(take_turns(variants, handshake.CONNECTIONS_A_TURN, arguments.processes, check), [*variants], GOALS))


if __name__ == "__main__":
    run_tool(main)
