"""Files with --isolate-heap share one key: a PKCS#11 module and its libcrypto, and a program and its libsodium."""

import os
import shutil
from pathlib import Path

import pytest
from support.building import DRIVERS, SUPPORT, sample_file, tool
from support.installed import INSTALLED
from support.kernel import run_under_qemu, run_with_keys

SOFTHSM = Path("/usr/lib/softhsm/libsofthsm2.so")
AES_KEY = bytes((n * n * 7 + n * 59 + 3) % 256 for n in range(32))
# The first runs natively where it can, so the second is what another machine would do.
MACHINES = [pytest.param(run_with_keys, id="keys"), pytest.param(run_under_qemu, id="qemu", marks=pytest.mark.slow)]
PRYING = ("an older thread", "a newer thread", "main")


@pytest.fixture
def extra_options():
    return {"isolate": True, "isolate_heap": True}


@pytest.fixture
def token(tmp_path):
    """Makes an empty store for tokens, and gives the setting that names it."""

    def token():
        shutil.rmtree(tmp_path / "tokens", ignore_errors=True)
        (tmp_path / "tokens").mkdir()
        (tmp_path / "softhsm2.conf").write_text(f"directories.tokendir = {tmp_path}/tokens\n")
        return {"SOFTHSM2_CONF": str(tmp_path / "softhsm2.conf")}

    return token


@pytest.fixture
def module(harden):
    """The hardened module, and the setting that gives it the hardened libcrypto."""
    return harden(SOFTHSM).path, {"LD_LIBRARY_PATH": str(harden(INSTALLED["libcrypto"].path).path.parent)}


@pytest.fixture
def logged_in(tmp_path):
    flags = "-O1", "-Wl,-z,now", "-I/usr/include/p11-kit-1", f"-I{SUPPORT}"
    tool("gcc", *flags, DRIVERS / "logged_in.c", "-o", tmp_path / "logged_in")
    return tmp_path / "logged_in"


# One test for both checks, since the process that runs it must first harden libcrypto.
@pytest.mark.parametrize("run", MACHINES)
def test_softhsm_works_and_keeps_a_loaded_key_from_the_program(module, token, logged_in, tmp_path, run):
    hardened, setting = module
    *copies, result = run(tmp_path, [logged_in, SOFTHSM, "read"], **token()).splitlines()
    assert set(copies) == {"readable"}
    *copies, same = run(tmp_path, [logged_in, hardened, "read"], **token(), **setting).splitlines()
    assert (set(copies), same) == ({"SEGV_PKUERR"}, result)

    assert pieces_in_core(logged_in, SOFTHSM, token()) > 0
    assert pieces_in_core(logged_in, hardened, token() | setting) == 0
    use_with_pkcs11_tool(hardened, token() | setting, tmp_path)


def pieces_in_core(program, library, environment):
    core = program.with_name("core")
    script = [part for name, value in environment.items() for part in ("-ex", f"set env {name}={value}")]
    tool("gdb", "-batch", "-nx", *script, "-ex", "run", "-ex", f"gcore {core}", "--args", program, library, "stop")
    content = core.read_bytes()
    core.unlink()
    return sum(content.count(AES_KEY[start : start + 8]) for start in range(25))


def use_with_pkcs11_tool(library, environment, directory):
    def pkcs11_tool(*arguments):
        return tool("pkcs11-tool", "--module", library, *arguments, env=os.environ | environment, cwd=directory)

    login, signing = ("--login", "--pin", "1234"), ("--mechanism", "ECDSA", "--id", "01", "-i", "digest")
    (directory / "digest").write_bytes(bytes(range(32)))
    pkcs11_tool("--init-token", "--label", "test", "--so-pin", "5678")
    pkcs11_tool("--init-pin", "--login", "--so-pin", "5678", "--pin", "1234")
    pkcs11_tool(*login, "--keypairgen", "--key-type", "EC:prime256v1", "--id", "01")
    pkcs11_tool(*login, "--sign", *signing, "-o", "signature")
    assert "Signature is valid" in pkcs11_tool(*login, "--verify", *signing, "--signature-file", "signature")
    assert "No errors" in pkcs11_tool(*login, "--test")
    pkcs11_tool(*login, "--keypairgen", "--key-type", "rsa:2048", "--id", "02")  # `--test` would try OAEP with it
    signing = "--mechanism", "SHA256-RSA-PKCS", "--id", "02", "-i", "digest"
    pkcs11_tool(*login, "--sign", *signing, "-o", "signature")
    assert "Signature is valid" in pkcs11_tool(*login, "--verify", *signing, "--signature-file", "signature")


@pytest.mark.parametrize("run", MACHINES)
def test_a_program_shares_its_keys_with_libsodium_and_with_no_other_code(workshop, harden, tmp_path, run):
    def make(directory):
        tool("gcc", "-O2", "-pthread", f"-I{SUPPORT}", sample_file("client.c"), "-lsodium", "-o", directory / "client")
        return directory / "client"

    stock = workshop.once("client", (), make)
    (tmp_path / "key").write_bytes(AES_KEY)
    tag, *reads = run(tmp_path, [stock, "key"]).splitlines()
    assert reads == [f"{who}: readable readable" for who in PRYING]

    program, library = harden(stock, entries=("load_keys",)), harden(INSTALLED["libsodium"].path).path
    assert [entry.name for entry in program.report.entries if entry.protects_heap] == ["load_keys"]
    printed = run(tmp_path, [program.path, "key"], LD_LIBRARY_PATH=str(library.parent))
    assert printed.splitlines() == [tag, *(f"{who}: SEGV_PKUERR SEGV_PKUERR" for who in PRYING)]
