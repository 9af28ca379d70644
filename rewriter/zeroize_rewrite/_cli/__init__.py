"""The command line. Each command's module has `parser()` and `run(arguments)`, and imports its engines in `run`."""

import importlib
import io
import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout

from zeroize_rewrite._console.terminal import ExitCode, StreamError, complain, prepare_streams, show
from zeroize_rewrite._errors import InputError, VerificationError, collector_restored

from .interrupts import Interrupts

_DEFAULT_COMMAND = "_cli.harden"
_COMMANDS = {
    **{name: f"_commands.{name}.cli" for name in ("check", "verify", "audit", "explain", "search", "app", "evidence")},
    "demo": "_commands.audit.demo_cli",
    "restore": "_commands.packages.restore_cli",
    "status": "_cli.status",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Without `argv` the process is the command's own, so it takes charge of the streams and of Ctrl-C."""
    if argv is None:
        code, message = _run_as_process()
    else:
        with collector_restored():
            code, message = _run(list(argv))
    if message:
        complain(f"zeroize-rewrite: {message}")
    return code


def _run_as_process() -> tuple[int, str]:
    """Python's own exit code for an exception is 1, which would read as "written, with gaps"."""
    interrupts = Interrupts()
    try:
        with interrupts.handled():
            prepare_streams()
            ending = _run(sys.argv[1:])
    except KeyboardInterrupt:
        ending = ExitCode.INTERRUPTED, "interrupted"
    except MemoryError:
        ending = ExitCode.BAD_INPUT, "out of memory"
    except Exception as error:
        ending = ExitCode.INTERNAL_ERROR, f"internal error ({type(error).__name__}); please report it"
        if not interrupts.came:
            complain(*traceback.format_exc().splitlines())
    # Code that is interrupted may turn that into an error of its own.
    return (ExitCode.INTERRUPTED, "interrupted") if interrupts.came else ending


def _run(words: list[str]) -> tuple[int, str]:
    """The exit code, and the message if the command failed."""
    try:
        show()  # fails before the work if there is no standard output
        return _dispatch(words), ""
    except InputError as error:
        return ExitCode.BAD_INPUT, str(error)
    except VerificationError as error:
        return ExitCode.NOT_VERIFIED, f"verification failed: {error}"
    except KeyboardInterrupt:
        return ExitCode.INTERRUPTED, "interrupted"
    except StreamError as error:
        if isinstance(error.__cause__, BrokenPipeError):  # as after `| head`, which is no fault
            return ExitCode.PIPE_CLOSED, ""
        return ExitCode.BAD_INPUT, str(error)
    except OSError as error:
        return ExitCode.BAD_INPUT, _describe(error)


def _dispatch(words: list[str]) -> int:
    module = _COMMANDS[words.pop(0)] if words and words[0] in _COMMANDS else _DEFAULT_COMMAND
    command = importlib.import_module(f"zeroize_rewrite.{module}")
    parser = command.parser()
    parse = parser.parse_args if "--" in words else parser.parse_intermixed_args
    try:
        with redirect_stdout(io.StringIO()) as printed:  # argparse would hide a failure to write
            arguments = parse(words)
    except SystemExit:  # from --help and --version
        show(*printed.getvalue().splitlines())
        return ExitCode.CLEAN
    return int(command.run(arguments))


def _describe(error: OSError) -> str:
    try:
        os.getcwd()
    except FileNotFoundError:
        return "the current folder has been deleted; change to one that exists"
    cause = error.strerror or str(error)
    return f"{error.filename}: {cause}" if error.filename else cause
