"""Compiles each program in this folder into built/. Run it as a file: it imports nothing of the project."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

SOURCES = Path(__file__).parent
# Each has a folder of its own, and shares the C files beside this one.
PROGRAMS = ("launcher",)
_FLAGS = (
    *("-target", "x86_64-linux-none", "-std=c17", "-O2", "-I."),
    *("-ffreestanding", "-nostdlib", "-static", "-fno-stack-protector"),  # the canary is the C library's
    # The vector registers are the program's, and may hold its secrets. zig's list of features overrules the first flag.
    *("-mgeneral-regs-only", "-mcpu=baseline-sse-sse2-mmx-x87"),
    *("-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Wvla", "-Wmissing-prototypes", "-Werror"),
    "-s",  # debug information would hold the checkout's path
)


def binary_path(name: str) -> Path:
    """The name has a digest of the sources and flags in it, so a stale binary is never found."""
    sources = sorted([*SOURCES.rglob("*.[ch]"), SOURCES / "build.py"])
    contents = [(str(path.relative_to(SOURCES)), path.read_bytes()) for path in sources]
    return SOURCES / "built" / f"{name}-{hashlib.sha256(repr(contents).encode()).hexdigest()[:16]}"


def _compile(name: str, scratch: Path) -> Path:
    sources = sorted(str(path.relative_to(SOURCES)) for path in (*SOURCES.glob("*.c"), *SOURCES.glob(f"{name}/*.c")))
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(scratch))  # HOME may be read-only
    command = [sys.executable, "-m", "ziglang", "cc", *_FLAGS, *sources, "-o", str(scratch / name)]
    if subprocess.run(command, cwd=SOURCES, env=os.environ | caches).returncode:
        sys.exit(f"the {name} does not compile")
    return scratch / name


def main() -> None:
    if find_spec("ziglang") is None:
        sys.exit("the C compiler is missing; run `pip install -e '.[dev]'` in the checkout, which also compiles")
    paths = {name: binary_path(name) for name in PROGRAMS}
    for name, path in paths.items():
        with tempfile.TemporaryDirectory() as scratch:
            compiled = _compile(name, Path(scratch))
            if not path.exists() or path.read_bytes() != compiled.read_bytes():
                path.parent.mkdir(exist_ok=True)
                Path(shutil.copyfile(compiled, path.with_suffix(".new"))).replace(path)
    for old in set(SOURCES.glob("built/*")).difference(paths.values()):
        old.unlink()


if __name__ == "__main__":
    main()
