"""Time HMAC in hardened libcrypto while no other call is open, and while 10,000 fibres wait inside the library."""

import argparse
from functools import partial
from pathlib import Path

from tools import libraries
from tools.arguments import positive
from tools.benchmark.turns import piped, table, take_turns
from tools.cache import ToolError, cached, fingerprint, run, run_tool
from tools.harden import harden

MANY = "10,000 suspended calls"
SUSPENDED = {"no suspended call": 0, "none again": 0, MANY: 10_000}
GOAL, CALLS_A_TURN = 0.10, 1000


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark.suspended", description=__doc__)
    parser.add_argument("--processes", type=positive, default=9, metavar="N", help="fresh ones to pool (default: 9)")
    arguments, source = parser.parse_args(), Path(__file__).with_name("suspended.c")
    built = cached(
        f"build/suspended-{fingerprint([source])}",
        lambda folder: run("cc", "-O2", source, "-o", folder / "suspended", "-lcrypto"),
    )
    library = harden(libraries.libcrypto()).library

    def check_loaded(name: str, pid: int) -> None:
        if str(library.files[0].resolve()) not in Path(f"/proc/{pid}/maps").read_text():
            raise ToolError(f"{name}: it did not load the hardened library")

    variants = {
        name: partial(piped, [built / "suspended", str(count)], library.loader_environment)
        for name, count in SUSPENDED.items()
    }
    rounds = take_turns(variants, CALLS_A_TURN, arguments.processes, check_loaded)
    print(table(rounds, list(SUSPENDED), {MANY: GOAL}))


if __name__ == "__main__":
    run_tool(main)
