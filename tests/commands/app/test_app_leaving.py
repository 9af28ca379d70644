"""Generated libraries, with no profile and no options, leave no 8 bytes of a key under `app`."""

import pytest
from support.building import tool
from support.leaving_libraries import generate, program
from zeroize_rewrite._cli import main

A_RUN, SEEDS = 24, 504
BATCHES = [pytest.param(range(at, at + A_RUN), marks=pytest.mark.slow, id=str(at)) for at in range(0, SEEDS, A_RUN)]


def outcome(*command):
    """The results, and by seed the pieces of the key after a plain return and after the library's way of leaving."""
    lines = tool(*command).splitlines()
    rows = ([*map(int, line.split()[1:])] for line in lines if line.startswith("left"))
    return [line for line in lines if not line.startswith("left")], {seed: counts for seed, *counts in rows}


@pytest.mark.parametrize("seeds", [pytest.param(range(SEEDS, SEEDS + 8), id="each way"), *BATCHES])
def test_no_piece_of_the_key_is_left(tmp_path, seeds):
    libraries = [tmp_path / f"libgenerated{seed}.so" for seed in seeds]
    for seed, path in zip(seeds, libraries, strict=True):
        flags = ("-O2", "-O1", "-Os")[seed % 3], f"-Wl,-soname,{path.name},-z,{'now' if seed % 5 < 3 else 'lazy'}"
        tool("gcc", "-shared", "-fPIC", "-w", *flags, "-xc", "-", "-o", path, input=generate(seed)[1])
    stock, flags = tmp_path / "program", ("-O1", "-w", "-rdynamic", f"-Wl,-z,now,-rpath,{tmp_path}")
    tool("gcc", *flags, "-xc", "-", "-xnone", *libraries, "-o", stock, input=program(seeds))
    assert main(["app", str(stock), "--no-cache", "-o", f"{tmp_path}/app", *(f"--add={at}" for at in libraries)]) == 0

    (results, before), (same, after) = outcome(stock), outcome(tmp_path / "app/run", stock)
    assert same == results and len(results) == len(seeds)
    assert all(before[-1 if generate(seed)[0] == "constructor" else seed][1] and before[seed][0] for seed in seeds)
    assert {(seed, generate(seed)[0]): counts for seed, counts in after.items() if any(counts)} == {}
