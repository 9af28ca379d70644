"""What the commands' parsers share."""

import argparse
from collections.abc import Callable, Collection


def one_of(names: Collection[str]) -> Callable[[str], str]:
    """Like `choices`, which Python 3.11 cannot combine with an empty list of positional arguments."""

    def check(name: str) -> str:
        if name not in names:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(names)}")
        return name

    return check


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def split_rewriter_options(words: list[str]) -> tuple[list[str], list[str]]:
    """The words before `--`, and those after it, which go to zeroize-rewrite."""
    cut = words.index("--") if "--" in words else len(words)
    return words[:cut], words[cut + 1 :]
