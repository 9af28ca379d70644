"""One run of a suite against one copy of a library, with proof of which copy was loaded."""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from tools.cache import CACHE, ToolError, fingerprint
from tools.libraries import LibrarySet, linker_name

PASSED, SKIPPED = "passed", "skipped"
AUTOMAKE_SKIP = 77
HANG_SECONDS = 900

Results = dict[str, str]  # test name -> PASSED (perhaps with a digest of its output), SKIPPED, or how it failed


@dataclass(frozen=True)
class SuiteTrial:
    stock: LibrarySet  # what test programs are built against
    library: LibrarySet  # what they run against
    scratch: Path

    @property
    def log(self) -> Path:
        return self.scratch / "output.log"

    def run(self, *command: str | Path, cwd: Path | None = None, env: Mapping[str, str] | None = None) -> str:
        """Run one test, judged by its exit code."""
        trace = {"LD_DEBUG": "libs", "LD_DEBUG_OUTPUT": str(self.scratch / "loader")}
        with self.log.open("a") as log:
            print("$", *command, file=log, flush=True)
            try:
                code = subprocess.run(
                    command,
                    cwd=cwd or self.scratch,
                    env={**os.environ, **self.library.loader_environment, **trace, **(env or {})},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    timeout=HANG_SECONDS,
                ).returncode
            except subprocess.TimeoutExpired:
                return "hung"
        if code < 0:
            return f"signal {-code}"
        return {0: PASSED, AUTOMAKE_SKIP: SKIPPED}.get(code, f"exit {code}")

    def run_each(self, programs: Iterable[Path], **env: str) -> Results:
        return {program.name: self.run(program, env=env) for program in programs}

    def produce(self, output: str, *command: str | Path, env: Mapping[str, str] | None = None) -> str:
        """Run a deterministic command; the file that it writes is part of the result."""
        result = self.run(*command, env=env)
        return f"{PASSED} {fingerprint([self.scratch / output])}" if result == PASSED else result

    def junit(self, *command: str | Path, cwd: Path | None = None, env: Mapping[str, str] | None = None) -> Results:
        """Run pytest or CPython's test driver, with one result for each test case."""
        report = self.scratch / "junit.xml"
        report.unlink(missing_ok=True)
        overall = self.run(*command, f"--junit-xml={report}", cwd=cwd, env=env)
        if not report.exists():
            return {"test driver": f"no report, {overall}"}
        results = {}
        for case in ElementTree.parse(report).iter("testcase"):
            verdicts = [child.tag for child in case if child.tag in ("failure", "error", SKIPPED)]
            results[f"{case.get('classname', '')} {case.get('name')}".strip()] = verdicts[0] if verdicts else PASSED
        return results if overall == PASSED else results | {"test driver": overall}

    def loaded(self) -> set[Path]:
        """Every file under one of the library's names that the loader started in any process."""
        names = tuple(map(linker_name, self.library.files))
        traces = "".join(trace.read_text(errors="replace") for trace in self.scratch.glob("loader.*"))
        return {
            Path(path).resolve()
            for path in re.findall(r"calling init: (.+)", traces)
            if Path(path).name.startswith(names)
        }


@dataclass(frozen=True)
class Suite:
    name: str
    title: str
    tests: Callable[[SuiteTrial], Results]


def conduct(suite: Suite, stock: LibrarySet, library: LibrarySet) -> tuple[Results, Path]:
    """The suite's results on `library`, and the log of what it printed."""
    (CACHE / "runs").mkdir(exist_ok=True)
    trial = SuiteTrial(stock, library, Path(tempfile.mkdtemp(prefix=f"{suite.name}-", dir=CACHE / "runs")))
    results = suite.tests(trial)
    expected, loaded = {file.resolve() for file in library.files}, trial.loaded()
    if loaded != expected:
        raise ToolError(
            f"{suite.title} loaded {sorted(map(str, loaded))}, not {sorted(map(str, expected))}; see {trial.log}"
        )
    return results, trial.log
