"""A damaged library ends in a refusal or a verified output: no traceback, crash or hang."""

import json
import sys

import pytest
from support.building import SUPPORT, tool

BATCH, IN_CI, IN_ALL = 50, 100, 1000
MOST_MIB = 1024
BATCHES = [*range(0, IN_CI, BATCH), *(pytest.param(n, marks=pytest.mark.slow) for n in range(IN_CI, IN_ALL, BATCH))]


def is_orderly(outcome):
    ending = outcome["status"], outcome["written"]
    if outcome["peak_mib"] > MOST_MIB:
        return False
    return ending in {(0, True), (1, True), (2, False)} and "Traceback" not in outcome["printed"]


@pytest.mark.parametrize("start", BATCHES)
def test_mutations(workshop, tmp_path, start):
    tool(
        sys.executable,
        SUPPORT / "mutation_runner.py",
        workshop.library("small"),
        tmp_path,
        str(start),
        str(start + BATCH),
    )
    outcomes = [json.loads(line) for line in (tmp_path / "outcomes.jsonl").read_text().splitlines()]
    assert len(outcomes) == BATCH
    faults = [str(outcome | {"printed": outcome["printed"][-600:]}) for outcome in outcomes if not is_orderly(outcome)]
    assert not faults, "\n".join(faults)
    assert {outcome["written"] for outcome in outcomes} == {True, False}, "the mutations must reach both endings"
