"""The direct copy: a hardened library whose calls through its own slots go straight to the function.

`app` writes it beside the ordinary copy, and runtime/loader/direct.c uses it only where nothing can interpose. It ends
with a list of the bytes in which the two differ, so either can be made from the other.
"""

import struct
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from zeroize_rewrite._errors import InputError

MASK_BYTES = 6  # a conditional jump, or a jump through a slot
_ROW, _END = struct.Struct(f"<Q{MASK_BYTES}s"), struct.Struct("<Q16s")
_MAGIC = b"zeroize-direct-1"


class Difference(NamedTuple):
    offset: int  # of a branch, in the file
    mask: bytes  # the exclusive or of its two forms


def encode_differences(differences: Sequence[Difference]) -> bytes:
    packed = zlib.compress(b"".join(_ROW.pack(*each) for each in differences))
    return packed + _END.pack(len(packed), _MAGIC) if differences else b""


def split_differences(data: bytes) -> tuple[bytes, list[Difference]]:
    """Gives what precedes the list, and the list. That is empty if the data does not end with one."""
    if len(data) < _END.size or not data.endswith(_MAGIC):
        return data, []
    start = max(len(data) - _END.size - _END.unpack(data[-_END.size :])[0], 0)
    unpacker = zlib.decompressobj()
    try:
        rows = unpacker.decompress(data[start : -_END.size], _ROW.size * len(data))
        differences = [Difference(*row) for row in _ROW.iter_unpack(rows)]
    except (zlib.error, struct.error):
        differences = []
    if not differences or not unpacker.eof or unpacker.unused_data or max(differences).offset + MASK_BYTES > start:
        raise InputError("its list of direct calls is damaged; run `zeroize-rewrite app` again")
    return data[:start], differences


def other_form(data: bytes, differences: Sequence[Difference]) -> bytes:
    changed = bytearray(data)
    for offset, mask in differences:
        place = slice(offset, offset + MASK_BYTES)
        changed[place] = (int.from_bytes(changed[place]) ^ int.from_bytes(mask)).to_bytes(MASK_BYTES)
    return bytes(changed)


def direct_copy(ordinary: bytes, encoded: bytes) -> bytes:
    return other_form(*split_differences(ordinary + encoded)) + encoded
