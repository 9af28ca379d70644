"""Compiles each target in this folder into built/. Run it as a file: it imports nothing of the project.

A target is a folder with a target.toml, which gives its `kind`, and may list other folders that it `uses` and `flags`
for the linker. Every target also gets the C files beside this one. The kinds are "program", "module" (a shared library)
and "embedded", which is linked into the code that a file gains; see x86_64/embedded.py.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).parent
_COMPILE = (
    # Only glibc's headers are used. Nothing is linked, so imports have no version, and musl can supply them too.
    *("-target", "x86_64-linux-gnu.2.28", "-D_GNU_SOURCE", "-std=c17", "-O2", "-I."),
    *("-ffreestanding", "-fno-stack-protector"),  # the canary is the C library's
    *("-fvisibility=hidden", "-ffunction-sections", "-fdata-sections"),
    # The vector registers are the program's, and may hold its secrets. zig's list of features overrules the first flag.
    *("-mgeneral-regs-only", "-mcpu=baseline-sse-sse2-mmx-x87"),
    *("-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Wvla", "-Wmissing-prototypes", "-Werror"),
    "-g0",  # debug information would hold the checkout's path
)
_LINK = ("-target", "x86_64-linux-none", "-nostdlib", "-s", "-Wl,--gc-sections")
# The flags of each kind, for the compiler and for the linker.
_KINDS = {
    "program": (("-fPIE",), ("-static",)),
    "module": (("-fPIC", "-fno-plt", "-fcf-protection=branch"), ("-shared", "-Wl,-z,now")),
}
_SELDOM_RUN = ("leaving", "linking", "symbols", "unwind_rules", "unwinding")  # and nearly every file gains them
_EMBED = (
    *_KINDS["module"][0],
    # Only what is weak lies in another file. zig turns -fPIE into -fPIC, so clang is told directly.
    *("-Xclang", "-pic-is-pie", "-fdirect-access-external-data"),
    *("-fasynchronous-unwind-tables", "-fomit-frame-pointer", "-mno-red-zone"),  # the rules then give each frame's size
    "-fno-jump-tables",  # a hardened file gains no indirect jump that it can do without
)
# What embedded C may add to a call. A call that takes 4 KiB in the stock file must run on a stack of 16 KiB, of which
# the trampoline, a signal's frame and the loader's lazy binding need the most.
_MOST_STACK = 512


class Target(NamedTuple):
    name: str
    kind: str
    uses: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    stack: int = _MOST_STACK

    @property
    def sources(self) -> list[Path]:
        folders = (SOURCES / name for name in (".", *self.uses, self.name))
        return [path for folder in folders for path in sorted(folder.glob("*.[cS]"))]


def targets() -> list[Target]:
    return [Target(at.parent.name, **tomllib.loads(at.read_text())) for at in sorted(SOURCES.glob("*/target.toml"))]


def binary_path(name: str) -> Path:
    """The name has a digest of the sources and flags in it, so a stale binary is never found."""
    patterns = "**/*.[chS]", "*/target.toml", "*/*.map", "*.py"
    sources = sorted(path for pattern in patterns for path in SOURCES.glob(pattern))
    contents = [(str(path.relative_to(SOURCES)), path.read_bytes()) for path in sources]
    return SOURCES / "built" / f"{name}-{hashlib.sha256(repr(contents).encode()).hexdigest()[:16]}"


def _zig(target: Target, scratch: Path, *arguments: str | Path) -> None:
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(scratch))  # HOME may be read-only
    command = [sys.executable, "-m", "ziglang", "cc", *arguments]
    if subprocess.run(command, cwd=SOURCES, env=os.environ | caches).returncode:
        sys.exit(f"the {target.name} does not compile")


def _compile(target: Target, scratch: Path) -> Path:
    for_compiler, for_linker = (_EMBED, ()) if target.kind == "embedded" else _KINDS[target.kind]
    objects = {source: scratch / f"{number}.o" for number, source in enumerate(target.sources)}
    for source, compiled in objects.items():
        # By folder, since one file may embed several targets, and what they share must come out alike.
        small = ["-Oz"] if target.kind == "embedded" and source.parent.name in _SELDOM_RUN else []
        _zig(target, scratch, *_COMPILE, *for_compiler, *small, "-c", source.relative_to(SOURCES), "-o", compiled)
    result = scratch / target.name
    if target.kind == "embedded":
        named = [f"{source.relative_to(SOURCES)}={compiled}" for source, compiled in objects.items()]
        if subprocess.run([sys.executable, SOURCES / "pieces.py", result, str(target.stack), *named]).returncode:
            sys.exit(f"the {target.name} cannot be embedded")
    else:
        _zig(target, scratch, *_LINK, *for_linker, *target.flags, *objects.values(), "-o", result)
    return result


def main() -> None:
    if find_spec("ziglang") is None:
        sys.exit("the C compiler is missing; run `pip install -e '.[dev]'` in the checkout, which also compiles")
    paths = {binary_path(target.name): target for target in targets()}
    for path, target in paths.items():
        if not path.exists():
            with tempfile.TemporaryDirectory() as scratch:
                compiled = _compile(target, Path(scratch))
                path.parent.mkdir(exist_ok=True)
                Path(shutil.copyfile(compiled, path.with_suffix(".new"))).replace(path)
    for old in set(SOURCES.glob("built/*")).difference(paths):
        old.unlink()


if __name__ == "__main__":
    main()
