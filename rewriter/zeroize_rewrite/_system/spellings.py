"""Text as people save it, and the bytes that a text spells in hexadecimal, base64 or a program's syntax."""

import ast
import base64
import binascii
import contextlib
import json
import re
import warnings
from collections.abc import Iterator

SHORTEST_SPELLED = 16  # bytes; a shorter word may be hex or base64 by accident
_COMMENT_OR_ARMOUR = re.compile(r"(#|//|;|-----(BEGIN|END) ).*")
_HEX_DECORATION = re.compile(r"\b0[xX]|\\x|[-:,\s]")
_ONE_DIGIT_BYTE = re.compile(r"\b0[xX](?=[0-9a-fA-F]\b)")
# A line of xxd, of `hexdump -C` or of `od -tx1`: the offset, the bytes, and perhaps the same bytes as text.
_DUMP_LINE = re.compile(
    r"[0-9a-f]{7,8}: ([0-9a-f]+(?: [0-9a-f]+)*)(?:  .*)?|[0-9a-f]{6,8}((?: +[0-9a-f]{2})*)(?: +[|>].*[|<])?", re.I
)
_WORD_DUMP_LINE = re.compile(r"0{6,8}( [0-9a-f]{4,16})+ *")
_HEX_RUN = re.compile(r"(?<!\w)(?:(?:0[xX][0-9a-fA-F]{1,2}|[0-9a-fA-F]{2})\b[-:,\s]*){16,}")
_DECIMAL_LIST = re.compile(r"(?<![\w.])(?:-?\d{1,3},\s*){15,}-?\d{1,3}\b")
_BYTES_LITERAL = re.compile(r"""\bb?(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")|"(?:\\x[0-9a-fA-F]{2})+\"""")
_TOKEN = re.compile(r"[\w+/-]{22,}={0,2}", re.ASCII)


def as_text(content: bytes) -> str:
    """Takes UTF-8, UTF-16 and UTF-32, with or without a byte order mark. What is not text becomes U+FFFD."""
    return content.decode(json.detect_encoding(content), "replace")


def content_lines(text: str) -> list[str]:
    """Without blank lines, comments and the space around each. A password on its own may start like a comment."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return [line for line in lines if not _COMMENT_OR_ARMOUR.fullmatch(line)] or lines


def is_word_dump(lines: list[str]) -> bool:
    """What od and hexdump print by default: numbers, whose base and byte order the text does not tell."""
    return bool(lines and _WORD_DUMP_LINE.fullmatch(lines[0]))


def from_hex(lines: list[str]) -> bytes | None:
    dump = [_DUMP_LINE.fullmatch(line) for line in lines]
    if all(dump) and lines and re.match(r"0{6,8}[: ]", lines[0]):
        lines = [row[1] or row[2] for row in dump if row]
    digits = _HEX_DECORATION.sub(" ", _ONE_DIGIT_BYTE.sub("0x0", " ".join(lines).strip("\"'")))
    with contextlib.suppress(ValueError):
        return bytes.fromhex(digits)
    with contextlib.suppress(ValueError):  # a line may be wrapped within a byte
        return bytes.fromhex("".join(lines))
    return None


def from_base64(text: str) -> bytes | None:
    """In either alphabet, with or without the padding."""
    with contextlib.suppress(binascii.Error, ValueError):
        return base64.b64decode(text.rstrip("=") + "=" * (-len(text.rstrip("=")) % 4), b"-_", validate=True)
    return None


def spelled_by(lines: list[str]) -> bytes | None:
    """The value that all the lines spell together."""
    value = from_hex(lines)
    if value is None:
        value = from_base64("".join(lines))
    return value if value and len(value) >= SHORTEST_SPELLED else None


def spelled_within(text: str) -> Iterator[bytes]:
    """The values among other words, as in source code, JSON or a file of settings."""
    values = [from_hex([run]) for run in _HEX_RUN.findall(text)]
    values += [bytes(int(number) % 256 for number in run.split(",")) for run in _DECIMAL_LIST.findall(text)]
    values += [_from_literal(literal) for literal in _BYTES_LITERAL.findall(text) if "\\x" in literal]
    values += [spelled_by([token]) for token in _TOKEN.findall(text.replace("\\/", "/"))]
    return (value for value in values if value and len(value) >= SHORTEST_SPELLED)


def _from_literal(literal: str) -> bytes | None:
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return bytes(ast.literal_eval("b" + literal.removeprefix("b")))
    return None
