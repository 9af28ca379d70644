"""No fact depends on the order in which functions are analysed, or on the process that analyses them."""

import os
import random
import sys

import pytest
from msgspec.structs import replace
from support.building import tool
from support.installed import INSTALLED
from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.unwind import UnwindTables
from zeroize_analysis.program import summaries
from zeroize_analysis.program.bounds import Bounded, find_bounds
from zeroize_analysis.program.pipeline import analyse
from zeroize_analysis.program.reach import Assumptions, call_order, find_reach


def program_of(path, **options):
    image = Image(path.read_bytes())
    return analyse(image, UnwindTables(image), **options)


def all_facts(program):
    reach = find_reach(program, Assumptions())
    return program, reach, find_bounds(program, Assumptions(), reach, ()), call_order(program)


def shuffled(items, rng):
    return rng.sample(list(items), len(items))


def facts_in_shuffled_order(path, rng, monkeypatch):
    """Shuffles the roots, the walks of each round, and then the functions that reach and bounds go through."""
    settle, walk_all = summaries.Summaries.settle, summaries.Summaries._walk_all
    with monkeypatch.context() as patch:
        patch.setattr(summaries.Summaries, "settle", lambda s, roots, *rest: settle(s, shuffled(roots, rng), *rest))
        patch.setattr(summaries.Summaries, "_walk_all", lambda s, jobs: walk_all(s, shuffled(jobs, rng)))
        program = program_of(path)
    return all_facts(replace(program, functions=dict(shuffled(program.functions.items(), rng))))


@pytest.mark.parametrize("sample", ["depth", "unwinding", "handwritten", "unwrappable", "linkage"])
def test_shuffling_a_sample_changes_no_fact(workshop, monkeypatch, sample):
    path = workshop.library(sample)
    expected = all_facts(program_of(path))
    for seed in range(3):
        assert facts_in_shuffled_order(path, random.Random(seed), monkeypatch) == expected


@pytest.mark.parametrize("library", ["nettle", pytest.param("libgcrypt", marks=pytest.mark.slow)])
def test_neither_shuffling_nor_forking_changes_a_fact_of_a_real_library(monkeypatch, library):
    path, steps, forks, fork = INSTALLED[library].path, [], [], os.fork
    monkeypatch.setattr(os, "fork", lambda: forks.append(1) or fork())
    expected = facts_in_shuffled_order(path, random.Random(1), monkeypatch)
    assert not forks
    assert all_facts(program_of(path, processes=2, advance=lambda *step: steps.append(step))) == expected
    assert forks
    assert [done for done, _ in steps] == sorted(done for done, _ in steps)
    assert steps[-1][0] == steps[-1][1] >= len(expected[0].functions)


def tangle(rng, count=12):
    """Functions that call each other at random. Some never return, and some keep registers that others destroy."""
    endings = ["ret", "ret", "xor edx, edx; ret", "fld1; ret", "mov rax, [rsp+16]; ret", "ud2"]
    bodies = []
    for _ in range(count):
        callee, other = (f"f{rng.randrange(count)}" for _ in range(2))
        middle = rng.choice([f"push rbx; call {callee}; pop rbx", f"{{disp32}} js {callee}", "nop"])
        bodies.append(f"test edi, edi; jz 1f; {middle}; {{disp32}} jc {other}; 1: {rng.choice(endings)}")
    return [f".globl f{n}; .protected f{n}; .type f{n}, @function; f{n}: {body}" for n, body in enumerate(bodies)]


def assembled(functions, path):
    source = "\n".join([".intel_syntax noprefix", *functions, ""])
    tool("gcc", "-shared", "-nostdlib", "-Wl,-z,noexecstack", "-xassembler", "-", "-o", path, input=source)
    return path


def facts_by_name(path):
    program, reach, bounds, _ = all_facts(program_of(path))
    return {
        program.name(at): (
            (f.depth, f.returns, f.register_effects, f.preserved, len(f.calls)),
            (reach[at].stack_arguments, *map(bool, reach[at])),
            bounds[at].size if isinstance(bounds[at], Bounded) else bounds[at].reason,
        )
        for at, f in program.functions.items()
    }


@pytest.mark.parametrize("seed", range(20))
def test_the_order_of_functions_in_the_file_changes_no_fact(tmp_path, seed):
    rng = random.Random(seed)
    functions = tangle(rng)
    first, second = (assembled(shuffled(functions, rng), tmp_path / name) for name in ("first.so", "second.so"))
    assert facts_by_name(first) == facts_by_name(second)


def test_a_chain_of_calls_may_be_longer_than_the_recursion_limit(tmp_path, monkeypatch):
    monkeypatch.delattr(sys, "setrecursionlimit")
    length = 2 * sys.getrecursionlimit()
    chain = [f"f{n}: call f{n + 1}; ret" for n in range(length)]
    path = assembled([".globl first; .type first, @function; first:", *chain, f"f{length}: ret"], tmp_path / "f.so")
    assert facts_by_name(path)["first"][2] == 8 * (length + 1) + 128
