"""The corpus: each library with the suites that exercise it."""

from collections.abc import Callable
from dataclasses import dataclass

from tools import libraries
from tools.corpus import commands, interpreters, own_tests, python_clients
from tools.corpus.trial import Suite


@dataclass(frozen=True)
class Subject:
    stock: Callable[[], libraries.LibrarySet]
    suites: list[Suite]


_SODIUM_PROGRAMS = Suite("programs", "its test programs", own_tests.libsodium)

SUBJECTS = {
    "libsodium": Subject(libraries.libsodium, [_SODIUM_PROGRAMS, Suite("pynacl", "PyNaCl", python_clients.pynacl)]),
    "conda-libsodium": Subject(libraries.conda_libsodium, [_SODIUM_PROGRAMS]),
    "libcrypto": Subject(
        libraries.libcrypto,
        [
            Suite("cpython", "CPython's test_hashlib and test_hmac", python_clients.cpython_hashes),
            Suite("openssl", "openssl commands, speed -async_jobs 2", commands.openssl),
        ],
    ),
    "libcrypto-gevent": Subject(
        libraries.libcrypto_with_gevent, [Suite("gevent", "5,000 connections under gevent", interpreters.gevent)]
    ),
    "libssl": Subject(libraries.libssl, [Suite("cpython", "CPython's test_ssl", python_clients.cpython_ssl)]),
    "nettle": Subject(libraries.nettle, [Suite("programs", "its test programs", own_tests.nettle)]),
    "mbedtls": Subject(libraries.mbedtls, [Suite("programs", "its test programs", own_tests.mbedtls)]),
    "wolfssl": Subject(libraries.wolfssl, [Suite("programs", "its wolfCrypt and TLS programs", own_tests.wolfssl)]),
    "libgcrypt": Subject(libraries.libgcrypt, [Suite("programs", "its test programs", own_tests.libgcrypt)]),
    "bearssl": Subject(libraries.bearssl, [Suite("programs", "its test_crypto and test_x509", own_tests.bearssl)]),
    "secp256k1": Subject(libraries.secp256k1, [Suite("programs", "its examples and benchmark", own_tests.secp256k1)]),
    "argon2": Subject(libraries.argon2, [Suite("argon2-cffi", "argon2-cffi", python_clients.argon2_cffi)]),
    "botan": Subject(
        libraries.botan,
        [
            Suite("cli", "its command-line tests", commands.botan),
            Suite("python", "its Python tests", python_clients.botan_bindings),
        ],
    ),
    "softhsm2": Subject(libraries.softhsm2, [Suite("pkcs11-tool", "pkcs11-tool", commands.pkcs11_tool)]),
    "mlkem": Subject(libraries.mlkem, [Suite("kyber-py", "against kyber-py", python_clients.kyber_py)]),
    "sqlite3": Subject(
        libraries.sqlite3,
        [
            Suite("ruby", "Ruby's binding, with its collector, exceptions and fibers", interpreters.ruby_sqlite),
            Suite("cpython", "CPython's test_sqlite3", python_clients.cpython_sqlite),
        ],
    ),
    "lua": Subject(libraries.lua, [Suite("scripts", "errors, coroutines, recursion and finalizers", interpreters.lua)]),
}
