"""python -m tools.sweep [LIBRARY...]: rewrites the machine's shared libraries, and runs the real code of each copy.

It fails if a copy differs from its stock file, or if over 5% have a gap of their own. A dependency that is not
hardened is counted apart, since one more file on the command line settles it.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from os import sched_getaffinity
from pathlib import Path
from typing import NamedTuple

import msgspec
from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import DT
from zeroize_analysis.errors import BinaryError
from zeroize_rewrite import Report
from zeroize_rewrite._console.summary import failures
from zeroize_rewrite._reports.dependencies import unsettled

from tools.arguments import positive
from tools.cache import progress
from tools.harden import REPORT, WRITTEN, rewrite_command
from tools.markdown import table

_FOLDER = Path("/usr/lib/x86_64-linux-gnu")
_LEAST_COVERED = 0.95
_HANG_SECONDS = 60
_LOAD = "import ctypes, os, sys; ctypes.CDLL(sys.argv[1], os.RTLD_NOW); os._exit(0)"


class Swept(NamedTuple):
    name: str
    exit_code: int
    remark: str = ""
    inferred: int = 0
    tried: int = 0
    returned: int = 0
    differs: bool = False
    is_covered: bool = False


def installed(most_code: int) -> Iterator[Path]:
    """But for the C library's own files, which only work together."""
    for path in sorted(path for path in _FOLDER.glob("*.so*") if path.is_file() and not path.is_symlink()):
        try:
            image = Image(path.read_bytes())
        except BinaryError:
            continue
        size = sum(end - start for start, end in image.code_ranges)
        if size <= most_code and DT.SONAME in image.tags and b"GLIBC_PRIVATE" not in image.strings:
            yield path


def sweep(stock: Path) -> Swept:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        done = subprocess.run(rewrite_command(stock, folder), capture_output=True, text=True)
        if done.returncode not in WRITTEN or not (folder / REPORT).exists():
            return Swept(stock.name, done.returncode, done.stderr.splitlines()[-1], differs=done.returncode != 2)
        report = msgspec.json.decode((folder / REPORT).read_bytes(), type=Report)
        loads_alike = _loads(stock) == _loads(folder / stock.name)
    run = report.real_code
    assert run is not None
    gaps = Counter(re.sub(r"0x\w+", "...", entry.reason) for entry in report.entries if entry.grade == "uncovered")
    remarks = [*run.corrected, *filter(None, [run.not_run]), *(f"{count}: {why}" for why, count in gaps.most_common(2))]
    remarks += [] if loads_alike else ["only one of the two can be loaded"]
    differs = bool(run.corrected) or not loads_alike
    is_covered = len(failures([report], strict=False)) == bool(unsettled(report))
    counts = run.inferred, run.tried, run.returned
    return Swept(stock.name, done.returncode, "; ".join(remarks), *counts, differs, is_covered)


def _loads(library: Path) -> bool:
    """On the real processor, with its dependencies and constructors."""
    command = [sys.executable, "-I", "-c", _LOAD, str(library)]
    return subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=_HANG_SECONDS).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="*", type=Path, metavar="LIBRARY", help=f"default: those in {_FOLDER}")
    parser.add_argument("--most-code", type=positive, default=128, metavar="KIB", help="leave out larger ones")
    arguments, results = parser.parse_args(), []
    with ThreadPoolExecutor(len(sched_getaffinity(0))) as pool:
        for each in pool.map(sweep, arguments.libraries or installed(arguments.most_code << 10)):
            progress(f"{each.name}: exit {each.exit_code} {each.remark}")
            results.append(each)
    notable = ([each.name, str(each.exit_code), each.remark] for each in results if each.remark)
    print(table(["library", "exit", "remark"], notable))
    clean, differing = sum(each.exit_code == 0 for each in results), sum(each.differs for each in results)
    covered = sum(each.is_covered for each in results)
    print(f"{len(results)} libraries: {differing} differ, and {covered} have no gap of their own", end="; ")
    print(f"{clean} of those exit with 0, and the others need a dependency hardened")
    inferred, tried, returned = (sum(getattr(each, name) for each in results) for name in Swept._fields[3:6])
    print(f"real code: {tried:,} of {inferred:,} entry points ran, and {returned:,} returned")
    return int(differing > 0 or covered < _LEAST_COVERED * len(results))


if __name__ == "__main__":
    sys.exit(main())
