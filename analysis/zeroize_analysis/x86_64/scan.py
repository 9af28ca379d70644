"""Finds the addresses that code takes by its bytes, and so also in code that nothing is seen to reach."""

import re

from zeroize_analysis.elf.image import Image

LEA_SIZE = 7
# `lea REGISTER, [rip + OFFSET]` with any 64-bit REX prefix. APX's longer prefix ends in one of the same bytes.
_LEA = re.compile(rb"(?=[\x48-\x4f]\x8d[\x05\x0d\x15\x1d\x25\x2d\x35\x3d](....))", re.DOTALL)


def scan_address_loads(image: Image) -> dict[int, int]:
    """For the end of each `lea` that is relative to rip, the address that it loads."""
    found = {}
    for start, end in image.code_ranges:
        for match in _LEA.finditer(image.read(start, end - start)):
            after = start + match.start() + LEA_SIZE
            found[after] = after + int.from_bytes(match[1], "little", signed=True)
    return found
