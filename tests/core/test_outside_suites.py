"""Other people's tests give the same results on a hardened library as on the stock one."""

import subprocess
import sys

import pytest
from support.building import ROOT

OPTIONS = [
    pytest.param([], id="default"),
    pytest.param(["--isolate", "--wipe-heap"], id="isolate-wipe-heap", marks=pytest.mark.slow),
]


def corpus_results(*words):
    """The result column of the one library's row. The command fails unless the hardened file was the one loaded."""
    done = subprocess.run([sys.executable, "-m", "tools.corpus", *words], cwd=ROOT, capture_output=True, text=True)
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


@pytest.fixture
def answers(tmp_path, monkeypatch):
    """Two copies of one library that return 0 and 1, and a maker of suites that exit with the answer."""
    monkeypatch.syspath_prepend(ROOT)
    from tools.corpus.trial import Suite
    from tools.libraries import LibrarySet

    monkeypatch.setattr("tools.cache.CACHE", tmp_path)
    monkeypatch.setattr("tools.corpus.trial.CACHE", tmp_path)
    copies = []
    for answer in (0, 1):
        file = tmp_path / str(answer) / "libanswer.so"
        file.parent.mkdir()
        source = f"int answer(void) {{ return {answer}; }}"
        subprocess.run(["cc", "-shared", "-o", file, "-xc", "-"], input=source, text=True, check=True)
        copies.append(LibrarySet((file,), file.parent))

    def suite_loading(name):
        client = f"import ctypes, sys; sys.exit(ctypes.CDLL({str(name)!r}).answer())"
        return Suite("answer", "answer", lambda trial: {"answer": trial.run(sys.executable, "-c", client)})

    return *copies, suite_loading


def test_a_changed_result_is_a_difference(answers):
    from tools.corpus.comparison import compare

    stock, changed, suite_loading = answers
    assert compare(suite_loading("libanswer.so"), stock, changed).differences == {"answer": ("passed", "exit 1")}


def test_a_suite_that_loads_the_stock_file_proves_nothing(answers):
    from tools.cache import ToolError
    from tools.corpus.comparison import compare

    stock, changed, suite_loading = answers
    with pytest.raises(ToolError, match="loaded"):
        compare(suite_loading(stock.files[0]), stock, changed)
