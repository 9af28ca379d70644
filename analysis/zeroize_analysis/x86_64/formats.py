"""How deep `printf` and `scanf` go, and how many arguments they read, is shown by a constant format string."""

import re
from functools import lru_cache

from zeroize_analysis.elf.image import Image
from zeroize_analysis.facts import Floats

_FAMILY = re.compile(r"(?:__isoc\d\d_|__)?v?(?P<kind>|f|s|sn|as|d)(?:printf|scanf)(?P<checked>_chk)?")
_FORMAT_POSITION = {"": 0, "f": 1, "s": 1, "as": 1, "d": 1, "sn": 2}
# A conversion, with its length modifier and its letter. glibc takes `ll` and `q` for `L`.
_CONVERSION = re.compile(rb"%[-+ #'I0-9$*.m]*([hljztLq]*)(\[\^?\]?[^\]]*\]|.)", re.DOTALL)
_PLAIN_FLOAT = re.compile(rb"%[-+ #0-9.]*[lL]?[aAeEfFgG]")
# glibc formats up to 1,000 bytes in its frame, and takes more from the stack for a greater width or precision.
_WIDE = re.compile(rb"\*|[0-9]{4}")
_LONGEST = 1 << 12
_ARGUMENT_REGISTERS = 6
# A program can give glibc further letters, which may take any number of arguments.
_STANDARD = b"diouxXaAeEfFgGcspnCS["


@lru_cache(maxsize=1 << 12)
def format_position(name: str) -> int | None:
    """Which argument of an import is its format, from 0."""
    if (found := _FAMILY.fullmatch(name)) is None:
        return None
    # The form that _FORTIFY_SOURCE calls first takes a flag, and the size of any buffer.
    checks = (2 if found["kind"] in ("s", "sn") else 1) if found["checked"] else 0
    return _FORMAT_POSITION[found["kind"]] + checks


def _text(image: Image, address: int) -> bytes | None:
    text, end, _ = (image.rest(address, _LONGEST) if image.is_constant(address) else b"").partition(b"\0")
    return text if end else None


def fits_registers(image: Image, address: int, position: int) -> bool:
    """Whether a call with this format reads no stack argument. A double counts as if it took a general register."""
    text = _text(image, address)
    if text is None or b"$" in text or floats_in(image, address) is Floats.LONG_DOUBLE:
        return False
    conversions = [found for found in _CONVERSION.finditer(text) if found[0] != b"%%"]
    count = position + 1 + sum(1 + found[0].count(b"*") for found in conversions)
    # After `%m` in printf the next byte is plain text, which the pattern would take for the letter.
    is_standard = all(found[2][:1] in _STANDARD and b"m" not in found[0] for found in conversions)
    # In printf a `[` opens no set, so nothing that the pattern took for one may hide a conversion.
    return is_standard and count <= _ARGUMENT_REGISTERS and not any(b"%" in found[2] for found in conversions)


def most_integer_arguments(image: Image, address: int) -> int | None:
    """An upper bound on the arguments in general registers that a constant `printf` format takes."""
    text = _text(image, address)
    if text is None or b"$" in text:
        return None
    return text.count(b"%") + text.count(b"*") - len(_PLAIN_FLOAT.findall(text))


def floats_in(image: Image, address: int) -> Floats:
    text = _text(image, address) or b""
    lengths = [length for length, letter in _CONVERSION.findall(text) if letter in b"aAeEfFgG"]
    if any(length in (b"L", b"ll", b"q") for length in lengths):
        return Floats.LONG_DOUBLE
    return Floats.DOUBLE if lengths else Floats.NONE


def may_go_deep(image: Image, address: int, name: str) -> bool:
    """Whether the format may take the call past the allowance for what `floats_in` sees."""
    if (text := _text(image, address)) is None:
        return True
    return "printf" in name and any(_WIDE.search(found[0]) for found in _CONVERSION.finditer(text))
