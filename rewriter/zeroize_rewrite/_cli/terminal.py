"""Printing, progress, and exit codes."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from enum import IntEnum
from typing import NoReturn

from zeroize_rewrite._errors import InputError
from zeroize_rewrite._progress import Progress


class ExitCode(IntEnum):
    CLEAN, GAPS, BAD_INPUT, NOT_VERIFIED = 0, 1, 2, 3


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


def plain(text: str) -> str:
    """Names come from the binary: a control character in one is shown, never obeyed."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def show(*lines: str) -> None:
    for line in lines:
        print(plain(line))


def tell(line: str) -> None:
    print(plain(line), file=sys.stderr)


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
