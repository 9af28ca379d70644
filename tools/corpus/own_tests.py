"""The test programs in each library's own source."""

import re
import shutil
import sys
from pathlib import Path

from tools.cache import run
from tools.corpus.build import compile_objects, include_flags, link, programs
from tools.corpus.trial import Results, SuiteTrial
from tools.fetch import debian_packages, debian_source


def libsodium(trial: SuiteTrial) -> Results:
    tests = debian_source("libsodium") / "test/default"

    def build(folder: Path) -> None:
        for source in tests.glob("*.c"):
            link(trial.stock, folder, source, f'-DTEST_SRCDIR="{tests}"', f"-I{tests.parent}/quirks", *headers)

    headers = [f"{flag}/sodium" for flag in include_flags(trial.stock)]
    return trial.run_each(programs("libsodium", trial.stock, build))


def nettle(trial: SuiteTrial) -> Results:
    source = debian_source("nettle")

    def build(folder: Path) -> None:
        gmp = [f"CPPFLAGS={' '.join(include_flags(trial.stock))}", f"LDFLAGS=-L{trial.stock.search_path[0]}"]
        run(source / "configure", "--disable-assembler", "--disable-openssl", "CFLAGS=-O0", *gmp, cwd=folder)
        flags = ("-DHAVE_CONFIG_H", f"-I{folder}", f"-I{source}")
        helpers = [source / "testsuite/testutils.c", source / "nettle-internal.c"]
        objects = compile_objects(trial.stock, folder, helpers, *flags)
        for test in source.glob("testsuite/*-test.c"):
            if test.stem not in ("dlopen-test", "sha1-huge-test"):  # one opens the build tree's copy, one takes minutes
                link(trial.stock, folder, test, *flags, *objects, "-lgmp")

    return trial.run_each(
        programs("nettle", trial.stock, build), srcdir=str(source / "testsuite"), NETTLE_TEST_SEED="1"
    )


def mbedtls(trial: SuiteTrial) -> Results:
    tests = debian_source("mbedtls") / "tests"

    def build(folder: Path) -> None:
        flags = (f"-I{tests}/include", f"-I{tests.parent}/library")
        helpers = [*tests.glob("src/*.c"), *tests.glob("src/drivers/*.c"), *tests.glob("src/test_helpers/*.c")]
        objects = compile_objects(trial.stock, folder, helpers, *flags)
        generate = [sys.executable, "scripts/generate_test_code.py", "-s", "suites", "-o", str(folder)]
        generate += ["-t", "suites/main_test.function", "-p", "suites/host_test.function"]
        generate += ["--helpers-file", "suites/helpers.function"]
        for data in tests.glob("suites/*.data"):
            run(*generate, "-f", f"suites/{data.name.partition('.')[0]}.function", "-d", data, cwd=tests)
            link(trial.stock, folder, folder / f"{data.stem}.c", *flags, *objects)

    shutil.copytree(tests / "data_files", trial.scratch / "data_files")
    return trial.run_each(programs("mbedtls", trial.stock, build), **_while_certificates_were_valid())


def wolfssl(trial: SuiteTrial) -> Results:
    source = debian_source("wolfssl")

    def build(folder: Path) -> None:
        # The installed headers come first: their options.h describes this build.
        flags = (*include_flags(trial.stock), f"-I{source}", "-include", "wolfssl/options.h")
        link(trial.stock, folder, source / "wolfcrypt/test/test.c", *flags)
        peers = [source / f"examples/{name}/{name}.c" for name in ("client", "server", "echoclient", "echoserver")]
        parts = [source / "wolfcrypt/test/test.c", *peers]
        link(trial.stock, folder, source / "testsuite/testsuite.c", *flags, "-DNO_MAIN_DRIVER", *parts)

    shutil.copytree(source / "certs", trial.scratch / "certs")
    for name in ("input", "quit"):
        shutil.copy(source / name, trial.scratch)
    return trial.run_each(programs("wolfssl", trial.stock, build), **_while_certificates_were_valid())


def libgcrypt(trial: SuiteTrial) -> Results:
    source = debian_source("libgcrypt20")

    def build(folder: Path) -> None:
        gpg_error = f"GPGRT_CONFIG={trial.stock.root}/usr/bin/gpgrt-config"
        search = {"PKG_CONFIG_PATH": f"{trial.stock.search_path[0]}/pkgconfig"}
        run(source / "configure", "--disable-doc", "CFLAGS=-O0", gpg_error, cwd=folder, env=search)
        listed = re.search(r"^tests_bin =(.*?)\n\n", (source / "tests/Makefile.am").read_text(), re.M | re.S)
        assert listed
        flags = ("-DHAVE_CONFIG_H", f"-I{folder}", f"-I{folder}/src", f"-I{source}/src")
        for name in re.findall(r"[\w-]+", listed[1]):
            link(trial.stock, folder, source / f"tests/{name}.c", *flags, "-l:libgpg-error.so.0")

    return trial.run_each(programs("libgcrypt", trial.stock, build), srcdir=str(source / "tests"))


def bearssl(trial: SuiteTrial) -> Results:
    source = debian_source("bearssl")

    def build(folder: Path) -> None:
        for name in ("test_crypto", "test_x509"):
            link(trial.stock, folder, source / f"test/{name}.c", f"-I{source}/inc", f"-I{source}/src")

    crypto, x509 = programs("bearssl", trial.stock, build)
    names = re.findall(r"^\tSTU\((\w+)\)", (source / "test/test_crypto.c").read_text(), re.M)
    return {name: trial.run(crypto, name) for name in names} | {"x509": trial.run(x509, cwd=source)}


def secp256k1(trial: SuiteTrial) -> Results:
    """Its unit tests include the library's source, so only the examples and the benchmark can use a shared copy."""
    source = debian_source("libsecp256k1")

    def build(folder: Path) -> None:
        modules = [f"-DENABLE_MODULE_{name}" for name in ("ECDH", "RECOVERY", "EXTRAKEYS", "SCHNORRSIG")]
        for program in (*source.glob("examples/*.c"), source / "src/bench.c"):
            link(trial.stock, folder, program, *modules)

    return trial.run_each(programs("secp256k1", trial.stock, build), SECP256K1_BENCH_ITERS="200")


def _while_certificates_were_valid() -> dict[str, str]:
    (faketime,) = debian_packages("libfaketime").rglob("libfaketimeMT.so.1")
    return {"LD_PRELOAD": str(faketime), "FAKETIME": "@2023-04-01 00:00:00", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
