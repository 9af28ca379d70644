"""Harden real libraries, run outside suites on them, and compare with the stock results.

Words after `--` go to zeroize-rewrite. Exits 1 if a result differs, too few entry points are covered, or a step fails.
Downloads, builds, stock results and hardened copies are kept in .cache/.
"""

import argparse
import sys

from tools.arguments import one_of, split_rewriter_options
from tools.cache import ToolError, progress
from tools.corpus.comparison import compare
from tools.corpus.subjects import SUBJECTS
from tools.corpus.summary import SubjectResult, render
from tools.corpus.trial import Suite
from tools.harden import harden


def examine(name: str, suites: list[Suite], options: list[str]) -> SubjectResult:
    stock = SUBJECTS[name].stock()
    hardened = harden(stock, options)
    comparisons = []
    for suite in suites:
        progress(f"{name}: running {suite.title}")
        comparisons.append(compare(suite, stock, hardened.library))
    return SubjectResult(name, hardened, comparisons)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.corpus", description=__doc__)
    parser.add_argument(
        "names", nargs="*", type=one_of(SUBJECTS), metavar="NAME", help=f"default: {' '.join(SUBJECTS)}"
    )
    kinds = sorted({suite.name for subject in SUBJECTS.values() for suite in subject.suites})
    parser.add_argument("--suite", choices=kinds, help="run only this suite")
    own, options = split_rewriter_options(sys.argv[1:])
    arguments = parser.parse_args(own)
    chosen = {
        name: suites
        for name in arguments.names or SUBJECTS
        if (suites := [suite for suite in SUBJECTS[name].suites if arguments.suite in (None, suite.name)])
    }
    if lacking := [name for name in arguments.names if name not in chosen]:
        parser.error(f"{lacking[0]} has no suite {arguments.suite}")

    outcomes, unfinished = [], []
    for name, suites in chosen.items():
        try:
            outcomes.append(examine(name, suites, options))
        except ToolError as error:
            progress(f"{name}: {error}")
            unfinished.append(name)
    print(render(outcomes), *(f"- {name}: **did not finish**" for name in unfinished), sep="\n")
    return 0 if not unfinished and all(outcome.acceptable for outcome in outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
