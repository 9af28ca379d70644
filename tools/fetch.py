"""Packages from Debian, conda-forge and PyPI, unpacked in the cache. Nothing is installed on the machine."""

import platform
import sys
from pathlib import Path

from tools.cache import cached, fingerprint, run


def debian_packages(*names: str) -> Path:
    """A tree with these packages, and those of their dependencies that the machine lacks."""

    def fill(root: Path) -> None:
        archives = root / "archives"
        (archives / "partial").mkdir(parents=True)
        download = ["install", "--yes", "--download-only", "--reinstall", "--no-install-recommends"]
        run(*_apt_get(_apt_state()), f"-oDir::Cache::archives={archives}", *download, *names)
        for archive in archives.glob("*.deb"):
            run("dpkg-deb", "--extract", archive, root)
            archive.unlink()

    return cached(f"debian/{names[0]}-{fingerprint(names)}", fill)


def debian_unstable_package(name: str) -> Path:
    """The files of one package from Debian's unstable release, without what it depends on."""

    def fill(state: Path) -> None:
        mirror = run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()[0]
        keyring = "/usr/share/keyrings/debian-archive-keyring.gpg"
        (state / "sources.list").write_text(f"deb [signed-by={keyring}] {mirror} sid main\n")
        for folder in ("lists/partial", "sources.list.d"):
            (state / folder).mkdir(parents=True)
        run(*_apt_get(state), "update", "--error-on=any")
        run(*_apt_get(state), "download", f"{name}/sid", cwd=state)
        run("dpkg-deb", "--extract", *state.glob("*.deb"), state / "root")

    return cached(f"debian/{name}-unstable", fill) / "root"


def debian_source(name: str) -> Path:
    """The source of a Debian package, with Debian's patches applied."""

    def fill(folder: Path) -> None:
        run(*_apt_get(_apt_state()), "source", "--download-only", f"{name}/{_release()}", cwd=folder)
        run("dpkg-source", "--no-check", "--extract", *folder.glob("*.dsc"), "source", cwd=folder)  # apt checked

    return cached(f"debian-source/{name}", fill) / "source"


def conda_packages(*specs: str) -> Path:
    def fill(folder: Path) -> None:
        run("micromamba", "create", "--yes", "--prefix", folder / "env", "--channel", "conda-forge", *specs)

    return cached(f"conda/{specs[0].replace('=', '-')}", fill) / "env"


def pypi_source(name: str, version: str) -> Path:
    def fill(folder: Path) -> None:
        pip = (python_environment("pip"), "-m", "pip")
        run(*pip, "download", "--no-deps", "--no-binary", name, f"{name}=={version}", cwd=folder)
        run("tar", "xf", *folder.glob("*.tar.gz"), "--one-top-level=source", "--strip-components=1", cwd=folder)

    return cached(f"pypi-source/{name}-{version}", fill) / "source"


def crate_source(name: str, version: str) -> Path:
    def fill(folder: Path) -> None:
        run("cargo", "init", "--lib", "--vcs=none", "--name=fetching", cwd=folder)
        run("cargo", "add", "--no-default-features", f"{name}@={version}", cwd=folder)
        run("cargo", "vendor", cwd=folder)

    return cached(f"crate/{name}-{version}", fill) / "vendor" / name


def python_environment(*requirements: str) -> Path:
    """The interpreter of a virtual environment with these requirements."""

    def fill(folder: Path) -> None:
        run(sys.executable, "-m", "venv", folder)
        run(folder / "bin/python", "-m", "pip", "install", *requirements)

    return cached(f"venv/{fingerprint(requirements)}", fill) / "bin/python"


def _apt_state() -> Path:
    """Private package lists for the machine's own Debian mirrors, source packages included."""

    def fill(state: Path) -> None:
        targets = run("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI) $(RELEASE) $(COMPONENT)")
        mirrors = sorted({line for line in targets.splitlines() if line.split()[1].startswith(_release())})
        (state / "sources.list").write_text("".join(f"deb {line}\ndeb-src {line}\n" for line in mirrors))
        for folder in ("lists/partial", "sources.list.d"):
            (state / folder).mkdir(parents=True)
        run(*_apt_get(state), "update", "--error-on=any")

    return cached("apt", fill)


def _apt_get(state: Path) -> list[str]:
    return [
        "apt-get",
        f"-oDir::Etc::sourcelist={state}/sources.list",
        f"-oDir::Etc::sourceparts={state}/sources.list.d",
        f"-oDir::State::lists={state}/lists",
        f"-oDir::Cache={state}",
        "-oDebug::NoLocking=true",  # only downloads happen, so root's lock is not needed
    ]


def _release() -> str:
    return platform.freedesktop_os_release()["VERSION_CODENAME"]
