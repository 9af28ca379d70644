"""Time a TLS 1.3 handshake and a 16 KiB request under `run` and under each half of it, in turns with the stock program.

Both ends are in one process and talk through memory, so no time in the kernel's network code dilutes the cost.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from tools import markdown
from tools.arguments import positive
from tools.benchmark.verdict import verdict
from tools.cache import CACHE, ToolError, cached, fingerprint, progress, run

STOCK, HEAP_WIPE = "stock", "heap wipe alone"
HEAP_WIPE_TARGET = 0.03
WARM_UP, BATCH, ROUNDS = 30, 5, 40  # handshakes, handshakes in a turn, and turns for each process

Round = dict[str, float]  # variant -> nanoseconds a handshake


def build() -> list[str | Path]:
    def fill(folder: Path) -> None:
        run("cc", "-O2", source, "-o", folder / "handshake", "-lssl", "-lcrypto")
        request = "openssl req -x509 -newkey ec -pkeyopt group:P-256 -nodes -days 36500 -subj /CN=localhost"
        run(*request.split(), "-keyout", "key.pem", "-out", "certificate.pem", cwd=folder)

    source = Path(__file__).with_name("handshake.c")
    folder = cached(f"build/handshake-{fingerprint([source])}", fill)
    return [folder / "handshake", folder / "certificate.pem", folder / "key.pem"]


def harden(program: str | Path) -> Path:
    folder = CACHE / "handshake"
    command = [sys.executable, "-m", "zeroize_rewrite", "app", str(program), "-o", str(folder)]
    if subprocess.run(command, stdout=sys.stderr).returncode not in (0, 1):
        raise ToolError("zeroize-rewrite app failed")
    return folder


def launchers(folder: Path) -> dict[str, list[str | Path]]:
    return {
        STOCK: [],
        "stock again": [],
        HEAP_WIPE: [folder / "run", "env", "-u", "LD_AUDIT"],
        "hardened libraries alone": [folder / "run", "env", "-u", "LD_PRELOAD"],
        "`run`": [folder / "run"],
    }


def take_turns(command: Sequence[str | Path], folder: Path, shuffler: random.Random) -> list[Round]:
    """Fresh processes, since the address layout alone can move the time by a percent."""
    with ExitStack() as running:
        workers = {
            name: running.enter_context(
                subprocess.Popen([*launcher, *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
            )
            for name, launcher in launchers(folder).items()
        }
        for name, worker in workers.items():
            _time(worker, WARM_UP)
            _check_loaded(name, worker.pid, folder)
        return [
            {name: _time(workers[name], BATCH) for name in shuffler.sample(list(workers), len(workers))}
            for _ in range(ROUNDS)
        ]


def _time(worker: subprocess.Popen[bytes], handshakes: int) -> float:
    assert worker.stdin and worker.stdout
    worker.stdin.write(b"%d\n" % handshakes)
    if not (line := worker.stdout.readline()):
        raise ToolError("a handshake failed")
    return float(line)


def _check_loaded(name: str, pid: int, folder: Path) -> None:
    maps, launcher = Path(f"/proc/{pid}/maps").read_text(), launchers(folder)[name]
    for variable, sign in (("LD_AUDIT", "/root/libcrypto.so"), ("LD_PRELOAD", "/zeroize-wipe.so")):
        if (sign in maps) != (bool(launcher) and variable not in launcher):
            raise ToolError(f"{name}: it did not load what it should, so its time would mean nothing")


def table(rounds: Sequence[Round], names: Sequence[str]) -> str:
    rows = []
    for name in names:
        # Comparing within a round cancels drift in clock speed and load.
        low, overhead, high = statistics.quantiles([turns[name] / turns[STOCK] - 1 for turns in rounds])
        microseconds = statistics.median(turns[name] for turns in rounds) / 1000
        target = verdict(overhead, HEAP_WIPE_TARGET, ".0%") if name == HEAP_WIPE else ""
        compared = ["", ""] if name == STOCK else [f"{overhead:+.1%}", f"{low:+.1%} to {high:+.1%}"]
        rows.append([name, f"{microseconds:,.0f}", *compared, target])
    return markdown.table(["variant", "CPU microseconds", "overhead", "its quartiles", "target"], rows)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark.handshake", description=__doc__)
    parser.add_argument("--processes", type=positive, default=9, metavar="N", help="fresh ones to pool (default: 9)")
    parser.add_argument("--folder", type=Path, help="one that `app` wrote for OpenSSL (default: write one)")
    arguments = parser.parse_args()
    try:
        command = build()
        folder = (arguments.folder or harden(command[0])).absolute()
        progress("timing")
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        shuffler = random.Random(0)
        rounds = [turns for _ in range(arguments.processes) for turns in take_turns(command, folder, shuffler)]
    except (ToolError, OSError) as error:
        progress(str(error))
        return 1
    print(table(rounds, list(launchers(folder))))
    return 0


if __name__ == "__main__":
    sys.exit(main())
