"""What a search of a large core costs, against sha256sum: python -m tools.benchmark.search"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tools import markdown
from tools.arguments import positive
from tools.benchmark.rewriter import Usage, watch
from tools.cache import SHOWN_OUTPUT, ToolError, progress, run

TIMES_SHA256SUM, MOST_MEGABYTES = 3, 500
SECRET_SIZE, PLANTED = 32, 3
FOUND = 1


def make_core(folder: Path, mebibytes: int, planted: bytes) -> Path:
    """Of a real process. No page of its heap is empty, and a find in the heap makes the search walk all of that."""
    run("cc", "-O2", Path(__file__).with_name("filled_heap.c"), "-o", folder / "filled_heap")
    command = [str(folder / "filled_heap"), str(mebibytes)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        assert process.stdin and process.stdout
        process.stdin.write(planted)
        process.stdout.readline()
        run("gcore", "-o", folder / "core", str(process.pid))
    return folder / f"core.{process.pid}"


def measure(folder: Path, mebibytes: int, count: int, turns: int) -> list[tuple[Usage, Usage]]:
    generator = random.Random(0)
    secrets = [generator.randbytes(SECRET_SIZE) for _ in range(count)]
    progress(f"making a core of {mebibytes:,} MiB")
    core, report = make_core(folder, mebibytes, b"".join(secrets[:PLANTED])), folder / "report.json"
    command = [sys.executable, "-m", "zeroize_rewrite", "search", f"--core={core}", f"--report={report}"]
    command += [f"--secret={secret.hex()}" for secret in secrets]
    pairs = []
    for turn in range(1, turns + 1):
        progress(f"turn {turn} of {turns}")
        pairs.append((watch(["sha256sum", str(core)], folder), watch(command, folder)))
        if pairs[-1][1].exit_code != FOUND:
            raise ToolError(f"the search failed:\n{(folder / 'stderr').read_text()[-SHOWN_OUTPUT:]}")
        found = [bool(secret["finds"]) for secret in json.loads(report.read_text())["secrets"]]
        if found != [index < PLANTED for index in range(count)]:
            raise ToolError("the search did not find exactly the secrets that were planted")
    return pairs


def render(pairs: list[tuple[Usage, Usage]]) -> str:
    ratio = statistics.median(search.cpu_seconds / digest.cpu_seconds for digest, search in pairs)
    peak = max(search.megabytes for _, search in pairs)
    digest_seconds, search_seconds = (
        statistics.median(u.cpu_seconds for u in side) for side in zip(*pairs, strict=True)
    )
    rows = [
        ("sha256sum", f"{digest_seconds:.1f} s CPU", ""),
        ("search", f"{search_seconds:.1f} s CPU", ""),
        ("search against sha256sum", f"{ratio:.2f} times", f"{TIMES_SHA256SUM} times"),
        ("search's peak memory", f"{peak:,.0f} MB", f"{MOST_MEGABYTES} MB"),
    ]
    return markdown.table(("measure", "result", "goal"), rows)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark.search", description=__doc__)
    parser.add_argument("--mebibytes", type=positive, default=2048, metavar="N", help="the core's size (default: 2048)")
    parser.add_argument("--secrets", type=positive, default=100, metavar="N", help="of 32 bytes each (default: 100)")
    parser.add_argument("--turns", type=positive, default=3, metavar="N", help="pairs of runs (default: 3)")
    arguments = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as folder:
            print(render(measure(Path(folder), arguments.mebibytes, arguments.secrets, arguments.turns)))
    except ToolError as error:
        progress(str(error))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
