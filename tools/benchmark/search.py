"""What a search of a large core costs, against sha256sum: python -m tools.benchmark.search

With --unknown-keys: what that finds and costs in a raw dump, against aeskeyfind.
"""

import argparse
import hashlib
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from zeroize_rewrite._search.derived import aes_decryption_keys, aes_round_keys, reversed_blocks, swapped_words

from tools import markdown
from tools.arguments import positive
from tools.benchmark.rewriter import Usage, watch
from tools.cache import SHOWN_OUTPUT, ToolError, progress, run, run_tool

TIMES_SHA256SUM, MOST_MEGABYTES = 3, 500
PLANTED = 3
FOUND = 1
TIMES_AS_FAST, MEBIBYTE = 20, 1 << 20
SEARCH = [sys.executable, "-m", "zeroize_rewrite", "search"]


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


def measure(folder: Path, mebibytes: int, count: int, size: int, turns: int) -> list[tuple[Usage, Usage]]:
    generator = random.Random(0)
    secrets = [generator.randbytes(size) for _ in range(count)]
    progress(f"making a core of {mebibytes:,} MiB")
    core, report = make_core(folder, mebibytes, b"".join(secrets[:PLANTED])), folder / "report.json"
    command = [*SEARCH, f"--core={core}", f"--report={report}"]
    command += [f"--secret={secret.hex()}" for secret in secrets]
    pairs = []
    for turn in range(1, turns + 1):
        progress(f"turn {turn} of {turns}")
        pairs.append((watch(["sha256sum", str(core)], folder), watch(command, folder)))
        if pairs[-1][1].exit_code != FOUND:
            raise ToolError(f"the search failed:\n{(folder / 'stderr').read_text()[-SHOWN_OUTPUT:]}")
        whole = {find["secret"] for find in json.loads(report.read_text())["finds"] if not find["chance"]}
        if whole != {f"secret {number + 1}" for number in range(min(count, PLANTED))}:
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


def make_dump(path: Path, mebibytes: int, planted: list[bytes]) -> None:
    """Random bytes, with each of `planted` somewhere in a mebibyte of its own."""
    generator = np.random.default_rng(0)
    with path.open("wb") as file:
        for number in range(mebibytes):
            block = bytearray(generator.bytes(MEBIBYTE))
            for content in planted[number : number + 1]:
                at = int(generator.integers(MEBIBYTE - len(content)))
                block[at : at + len(content)] = content
            file.write(block)


def schedules() -> dict[bytes, bytes]:
    """By key: two schedules of each size, direction and byte order."""
    generator, result = random.Random(0), {}
    for size, layout, is_swapped, _ in itertools.product((16, 24, 32), range(4), (False, True), range(2)):
        forward = aes_round_keys(key := generator.randbytes(size))
        inverse = forward[-16:] + aes_decryption_keys(forward) + forward[:16]
        schedule = (forward, inverse, reversed_blocks(forward), reversed_blocks(inverse))[layout]
        result[key] = swapped_words(schedule, 4) if is_swapped else schedule
    return result


def unknown_keys(folder: Path, dump: Path) -> tuple[Usage, set[str]]:
    """Also gives the fingerprints."""
    report = folder / "report.json"
    usage = watch([*SEARCH, "--unknown-keys", f"--core={dump}", f"--report={report}"], folder)
    if usage.exit_code > FOUND:
        raise ToolError(f"the search failed:\n{(folder / 'stderr').read_text()[-SHOWN_OUTPUT:]}")
    return usage, {secret["fingerprint"] for secret in json.loads(report.read_text())["secrets"]}


def against_aeskeyfind(folder: Path, mebibytes: int, peers_mebibytes: int) -> str:
    """Each tool gets the same dump, with the schedules. The larger one, without any, is only for ours."""
    planted, dump = schedules(), folder / "dump"
    names = {key: hashlib.sha256(key).hexdigest()[:16] for key in planted}
    peers_mebibytes = max(peers_mebibytes, len(planted))
    progress(f"searching {peers_mebibytes:,} MiB with both tools")
    make_dump(dump, peers_mebibytes, list(planted.values()))
    peer = watch(["aeskeyfind", "-q", str(dump)], folder)
    printed = {bytes.fromhex(line) for line in (folder / "stdout").read_text().split()}
    theirs = {names[key] for key in planted if {key, swapped_words(key, 4)} & printed}
    usage, ours = unknown_keys(folder, dump)
    progress(f"searching {mebibytes:,} MiB of random bytes")
    make_dump(dump, mebibytes, [])
    large, by_chance = unknown_keys(folder, dump)
    rows = [
        ("planted schedules that aeskeyfind finds", f"{len(theirs)} of {len(planted)}", ""),
        ("planted schedules that search finds", f"{len(ours.intersection(names.values()))} of {len(planted)}", ""),
        ("found only by aeskeyfind", str(len(theirs - ours)), "0"),
        (f"aeskeyfind, {peers_mebibytes:,} MiB", f"{peer.cpu_seconds:.1f} s CPU", ""),
        (f"search, {peers_mebibytes:,} MiB", f"{usage.cpu_seconds:.1f} s CPU", ""),
        (
            "search against aeskeyfind",
            f"{peer.cpu_seconds / usage.cpu_seconds:.0f} times as fast",
            f"{TIMES_AS_FAST} times",
        ),
        (f"search, {mebibytes:,} MiB of random bytes", f"{large.cpu_seconds:.1f} s CPU, {large.megabytes:,.0f} MB", ""),
        ("keys found in those", str(len(by_chance)), "0"),
    ]
    return markdown.table(("measure", "result", "goal"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark.search", description=__doc__)
    parser.add_argument("--mebibytes", type=positive, default=2048, metavar="N", help="the core's size (default: 2048)")
    parser.add_argument("--secrets", type=positive, default=100, metavar="N", help="how many (default: 100)")
    parser.add_argument("--bytes", type=positive, default=32, metavar="N", help="of each secret (default: 32)")
    parser.add_argument("--unknown-keys", action="store_true", help="compare that option with aeskeyfind instead")
    parser.add_argument("--peer-mebibytes", type=positive, default=512, metavar="N", help="for that (default: 512)")
    parser.add_argument("--turns", type=positive, default=3, metavar="N", help="pairs of runs (default: 3)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.unknown_keys:
            print(against_aeskeyfind(Path(folder), arguments.mebibytes, arguments.peer_mebibytes))
        else:
            sizes = arguments.mebibytes, arguments.secrets, arguments.bytes
            print(render(measure(Path(folder), *sizes, arguments.turns)))


if __name__ == "__main__":
    run_tool(main)
