"""A suite's results on a hardened library, set against its results on the stock one."""

import inspect
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from tools.cache import ToolError, cached, fingerprint
from tools.corpus.trial import PASSED, SKIPPED, Results, Suite, conduct
from tools.libraries import LibrarySet


@dataclass(frozen=True)
class Comparison:
    suite: Suite
    stock: Results
    hardened: Results
    log: Path

    @property
    def differences(self) -> dict[str, tuple[str, str]]:
        pairs = {
            name: (self.stock.get(name, "not run"), self.hardened.get(name, "not run"))
            for name in self.hardened | self.stock
        }
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def passes(results: Results) -> list[str]:
    return [name for name, result in results.items() if result.startswith(PASSED)]


def failures(results: Results) -> list[str]:
    return [name for name, result in results.items() if not result.startswith((PASSED, SKIPPED))]


def stock_results(suite: Suite, stock: LibrarySet) -> Results:
    def fill(folder: Path) -> None:
        results, log = conduct(suite, stock, stock)
        if len(passes(results)) <= len(failures(results)):
            raise ToolError(f"{suite.title} does not work on the stock library; see {log}")
        (folder / "results.json").write_text(json.dumps(results, indent=1))
        shutil.move(log, folder)
        shutil.rmtree(log.parent)

    key = fingerprint([*stock.files, inspect.getsource(suite.tests)])
    folder = cached(f"stock-results/{stock.files[0].name}-{suite.name}-{key}", fill)
    return dict(json.loads((folder / "results.json").read_text()))


def compare(suite: Suite, stock: LibrarySet, hardened: LibrarySet) -> Comparison:
    """The run's folder is kept only if the results differ."""
    comparison = Comparison(suite, stock_results(suite, stock), *conduct(suite, stock, hardened))
    if not comparison.differences:
        shutil.rmtree(comparison.log.parent)
    return comparison
