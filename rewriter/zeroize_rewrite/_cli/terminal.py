"""Printing, and exit codes."""

import argparse
import sys
from enum import IntEnum
from typing import NoReturn

from zeroize_rewrite._errors import InputError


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
