"""Counts and lists, for the sentences of a pack."""

from collections.abc import Mapping, Sequence

_MOST_NAMED = 12


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {plural or noun + 's'}"


def listed(items: Sequence[str], most: int = _MOST_NAMED) -> str:
    """As in "a, b and c", or "a, b and 3 more"."""
    shown = [*items] if len(items) <= most + 1 else [*items[:most], f"{len(items) - most:,} more"]
    return " and ".join(filter(None, (", ".join(shown[:-1]), *shown[-1:])))


def with_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{kind} ({count:,})" for kind, count in counts.items())
