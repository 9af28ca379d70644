"""Suites written in Python: the tests of bindings, built against the stock library, and CPython's own."""

import shutil
import sys
from pathlib import Path

from tools.cache import cached, fingerprint, run
from tools.corpus.trial import Results, SuiteTrial
from tools.fetch import debian_packages, debian_source, pypi_source, python_environment
from tools.libraries import LibrarySet, linker_name, pynacl_source

PYTEST = ("-m", "pytest", "-q", "-p", "no:cacheprovider", "-c", "/dev/null", "--rootdir=.")


def pynacl(trial: SuiteTrial) -> Results:
    source = pynacl_source()
    python = _bindings("pynacl", trial.stock, source, "hypothesis", SODIUM_INSTALL="system")
    return trial.junit(python, *PYTEST, "--hypothesis-seed=0", "tests", cwd=source)


def argon2_cffi(trial: SuiteTrial) -> Results:
    bindings, source = pypi_source("argon2-cffi-bindings", "21.2.0"), pypi_source("argon2-cffi", "23.1.0")
    python = _bindings("argon2-cffi", trial.stock, bindings, "hypothesis", source, ARGON2_CFFI_USE_SYSTEM="1")
    return trial.junit(python, *PYTEST, "--hypothesis-seed=0", "tests", cwd=source)


def cpython_hashes(trial: SuiteTrial) -> Results:
    return _cpython(trial, "test_hashlib", "test_hmac")


def cpython_ssl(trial: SuiteTrial) -> Results:
    return _cpython(trial, "test_ssl")


def cpython_sqlite(trial: SuiteTrial) -> Results:
    """Debian's package of the tests leaves these out."""
    root = trial.scratch / "python"
    shutil.copytree(_debian_python(), root, symlinks=True)
    shutil.copytree(
        debian_source("python3.11") / "Lib/test/test_sqlite3", root / "usr/lib/python3.11/test/test_sqlite3"
    )
    return _cpython(trial, "test_sqlite3", root=root)


def botan_bindings(trial: SuiteTrial) -> Results:
    source = debian_source("botan")
    pytest = (python_environment("pytest"), *PYTEST, "-o", "pythonpath=" + str(source / "src/python"))
    (file,) = trial.library.files
    (trial.scratch / linker_name(file)).symlink_to(file)  # the name that the bindings try first
    search = f"{trial.scratch}:{trial.library.loader_environment['LD_LIBRARY_PATH']}"
    return trial.junit(*pytest, "src/scripts/test_python.py", cwd=source, env={"LD_LIBRARY_PATH": search})


def kyber_py(trial: SuiteTrial) -> Results:
    python = python_environment("kyber-py==1.0.1", "pytest")
    return trial.junit(python, *PYTEST, "check_against_kyber_py.py", cwd=Path(__file__).parent.parent / "mlkem")


def _debian_python() -> Path:
    """Another build may lack the tests, or carry its own OpenSSL."""
    parts = ("libpython3.11-testsuite", "python3.11-minimal", "libpython3.11-minimal", "libpython3.11-stdlib")
    return debian_packages(*parts)


def _cpython(trial: SuiteTrial, *arguments: str, root: Path | None = None) -> Results:
    # The driver, unlike unittest, leaves out the tests that use the network.
    return trial.junit((root or _debian_python()) / "usr/bin/python3.11", "-I", "-m", "test", *arguments)


def _bindings(name: str, stock: LibrarySet, *requirements: str | Path, **env: str) -> Path:
    def fill(folder: Path) -> None:
        for file in stock.files:
            (folder / linker_name(file)).symlink_to(file)
        paths = {"CPATH": str(stock.root / "usr/include"), "LIBRARY_PATH": str(folder)}
        run(sys.executable, "-m", "venv", folder)
        run(folder / "bin/python", "-m", "pip", "install", "pytest", *requirements, env=paths | env)

    return cached(f"build/{name}-{fingerprint(stock.files)}", fill) / "bin/python"
