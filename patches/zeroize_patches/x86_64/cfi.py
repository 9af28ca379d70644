"""DWARF call-frame rules for the added code, and the tables that hold them.

.cfa REG, N        the caller's rsp is REG + N
.saved REG, N      REG is at that address + N
.same REG          REG is the caller's again
.at REG, BASE, N   REG is at BASE + N
.is REG, BASE, N   REG is BASE + N
.outermost         a backtrace ends here
"""

import struct
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

_NAMES = ("rax", "rdx", "rcx", "rbx", "rsi", "rdi", "rbp", "rsp", *(f"r{n}" for n in range(8, 16)), "rip")
_NUMBERS = {name: number for number, name in enumerate(_NAMES)}
_PC_RELATIVE = b"\x1b"
# Code alignment 1, data alignment -8, return address in column 16.
_FACTORS = b"\x01\x78\x10"
# Tools read the start of a landing table in the C++ format, in which this is an empty one.
NO_CALL_SITES = b"\xff\xff\x01\x00"
REMEMBER, RESTORE = b"\x0a", b"\x0b"
_DEFINE_FRAME, _DEFINE_REGISTER, _DEFINE_OFFSET = 0x0C, b"\x0d", b"\x0e"
_FRAME_AT_ENTRY = b"\x0c\x07\x08"
_AT_ENTRY = _FRAME_AT_ENTRY + b"\x90\x01"


class Landing(NamedTuple):
    """Offsets in a record's code."""

    back: int  # the end of a call
    pad: int | None  # where its exceptions land; None for the pad that all tracked frames share


class Description(NamedTuple):
    start: int
    size: int
    program: bytes
    landings: tuple[Landing, ...]
    own: tuple[int, int | None] | None = None  # a personality routine and its data, in place of landings
    personality: int | None = None  # for the landings, in place of the usual one


def _leb(value: int, signed: bool = False) -> bytes:
    low, rest = value & 127, value >> 7
    is_last = rest == (-1 if signed and low & 64 else 0)
    return bytes([low]) if is_last else bytes([low | 128]) + _leb(rest, signed)


@lru_cache(maxsize=1024)
def rule(directive: str, operands: Sequence[str]) -> bytes:
    register = _NUMBERS[operands[0]] if operands else 0
    match directive:
        case ".cfa":
            return bytes([_DEFINE_FRAME, register]) + _leb(int(operands[1]))
        case ".saved":
            return bytes([0x80 | register]) + _leb(int(operands[1]) // -8)
        case ".same":
            return bytes([0x08, register])
        case ".at" | ".is":
            expression = bytes([0x70 + _NUMBERS[operands[1]]]) + _leb(int(operands[2]), signed=True)
            return bytes([0x10 if directive == ".at" else 0x16, register, len(expression)]) + expression
        case ".outermost":
            return b"\x07\x10"
    raise KeyError(directive)


def program(rules: Iterable[tuple[int, bytes]]) -> bytes:
    encoded, position, frames = b"", 0, [_FRAME_AT_ENTRY]
    for offset, content in rules:
        if content == REMEMBER:
            frames.append(frames[-1])
        elif content == RESTORE:
            frames.pop()
        elif content[0] == _DEFINE_FRAME:
            content, frames[-1] = _change(frames[-1], content), content
        if content:
            step, position = offset - position, offset
            encoded += _advance(step) + content
    return encoded


def _change(old: bytes, new: bytes) -> bytes:
    """From one `.cfa` rule to another, in the fewest bytes."""
    if new == old:
        return b""
    if new[1] == old[1]:
        return _DEFINE_OFFSET + new[2:]
    return _DEFINE_REGISTER + new[1:2] if new[2:] == old[2:] else new


def _advance(step: int) -> bytes:
    if step < 64:
        return bytes([0x40 | step]) if step else b""
    return bytes([2, step]) if step < 256 else b"\x04" + struct.pack("<I", step)


def _record(body: bytes) -> bytes:
    body += bytes(-len(body) % 4)
    return struct.pack("<I", len(body)) + body


def eh_frame(descriptions: Sequence[Description], base: int, personality: int) -> tuple[bytes, list[tuple[int, int]]]:
    """Landing tables, then CIEs and FDEs, to be placed at `base`; and each FDE's start and address."""
    table = bytearray()
    landings = {}
    for rows in dict.fromkeys(each.landings for each in descriptions if each.landings):
        landings[rows] = base + len(table)
        table += _landing_table(rows)
    table += bytes(-len(table) % 4)
    commons: dict[int | None, int] = {}
    index = []
    for each in descriptions:
        routine, data = each.own or (
            (each.personality or personality, landings[each.landings]) if each.landings else (None, None)
        )
        if routine not in commons:
            commons[routine] = len(table)
            table += _common(routine, base + len(table))
        here = len(table)
        index.append((each.start, base + here))
        header = struct.pack("<Iii", here + 4 - commons[routine], each.start - base - here - 8, each.size)
        extra = b"\0" if routine is None else b"\x04" + struct.pack("<i", data - base - here - 17 if data else 0)
        table += _record(header + extra + each.program)
    return bytes(table + bytes(4)), index


def _landing_table(rows: Sequence[Landing]) -> bytes:
    """The personality routine says how it is read."""
    shared = b"".join(struct.pack("<H", back) for back, pad in rows if pad is None)
    own = b"".join(struct.pack("<Ii", back, pad) for back, pad in rows if pad is not None)
    return NO_CALL_SITES + shared + bytes(2) + own + bytes(4)


def _common(personality: int | None, address: int) -> bytes:
    """A CIE that is to lie at `address`."""
    if personality is None:
        return _record(b"\0\0\0\0\x01zR\0" + _FACTORS + b"\x01" + _PC_RELATIVE + _AT_ENTRY)
    header = b"\0\0\0\0\x01zPLR\0" + _FACTORS + b"\x07" + _PC_RELATIVE
    return _record(header + struct.pack("<i", personality - (address + 4 + len(header))) + _PC_RELATIVE * 2 + _AT_ENTRY)


def eh_frame_header(index: Iterable[tuple[int, int]], base: int, section: int) -> bytes:
    """The search table over the library's FDEs and ours."""
    rows = [struct.pack("<ii", start - base, record - base) for start, record in sorted(index)]
    return b"\x01\x1b\x03\x3b" + struct.pack("<iI", section - base - 4, len(rows)) + b"".join(rows)


def debug_frame(descriptions: Sequence[Description], offset: int) -> bytes:
    """The same rules for gdb, which reads sections and ignores the search table. `offset` is where these will start."""
    common = _record(b"\xff\xff\xff\xff\x01\0" + _FACTORS + _AT_ENTRY)
    return common + b"".join(_record(struct.pack("<IQQ", offset, d.start, d.size) + d.program) for d in descriptions)
