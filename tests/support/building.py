"""Compiles the sample libraries and the programs that drive them."""

import fcntl
import hashlib
import pickle
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parents[1]
SAMPLES = ROOT / "samples"
INCLUDES = [f"-I{folder}" for folder in sorted(SAMPLES.glob("**/"))]
DRIVERS = SUPPORT / "drivers"
CXX = {"gcc": "g++", "clang": "clang++"}


def need(*programs):
    """Skips the test without them. With --no-skips, as in CI, that fails it."""
    for program in programs:
        if shutil.which(program) is None:
            pytest.skip(f"{program} is not installed")


def tool(*command, **keywords):
    """Runs a program that must succeed, and returns what it printed."""
    need(command[0])
    done = subprocess.run(command, capture_output=True, text=True, **keywords)
    assert done.returncode == 0, f"{' '.join(map(str, command))}\n{done.stdout}{done.stderr}"
    return done.stdout


@dataclass(frozen=True)
class Toolchain:
    compiler: str = "gcc"
    linker: str = "bfd"
    flags: str = "-O2"
    stripped: bool = True

    def __str__(self):
        name = "_".join([self.compiler, self.linker, *self.flags.split()])
        return name if self.stripped else f"{name}_unstripped"


GCC = Toolchain()
MUSL = Toolchain("musl-gcc")


def sample_file(name):
    (path,) = SAMPLES.rglob(name)
    return path


def header(sample):
    return sample_file(f"{sample}.h")


def only_source(directory, name):
    (source,) = (path for path in directory.rglob(f"{name}.*") if path.suffix in {".c", ".cpp", ".S", ".rs"})
    return source


def compile_library(source, output, toolchain=GCC, *extra):
    need(f"ld.{toolchain.linker}")
    compiler = CXX[toolchain.compiler] if source.suffix == ".cpp" else toolchain.compiler
    flags = [*toolchain.flags.split(), f"-fuse-ld={toolchain.linker}", *(["-s"] if toolchain.stripped else [])]
    if (versions := source.with_suffix(".map")).exists():
        flags.append(f"-Wl,--version-script={versions}")
    tool(compiler, "-shared", "-fPIC", *INCLUDES, source, *flags, *extra, f"-Wl,-soname,{output.name}", "-o", output)
    return output


class Workshop:
    """Makes each file once for a whole test run, whichever of its processes asks first."""

    def __init__(self, root):
        self.root = root

    def once(self, label, key, make):
        """Returns what `make(directory)` returned when it was first called for this key."""
        directory = self.root / f"{label}-{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}"
        directory.mkdir(parents=True, exist_ok=True)
        made = directory.with_suffix(".pickle")
        with directory.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not made.exists():
                made.write_bytes(pickle.dumps(make(directory)))
        return pickle.loads(made.read_bytes())

    def library(self, sample, toolchain=GCC, *extra):
        """The sample of that name as libSAMPLE.so, alone in its directory."""
        source = only_source(SAMPLES, sample)
        return self.once(
            sample,
            (toolchain, extra),
            lambda directory: compile_library(source, directory / f"lib{sample}.so", toolchain, *extra),
        )

    def wipe(self):
        """The library that `run` preloads."""
        from zeroize_rewrite._batch.heap_wipe import wipe_module

        def make(directory):
            (directory / "wipe.so").write_bytes(wipe_module())
            return directory / "wipe.so"

        return self.once("wipe", (), make)

    def plugin(self, libc="glibc"):
        return self.library("plugin", MUSL if libc == "musl" else GCC, "-fno-builtin", "-Wl,--eh-frame-hdr")

    def harness(self, compiler):
        def make(directory):
            sources = SUPPORT / "residue.c", SUPPORT / "measured_call.S"
            tool(compiler, "-O2", "-g", "-c", *INCLUDES, *sources, cwd=directory)
            return sorted(directory.glob("*.o"))

        return self.once("harness", compiler, make)

    def program(self, source, *link, compiler="gcc"):
        """A driver, linked with the residue harness. It finds its libraries through LD_LIBRARY_PATH alone."""
        objects = self.harness(compiler)

        def make(directory):
            output = directory / source.stem
            command = CXX[compiler] if source.suffix == ".cpp" else compiler
            # Bound at load, so that the driver's own lazy binding leaves nothing on a measured stack.
            flags = "-O1", "-g", "-pthread", "-Wl,-z,now", *INCLUDES, f"-I{SUPPORT}"
            tool(command, *flags, source, *objects, *link, "-o", output)
            return output

        return self.once("driver", (source, link, compiler), make)

    def driver(self, sample, toolchain=GCC):
        """The sample's usual driver, which serves every build for the same C library."""
        base = MUSL if toolchain.compiler == MUSL.compiler else GCC
        return self.program(only_source(DRIVERS, sample), self.library(sample, base), compiler=base.compiler)
