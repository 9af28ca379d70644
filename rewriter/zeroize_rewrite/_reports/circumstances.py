"""When and on what a measurement was made, and which package a file came from."""

import hashlib
import os
import platform
import shutil
import subprocess
from datetime import UTC, datetime
from pathlib import Path

from zeroize_rewrite._system.locate import MAX_BYTES

from .model import Circumstances

# What decides which of a library's code runs, and which registers there are to clear.
_FEATURES = ("aes", "sha_ni", "vaes", "avx", "avx2", "avx512f", "amx_tile", "apx", "ospke")


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def circumstances() -> Circumstances:
    first_core = Path("/proc/cpuinfo").read_text(errors="replace").partition("\n\n")[0]
    about = {
        name.strip(): value.strip() for name, _, value in (line.partition(":") for line in first_core.splitlines())
    }
    flags = about.get("flags", "").split()
    return Circumstances(
        date=now(),
        processor=about.get("model name", platform.machine()),
        features=[name for name in _FEATURES if name in flags],
        system=f"{_distribution()}, Linux {platform.release()}",
    )


def _distribution() -> str:
    try:
        return platform.freedesktop_os_release()["PRETTY_NAME"]
    except OSError:
        return "an unnamed distribution"


def installed_package(path: Path, sha256: str) -> str | None:
    """The name and version of the package on this machine that brought the file, if it brought these very bytes."""
    try:
        content = path.read_bytes() if path.is_file() and path.stat().st_size <= MAX_BYTES else b""
    except (OSError, ValueError):
        return None
    if hashlib.sha256(content).hexdigest() != sha256:
        return None
    real = os.path.realpath(path)
    return _debian_package(real, hashlib.md5(content, usedforsecurity=False).hexdigest()) or _rpm_package(real, sha256)


def _debian_package(path: str, md5: str) -> str | None:
    for line in _ask("dpkg-query", "--search", path, path.removeprefix("/usr")).splitlines():  # /lib is /usr/lib
        owner = line.partition(": ")[0]
        if " " not in owner and f"{md5} " in _ask("dpkg-query", "--control-show", owner, "md5sums"):
            return _ask("dpkg-query", "--show", "--showformat=${Package} ${Version}", owner)
    return None


def _rpm_package(path: str, sha256: str) -> str | None:
    form = "[%{FILEDIGESTS} %{=NAME} %{=VERSION}-%{=RELEASE}\n]"
    rows = (line.partition(" ") for line in _ask("rpm", "--query", "--queryformat", form, "--file", path).splitlines())
    return next((package for digest, _, package in rows if digest == sha256), None)


def _ask(program: str, *words: str) -> str:
    """Nothing, on a system that has another package manager."""
    if shutil.which(program) is None:
        return ""
    return subprocess.run([program, *words], capture_output=True, text=True, errors="replace", check=False).stdout
