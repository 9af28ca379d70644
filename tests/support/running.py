"""Runs a driver against one copy of a library, and judges what its calls left behind."""

import itertools
import json
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from support.building import DRIVERS, need, only_source

HANG_SECONDS = 120
OLD_PROCESSORS = ("qemu64", "Haswell")  # SSE2 only, and AVX2


@dataclass(frozen=True)
class Call:
    name: str
    depth: int  # from the caller's rsp down to the lowest byte that changed
    dirty_bytes: int  # on the stack, neither zero nor as before
    dirty_registers: list[str]  # likewise, results aside
    secret_on_stack: int
    secret_in_registers: int
    clobbered: list[str]  # callee-saved registers
    rax: int
    flags: int
    modes: list[int]  # direction flag, x87 control word, x87 registers in use, MXCSR control bits

    @property
    def leaks(self):
        return bool(self.secret_on_stack or self.secret_in_registers)

    @property
    def clean(self):
        return not (self.dirty_bytes or self.dirty_registers)


@dataclass(frozen=True)
class Run:
    output: str
    calls: list[Call]
    figures: dict[str, int]

    @property
    def states(self):
        """What each call did to the registers that are its caller's."""
        # A driver that repeats a call for each of its instructions makes more of them with a hardened library.
        states = itertools.groupby((call.name, call.modes, call.clobbered) for call in self.calls)
        return [state for state, _ in states]


def scenarios(driver):
    return re.findall(r"^SCENARIO\((\w+)\)", only_source(DRIVERS, driver).read_text(), re.MULTILINE)


def uncovered(report):
    return {entry.name: entry.reason for entry in report.entries if entry.grade == "uncovered"}


def run(program, library, *names, cpu=None, under=(), seconds=HANG_SECONDS, warning=None, **environment):
    """`cpu` names a processor for qemu to stand in for, and `warning` one message that is expected.

    Other keywords are environment variables.
    """
    if cpu:
        under = ("qemu-x86_64", "-cpu", cpu)
    need(*under[:1])
    done = subprocess.run(
        [*under, program, *names],
        env={**os.environ, "LD_LIBRARY_PATH": str(library.parent), **environment},
        capture_output=True,
        text=True,
        errors="replace",
        timeout=seconds,
    )
    records = {"@call": [], "@figure": [], "@loaded": []}
    messages = []
    for line in done.stderr.splitlines():
        kind, _, record = line.partition(" ")
        if kind in records:
            records[kind].append(json.loads(record))
        elif "TCG doesn't support" not in line and not (warning and line.endswith(warning)):
            messages.append(line)
    command = " ".join(map(str, [f"LD_LIBRARY_PATH={library.parent}", *under, program, *names]))
    assert done.returncode == 0 and not messages, "\n".join([command, done.stdout[-400:], *messages[:40]])
    assert library in map(Path, records["@loaded"])
    return Run(done.stdout, [Call(**record) for record in records["@call"]], dict(records["@figure"]))


def run_both(program, stock, hardened, *names, **keywords):
    """Returns both runs, once they are seen to behave alike."""
    before = run(program, stock, *names, **keywords)
    after = run(program, hardened, *names, **keywords)
    assert after.output.splitlines() == before.output.splitlines()
    assert after.states == before.states
    return before, after


def assert_none(calls, fault):
    assert not calls, f"{len(calls)} calls {fault}:\n" + "\n".join(map(str, calls[:12]))


def assert_stock_leaks(stock):
    assert stock.calls
    assert_none([call for call in stock.calls if not call.leaks], "prove nothing, as the stock library passes")


def assert_clean(stock, hardened):
    """The contract in full: every stack byte and scratch register is zero or as it was."""
    assert_stock_leaks(stock)
    assert_none([call for call in hardened.calls if not call.clean], "are not clean")


def assert_stack_clean(stock, hardened):
    """What holds with no knowledge of results: the stack, and every register that cannot hold one."""
    assert_stock_leaks(stock)
    results = {"rax", "rdx", "xmm0", "xmm1", "st0", "st1"}
    dirty = [call for call in hardened.calls if call.dirty_bytes or set(call.dirty_registers) - results]
    assert_none(dirty, "are not clean")


def assert_no_secret(stock, hardened):
    """For calls after which a signal or the unwinder leaves harmless bytes of its own."""
    assert_stock_leaks(stock)
    assert_none([call for call in hardened.calls if call.leaks], "leave the secret")
