"""The stock libraries, as their vendors ship them."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from tools.cache import ToolError, cached, fingerprint, run
from tools.fetch import conda_packages, debian_packages, pypi_source


@dataclass(frozen=True)
class LibrarySet:
    """Shared objects that ship together, each under the name that the loader asks for."""

    files: tuple[Path, ...]
    root: Path  # the unpacked tree, with headers and programs
    search_path: tuple[Path, ...] = ()  # where dependencies are

    @property
    def loader_environment(self) -> dict[str, str]:
        folders = dict.fromkeys([*(file.parent for file in self.files), *self.search_path])
        return {"LD_LIBRARY_PATH": ":".join(map(str, folders))}


def linker_name(file: Path) -> str:
    return f"{file.name.partition('.so')[0]}.so"


def libsodium() -> LibrarySet:
    return _debian(["libsodium.so.23"], "libsodium23", "libsodium-dev")


def conda_libsodium() -> LibrarySet:
    root = conda_packages("libsodium=1.0.20")
    return LibrarySet((root / "lib/libsodium.so.26",), root)


def pynacl_source() -> Path:
    return pypi_source("pynacl", "1.5.0")


def libcrypto() -> LibrarySet:
    return _debian(["libcrypto.so.3"], "libssl3", "openssl")


def libcrypto_with_gevent() -> LibrarySet:
    python = ("python3.11-minimal", "libpython3.11-minimal", "libpython3.11-stdlib")
    return _debian(["libcrypto.so.3"], "libssl3", "python3-gevent", "python3-greenlet", *python)


def sqlite3() -> LibrarySet:
    return _debian(["libsqlite3.so.0"], "libsqlite3-0", "ruby3.1", "libruby3.1", "ruby-sqlite3")


def lua() -> LibrarySet:
    return _debian(["liblua5.4.so.0"], "liblua5.4-0", "liblua5.4-dev")


def libssl() -> LibrarySet:
    return _debian(["libssl.so.3"], "libssl3", "openssl")


def nettle() -> LibrarySet:
    return _debian(["libnettle.so.8", "libhogweed.so.6"], "libnettle8", "libhogweed6", "libgmp10", "libgmp-dev")


def mbedtls() -> LibrarySet:
    names = ["libmbedcrypto.so.7", "libmbedx509.so.1", "libmbedtls.so.14"]
    return _debian(names, "libmbedtls-dev", "libmbedcrypto7", "libmbedx509-1", "libmbedtls14")


def wolfssl() -> LibrarySet:
    return _debian(["libwolfssl.so.35"], "libwolfssl35", "libwolfssl-dev")


def libgcrypt() -> LibrarySet:
    return _debian(["libgcrypt.so.20"], "libgcrypt20", "libgcrypt20-dev", "libgpg-error0", "libgpg-error-dev")


def bearssl() -> LibrarySet:
    return _debian(["libbearssl.so.0"], "libbearssl0", "libbearssl-dev")


def secp256k1() -> LibrarySet:
    return _debian(["libsecp256k1.so.1"], "libsecp256k1-1", "libsecp256k1-dev")


def argon2() -> LibrarySet:
    return _debian(["libargon2.so.1"], "libargon2-1", "libargon2-dev")


def botan() -> LibrarySet:
    return _debian(["libbotan-2.so.19"], "libbotan-2-19", "botan")


def softhsm2() -> LibrarySet:
    return _debian(["softhsm/libsofthsm2.so"], "libsofthsm2", "opensc", "opensc-pkcs11")


def mlkem() -> LibrarySet:
    crate = Path(__file__).parent / "mlkem"

    def fill(folder: Path) -> None:
        shutil.copytree(crate, folder, dirs_exist_ok=True)
        run("cargo", "build", "--release", "--jobs=1", "--target-dir", folder, cwd=folder)

    root = cached(f"build/mlkem-{fingerprint([crate / 'Cargo.toml', crate / 'src/lib.rs'])}", fill)
    return LibrarySet((root / "release/libmlkem.so",), root)


def _debian(names: list[str], *packages: str) -> LibrarySet:
    root = debian_packages(*packages)
    folders = (root / "usr/lib/x86_64-linux-gnu", root / "lib/x86_64-linux-gnu")
    files = tuple(folder / name for name in names for folder in folders if (folder / name).exists())
    if len(files) != len(names):
        raise ToolError(f"{', '.join(packages)} do not hold {', '.join(names)}; the corpus is that of Debian 12")
    return LibrarySet(files, root, folders)
