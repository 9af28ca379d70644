"""Fixtures that build sample libraries and harden them, and what keeps a run from hiding what it left out."""

import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import processor
from support.building import Workshop


@dataclass(frozen=True)
class Hardened:
    path: Path
    report: object


def pytest_addoption(parser):
    parser.addoption(
        "--harden-with",
        default="",
        metavar="OPTION,...",
        help="switch these Options on wherever a test hardens a sample, as in isolate,wipe_heap",
    )
    parser.addoption(
        "--no-skips",
        action="store_true",
        help="fail a test that would be skipped, unless it needs protection keys and this processor has none",
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return refuse_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return refuse_skip((yield), collector.config)


def refuse_skip(report, config):
    if report.skipped and config.getoption("--no-skips") and not hasattr(report, "wasxfail"):
        _, _, reason = report.longrepr
        if not processor.excuses(reason):
            report.outcome, report.longrepr = "failed", f"{reason}, and --no-skips is given"
    return report


def pytest_terminal_summary(terminalreporter):
    for line in processor.describe():
        terminalreporter.write_line(line)


@pytest.fixture(scope="session")
def workshop(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    return Workshop((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "workshop")


@pytest.fixture
def extra_options(request):
    """Options for every `harden` call of a test. A module reruns its tests with others by parametrising this."""
    return dict.fromkeys(filter(None, request.config.getoption("--harden-with").split(",")), True)


@pytest.fixture
def harden(workshop, extra_options):
    """`harden(library, **options)` gives the hardened copy, alone in its directory, and the report. Do not edit it."""
    from zeroize_rewrite import Options, rewrite

    def harden(library, **options):
        options = extra_options | options

        def make(directory):
            output = directory / library.name
            return Hardened(output, rewrite(library, output, options=Options(**options)))

        return workshop.once("hardened", (library, sorted(options.items())), make)

    return harden


@pytest.fixture
def without_real_code(monkeypatch):
    """For a test that needs a faulty copy, which the rewrite's own run of the real code would correct or refuse."""
    from zeroize_rewrite._core.verify.real_code import Comparison
    from zeroize_rewrite._reports.model import RealCode

    monkeypatch.setattr("zeroize_rewrite._core.pipeline.compare_real_code", lambda *arguments: Comparison(RealCode()))
