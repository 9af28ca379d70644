"""How deep `printf` and `scanf` go depends on what they convert, and a constant format string shows that."""

import re
from functools import lru_cache

from zeroize_analysis.elf.image import Image
from zeroize_analysis.facts import Floats

_FAMILY = re.compile(r"(?:__isoc\d\d_|__)?v?(?P<kind>|f|s|sn|as|d)(?:printf|scanf)(?P<checked>_chk)?")
_FORMAT_POSITION = {"": 0, "f": 1, "s": 1, "as": 1, "d": 1, "sn": 2}
# A conversion, with its length modifier and its letter. glibc takes `ll` and `q` for `L`.
_CONVERSION = re.compile(rb"%[-+ #'I0-9$*.m]*([hljztLq]*)(\[\^?\]?[^\]]*\]|.)", re.DOTALL)
_LONGEST = 1 << 12


@lru_cache(maxsize=1 << 12)
def format_position(name: str) -> int | None:
    """Which argument of an import is its format, from 0."""
    if (found := _FAMILY.fullmatch(name)) is None:
        return None
    # The form that _FORTIFY_SOURCE calls first takes a flag, and the size of any buffer.
    checks = (2 if found["kind"] in ("s", "sn") else 1) if found["checked"] else 0
    return _FORMAT_POSITION[found["kind"]] + checks


def floats_in(image: Image, address: int) -> Floats:
    text = image.rest(address, _LONGEST).partition(b"\0")[0] if image.is_constant(address) else b""
    lengths = [length for length, letter in _CONVERSION.findall(text) if letter in b"aAeEfFgG"]
    if any(length in (b"L", b"ll", b"q") for length in lengths):
        return Floats.LONG_DOUBLE
    return Floats.DOUBLE if lengths else Floats.NONE
