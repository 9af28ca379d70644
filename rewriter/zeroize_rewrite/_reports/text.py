"""Helpers for the sentences of reports and summaries: safe names, counts and lists."""

import signal
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path


def plain(text: str) -> str:
    """A control character in a name is shown, never obeyed."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def printable_path(path: Path | str) -> str:
    return str(path).encode(errors="surrogateescape").decode(errors="backslashreplace")


def clipped(text: str, longest: int) -> str:
    """Leaves out the middle of a text that is too long."""
    if len(text) <= longest:
        return text
    half = (longest - len("...")) // 2
    return f"{text[:half]}...{text[-half:]}"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {plural or noun + 's'}"


def some(names: Iterable[str], most: int = 4) -> str:
    """As in "a, b, c", or "a, b and 3 more"."""
    items = list(names)
    if len(items) <= most:
        return ", ".join(items)
    return f"{', '.join(items[:most])} and {len(items) - most:,} more"


def listed(items: Sequence[str], most: int = 12) -> str:
    """Like `some`, for prose: "a, b and c". It never says "and 1 more"."""
    if not 1 < len(items) <= most + 1:
        return some(items, most)
    return f"{', '.join(items[:-1])} and {items[-1]}"


def with_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{kind} ({count:,})" for kind, count in counts.items())


def how_it_failed(exit_status: int) -> str:
    """Completes "the command ...". A negative status is a signal."""
    if exit_status > 0:
        return f"exited with status {exit_status}"
    return f"ended on signal {-exit_status} ({signal.strsignal(-exit_status)})"
