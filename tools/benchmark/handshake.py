"""Time a TLS 1.3 handshake and a 16 KiB request under `run` and under each half of it, in turns with the stock program.

Both ends are in one process and talk through memory, so no time in the kernel's network code dilutes the cost. A second
table has nginx serve such connections on loopback. The last shows what `app` takes to find that nothing has changed.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from tools import markdown
from tools.arguments import positive
from tools.benchmark import nginx
from tools.benchmark.rewriter import Usage, watch
from tools.benchmark.turns import Worker, piped, table, take_turns
from tools.cache import ToolError, cached, fingerprint, run, run_tool
from tools.harden import harden_together

STOCK, HEAP_WIPE, LIBRARIES, RUN = "stock", "heap wipe alone", "hardened libraries alone", "`run`"
TWO_FILES = "two files from one command, without `run`"
PLAIN_COPIES = "plain copies of the stock files"
GOALS = {LIBRARIES: 0.03, RUN: 0.05, TWO_FILES: 0.06}
NGINX_GOALS = {HEAP_WIPE: 0.03, RUN: 0.06}
SECOND_RUN_GOAL = 0.03
CONNECTIONS_A_TURN = 5
_LEAVE_ALONE = "ZEROIZE_REWRITE_LEAVE_ALONE=1"  # or the variable would be put back
_SIGNS = {"/root/libcrypto.so": (LIBRARIES, RUN), "/zeroize-wipe.so": (HEAP_WIPE, RUN), "/together-": (TWO_FILES,)}


def build() -> list[Path]:
    def fill(folder: Path) -> None:
        run("cc", "-O2", source, "-o", folder / "handshake", "-lssl", "-lcrypto")
        request = "openssl req -x509 -newkey ec -pkeyopt group:P-256 -nodes -days 36500 -subj /CN=localhost"
        request += " -addext subjectAltName=DNS:localhost"
        run(*request.split(), "-keyout", "key.pem", "-out", "certificate.pem", cwd=folder)

    source = Path(__file__).with_name("handshake.c")
    folder = cached(f"build/handshake-{fingerprint([source])}", fill)
    return [folder / "handshake", folder / "certificate.pem", folder / "key.pem"]


def harden(program: Path, scratch: Path) -> Usage:
    """With a cache of its own, so that the first run finds nothing there."""
    command = [
        "env",
        f"XDG_CACHE_HOME={scratch}",
        sys.executable,
        "-m",
        "zeroize_rewrite",
        "app",
        str(program),
        "nginx",
    ]
    usage = watch([*command, "-o", str(scratch / "app")], scratch)
    if usage.exit_code not in (0, 1):
        raise ToolError(f"zeroize-rewrite app failed:\n{(scratch / 'stderr').read_text()}")
    return usage


def folder_launchers(folder: Path) -> dict[str, list[str | Path]]:
    return {
        STOCK: [],
        "stock again": [],
        HEAP_WIPE: [folder / "run", "env", "-u", "LD_AUDIT", _LEAVE_ALONE],
        LIBRARIES: [folder / "run", "env", "-u", "LD_PRELOAD", _LEAVE_ALONE],
        RUN: [folder / "run"],
    }


def launchers(folder: Path) -> dict[str, list[str | Path]]:
    return {
        **folder_launchers(folder),
        PLAIN_COPIES: ["env", f"LD_LIBRARY_PATH={nginx.plain_copies('control')}"],
        TWO_FILES: ["env", f"LD_LIBRARY_PATH={harden_together(nginx.OPENSSL)}"],
    }


def compare(
    start: Callable[[Sequence[str | Path]], AbstractContextManager[Worker]],
    folder: Path,
    processes: int,
    goals: dict[str, float],
) -> str:
    variants = {name: partial(start, launcher) for name, launcher in launchers(folder).items()}
    rounds = take_turns(variants, CONNECTIONS_A_TURN, processes, _check_loaded)
    return table(rounds, list(variants), goals)


def _check_loaded(name: str, pid: int) -> None:
    maps = Path(f"/proc/{pid}/maps").read_text()
    for sign, variants in _SIGNS.items():
        if (sign in maps) != (name in variants):
            raise ToolError(f"{name}: it did not load what it should, so its time would mean nothing")


def _second_run(first: Usage, second: Usage) -> str:
    share = f"{second.cpu_seconds / first.cpu_seconds:.1%}"
    rows = [["first", str(first), "", ""], ["again", str(second), share, f"{SECOND_RUN_GOAL:.0%}"]]
    return markdown.table(["`app`", "usage", "share of the CPU time", "goal"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark.handshake", description=__doc__)
    parser.add_argument("--processes", type=positive, default=9, metavar="N", help="fresh ones to pool (default: 9)")
    parser.add_argument("--folder", type=Path, help="one that `app` wrote for OpenSSL and nginx (default: write one)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        program, *files = build()
        runs = [] if arguments.folder else [harden(program, Path(temporary)) for _ in range(2)]
        folder, processes = (arguments.folder or Path(temporary, "app")).absolute(), arguments.processes
        print(compare(lambda launcher: piped([*launcher, program, *files]), folder, processes, GOALS), end="\n\n")
        print(compare(lambda launcher: nginx.serving(launcher, *files), folder, processes, NGINX_GOALS), end="\n\n")
    if runs:
        print(_second_run(*runs))


if __name__ == "__main__":
    run_tool(main)
