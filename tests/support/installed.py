"""The libraries that the tests expect on the machine, with the headers that describe them."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from elftools.elf.elffile import ELFFile
from zeroize_rewrite._core.knowledge.headers import read_headers

LIBRARIES = Path("/usr/lib/x86_64-linux-gnu")
INCLUDE = Path("/usr/include")


@dataclass(frozen=True)
class Installed:
    soname: str
    package: str  # Debian's, for the headers
    header_globs: tuple[str, ...]  # under /usr/include, in the order in which they must be included
    left_out: tuple[str, ...] = ()  # file names that cannot be included beside the others
    defines: tuple[str, ...] = ()
    folder: str = ""
    include_folders: tuple[str, ...] = ()
    libraries: Path = LIBRARIES
    include: Path = INCLUDE

    @property
    def path(self):
        return self.libraries / self.folder / self.soname

    def under(self, prefix):
        """The same library in another installation."""
        return replace(self, libraries=prefix / "lib", include=prefix / "include")

    def headers(self):
        found = (header for glob in self.header_globs for header in sorted(self.include.glob(glob)))
        return [header for header in dict.fromkeys(found) if header.name not in self.left_out]

    def options(self):
        """The command-line options that give these headers."""
        return [*(f"--header={header}" for header in self.headers()), *(f"-D{define}" for define in self.defines)]

    def prototypes(self):
        """Of the exports that the headers declare."""
        folders = tuple(self.include / folder for folder in ("", *self.include_folders))
        declared = _read(tuple(self.headers()), folders, self.defines)
        return {name: declared[name] for name in exports(self.path) if name in declared}


@cache
def _read(headers, folders, defines):
    return read_headers(headers, [folder for folder in folders if folder != INCLUDE], defines)


@cache
def exports(path):
    """The names of the functions that a library defines."""
    with path.open("rb") as file:
        symbols = ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
        return frozenset(s.name for s in symbols if s["st_shndx"] != "SHN_UNDEF" and s["st_info"]["type"] == "STT_FUNC")


_OPENSSL = ("libssl-dev", ("openssl/ssl.h", "openssl/*.h"), ("asn1_mac.h",))
_NETTLE = ("nettle-dev", ("nettle/*.h",))
_MBEDTLS = ("libmbedtls-dev", ("mbedtls/config.h", "mbedtls/*.h", "psa/crypto.h"), ("compat-1.3.h", "config_psa.h"))
_WOLFSSL = (
    "wolfssl/options.h",
    "wolfssl/ssl.h",
    "wolfssl/wolfcrypt/*.h",
    "wolfssl/openssl/*.h",
    "wolfssl/ocsp.h",
    "wolfssl/crl.h",
)
_NSS_HEADERS = (
    "nss cert certdb keyhi cryptohi pk11func pk11hpke pk11pqg pk11sdr secmod ocsp sechash secpkcs5 secpkcs7 p12"
)
_NSS_HEADERS += (
    " p12plcy cms smime secmime ssl base64 nssb64 nssutil nssrwlk secasn1 secder secdig portreg pkcs11uri utilpars"
)
_NSS = {
    "package": "libnss3-dev",
    "header_globs": tuple(f"nss/{name}.h" for name in _NSS_HEADERS.split()),
    "include_folders": ("nspr", "nss"),
}

INSTALLED = {
    "libsodium": Installed("libsodium.so.23", "libsodium-dev", ("sodium.h",)),
    "libcrypto": Installed("libcrypto.so.3", *_OPENSSL),
    "libssl": Installed("libssl.so.3", *_OPENSSL),
    "nettle": Installed("libnettle.so.8", *_NETTLE),
    "hogweed": Installed("libhogweed.so.6", *_NETTLE),
    "mbedcrypto": Installed("libmbedcrypto.so.7", *_MBEDTLS),
    "mbedx509": Installed("libmbedx509.so.1", *_MBEDTLS),
    "mbedtls": Installed("libmbedtls.so.14", *_MBEDTLS),
    "wolfssl": Installed("libwolfssl.so.35", "libwolfssl-dev", _WOLFSSL, ("tfm.h", "integer.h", "wc_kyber.h")),
    "libgcrypt": Installed("libgcrypt.so.20", "libgcrypt20-dev", ("gcrypt.h",)),
    "bearssl": Installed("libbearssl.so.0", "libbearssl-dev", ("bearssl/bearssl.h",)),
    "secp256k1": Installed("libsecp256k1.so.1", "libsecp256k1-dev", ("secp256k1*.h",)),
    "argon2": Installed("libargon2.so.1", "libargon2-dev", ("argon2.h",)),
    "pkcs11": Installed("libsofthsm2.so", "libp11-kit-dev", ("p11-kit-1/p11-kit/pkcs11.h",), folder="softhsm"),
    "gnutls": Installed(
        "libgnutls.so.30", "libgnutls28-dev", ("gnutls/gnutls.h", "gnutls/*.h"), ("gnutlsxx.h", "openssl.h")
    ),
    "gmp": Installed("libgmp.so.10", "libgmp-dev", ("stdio.h", "obstack.h", "gmp.h", "x86_64-linux-gnu/gmp.h")),
    "nss": Installed("libnss3.so", **_NSS),
    "nss-ssl": Installed("libssl3.so", **_NSS),
    "nss-smime": Installed("libsmime3.so", **_NSS),
}
# Debian 12 has no OpenSSL 4, so a slow test fetches it.
OPENSSL_4 = {"libcrypto4": Installed("libcrypto.so.4", *_OPENSSL), "libssl4": Installed("libssl.so.4", *_OPENSSL)}
