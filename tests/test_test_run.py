"""A test run cannot hide what it left out."""

import os
import shutil
import subprocess
import sys

import pytest
from support import processor
from support.building import SUPPORT

TESTS = """
import pytest
from support.building import need
from support.processor import NO_KEYS

def test_tool():
    need("no-such-program")

@pytest.mark.skipif(True, reason="this processor has no wings")
def test_excuse():
    pass

@pytest.mark.skipif(True, reason=NO_KEYS)
def test_keys():
    pass
"""


@pytest.mark.parametrize(
    ("flags", "code", "counts"),
    [
        ([], 0, "4 skipped"),
        (["--no-skips"], 1, "1 failed, 3 errors" if processor.HAS_KEYS else "1 failed, 1 skipped, 2 errors"),
    ],
)
def test_a_missing_tool_fails_only_with_no_skips(tmp_path, flags, code, counts):
    shutil.copy(SUPPORT.parent / "conftest.py", tmp_path)
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('no_such_module')")
    command = [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors", *flags]
    environment = os.environ | {"PYTHONPATH": str(SUPPORT.parent), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1].partition(" in ")[0]) == (code, counts)
    assert "processor paths taken natively" in done.stdout


def test_paths_follow_the_processors_flags():
    native, others = processor.describe("model name\t: Some CPU\nflags\t\t: sse2 avx avx2 pku\n")
    assert native.endswith("on Some CPU: AVX")
    assert others.endswith(": SSE2, AVX-512, AMX, APX, protection keys")
