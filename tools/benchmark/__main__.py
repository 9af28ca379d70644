"""The benchmark's command line."""

import argparse
import sys
from pathlib import Path

from tools.arguments import one_of, positive, split_rewriter_options
from tools.benchmark import call_table, chart, rewriter
from tools.benchmark.timing import measure
from tools.benchmark.variants import CONTROL, KEYLESS, PEER, STOCKS, UNBLOCKED, UNDER_RUN, VARIANTS, prepare
from tools.cache import CACHE, progress, run_tool
from tools.harden import RELEASE

CALLS = f"""Time calls into stock and hardened libraries, in turns, and set the overhead beside its goals.
{CONTROL} is a second stock copy and shows the noise. {KEYLESS} is --isolate in a process with no protection key left.
{UNBLOCKED} has keys, and does not block signals.
{RELEASE} is hardened by that commit of this project.
{UNDER_RUN} is `app`'s copy. With it, the whole process preloads what `run` does, so every variant pays for the heap.
{PEER} is libsodium rebuilt to wipe by itself, and gcc14 the same build without that.
Words after `--` go to zeroize-rewrite. The subcommand `rewriter` measures the rewrite instead."""

REWRITER = """Measure the CPU time and peak memory of a rewrite, children included, against angr's default CFGFast,
whose time is measured once and kept in .cache/cfgfast. Words after `--` go to zeroize-rewrite."""


def benchmark_calls(words: list[str], options: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark", description=CALLS)
    parser.add_argument(
        "libraries", nargs="*", type=one_of(STOCKS), metavar="LIBRARY", help=f"default: {' '.join(STOCKS)}"
    )
    parser.add_argument(
        "--variants",
        nargs="+",
        choices=VARIANTS,
        default=VARIANTS,
        metavar="NAME",
        help=f"default: {' '.join(VARIANTS)}",
    )
    parser.add_argument(
        "--processes", type=positive, default=9, metavar="N", help="fresh processes to pool (default: 9)"
    )
    parser.add_argument("--ticks", action="store_true", help="print each variant's median ticks, not its overhead")
    parser.add_argument("--svg", type=Path, default=CACHE / "overhead.svg", help="default: .cache/overhead.svg")
    arguments = parser.parse_args(words)
    if arguments.svg.is_dir() or not (arguments.svg.parent.is_dir() or arguments.svg.parent == CACHE):
        parser.error(f"cannot write {arguments.svg}")

    files = {name: prepare(name, arguments.variants, options) for name in arguments.libraries or STOCKS}
    timings = {}
    for name, copies in files.items():
        progress(f"timing {name}")
        timings[name] = measure(name, copies, arguments.processes)
        print(call_table.render(name, timings[name], arguments.ticks), end="\n\n", flush=True)
    arguments.svg.write_text(chart.draw(timings))
    progress(f"drew {arguments.svg}")


def benchmark_rewriter(words: list[str], options: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark rewriter", description=REWRITER)
    everything = rewriter.SUBJECTS
    parser.add_argument(
        "subjects", nargs="*", type=one_of(everything), metavar="NAME", help=f"default: {' '.join(everything)}"
    )
    parser.add_argument(
        "--no-cfgfast", action="store_true", help="leave out the comparison; it takes minutes on libcrypto"
    )
    arguments = parser.parse_args(words)
    print(rewriter.render(arguments.subjects or everything, options, not arguments.no_cfgfast))


def main() -> None:
    words, options = split_rewriter_options(sys.argv[1:])
    if words[:1] == ["rewriter"]:
        benchmark_rewriter(words[1:], options)
    else:
        benchmark_calls(words, options)


if __name__ == "__main__":
    run_tool(main)
