"""python -m tools.programs [NAME...]: prints a row of a table for each program."""

import argparse
import resource
import sys
import tempfile
from pathlib import Path

from .trial import PROGRAMS, harden, output_of, watch


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PROGRAMS))
    names, has_failed = parser.parse_args().names or PROGRAMS, False
    if unknown := set(names) - PROGRAMS.keys():
        parser.error(f"no such program: {', '.join(unknown)}")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            program = PROGRAMS[name]()
            report, seconds = harden(program, Path(folder))
            hardened, peak = Path(report.output.path), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
            is_same = output_of(program, hardened) == output_of(program, program.path)
            before, after = (watch(program, path, report) for path in (program.path, hardened))
        assert report.boundary
        uncovered = sum(entry.grade == "uncovered" for entry in report.entries)
        cells = [
            name,
            f"{report.boundary.functions:,} of {report.boundary.in_file:,}",
            f"{len(report.entries):,}, {uncovered} uncovered",
            f"{seconds:.0f} s, {peak:,} MB",
            "the same" if is_same else "DIFFERENT",
            *(f"{sum(call.is_clean for call in calls):,} of {len(calls):,}" for calls in (before, after)),
        ]
        print(f"| {' | '.join(cells)} |")
        for call in (call for call in after if not call.is_clean):
            hands_over = report.entry(call.name).hands_over
            print(f"    {call}{', which hands over' if hands_over else ''}")
            has_failed |= not hands_over
        has_failed |= not is_same
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
