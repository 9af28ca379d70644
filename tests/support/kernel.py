"""Debian's cloud kernel, for the tests that need a processor with protection keys."""

import re
import tempfile
from pathlib import Path

from support.building import SAMPLES, tool

CACHED = SAMPLES.parent / ".cache" / "cloud-kernel"


def cloud_kernel():
    if not CACHED.exists():
        package = re.search(r"Depends: (linux-image-\S+)", tool("apt-cache", "depends", "linux-image-cloud-amd64"))[1]
        CACHED.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHED.parent) as directory:
            tool("apt-get", "download", package, cwd=directory)
            tool("dpkg-deb", "-x", next(Path(directory).glob("*.deb")), directory)
            next(Path(directory).glob("boot/vmlinuz-*")).rename(CACHED)
    return CACHED
