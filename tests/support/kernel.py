"""Runs a program on a processor with protection keys: this one, or qemu's under Debian's cloud kernel."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from support.building import DRIVERS, ROOT, need, tool
from support.processor import HAS_KEYS

CACHED = ROOT / ".cache" / "cloud-kernel"


def cloud_kernel():
    if not CACHED.exists():
        package = re.search(r"Depends: (linux-image-\S+)", tool("apt-cache", "depends", "linux-image-cloud-amd64"))[1]
        CACHED.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHED.parent) as directory:
            tool("apt-get", "download", package, cwd=directory)
            tool("dpkg-deb", "-x", next(Path(directory).glob("*.deb")), directory)
            next(Path(directory).glob("boot/vmlinuz-*")).rename(CACHED)
    return CACHED


def run_with_keys(directory, command, **environment):
    if HAS_KEYS:
        return tool(*command, env=os.environ | environment, cwd=directory)
    return run_under_qemu(directory, command, **environment)


def run_under_qemu(directory, command, **environment):
    """The guest gets `directory`, each file that the command names, and the libraries that those need."""
    need("qemu-system-x86_64", "cpio")
    files = {path for path in (*map(Path, command), *directory.rglob("*")) if path.is_absolute() and path.is_file()}
    for file in [*files]:
        listed = subprocess.run(["ldd", file], env=os.environ | environment, capture_output=True, text=True).stdout
        files |= {Path(word) for word in listed.split() if word.startswith("/") and not word.endswith(":")}
    with tempfile.TemporaryDirectory() as scratch:
        root, image = Path(scratch) / "root", Path(scratch) / "initramfs"
        for folder in (
            Path("/proc"),
            directory,
            *filter(Path.is_dir, directory.rglob("*")),
            *(f.parent for f in files),
        ):
            (root / folder.relative_to("/")).mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.copy(file, root / file.relative_to("/"))
        settings = (f"{name}={value}" for name, value in environment.items())
        (root / "command").write_text("".join(f"{word}\0" for word in (directory, *settings, *command)))
        tool("gcc", "-static", DRIVERS / "init.c", "-o", root / "init")
        listing = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
        tool("cpio", "-o", "-H", "newc", "-F", image, input=listing, cwd=root)
        machine = "-cpu", "max", "-m", "512", "-nic", "none", "-nographic", "-no-reboot", "-kernel", cloud_kernel()
        boot = "-initrd", image, "-append", "console=ttyS0 loglevel=0 panic=-1"
        printed = tool("qemu-system-x86_64", *machine, *boot, stdin=subprocess.DEVNULL, errors="replace", timeout=600)
    output = re.search(r"@start\n(.*)@status 0\n", printed, re.DOTALL)
    assert output, printed
    return output[1]
