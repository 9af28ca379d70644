"""Text from a binary, made safe to show."""


def plain(text: str) -> str:
    """A control character in a name is shown, never obeyed."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
