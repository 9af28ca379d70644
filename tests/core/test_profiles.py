"""Every profile against the headers of the installed library."""

import pytest
from support.building import tool
from support.installed import INSTALLED, OPENSSL_4, exports
from zeroize_patches.x86_64.abi import SCALAR, VOID
from zeroize_rewrite import rewrite
from zeroize_rewrite._core.knowledge.policy import BufferArgument, settle
from zeroize_rewrite._core.knowledge.profiles import all_profiles, find_profile

SODIUM = INSTALLED["libsodium"]
# Its header makes this one void or int, depending on how the library was configured.
VOID_IN_SOME_BUILDS = {"wolfSSL_EVP_PKEY_CTX_free"}
# How many exports of Debian 12's library no public header declares.
UNDECLARED = {
    "libsodium": 3,
    "libcrypto": 22,
    "nettle": 66,
    "hogweed": 86,
    "mbedcrypto": 121,
    "wolfssl": 8,
    "bearssl": 152,
    "pkcs11": 24,
    "gnutls": 54,
    "gmp": 229,
    "nss": 18,
    "nss-ssl": 4,
}


def profile_of(library):
    return find_profile(library.soname, exports(library.path))


def test_every_profile_has_its_own_installed_library():
    found = [profile_of(library).source for library in INSTALLED.values()]
    found += [f"{name} profile" for name in OPENSSL_4]
    assert sorted(found) == sorted(profile.policy.source for profile in all_profiles() if profile.identity.exports)


@pytest.mark.parametrize("name", INSTALLED)
def test_a_profile_agrees_with_the_headers(name):
    library = INSTALLED[name]
    assert len(exports(library.path)) - len(library.prototypes()) == UNDECLARED.get(name, 0)
    assert_agrees_with_headers(library)


@pytest.mark.slow
def test_the_profiles_of_openssl_4_agree_with_its_headers(tmp_path):
    tool("micromamba", "create", "--yes", "--prefix", tmp_path / "env", "--channel", "conda-forge", "openssl=4")
    for name, library in OPENSSL_4.items():
        assert profile_of(library.under(tmp_path / "env")).source == f"{name} profile"
        fetched = library.under(tmp_path / "env")
        assert len(fetched.prototypes()) > 0.6 * len(exports(fetched.path))  # the version is not pinned
        assert_agrees_with_headers(fetched)


def assert_agrees_with_headers(library):
    profile, prototypes = profile_of(library), library.prototypes()
    for function, prototype in prototypes.items():
        rule = settle([profile], [function])
        kept, needed = rule.results, prototype.results
        assert all(getattr(kept, part) >= getattr(needed, part) for part in ("rax", "rdx", "xmm0", "xmm1", "x87")), (
            function
        )
        assert kept == needed or kept.rax >= 4, function
        assert (kept == VOID) == (needed == VOID) or function in VOID_IN_SOME_BUILDS, function
        assert bool(rule.variadic) == prototype.variadic, function


def test_libsodiums_results_are_exact():
    profile = profile_of(SODIUM)
    assert [
        name for name, found in SODIUM.prototypes().items() if settle([profile], [name]).results != found.results
    ] == []


def test_libsodiums_calls_fit_the_headers():
    calls, prototypes = profile_of(SODIUM).calls, SODIUM.prototypes()
    assert {"crypto_stream_chacha20_xor", "crypto_onetimeauth_poly1305", "crypto_scalarmult_curve25519"} <= {
        call.function for call in calls
    }
    for call in calls:
        assert all(prototypes[name].parameters == () for name in call.setup)
        assert any(isinstance(argument, BufferArgument) and argument.secret for argument in call.arguments)
        for argument, parameter in zip(call.arguments, prototypes[call.function].parameters, strict=True):
            assert argument == 0 or isinstance(argument, BufferArgument) == (parameter.kind == "pointer"), call.function


@pytest.mark.parametrize(
    "soname", ["libsodium.so.26", "libsodium-ac42d648.so.23.3.0", "libsodium-0123abcd-ac42d648.so.23"]
)
def test_other_names_of_a_library_are_recognised(soname):
    assert find_profile(soname, exports(SODIUM.path)) is profile_of(SODIUM)


@pytest.mark.parametrize(
    "soname", ["libsodium.so.230", "libsodium.so.27", "libsodium-fork.so.23", "libvendor.so.1", ""]
)
def test_another_release_or_a_library_that_embeds_one_is_not(soname):
    assert find_profile(soname, exports(SODIUM.path)) is None


def test_a_soname_alone_is_not_believed():
    assert find_profile(SODIUM.soname, {"sodium_init", "something_else"}) is None


def test_pkcs11_claims_only_the_standards_functions():
    profile = find_profile("vendor.so", {"C_GetFunctionList"})
    assert settle([profile], ["C_Sign"]).results == SCALAR
    for name in ("_ZNK5Token7balanceEv", "C_VendorTemperature", "sub_1a2b0"):
        assert settle([profile], [name]).results is None


def test_libgcrypt_has_no_gap():
    """Every service that links libsystemd loads it."""
    report = rewrite(INSTALLED["libgcrypt"].path, dry_run=True)
    assert [entry.name for entry in report.entries if entry.grade == "uncovered"] == []
