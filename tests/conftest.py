"""Fixtures that build sample libraries and harden them."""

import os
from dataclasses import dataclass
from pathlib import Path

import pytest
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
