"""However a function pointer travels, the call leaves no secret on the stack unless the report names the gap."""

import re

import pytest
from support.building import DRIVERS, INCLUDES, tool
from support.pointer_libraries import build
from zeroize_rewrite import rewrite

IN_CI, IN_ALL = 10, 2000
ONCE_FAILED = {32, 96, 497, 566, 740, 755, 772, 835, 886, 1203}
SEEDS = [pytest.param(n, marks=() if n < IN_CI or n in ONCE_FAILED else pytest.mark.slow) for n in range(IN_ALL)]


@pytest.fixture
def driver(workshop):
    def make(directory):
        tool("gcc", "-O1", "-Wl,-z,now", *INCLUDES, DRIVERS / "pointers.c", "-ldl", "-o", directory / "pointers")
        return directory / "pointers"

    return workshop.once("pointers", (), make)


def calls(driver, library, routes):
    """For each route: its result, the copies of the secret that it left, and the address that was called."""
    printed = tool(driver, library, *(f"{route.export}:{route.choice}" for route in routes))
    return [tuple(map(int, line.split())) for line in printed.splitlines()]


def named_gaps(report):
    in_notes = {int(address, 16) for note in report.notes for address in re.findall(r"0x[0-9a-f]+", note)}
    return in_notes | {entry.address for entry in report.entries if entry.grade == "uncovered"}


@pytest.mark.parametrize("seed", SEEDS)
def test_no_call_leaves_a_secret_unless_the_report_names_it(driver, tmp_path, seed):
    routes, stock, hardened = build(seed, tmp_path), tmp_path / "lib.so", tmp_path / "hardened.so"
    symbols = re.findall(r"(?m)^(\w+) [tTW] (.*)$", tool("nm", stock))
    if seed % 3:
        tool("strip", stock)
    gaps = named_gaps(rewrite(stock, hardened))
    outcomes = zip(routes, calls(driver, stock, routes), calls(driver, hardened, routes), strict=True)
    for route, (expected, left_before, called), (result, left, _) in outcomes:
        assert left_before, route
        assert result == expected, route
        if left:
            assert route.is_hard, route
            # The function that leaves it may be inlined in the one that the pointer leads to.
            wrappers = rf"far\d+_{route.choice}$", rf"Kind\d+_{route.choice}", rf"Type\d+go_{route.choice}E"
            own = re.compile("|".join([*route.functions, *wrappers]))
            assert gaps & {called, *(int(address, 16) for address, name in symbols if own.search(name))}, route
