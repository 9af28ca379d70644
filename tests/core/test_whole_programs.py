"""Generated programs print the same once hardened, whatever the compiler was told to do with them."""

import re
import subprocess

import pytest
from support.building import tool
from support.running import HANG_SECONDS
from support.whole_programs import build, choose_recipe, write_sources
from zeroize_rewrite import Options, rewrite

# A function that indexes its frame needs a jump at each exit, or a count from each caller that keeps registers.
NO_ROOM = "stack arguments cannot be counted|no room for a jump"
SEEDS = [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 500))]


def outcome(folder, program):
    """What it prints, and the functions that left the key."""
    environment = {"LD_LIBRARY_PATH": folder}
    done = subprocess.run([program, "rare"], env=environment, capture_output=True, text=True, timeout=HANG_SECONDS)
    assert done.returncode == 0 and "checksum" in done.stdout
    return done.stdout, set(done.stderr.split())


@pytest.mark.parametrize("seed", SEEDS)
def test_the_copy_prints_what_the_stock_program_prints(tmp_path, seed):
    recipe = choose_recipe(seed)
    write_sources(seed, tmp_path)
    stock = build(recipe, tmp_path)
    hardened, is_library = tmp_path / "hardened" / stock.name, recipe.kind == "library"
    found = re.findall(r"^0*(\w+) [tT] (made_\d|csmith_main)(?!\S*\.cold)", tool("nm", stock), re.MULTILINE)
    names = {int(address, 16): name for address, name in found}
    if recipe.is_stripped:
        tool("strip", stock)
    entries = [] if is_library else [*map(hex, names)]
    report = rewrite(stock, hardened, options=Options(entries=entries, every_function=recipe.every_function))

    before, leaking = outcome(stock.parent, stock.with_name("main"))
    after, still_leaking = outcome(hardened.parent, stock.with_name("main") if is_library else hardened)
    assert after == before, recipe
    gaps = {names.get(each.address, each.name): each.reason for each in report.entries if each.grade == "uncovered"}
    assert not [gap for gap in gaps.items() if gap[0].startswith("made_") and not re.search(NO_ROOM, gap[1])], recipe
    assert leaking and still_leaking <= gaps.keys(), recipe
