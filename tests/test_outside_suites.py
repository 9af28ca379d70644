"""Other people's tests give the same results on a hardened library as on the stock one."""

import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parent.parent
OPTIONS = [
    pytest.param([], id="default"),
    pytest.param(["--isolate", "--wipe-heap"], id="isolate-wipe-heap", marks=pytest.mark.slow),
]


def python(*words):
    return subprocess.run([sys.executable, *words], cwd=CHECKOUT, capture_output=True, text=True)


def corpus_results(*words):
    """The result column of the one library's row. The command fails unless the hardened file was the one loaded."""
    done = python("-m", "tools.corpus", *words)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()[2].split("|")[-2].strip().split("; ")


@pytest.mark.parametrize("options", OPTIONS)
def test_libsodium_passes_its_own_programs(options):
    assert corpus_results("libsodium", "--suite", "programs", "--", *options) == ["77 pass, as stock"]


@pytest.mark.slow
@pytest.mark.parametrize("options", OPTIONS)
def test_libsodium_passes_pynacl(options):
    (result,) = corpus_results("libsodium", "--suite", "pynacl", "--", *options)
    assert result.endswith(" pass, as stock")


@pytest.mark.parametrize("options", OPTIONS)
def test_libcrypto_passes_cpython_and_openssl_on_fibres(options):
    cpython, openssl = corpus_results("libcrypto", "--", *options)
    assert cpython.endswith(" pass, as stock")
    assert openssl.endswith(" pass, as stock")
