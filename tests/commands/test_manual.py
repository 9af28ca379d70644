"""The examples in the README and the guide run as they are written, and every link in the manual leads somewhere."""

import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support.building import ROOT, need

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BIN = Path(sys.executable).parent
END = "end of example, exit"
# `make test` is this very run, and `make harden` must not install into the environment that is under test.
MAKE = f"""make() {{
    [ "$1" = test ] && set -- --dry-run -C {shlex.quote(str(ROOT))} "$@"
    command make -f {shlex.quote(str(ROOT / "Makefile"))} --old-file=.venv/installed BIN={shlex.quote(str(BIN))} "$@"
}}"""


def examples(page):
    """Each command with the line of output that the page shows, if any. An `sh` block counts as one command."""
    for kind, block in re.findall(r"^```(sh|console)\n(.*?)^```", page.read_text(), re.M | re.S):
        if kind == "sh":
            yield f"(set -e\n{block})", ""
        else:
            for command, shown in re.findall(r"^\$ (.*\n(?:> .*\n)*)([^$].*)?", block, re.M):
                yield command.replace("\n> ", "\n"), shown


def test_every_example_runs_and_prints_what_is_shown(tmp_path):
    need("nginx", "curl", "openssl", "pgrep", "make")
    environment = os.environ | {"PATH": f"{BIN}:/usr/sbin:{os.environ['PATH']}", "XDG_CACHE_HOME": str(tmp_path)}
    for page in (ROOT / "README.md", ROOT / "docs/guide.md"):  # in one test, so that they share the cache
        (folder := tmp_path / page.stem).mkdir()
        steps = list(examples(page))
        script = "\n".join([MAKE, *(f'{command}\necho "{END} $?"' for command, _ in steps)])
        try:
            with (folder / "output").open("w") as output:
                subprocess.run(["bash", "-c", script], cwd=folder, env=environment, stdout=output, stderr=output)
        finally:
            with suppress(FileNotFoundError, ProcessLookupError):
                os.kill(int((folder / "nginx.pid").read_text()), signal.SIGTERM)
        results = re.findall(rf"(.*?){END} (\d+)\n", (folder / "output").read_text(), re.S)
        assert steps
        for (command, shown), (printed, code) in zip(steps, results, strict=True):
            assert int(code) == (1 if shown.startswith("found") else 0), command + printed
            assert not shown or re.search(f"^{'.*'.join(map(re.escape, shown.split('...')))}$", printed, re.M), printed


def anchors(page):
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
        for title in re.findall(r"(?m)^#+ (.*)", page.read_text())
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"


def test_the_source_names_only_pages_that_exist():
    sources = (
        path for folder in ("analysis", "patches", "rewriter", "tools") for path in (ROOT / folder).rglob("*.py")
    )
    named = {name for path in sources for name in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert named and [name for name in named if not (ROOT / name).exists()] == []
