"""The ignored folder that holds everything fetched or built, and the commands that fill it."""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
CACHE = CHECKOUT / ".cache"
SHOWN_OUTPUT = 3000  # characters from the end of a failed command's output


class ToolError(Exception):
    """A step failed; the message says which and why."""


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def run(*command: str | Path, cwd: Path | None = None, env: Mapping[str, str] | None = None) -> str:
    """Run a fetch or build step at low priority and return its standard output."""
    words = [str(word) for word in command]
    done = subprocess.run(
        ["nice", *words],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise ToolError(f"{shlex.join(words)} failed:\n{(done.stdout + done.stderr)[-SHOWN_OUTPUT:]}")
    return done.stdout


def cached(name: str, fill: Callable[[Path], object]) -> Path:
    """The folder `name` in the cache, filled once. An interrupted fill starts again from nothing."""
    folder = CACHE / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    complete = folder / ".complete"
    with folder.with_name(f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            progress(f"preparing {name}")
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            complete.touch()
    return folder


def fingerprint(inputs: Iterable[str | Path]) -> str:
    """A short name that changes with any of these words, or with the contents of any of these files."""
    digest = hashlib.sha256()
    for item in inputs:
        digest.update(hashlib.sha256(item.read_bytes() if isinstance(item, Path) else item.encode()).digest())
    return digest.hexdigest()[:12]


def run_tool(main: Callable[[], None]) -> None:
    """A step that fails ends the tool with its message and exit code 1."""
    try:
        main()
    except (ToolError, OSError) as error:
        sys.exit(str(error))
