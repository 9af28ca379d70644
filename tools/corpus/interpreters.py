"""Libraries under run-times that scan stacks, copy them, and leave calls by longjmp."""

from pathlib import Path

from tools.cache import run
from tools.corpus.trial import Results, SuiteTrial

SCRIPTS = Path(__file__).with_name("scripts")
CONNECTIONS = 5000


def ruby_sqlite(trial: SuiteTrial) -> Results:
    """Ruby's collector scans the machine stack, and its exceptions are longjmps."""
    root = trial.stock.root
    folders: tuple[str, ...] = (
        "usr/lib/ruby/vendor_ruby",
        "usr/lib/*/ruby/vendor_ruby/*",
        "usr/lib/ruby/3*",
        "usr/lib/*/ruby/3*",
    )
    folders += (
        "usr/lib/*/rubygems-integration/*/gems/sqlite3*/lib",
        "usr/lib/*/rubygems-integration/*/extensions/*/*/sqlite3*",
    )
    includes = [f"-I{folder}" for pattern in folders for folder in root.glob(pattern)]
    return _parts(trial, [*root.glob("usr/bin/ruby3*"), "--disable-gems", *includes], "sqlite.rb")


def lua(trial: SuiteTrial) -> Results:
    """Debian's interpreter has Lua linked in, so a host of a few lines loads the library."""
    host, library = trial.scratch / "host", trial.stock.files[0]
    includes = [f"-I{trial.stock.root}/usr/include/{folder}" for folder in ("lua5.4", "x86_64-linux-gnu")]
    run("cc", *includes, SCRIPTS / "lua_host.c", library, "-o", host)
    return _parts(trial, [host], "errors.lua")


def gevent(trial: SuiteTrial) -> Results:
    root = trial.stock.root
    command = (root / "usr/bin/python3.11", SCRIPTS / "connections.py", str(CONNECTIONS), "result")
    environment = {"PYTHONPATH": str(root / "usr/lib/python3/dist-packages")}
    return {f"{CONNECTIONS} connections": trial.produce("result", *command, env=environment)}


def _parts(trial: SuiteTrial, interpreter: list[str | Path], script: str) -> Results:
    """A script names its parts in its first line, and writes what each computes to a file."""
    parts = (SCRIPTS / script).read_text().splitlines()[0].split("parts:")[1].split()
    return {part: trial.produce("result", *interpreter, SCRIPTS / script, part, "result") for part in parts}
