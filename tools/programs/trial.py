"""Hardens one program, and runs it beside the stock one."""

import json
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
from zeroize_analysis.elf.image import Image
from zeroize_rewrite import Report, rewrite
from zeroize_rewrite._core.manifest import read_manifest

from tools.cache import ToolError, cached, fingerprint, run
from tools.fetch import debian_packages

_HERE = Path(__file__).parent


@dataclass(frozen=True)
class RealProgram:
    path: Path
    arguments: Sequence[str] = ()
    input: str = ""


class WatchedCall(msgspec.Struct, frozen=True):
    name: str
    bytes: int  # of the stack below the caller, that are neither zero nor as they were
    depth: int
    registers: list[str]

    @property
    def is_clean(self) -> bool:
        return not self.bytes and not self.registers


def argon2() -> RealProgram:
    return RealProgram(debian_packages("argon2") / "usr/bin/argon2", ["somesalt", "-id", "-p", "2", "-e"], "password")


def ring() -> RealProgram:
    crate = _HERE / "ring"

    def fill(folder: Path) -> None:
        shutil.copytree(crate, folder, dirs_exist_ok=True)
        run("cargo", "build", "--release", "--jobs=1", "--target-dir", folder, cwd=folder)
        run("strip", folder / "release/uses-ring", "-o", folder / "stripped")

    root = cached(f"build/ring-{fingerprint([crate / 'Cargo.toml', crate / 'src/main.rs'])}", fill)
    return RealProgram(root / "release/uses-ring")


def stripped_ring() -> RealProgram:
    return RealProgram(ring().path.parents[1] / "stripped")


def node() -> RealProgram:
    def fill(folder: Path) -> None:
        request = "openssl req -x509 -newkey rsa:2048 -nodes -days 36500 -keyout key -out cert -subj /CN=localhost"
        run(*request.split(), cwd=folder)

    path, keys = shutil.which("node"), cached("build/node-keys", fill)
    if path is None:
        raise ToolError("node is not installed; take a build from nodejs.org, which has OpenSSL inside")
    return RealProgram(Path(path).resolve(), [str(_HERE / "scripts/crypto.js"), str(keys / "key"), str(keys / "cert")])


PROGRAMS: dict[str, Callable[[], RealProgram]] = {each.__name__: each for each in (argon2, ring, stripped_ring, node)}


def harden(program: RealProgram, folder: Path) -> tuple[Report, float]:
    """Also gives the seconds of CPU time."""
    start = time.process_time()
    return rewrite(program.path, folder / program.path.name), time.process_time() - start


def output_of(program: RealProgram, path: Path) -> str:
    return subprocess.run(
        [path, *program.arguments], input=program.input, capture_output=True, text=True, check=True
    ).stdout


def watch(program: RealProgram, path: Path, report: Report) -> list[WatchedCall]:
    """`path` is the stock program or its copy. Their functions have the same addresses."""
    hardened = Path(report.output.path)
    image, folder = Image(hardened.read_bytes()), hardened.parent
    manifest = read_manifest(image)
    assert manifest and manifest.partial
    (folder / "input").write_text(program.input)
    order = {
        "arguments": f"{shlex.join(program.arguments)} <{shlex.quote(str(folder / 'input'))} >/dev/null",
        "entry": image.entry,
        "entries": [(entry.address, entry.name) for entry in report.entries if entry.trampoline is not None],
        "inside": manifest.partial.inside,
        "added": (manifest.code, manifest.data),
        "result": str(folder / "calls.json"),
    }
    (folder / "order.json").write_text(json.dumps(order))
    (folder / "calls.json").unlink(missing_ok=True)
    script, variables = _HERE / "scripts/watch.py", {"WATCH_ORDER": str(folder / "order.json")}
    run("gdb", "--batch", "--nx", "--readnever", "-x", script, path, env=variables)
    result = json.loads((folder / "calls.json").read_text())
    if result["exit"]:
        raise ToolError(f"{path} exits with {result['exit']} under gdb")
    return msgspec.convert(result["calls"], list[WatchedCall])
