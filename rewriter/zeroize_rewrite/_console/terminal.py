"""Printing, progress, and exit codes."""

import argparse
import io
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from enum import IntEnum
from typing import Any, NoReturn, TextIO

from zeroize_rewrite._errors import InputError
from zeroize_rewrite._progress import Progress
from zeroize_rewrite._reports.text import plain


class ExitCode(IntEnum):
    CLEAN, GAPS, BAD_INPUT, NOT_VERIFIED = 0, 1, 2, 3
    INTERNAL_ERROR = os.EX_SOFTWARE
    INTERRUPTED, PIPE_CLOSED = 130, 141  # as a shell reports SIGINT and SIGPIPE


class StreamError(Exception):
    """The command cannot write to its own standard output or error."""


class Parser(argparse.ArgumentParser):
    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.color = False  # Python 3.14 may colour the help, and `show` would print the escapes as text

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


class CommandParser(Parser):
    """For a command that runs the user's own, which follows `--`."""

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        """argparse would also drop a `--` that belongs to the command."""
        cut = args.index("--")
        return super().parse_intermixed_args(args[:cut], argparse.Namespace(command=args[cut + 1 :]))


def show(*lines: str) -> None:
    _write(sys.stdout, "standard output", lines)


def tell(line: str) -> None:
    _write(sys.stderr, "standard error", [line])


def complain(*lines: str) -> None:
    """The command's last words. They go to standard output if standard error takes none."""
    for write in (tell, show):
        with suppress(StreamError):
            for line in lines:
                write(line)
            return


def prepare_streams() -> None:
    if sys.stderr is None:  # closed, as by 2>&-, which asks for silence
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a name that the locale cannot write


def _write(stream: TextIO | None, name: str, lines: Iterable[str]) -> None:
    if stream is None or stream.closed:
        raise StreamError(f"{name} is closed; to discard it, redirect it to {os.devnull}")
    try:
        stream.writelines(f"{plain(line)}\n" for line in lines)
        stream.flush()
    except OSError as error:
        with suppress(OSError):
            stream.close()  # or Python tries again as it exits, and changes the exit code
        raise StreamError(f"cannot write to {name}: {error.strerror}") from error


@contextmanager
def progress_display(runs_a_program: bool = False) -> Iterator[Progress]:
    """One line a stage on stderr and, on a terminal, a bar under it. Print results after the `with` block.

    With `runs_a_program`, a bar is drawn only by `advance`, so a stage without counts leaves the terminal to the
    user's program.
    """
    if not sys.stderr.isatty():
        yield Progress(tell)
        return
    from rich.console import Console

    from .bar import Bar

    console = Console(stderr=True)
    if not console.is_interactive:
        yield Progress(tell)
        return
    bar = Bar(console)

    def begin(message: str) -> None:
        bar.erase()
        tell(message)
        if not runs_a_program:
            bar.advance()

    try:
        with nullcontext() if runs_a_program else bar.ticking():
            yield Progress(begin, bar.advance)
    finally:
        bar.erase()
