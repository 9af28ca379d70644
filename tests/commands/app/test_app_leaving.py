"""Generated libraries, with no profile and no options, leave no 8 bytes of a key under `app`."""

import pytest
from support.building import tool
from support.leaving_libraries import CATCHER, WAYS, flags, generate, program
from zeroize_rewrite._cli import main

A_RUN, SEEDS = 2 * WAYS, 510
BATCHES = [pytest.param(range(at, at + A_RUN), marks=pytest.mark.slow, id=str(at)) for at in range(0, SEEDS, A_RUN)]


def outcome(*command):
    """The results, and by seed the pieces of the key after a plain return and after the library's way of leaving."""
    lines = tool(*command).splitlines()
    rows = ([*map(int, line.split()[1:])] for line in lines if line.startswith("left"))
    return [line for line in lines if not line.startswith("left")], {seed: counts for seed, *counts in rows}


@pytest.mark.parametrize("seeds", [pytest.param(range(SEEDS + WAYS, SEEDS + 2 * WAYS), id="each way"), *BATCHES])
def test_no_piece_of_the_key_is_left(tmp_path, seeds):
    def library(name, seed, *more):
        path, source = tmp_path / f"lib{name}{seed}.so", generate(seed)[1]
        linking = f"-Wl,-soname,{path.name},-rpath,{tmp_path},--as-needed", "-lstdc++", "-o", path
        tool("gcc", "-shared", "-fPIC", "-w", *flags(seed), *more, "-xc", "-", *linking, input=source)
        return path

    libraries = [library("generated", seed) for seed in seeds]
    modules = [library("module", seed, "-DIS_MODULE") for seed in seeds if generate(seed)[0] == "destructor"]
    stock, catcher = tmp_path / "program", tmp_path / "catcher.o"
    tool("g++", "-O1", "-c", "-xc++", "-", "-o", catcher, input=CATCHER)
    linking = "-rdynamic", f"-Wl,-z,now,-rpath,{tmp_path}", catcher, *libraries, "-lstdc++", "-o", stock
    tool("gcc", "-O1", "-w", "-fexceptions", "-xc", "-", "-xnone", *linking, input=program(seeds))
    adds = (f"--add={path}" for path in (*libraries, *modules))
    assert main(["app", str(stock), "--no-cache", "-o", f"{tmp_path}/app", *adds]) == 0

    (results, before), (same, after) = outcome(stock), outcome(tmp_path / "app/run", stock)
    assert same == results and len(results) == len(seeds)
    assert all(before[-1 if generate(seed)[0] == "constructor" else seed][1] and before[seed][0] for seed in seeds)
    assert {(seed, generate(seed)[0]): counts for seed, counts in after.items() if any(counts)} == {}
