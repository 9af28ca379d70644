"""zeroize-rewrite FILE..., which hardens either libraries and programs or whole packages."""

import argparse

from zeroize_rewrite._commands.packages.cli import add_package_options, are_packages, run_on_packages
from zeroize_rewrite._commands.rewrite.cli import run_on_libraries
from zeroize_rewrite._console.options import add_options, add_report, read_options, report_paths
from zeroize_rewrite._console.terminal import Parser
from zeroize_rewrite._reports.envelope import tool_version

_EPILOG = """other commands:
  check -o DIR -- PROGRAM...   search a program for its secrets, harden it, and show that they are gone
  search -- COMMAND...         look for your secrets in a process or a core file
  app FILE... -o DIR           harden a program with all its crypto, and wipe its heap
  status PATH                  check that what `app` or --in-place made is current
  restore PATH                 undo --in-place
  verify STOCK HARDENED        check a hardened library again, in an emulator
  audit LIB... -- COMMAND...   run your program and see what each call leaves behind
  evidence REPORT... -o FILE   join the reports into one pack for an evaluator
  explain LIB SYMBOL           why an entry point has its grade
  demo                         a key on the dead stack, before and after

exit codes: 0 written; 1 written, but with gaps; 2 bad usage or input; 3 verification failed"""


def parser() -> Parser:
    parser = Parser(
        prog="zeroize-rewrite",
        usage="%(prog)s LIB... [-o OUT] [OPTION...]",
        description="Copy a library or program, so that its entry points clear the registers and stack they used.\n"
        "Given a package, a folder or a container image, do so for each file in it that holds crypto.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "libraries", nargs="+", metavar="LIB", help="a library or a package; a name is looked up as the linker would"
    )
    parser.add_argument("-o", "--output", metavar="OUT", help="a file or a folder (default: hardened/)")
    add_report(parser)
    parser.add_argument("--dry-run", action="store_true", help="do everything but write the library")
    parser.add_argument(
        "--strict", action="store_true", help="exit 1 for an allowance, a kept register or a weakened setting too"
    )
    parser.add_argument("--version", action="version", version=tool_version())
    add_package_options(parser)
    add_options(parser)
    return parser


def run(arguments: argparse.Namespace) -> int:
    options, paths = read_options(arguments), report_paths(arguments.reports, arguments.libraries)
    if are_packages(arguments):
        return run_on_packages(arguments, options, paths)
    return run_on_libraries(arguments, options, paths)
