"""Text from a binary, made safe to show."""

from pathlib import Path


def plain(text: str) -> str:
    """A control character in a name is shown, never obeyed."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def printable_path(path: Path | str) -> str:
    return str(path).encode(errors="surrogateescape").decode(errors="backslashreplace")
